"""A row's key, and the hash that decides its split."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from mm_assets.fingerprints import fingerprint, hash64
from mm_assets.sources.rows import SourceRow
from mm_assets.urls import public_url

Hashes = npt.NDArray[np.uint64]


@dataclass(slots=True)
class Naming:
    key: str
    """Empty for a faulty row that has nothing to be named by."""
    group: str
    """Rows of one group are in one split."""


def media_name(typed: str, sha256: str) -> str:
    """What may be published of a media cell: its path or URL or, for bytes, their digest."""
    return public_url(typed) if typed else sha256[:32]


def media_names(row: SourceRow) -> list[str]:
    return [
        media_name("", hashlib.sha256(cell).hexdigest()) if isinstance(cell, bytes) else media_name(cell, "")
        for cell in row.media
    ]


def naming(row: SourceRow, media: Sequence[str], groups_by_media: bool = False) -> Naming:
    """`media` are the row's `media_names`. A default key that turns out to repeat becomes a `repeated_key`."""
    file = media[0] if media else ""
    group = file if groups_by_media else row.group
    if row.key is not None:
        key = public_url(row.key)
    elif row.conversation is not None:
        key = fingerprint(media, row.conversation)
        return Naming(key, group or file or key)
    elif row.fault and row.fault.reason == "bad_conversation":
        # It has no turns to be named by, and its picture may be another row's too.
        key = ""
    else:
        key = row.name or file
    return Naming(key, group or key)


def group_links(row: SourceRow, media: Sequence[str]) -> list[int]:
    """For `group: media`, in pairs: the hashes of a conversation's first file and of each of its others."""
    return [hash64(name) for other in media[1:] for name in (media[0], other)] if row.conversation else []


def linked(groups: Hashes, links: Sequence[int]) -> Hashes:
    """Groups that `group_links` join, directly or through others, all get the least of their hashes."""
    parents: dict[int, int] = {}

    def root(group: int) -> int:
        while (parent := parents.setdefault(group, group)) != group:
            parents[group] = group = parents[parent]
        return group

    for pair in zip(links[::2], links[1::2], strict=True):
        low, high = sorted(map(root, pair))
        parents[high] = low
    return np.fromiter((root(g) if g in parents else g for g in map(int, groups)), np.uint64) if parents else groups


def repeated_key(key: str, texts: Sequence[str], span: Sequence[float | None] | None, hints: Sequence[str]) -> str:
    return f"{key}#{fingerprint(texts, span, hints)[:12]}"


def validation_ranks(groups: Hashes) -> npt.NDArray[np.float64]:
    """From each row's `hash64(group)`, a number in [0, 1). The row is in `val` if it is below the recipe's share."""
    # Rows are ordered by a hash's high bits, so the split is taken from the low ones.
    return (groups & np.uint64(0xFFFFFFFF)) / 2**32
