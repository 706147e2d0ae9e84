"""`forgotten.json`: the keys that `forget` has erased from an output, and that every build keeps out."""

from __future__ import annotations

from dataclasses import dataclass, field

from pydantic import TypeAdapter, ValidationError

from mm_assets.errors import DatasetError
from mm_assets.recipe import Recipe
from mm_assets.storage import Storage, open_storage

FORGOTTEN = "forgotten.json"


@dataclass(frozen=True)
class Forgotten:
    keys: list[str] = field(default_factory=list)
    media: dict[str, list[str]] = field(default_factory=dict)
    """For a fingerprint of each erased row's media, the other keys that had it too."""
    unfinished: list[int] | None = None
    """While erasing is under way, the versions that it writes again."""


_JSON = TypeAdapter(Forgotten)


def read_forgotten(storage: Storage) -> Forgotten:
    """Unlike the build's other files it cannot be worked out again, so a damaged one is an error."""
    try:
        return _JSON.validate_json(storage.read(FORGOTTEN))
    except (FileNotFoundError, NotADirectoryError):
        return Forgotten()
    except ValidationError:
        raise DatasetError(
            f'{storage.url(FORGOTTEN)} is damaged, so erased rows could come back. Mend it: {{"keys": ["…"]}}.'
        ) from None


def write_forgotten(storage: Storage, forgotten: Forgotten) -> None:
    storage.write(FORGOTTEN, _JSON.dump_json(forgotten, indent=1, exclude_none=True) + b"\n")


def forgotten_keys(recipe: Recipe) -> list[str]:
    """A trial also keeps out what its full output has forgotten."""
    output = recipe.resolve(recipe.output).rstrip("/")
    outputs = {output, output.removesuffix("-trial") if recipe.is_trial else output}
    return sorted({key for root in outputs for key in read_forgotten(open_storage(root)).keys})
