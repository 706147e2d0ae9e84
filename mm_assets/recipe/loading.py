"""From a YAML file to a `Recipe`, with messages that say what to change."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

import yaml
from pydantic import ValidationError

from mm_assets.errors import RecipeError
from mm_assets.recipe.model import Recipe
from mm_assets.recipe.problems import explain_syntax, explain_values
from mm_assets.recipe.variables import expand_paths
from mm_assets.urls import without_secrets

RecipeLike = Recipe | str | os.PathLike[str]

MAX_BYTES = 1024**2
MAX_DEPTH = 20
MAX_VALUES = 100_000

_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "false": False}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")


def load_recipe(path: str | os.PathLike[str]) -> Recipe:
    """Read and check a recipe, with `${NAME}` in its paths from the environment. Reads no source and no model."""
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
        raise RecipeError(f"{file} is not a valid recipe: {without_secrets(explain_syntax(error))}") from None
    typed_output = data.get("output") if isinstance(data, dict) else None
    expand_paths(data, file)
    recipe = make_recipe(data, file.absolute().parent, str(file))
    return recipe if typed_output == recipe.output else recipe.expanded_from(str(typed_output))


def as_recipe(recipe: RecipeLike) -> Recipe:
    return recipe if isinstance(recipe, Recipe) else load_recipe(recipe)


def make_recipe(data: object, folder: Path, label: str = "The recipe") -> Recipe:
    """Check a recipe given as plain data, whose relative paths start at `folder`. A `${` in it is only text."""
    if not isinstance(data, Mapping):
        raise RecipeError(
            f"{label} should be a YAML mapping with `name`, `source` and `output`. `mm-assets init SOURCE` writes one."
        )
    try:
        return Recipe.model_validate(data).in_folder(folder)
    except ValidationError as error:
        raise RecipeError(f"{label} is not a valid recipe:{without_secrets(explain_values(error))}") from None


def _parse(content: bytes) -> object:
    """YAML as data in which scalars stay text until the model reads them, so `16:9`, `007` and `no` are as typed."""
    if len(content) > MAX_BYTES:
        raise ValueError("it is larger than 1 MB. If it is the table, `mm-assets init` writes a recipe for it.")
    depth = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise ValueError(f"it nests deeper than {MAX_DEPTH} levels.")
    budget = MAX_VALUES

    def convert(node: yaml.Node, level: int, in_options: bool = False) -> object:
        """No model reads a column's `options`, so there numbers are numbers, and `null` is passed on."""
        nonlocal budget
        budget -= 1
        if budget < 0 or level > MAX_DEPTH:
            raise ValueError(f"its aliases expand past {MAX_VALUES:,} values or {MAX_DEPTH} levels.")
        if isinstance(node, yaml.ScalarNode):
            if node.style is not None:
                return node.value
            if in_options and _NUMBER.fullmatch(node.value):
                return json.loads(node.value)
            return None if node.value in _NULLS else _BOOLEANS.get(node.value.lower(), node.value)
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, level + 1, in_options) for item in node.value]
        own: dict[str, object] = {}
        merged: dict[str, object] = {}
        for key, item in node.value:
            name = str(convert(key, level + 1))
            value = convert(item, level + 1, in_options or (name == "options" and level > 1))
            bases = value if isinstance(value, list) else [value]
            if name == "<<" and all(isinstance(base, dict) for base in bases):
                for base in reversed(bases):
                    merged |= base
            elif name in own:
                raise ValueError(f"`{name}` is given twice (line {key.start_mark.line + 1}); keep one.")
            else:
                own[name] = value
        # A key with nothing after it, such as a section whose lines are all commented out, takes its default.
        return {name: value for name, value in (merged | own).items() if value is not None or in_options}

    root = yaml.compose(content, yaml.SafeLoader)
    return None if root is None else convert(root, 0)
