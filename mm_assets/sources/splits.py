"""The split that a source gives a row: in a cell, or in the names of its folders and files."""

from __future__ import annotations

import re
from functools import lru_cache

from mm_assets.urls import is_url

SPLITS = ("train", "val", "test")
"""From the least to the most held out."""
BY_PATHS = "paths"
"""The value of `source.split` that names no column."""

_NAMES = {
    **dict.fromkeys(("train", "training", "restval", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORD = re.compile(r"[^\W\d_]+")


@lru_cache(maxsize=4096)
def split_named(text: str) -> str | None:
    """The split of the first such word, as in `Validation`, `train2017` or `captions_val.json`."""
    return next((_NAMES[word] for word in _WORD.findall(text.lower()) if word in _NAMES), None)


def split_of_paths(table: str, media: str) -> str | None:
    """The outermost name decides, so the class `test_tube` in the folder `train` is for training."""
    return split_named(table) or (
        None if is_url(media) else split_named(media.rpartition("/")[0]) or split_named(media)
    )
