"""Rows set against each other: against the previous version's, and against those with the same media."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mm_assets.report.tables import Table
from mm_assets.shards.manifest import Manifest

_EXAMPLES = 5
_TEXTS = ("key", "caption", "media_digest", "media_fingerprint")
_ROW = np.dtype([*((name, "i8") for name in _TEXTS), ("position", "i8"), ("train", "?")])
_SETTINGS = ("media", "captions", "columns", "filters", "limits", "validation", "samples_per_shard", "layout")

Positions = NDArray[np.int64]


@dataclass(frozen=True)
class Rows:
    """An index's rows, that is, their first samples, with a hash in place of each text: 41 bytes a row."""

    index: Table
    hashes: NDArray[np.void]


@dataclass(frozen=True)
class Change:
    kind: str
    count: int
    examples: list[dict[str, Any]]
    """`key` and `caption`; of a new caption also the one `before`."""


@dataclass(frozen=True)
class Duplicates:
    files: int
    rows: int
    files_in_both_splits: int
    rows_in_both_splits: int
    examples: list[tuple[int, list[dict[str, Any]]]]
    """For a few files, the number of rows, and the `key`, `split` and `media` of some."""


def hashed_rows(index: Table) -> Rows:
    parts, first = [np.empty(0, _ROW)], 0
    for batch in index.batches([*_TEXTS, "clip", "split"]):
        part = np.empty(len(batch), _ROW)
        for name in _TEXTS:
            # Python's hash differs between processes, so nothing that is shown may depend on its order.
            part[name] = np.fromiter(map(hash, batch[name].to_pylist()), np.int64, len(batch))
        part["position"] = np.arange(first, first := first + len(batch))
        part["train"] = _flags(pc.equal(batch["split"], "train"))
        parts.append(part[_flags(pc.equal(batch["clip"], 0))])
    return Rows(index, np.concatenate(parts))


def _flags(mask: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(mask.to_numpy(zero_copy_only=False), bool)


def changes(before: Rows, now: Rows, new_text_encoder: bool) -> list[Change]:
    old, new = before.hashes, now.hashes
    _, in_old, in_new = np.intersect1d(old["key"], new["key"], assume_unique=True, return_indices=True)
    order = np.argsort(in_new)
    in_old, in_new = in_old[order], in_new[order]

    def differing(column: str) -> tuple[Positions, Positions]:
        differs = old[column][in_old] != new[column][in_new]
        return new["position"][in_new[differs]], old["position"][in_old[differs]]

    def change(kind: str, rows: Rows, positions: Positions) -> Change:
        return Change(kind, len(positions), list(rows.index.take(positions[:_EXAMPLES], ["key", "caption"]).values()))

    now_at, before_at = differing("caption")
    recaptioned = change("re-captioned", now, now_at)
    earlier = before.index.take(before_at[:_EXAMPLES], ["caption"])
    for example, position in zip(recaptioned.examples, before_at.tolist(), strict=False):
        example["before"] = earlier[position]["caption"]
    return [
        change("added", now, np.delete(new["position"], in_new)),
        change("removed", before, np.delete(old["position"], in_old)),
        recaptioned,
        change("re-encoded", now, new["position"][in_new] if new_text_encoder else differing("media_fingerprint")[0]),
        change("moved to the other split", now, differing("train")[0]),
    ]


def changed_settings(before: Manifest, now: Manifest) -> list[tuple[str, object, object]]:
    """Name, old value and new value. The settings that hold paths are left out."""

    def flat(manifest: Manifest) -> dict[str, object]:
        found = {f"{role}_encoder": model["fingerprint"][:8] for role, model in manifest.models.items()}
        for name in _SETTINGS:
            value = manifest.recipe.get(name, {})
            found |= {f"{name}.{key}": value[key] for key in value} if isinstance(value, dict) else {name: value}
        return found

    old, new = flat(before), flat(now)
    return [(name, old.get(name), new.get(name)) for name in new | old if old.get(name) != new.get(name)]


def duplicates(rows: Rows) -> Duplicates:
    has_media = rows.hashes["media_digest"] != hash("")
    digests, train, positions = (rows.hashes[name][has_media] for name in ("media_digest", "train", "position"))
    _, firsts, file_of, counts = np.unique(digests, return_index=True, return_inverse=True, return_counts=True)
    in_train = np.bincount(file_of[train], minlength=len(counts))
    repeated, in_both = np.flatnonzero(counts > 1), (in_train > 0) & (in_train < counts)
    shown = repeated[np.lexsort((firsts[repeated], -counts[repeated], ~in_both[repeated]))[:_EXAMPLES]]
    groups = [[*positions[(file_of == file) & train][:3], *positions[(file_of == file) & ~train][:3]] for file in shown]
    found = rows.index.take((position for group in groups for position in group), ["key", "split", "media"])
    examples = [(int(counts[file]), [found[at] for at in group]) for file, group in zip(shown, groups, strict=True)]
    return Duplicates(
        len(repeated), int(counts[repeated].sum()), int(in_both.sum()), int(counts[in_both].sum()), examples
    )
