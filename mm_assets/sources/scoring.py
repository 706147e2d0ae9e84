"""How much a column looks like media, captions or keys, by its name and its first cells."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from mm_assets.errors import BadSample
from mm_assets.sources.cells import as_captions, as_media
from mm_assets.sources.columns import as_number
from mm_assets.sources.lookups import folded
from mm_assets.sources.suffixes import names_media
from mm_assets.urls import is_url

# Best first.
_MEDIA_WORDS = ("media", "video", "image", "img", "photo", "picture", "file", "filename", "filepath", "path", "url")
CAPTION_WORDS = (
    *("caption", "captions", "text", "prompt", "txt", "sentence", "sentences"),
    *("description", "alt", "comment", "title", "name", "label"),
)
KEY_WORDS = ("id", "key", "uid", "uuid", "videoid", "hash", "sha256")
FOLDER_WORDS = ("filepath", "folder", "dir", "directory")
SPLIT_WORDS = ("split", "set", "subset", "partition")


def name_score(name: str, words: Sequence[str]) -> float:
    """Above 1 if the name is one of the words, above 0 if it has one as a part."""
    parts = re.split(r"[_.]", folded(name))
    ranks = [1 - place / len(words) for place, word in enumerate(words) if word in parts]
    return max(ranks) + (len(parts) == 1) if ranks else 0


def _media_likeness(cell: Any) -> float:
    try:
        media = as_media(cell, "")
    except BadSample:
        return 0
    if isinstance(media, bytes):
        return 1.5
    return 1 if names_media(media) else 0.6 if is_url(media) else 0


def is_accessory(name: str) -> bool:
    return name_score(name, ("thumbnail", "thumb", "mask", "hint", "page", "conditioning")) > 0


def media_score(name: str, cells: list[Any]) -> float:
    named = -1 if is_accessory(name) else name_score(name, _MEDIA_WORDS)
    content = sum(map(_media_likeness, cells)) / len(cells)
    return 2 + 4 * content + named if content > 0.3 else named if named > 1 else 0


def caption_score(name: str, cells: list[Any]) -> float:
    if any(isinstance(cell, bytes) for cell in cells) or sum(map(_media_likeness, cells)) > len(cells) / 2:
        return 0
    try:
        texts = [text for cell in cells for text in as_captions(cell)]
    except BadSample:
        return 0
    words = sum(len(text.split()) for text in texts) / max(1, len(texts))
    # `caption_id`, `text_length` and a `label` of numbers are not captions, while a `caption` may be a number.
    has_letters = any(character.isalpha() for text in texts for character in text)
    if name_score(name, CAPTION_WORDS[:5]) <= 1 and (not has_letters or name_score(name, KEY_WORDS)):
        return 0
    if name_score(name, ("negative", "neg")) or folded(name) in (*FOLDER_WORDS, *SPLIT_WORDS):
        return 0
    # A class's name is the caption only for want of sentences.
    named = 0.5 if folded(name) == "label" else name_score(name, CAPTION_WORDS)
    return 2 * named + min(words, 8) / 4


def is_aesthetic_score(name: str, cells: list[Any]) -> bool:
    named = "aesthetic" in folded(name) or folded(name) == "aes"
    return named and any(as_number(cell) is not None for cell in cells)
