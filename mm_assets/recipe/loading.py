"""From a YAML file to a `Recipe`, with messages that say what to change."""

from __future__ import annotations

import difflib
import os
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from mm_assets.errors import RecipeError
from mm_assets.recipe.model import Recipe, Section
from mm_assets.urls import without_secrets

RecipeLike = Recipe | str | os.PathLike[str]

MAX_BYTES = 1024**2
MAX_DEPTH = 20
MAX_VALUES = 100_000

_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "false": False}


def load_recipe(path: str | os.PathLike[str]) -> Recipe:
    """Read and check a recipe. Touches neither its source nor its models."""
    file = Path(path)
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise RecipeError(
            f"Cannot read the recipe {file}: {error.strerror}. `mm-assets init SOURCE` writes one."
        ) from None
    try:
        data = _parse(content)
    except (yaml.YAMLError, ValueError) as error:
        raise RecipeError(f"{file} is not a valid recipe: {without_secrets(str(error))}") from None
    return make_recipe(data, file.absolute().parent, str(file))


def as_recipe(recipe: RecipeLike) -> Recipe:
    return recipe if isinstance(recipe, Recipe) else load_recipe(recipe)


def make_recipe(data: object, folder: Path, label: str = "The recipe") -> Recipe:
    """Check a recipe given as plain data, whose relative paths start at `folder`."""
    if not isinstance(data, Mapping):
        raise RecipeError(f"{label} should be a YAML mapping with `name`, `source` and `output`.")
    try:
        return Recipe.model_validate(data).in_folder(folder)
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        for problem in error.errors():
            place, message = _explain(problem)
            problems.setdefault(place, []).append(message)
        lines = "".join(f"\n  {place}: {', or '.join(dict.fromkeys(found))}" for place, found in problems.items())
        raise RecipeError(f"{label} is not a valid recipe:{without_secrets(lines)}") from None


def _parse(content: bytes) -> object:
    """YAML as data in which scalars stay text until the model reads them, so `16:9`, `007` and `no` are as typed."""
    if len(content) > MAX_BYTES:
        raise ValueError("it is larger than 1 MB. Is this the table? The recipe names the table in source.path.")
    depth = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise ValueError(f"it nests deeper than {MAX_DEPTH} levels.")
    budget = MAX_VALUES

    def convert(node: yaml.Node, level: int) -> object:
        nonlocal budget
        budget -= 1
        if budget < 0 or level > MAX_DEPTH:
            raise ValueError(f"its aliases expand past {MAX_VALUES:,} values or {MAX_DEPTH} levels.")
        if isinstance(node, yaml.ScalarNode):
            if node.style is not None:
                return node.value
            return None if node.value in _NULLS else _BOOLEANS.get(node.value.lower(), node.value)
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, level + 1) for item in node.value]
        own: dict[str, object] = {}
        merged: dict[str, object] = {}
        for key, item in node.value:
            name, value = str(convert(key, level + 1)), convert(item, level + 1)
            if name == "<<" and isinstance(value, dict):
                merged |= value
            elif name in own:
                raise ValueError(f"`{name}` is given twice (line {key.start_mark.line + 1}); keep one.")
            else:
                own[name] = value
        # A key with nothing after it, such as a section whose lines are all commented out, takes its default.
        return {name: value for name, value in (merged | own).items() if value is not None}

    root = yaml.compose(content, yaml.SafeLoader)
    return None if root is None else convert(root, 0)


def subsection(section: type[Section], name: str) -> type[Section] | None:
    """The section that the key `name` holds, if it holds one."""
    annotation = section.model_fields[name].annotation
    options = (annotation, *typing.get_args(annotation))
    return next((kind for kind in options if isinstance(kind, type) and issubclass(kind, Section)), None)


def _all_keys(section: type[Section], prefix: str = "") -> list[str]:
    keys = []
    for name in section.model_fields:
        inner = subsection(section, name)
        keys += [prefix + name, *(_all_keys(inner, f"{prefix}{name}.") if inner else [])]
    return keys


def _explain(problem: Mapping[str, Any]) -> tuple[str, str]:
    location: Sequence[str | int] = problem["loc"]
    keys = _all_keys(Recipe)
    paths = [".".join(map(str, location[:end])) for end in range(len(location), 0, -1)]
    if problem["type"] == "extra_forbidden":
        return paths[0], f"unknown key. Did you mean `{_nearest(paths[0], keys)}`?"
    # Pydantic adds the branches of a union to the location; the longest real key is the place.
    place = next((path for path in paths if path in keys), "recipe")
    if problem["type"] == "missing":
        return place, "is required" if place == paths[0] else "needs two values"
    if problem["type"] == "model_type":
        inner = [key.rpartition(".")[2] for key in keys if key.rpartition(".")[0] == place]
        return place, f"should be a section with keys such as {', '.join(inner[:3])}"
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    message = message.replace(", unable to parse string as an integer", "").replace("a valid tuple", "a list")
    message = message.replace(", unable to parse string as a number", "")
    value = problem["input"]
    return place, message if isinstance(value, Mapping) else f"{message} (it is {str(value)[:60]!r})"


def _nearest(unknown: str, keys: list[str]) -> str:
    section, _, name = unknown.rpartition(".")

    def likeness(key: str) -> float:
        its_section, _, its_name = key.rpartition(".")
        return difflib.SequenceMatcher(None, name, its_name).ratio() + 0.15 * (its_section == section)

    return max(keys, key=likeness)
