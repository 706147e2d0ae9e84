"""Columns that hold pictures, videos or sound which the recipe does not use."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from mm_assets.sources.cells import unpacked
from mm_assets.sources.lookups import folded
from mm_assets.sources.suffixes import MEDIA, SOUNDS, suffix_of
from mm_assets.urls import is_url

# Such a column says where the media came from.
_ORIGINS = {"file", "filename", "filepath", "name", "path", "id", "key", "url", "original", "", "uid"}
_WORDS = {"image", "img", "photo", "picture", "video", "audio", "media", "mask", "hint", *MEDIA, *SOUNDS}


def unused_media(records: Sequence[Mapping[str, Any]], is_used: Callable[[str], bool], urls: bool) -> list[str]:
    """Without `urls`, a URL is taken for the origin of the media that is used."""
    found: dict[str, None] = {}
    for record in records:
        used = [item for name, cell in record.items() if is_used(name) for item in _items(cell)]
        for name, cell in record.items():
            words = set(folded(name).replace(".", "_").split("_"))
            if not is_used(name) and not words <= _ORIGINS:
                is_named = any(word in _WORDS or word.removesuffix("s") in _WORDS for word in words)
                if any(_is_media(item, is_named, urls) and item not in used for item in _items(cell)):
                    found[name] = None
    return list(found)


def _items(cell: Any) -> Iterator[Any]:
    cell = unpacked(cell)
    if isinstance(cell, list | tuple):
        yield from (item for each in cell[:8] for item in _items(each))
    else:
        yield cell


def _is_media(item: Any, is_named: bool, urls: bool) -> bool:
    if isinstance(item, dict):
        return {"bytes", "path"} <= item.keys()
    if isinstance(item, bytes):
        return is_named
    if not isinstance(item, str) or (is_url(item) and not urls):
        return False
    is_file = suffix_of(item.partition("?")[0].strip()) in MEDIA | SOUNDS
    return is_file or item.startswith(("data:image/", "data:video/")) or (is_named and is_url(item))
