"""Whether a folder can be written to, asked before anything is."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from mm_assets.errors import RecipeError
from mm_assets.recipe.model import Recipe
from mm_assets.urls import has_credentials, is_url


def check_output(recipe: Recipe) -> None:
    for key, places in (("output", [recipe.output]), ("reuse", recipe.reuse)):
        if any(map(has_credentials, places)):
            raise RecipeError(
                f"Take the credentials out of `{key}`, and set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
    if not is_url(recipe.output) and (obstacle := why_unwritable(Path(recipe.resolve(recipe.output)))):
        raise RecipeError(f"Cannot write the dataset: {obstacle}. Set `output` to another folder.")
    if recipe.resolve(recipe.output).rstrip("/") == recipe.resolve(recipe.source.path).rstrip("/"):
        raise RecipeError("`output` is the source itself, whose next build would read the shards. Name another folder.")


def why_unwritable(folder: Path) -> str | None:
    """What would stop a file being written into `folder`, which need not be there yet."""
    for place in (folder.absolute(), *folder.absolute().parents):
        try:
            mode = place.stat().st_mode
        except (FileNotFoundError, NotADirectoryError):
            if os.path.islink(place):
                return f"{place} is a link to {os.readlink(place)}, which is not there"
            continue
        except OSError as error:
            return f"{place}: {error.strerror}"
        if not stat.S_ISDIR(mode):
            return f"{place} is a file"
        return None if os.access(place, os.W_OK | os.X_OK) else f"this user may not write to {place}"
    return None
