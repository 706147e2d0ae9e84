"""What PyYAML and pydantic found wrong in a recipe, in the recipe's own words."""

from __future__ import annotations

import difflib
import re
import typing
from collections.abc import Mapping, Sequence
from typing import Any

import yaml
from pydantic import ValidationError

from mm_assets.recipe.model import Recipe, Similar
from mm_assets.recipe.values import Section
from mm_assets.urls import without_secrets

_SHOWN_PROBLEMS = 10
_SHOWN_CHARACTERS = 60
_LEAST_LIKENESS = 0.55
# By pydantic's type of error. Its own messages speak of tuples and of parsing.
_EXPECTED = {
    "bool_parsing": "should be true or false",
    "bool_type": "should be true or false",
    "dict_type": "should be lines of `name: value`",
    "float_parsing": "should be a number",
    "float_type": "should be a number",
    "int_parsing": "should be a whole number",
    "int_parsing_size": "should be a smaller number",
    "int_type": "should be a whole number",
    "string_too_short": "should not be empty",
    "string_type": "should be text; put it in quotes",
    "too_long": "should have two values",
    "invalid-json-value": "should be text, a number, true, false, null, or a list or section of those",
    "tuple_type": "should be a list, written [a, b]",
}


def explain_syntax(error: Exception) -> str:
    """The line is named and not quoted, since a part of it may be a part of a token."""
    if isinstance(error, yaml.reader.ReaderError):
        return "it is not UTF-8 text. Save it as UTF-8; if it is the table, `mm-assets init` writes a recipe for it."
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return str(error)
    problem, mark = (error.problem or "").removeprefix("but "), error.problem_mark
    if "'\\t'" in problem:
        fix = "Indent with spaces, not tabs."
    elif "another document" in problem:
        fix = "Give each recipe a file of its own."
    elif "escape" in problem:
        fix = "Put text with backslashes in single quotes."
    else:
        fix = (
            "Check the indentation and the brackets, and quote a value that holds `: ` or starts with { * & or @. "
            "Within brackets, quote ${NAME} too."
        )
    if "end of stream" in problem or "stream end" in problem:
        mark = error.context_mark or mark
    return f"line {mark.line + 1}, column {mark.column + 1}: {problem}. {fix}"


def explain_values(error: ValidationError) -> str:
    """One indented line for each key that is wrong."""
    named = {str(problem["loc"][1]) for problem in error.errors() if problem["loc"][:-1][:1] == ("columns",)}
    keys = all_keys(Recipe, [without_secrets(name)[:_SHOWN_CHARACTERS] for name in sorted(named)])
    problems: dict[str, list[Mapping[str, Any]]] = {}
    # Where a key takes a word or a section, only the complaint about the kind that was given tells anything.
    for problem in (each for each in error.errors() if not _is_of_other_branch(each)):
        problems.setdefault(_place(problem, keys), []).append(problem)
    lines = [f"{place}: {_explain(place, problems[place], keys)}" for place in list(problems)[:_SHOWN_PROBLEMS]]
    if len(problems) > _SHOWN_PROBLEMS:
        lines.append(f"and {len(problems) - _SHOWN_PROBLEMS:,} more")
    return "".join(f"\n  {line}" for line in lines)


def _is_of_other_branch(problem: Mapping[str, Any]) -> bool:
    other = "literal_error" if isinstance(problem["input"], Mapping) else "model_type"
    return (*problem["loc"][:1], problem["type"]) == ("duplicates", other)


def subsection(section: type[Section], name: str) -> type[Section] | None:
    """The section that the key `name` holds, if it holds one."""
    annotation = section.model_fields[name].annotation
    options = (annotation, *typing.get_args(annotation))
    return next((kind for kind in options if isinstance(kind, type) and issubclass(kind, Section)), None)


def all_keys(section: type[Section], names: Sequence[str] = (), prefix: str = "") -> list[str]:
    """`names` are those under a key such as `columns`, which holds a section for each name that the user chose."""
    keys = []
    for name, field in section.model_fields.items():
        keys.append(key := prefix + name)
        if inner := subsection(section, name):
            places = [f"{key}.{own}" for own in names] if typing.get_origin(field.annotation) is dict else [key]
            keys += [found for place in places for found in (place, *all_keys(inner, names, f"{place}."))]
    return list(dict.fromkeys(keys))


def _place(problem: Mapping[str, Any], keys: list[str]) -> str:
    location: Sequence[str | int] = problem["loc"]
    parts = [without_secrets(str(part))[:_SHOWN_CHARACTERS] for part in location if part != Similar.__name__]
    paths = [".".join(parts[:end]) for end in range(len(parts), 0, -1)]
    if problem["type"] == "extra_forbidden":
        return paths[0]
    if location[:2] == ("filters", "columns") and len(location) > 2:
        return paths[-3]
    # Pydantic adds the branches of a union to the location; the longest real key is the place.
    return next((path for path in paths if path in keys), "recipe")


def _explain(place: str, problems: list[Mapping[str, Any]], keys: list[str]) -> str:
    first = problems[0]
    if first["type"] == "extra_forbidden":
        return f"unknown key. {_suggestion(place, keys)}"
    if first["type"] == "missing":
        return "should have two values" if isinstance(first["loc"][-1], int) else "is required"
    value = first["input"]
    if any(problem["type"] == "too_short" and not problem["input"] for problem in problems):
        return "should not be an empty list"
    if first["type"] == "model_type":
        message = f"should be a section, with indented lines such as `{_keys_in(place, keys)[0]}: ...`"
    else:
        # A list whose only item is wrong is also reported as empty.
        real = [problem for problem in problems if problem["type"] != "too_short"]
        wanted = (_EXPECTED.get(one["type"], re.sub("^(Value error,|Input) ", "", one["msg"])) for one in real)
        message = ", or ".join(list(dict.fromkeys(wanted))[:3]).replace(", or should be", ", or")
    return message if isinstance(value, Mapping) else f"{message} (it is {_shown(value)})"


def _shown(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"a list of {len(value)}"
    if isinstance(value, bool) or value is None:
        return "empty" if value is None else str(value).lower()
    # Secrets go first: a URL that is cut may no longer show where they end.
    return repr(without_secrets(str(value))[:_SHOWN_CHARACTERS])


def _keys_in(section: str, keys: list[str]) -> list[str]:
    return [key.rpartition(".")[2] for key in keys if key.rpartition(".")[0] == section]


def _suggestion(unknown: str, keys: list[str]) -> str:
    section, _, name = unknown.rpartition(".")
    if unknown in keys:
        return f"Write `{name}:` on an indented line under `{section}:`."

    def likeness(key: str) -> float:
        its_section, _, its_name = key.rpartition(".")
        return difflib.SequenceMatcher(None, name.lower(), its_name).ratio() + 0.15 * (its_section == section)

    nearest = max(keys, key=likeness)
    if likeness(nearest) >= _LEAST_LIKENESS or not _keys_in(section, keys):
        return f"Did you mean `{nearest}`?"
    return f"The nearest is `{nearest}`, and those known here are {', '.join(_keys_in(section, keys))}."
