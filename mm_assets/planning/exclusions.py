"""The keys that stay out of the dataset: those in the recipe's `exclude` file, and those that were forgotten."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass

import fsspec

from mm_assets.errors import RecipeError
from mm_assets.publishing.forgotten import forgotten_keys
from mm_assets.recipe import Recipe
from mm_assets.sources.notes import Notes
from mm_assets.sources.text import NotText, whole_text
from mm_assets.urls import public_url


@dataclass(frozen=True)
class Exclusions:
    lines: dict[str, str]
    """For each key that a line of the file may mean, that line."""
    digest: str
    """The file's SHA-256; empty without one."""
    forgotten: frozenset[str]

    @property
    def keys(self) -> set[str]:
        return {*self.lines, *self.forgotten}

    def detail(self, key: str) -> str:
        return (
            "The row was erased by `mm-assets forget`." if key in self.forgotten else "Its key is in the exclude file."
        )


def read_exclusions(recipe: Recipe) -> Exclusions:
    forgotten = frozenset(forgotten_keys(recipe))
    if recipe.exclude is None:
        return Exclusions({}, "", forgotten)
    path = recipe.resolve(recipe.exclude)
    try:
        files, name = fsspec.url_to_fs(path)
        content = files.cat_file(name)
    except OSError as error:
        problem = error.strerror or type(error).__name__
        raise RecipeError(
            f"Cannot read the exclude file {public_url(path)}: {problem}. An empty file will do."
        ) from None
    try:
        # A key that comes out garbled matches no row, and that is warned of.
        text = whole_text(content, path, None, Notes())
    except NotText:
        raise RecipeError(
            f"The exclude file {public_url(path)} is not text. Save it as UTF-8, one key to a line."
        ) from None
    lines = [line for line in re.split(r"\r\n?|\n", text) if line.strip()]
    keys = {key: line.strip() for line in lines for key in (line, line.strip(), public_url(line.strip()))}
    return Exclusions(keys, hashlib.sha256(content).hexdigest(), forgotten)
