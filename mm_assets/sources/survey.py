"""For `mm-assets init`: what only a pass over all of a source's rows tells."""

from __future__ import annotations

import posixpath
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mm_assets.recipe.model import Recipe
from mm_assets.sources.cells import as_key
from mm_assets.sources.notes import Notes
from mm_assets.sources.rows import read_rows
from mm_assets.sources.splits import BY_PATHS, split_named, split_of_paths


@dataclass(frozen=True)
class Survey:
    rows: int
    key: str | None
    """The first candidate that is unique and never empty."""
    split: str | None
    """The first candidate, or else the paths, by which most rows are in one of two splits or more."""
    ignored_splits: bool
    """Whether there is no `split`, though some paths are named as held out and others otherwise."""
    media_repeat: bool
    encodings: set[str]


def survey(recipe: Recipe, keys: Sequence[str], splits: Sequence[str]) -> Survey:
    """`keys` and `splits` are the columns that may be those."""
    source = recipe.source.model_copy(update={"keep": (*keys, *splits)})
    # Eight bytes a row. Two keys with one hash only cost a candidate.
    hashes, media, rows, notes = {name: array("q") for name in keys}, array("q"), 0, Notes()
    counts: dict[str, Counter[str | None]] = defaultdict(Counter)
    by_paths, by_layout = Counter[str | None](), 0
    for chunk in read_rows(recipe.model_copy(update={"source": source}), notes):
        rows += len(chunk)
        # A row that could not be parsed has no cell at all.
        chunk = [row for row in chunk if not row.fault or any(cell is not None for cell in row.columns.values())]
        for name in list(hashes):
            cells = [as_key(row.columns.get(name)) for row in chunk]
            if None in cells or len(set(cells)) < len(cells):
                del hashes[name]
            else:
                hashes[name].extend(map(hash, cells))
        media.extend(hash(cell) for row in chunk for cell in set(row.media))
        for name in splits:
            counts[name].update(split_named(as_key(row.columns.get(name)) or "") for row in chunk)
        for row in (row for row in chunk if not row.fault):
            by_paths[row.split_by_paths()] += 1
            by_layout += bool(split_of_paths(row.table or posixpath.dirname(str(row.media[0])) + "/", ""))
    key = next((name for name, seen in hashes.items() if len(np.unique(seen)) == len(seen)), None)
    telling = (name for name, seen in counts.items() if len(seen.keys() - {None}) > 1 and 2 * seen[None] < seen.total())
    # The names of pictures, and of the folders in a table's cells, have such words by chance too.
    paths_tell = len(by_paths.keys() - {None}) > 1 and (not by_paths[None] or 2 * by_layout > by_paths.total())
    split = next(telling, BY_PATHS if paths_tell else None)
    ignored = not split and len(by_paths) > 1 and bool(by_paths["val"] + by_paths["test"])
    return Survey(rows, key, split, ignored, len(np.unique(media)) < len(media), notes.encodings)
