"""`${NAME}` in the paths of a recipe's file.

Only `load_recipe` expands. A `Recipe` holds the result, so no copy of it, and no worker, expands a value again.
"""

from __future__ import annotations

import glob
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mm_assets.errors import RecipeError
from mm_assets.recipe.built_ins import BUILT_INS
from mm_assets.urls import is_url

PATH_KEYS = (
    *("source.path", "source.root", "output", "exclude", "reuse", "model", "compute.address"),
    *("text_encoder.model", "text_encoder.tokenizer", "text_encoder.subfolder"),
    *("video_encoder.model", "video_encoder.subfolder"),
)
PATH_OPTIONS = ("model", "endpoint")
"""Of the built-in columns. The options of the user's own code may be any text."""

# `${a,b}` and `${1..3}` are a dollar sign before a source's pattern in braces.
_VARIABLE = re.compile(r"\$\$\{|\$\{(?![^{}:]*(?:,|\.\.)[^{}:]*\})(?:(?P<name>[A-Za-z_]\w*)\})?", re.ASCII)
_LITERAL = "If `${` is part of the name, write `$${`."


def escaped(path: str) -> str:
    """How a recipe's file has to spell `path`."""
    return path.replace("${", "$${")


def expand_paths(data: object, file: Path) -> None:
    """Replace the variables in a file's `data`, in place. What has the wrong type is left for the model to refuse."""
    for key, holder, name in _places(data):
        value, label = holder[name], f"{file}: `{key}`"
        items = [
            _expanded(item, file.absolute().parent, label) if isinstance(item, str) else item
            for item in (value if isinstance(value, list) else [value])
        ]
        holder[name] = items if isinstance(value, list) else items[0]


def _places(data: object) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each path's key, the section that holds it, and its name there."""
    keys = [key.split(".") for key in PATH_KEYS]
    for name, column in _section(data, "columns").items():
        if str(_section(column).get("use")) in BUILT_INS:
            keys += [["columns", name, "options", option] for option in PATH_OPTIONS]
    for *sections, name in keys:
        if name in (holder := _section(data, *sections)):
            yield ".".join((*sections, name)), holder, name


def _section(data: object, *names: str) -> dict[str, Any]:
    if not isinstance(data, dict):
        return {}
    return _section(data.get(names[0]), *names[1:]) if names else data


def _expanded(text: str, folder: Path, label: str) -> str:
    """No message quotes a URL or a variable's value, since either may hold a secret."""

    def value_of(match: re.Match[str]) -> str:
        if match[0] == "$${":
            return "${"
        if not (name := match["name"]):
            raise RecipeError(f"{label} has a `${{` that is not of the form ${{NAME}}, the only one read. {_LITERAL}")
        if not os.environ.get(name, "").strip():
            state = "empty" if name in os.environ else "not set"
            raise RecipeError(
                f"{label} needs the environment variable {name}, which is {state}. "
                f"Run `export {name}=...` first. {_LITERAL}"
            )
        return os.environ[name]

    names = [match["name"] for match in _VARIABLE.finditer(text)]
    # An earlier release took `${NAME}` as typed, and made folders of that name.
    if names and (place := _found_as_typed(text, folder)):
        advice = "To go on using that path, write `$${` for each `${`."
        if name := next((name for name in names if name and os.environ.get(name)), None):
            raise RecipeError(
                f"{label} could mean the environment variable {name}, or {place}, which is there under that very name. "
                f"{advice} To use the variable, move it to where the variable leads."
            )
        logging.getLogger(__name__).warning("%s is taken as typed, since %s is there. %s", label, place, advice)
        return text
    return _VARIABLE.sub(value_of, text)


def _found_as_typed(text: str, folder: Path) -> Path | None:
    path = os.path.expanduser(text.removeprefix("file://"))
    is_there = not is_url(path) and (os.path.lexists(folder / path) or any(glob.iglob(path, root_dir=folder)))
    return folder / path if is_there else None
