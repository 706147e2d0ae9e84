"""Which columns of a source are its media, captions and keys, for `mm-assets init`."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from mm_assets.errors import BadSample, RecipeError
from mm_assets.recipe.loading import make_recipe
from mm_assets.recipe.model import Recipe, Task
from mm_assets.sources.cells import as_captions, as_key, as_media
from mm_assets.sources.chunks import NAME_COLUMN, Request, folded
from mm_assets.sources.columns import as_number
from mm_assets.sources.conversations import holds_conversations
from mm_assets.sources.formats import Contents, find_contents, read_chunks
from mm_assets.sources.rows import SourceRow, read_rows
from mm_assets.sources.suffixes import names_media
from mm_assets.urls import is_url, public_url

EXAMPLES = 20
_SAMPLE_ROWS = 200
# Best first.
_MEDIA_WORDS = ("media", "video", "image", "img", "photo", "picture", "file", "filename", "filepath", "path", "url")
_CAPTION_WORDS = ("caption", "captions", "text", "prompt", "txt", "description", "alt", "title", "name", "label")
_KEY_WORDS = ("id", "key", "uid", "uuid", "videoid", "hash", "sha256")


@dataclass(frozen=True)
class Guess:
    """For conversations, `media` and `caption` are the recipe's defaults and are not used."""

    task: Task
    media: str
    caption: str
    key: str | None
    keep: tuple[str, ...]
    columns: tuple[str, ...]
    rows: int
    examples: list[SourceRow]


def guess_source(path: str) -> Guess:
    """Look at a source, whose relative path starts at the working directory. Reads it to its end."""
    contents = find_contents(_recipe(path, "diffusion"))
    sample = _sample(contents, path)
    has_turns = holds_conversations(sample)
    task: Task = "conversation" if has_turns else "diffusion"
    media, caption = "media", "caption"
    if not has_turns and not contents.media:
        media = _best(sample, _media_score, "pictures or videos (paths, URLs or bytes)", path)
        caption = _best(
            sample, lambda name, cells: 0 if name == media else _caption_score(name, cells), "captions", path
        )
    candidates = [name for name in sample if _name_score(name, _KEY_WORDS) and name not in (media, caption)]
    candidates.sort(key=lambda name: -_name_score(name, _KEY_WORDS))
    rows, key = _count_and_key(contents, candidates)
    keep = tuple(name for name, cells in sample.items() if _is_aesthetic_score(name, cells))[:1]
    recipe = _recipe(path, task, media=media, caption=caption, key=key, keep=keep)
    examples = list(islice(chain.from_iterable(read_rows(recipe)), EXAMPLES))
    return Guess(task, media, caption, key, keep, tuple(sample), rows, examples)


def _recipe(path: str, task: Task, **source: Any) -> Recipe:
    data = {"name": "guess", "task": task, "output": "out", "source": {"path": path, **source}}
    return make_recipe(data, Path.cwd())


def _sample(contents: Contents, path: str) -> dict[str, list[Any]]:
    """The first cells of each column that are not null."""
    for _, _, chunk in read_chunks(contents, Request()):
        if chunk.size:
            columns = ((name, cells) for name, cells in chunk.columns.items() if name != NAME_COLUMN)
            return {name: [cell for cell in cells if cell is not None][:_SAMPLE_ROWS] for name, cells in columns}
    raise RecipeError(f"The source {public_url(path)} has no rows.")


def _best(sample: dict[str, list[Any]], score: Callable[[str, list[Any]], float], what: str, path: str) -> str:
    scores = {name: score(name, cells) for name, cells in sample.items() if cells}
    if not any(scores.values()):
        raise RecipeError(
            f"No column of {public_url(path)} looks like {what}. Its columns are: {', '.join(map(repr, sample))}. "
            "Name the columns `media` and `caption`, or write a recipe that sets source.media and source.caption."
        )
    return max(scores, key=scores.__getitem__)


def _name_score(name: str, words: Sequence[str]) -> float:
    """Above 1 if the name is one of the words, above 0 if it has one as a part."""
    parts = folded(name).split("_")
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


def _media_score(name: str, cells: list[Any]) -> float:
    named = _name_score(name, _MEDIA_WORDS)
    if {"thumbnail", "thumb", "mask", "hint", "page"} & set(folded(name).split("_")):
        named = -1
    content = sum(map(_media_likeness, cells)) / len(cells)
    return 2 + 4 * content + named if content > 0.3 else named if named > 1 else 0


def _caption_score(name: str, cells: list[Any]) -> float:
    if any(isinstance(cell, bytes | dict) for cell in cells) or sum(map(_media_likeness, cells)) > len(cells) / 2:
        return 0
    texts = [text for cell in cells for text in as_captions(cell)]
    words = sum(len(text.split()) for text in texts) / max(1, len(texts))
    named = _name_score(name, _CAPTION_WORDS)
    # `caption_id` and `text_length` are not captions, while a `caption` may be a number.
    if named <= 1 and not any(character.isalpha() for text in texts for character in text):
        return 0
    if named <= 1 and _name_score(name, _KEY_WORDS):
        return 0
    return 2 * named + min(words, 8) / 4


def _is_aesthetic_score(name: str, cells: list[Any]) -> bool:
    named = "aesthetic" in folded(name) or folded(name) == "aes"
    return named and any(as_number(cell) is not None for cell in cells)


def _count_and_key(contents: Contents, candidates: list[str]) -> tuple[int, str | None]:
    """The number of rows, and the first candidate that is unique and never empty."""
    # Eight bytes a row. Two keys with one hash only cost a candidate.
    hashes = {name: array("q") for name in candidates}
    rows = 0
    for _, _, chunk in read_chunks(contents, Request(tuple(candidates), everything=False)):
        rows += chunk.size
        for name in list(hashes):
            keys = [as_key(cell) for row, cell in enumerate(chunk.column(name)) if row not in chunk.faults]
            if None in keys or len(set(keys)) < len(keys):
                del hashes[name]
            else:
                hashes[name].extend(map(hash, keys))
    return rows, next((name for name, seen in hashes.items() if len(np.unique(seen)) == len(seen)), None)
