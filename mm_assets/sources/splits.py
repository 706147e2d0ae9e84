"""The split that a source gives a row: in a cell, or in the names of its folders and files."""

from __future__ import annotations

import re
from functools import lru_cache

from mm_assets.sources.lookups import folded
from mm_assets.urls import is_url

SPLITS = ("train", "val", "test")
"""From the least to the most held out."""
BY_PATHS = "paths"
"""The value of `source.split` that names no column."""

_NAMES = {
    **dict.fromkeys(("train", "training", "restval", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORD = re.compile(r"[^\W\d_]+")


def split_named(text: str) -> str | None:
    """The split of a cell or a name, such as `Validation` or `captions_val2017.json`. `train_test_split` has none."""
    return _read(text)[0]


def split_of_paths(table: str, media: str) -> str | None:
    """A name that is only a split's beats one that has other words too, such as `flux-dev`; else the outermost wins."""
    *above, name = table.split("/")
    *folders, file = ("" if is_url(media) else media.replace("\\", "/")).split("/")
    names = (*filter(_is_bare, above), name, *filter(_is_bare, folders), *above, *folders, file)
    return next(filter(None, map(split_named, names)), None)


def _is_bare(name: str) -> bool:
    return _read(name)[1]


@lru_cache(maxsize=4096)
def _read(name: str) -> tuple[str | None, bool]:
    """Its split, and whether it has no other word."""
    words = _WORD.findall(folded(name))
    splits = {_NAMES[word] for word in words if word in _NAMES}
    return (splits.pop(), len(words) == 1) if len(splits) == 1 else (None, False)
