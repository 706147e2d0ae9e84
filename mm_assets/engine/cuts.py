"""Rows that a stage cuts into clips. From there on each clip is a row of its own, with its own fate."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from mm_assets.engine.documents import read_table
from mm_assets.engine.receipts import Receipt
from mm_assets.engine.rows import Row, clip_key
from mm_assets.storage import Storage

CLIPS = "clips"
"""The role of the cutting stage's table, which has the columns of `shards.columns.CLIPS`."""
DAMAGED = "damaged_stretches"
"""A fact of the cutting stage: how many of the clips that it left out are `unreadable`, in rows that go on."""

Record = dict[str, Any]


def read_clips(storage: Storage, receipt: Receipt) -> Iterator[Record]:
    """One with a `reason` was left out by the cutting stage itself."""
    return read_table(storage, receipt.files[CLIPS])


def as_rows(rows: Iterable[Row], clips: Iterable[Record]) -> list[Row]:
    by_key = {row.key: row for row in rows}

    def as_row(clip: Record) -> Row:
        row = by_key[clip["key"]]
        span = row.span if clip["start"] is None else (clip["start"], clip["end"])
        return replace(row, key=clip_key(row.key, clip["clip"]), clip=clip["clip"], span=span)

    return [as_row(clip) for clip in clips if not clip["reason"]]


def fates(clips: Iterable[Record], rejects: Mapping[str, Mapping[str, str]]) -> tuple[list[Record], list[Record]]:
    """The clips that were left out, and the rows that later stages left no clip of. `rejects` are by a clip's key."""
    left_out: list[Record] = []
    lost: dict[str, list[Record]] = defaultdict(list)
    packed: set[str] = set()
    for clip in clips:
        if clip["reason"]:
            left_out.append(clip)
        elif reject := rejects.get(clip_key(clip["key"], clip["clip"])):
            left_out.append(clip | {"reason": reject["reason"], "detail": reject["detail"]})
            lost[clip["key"]].append(left_out[-1])
        else:
            packed.add(clip["key"])
    return left_out, [row_reject(its) for key, its in lost.items() if key not in packed]


def row_reject(clips: list[Record]) -> Record:
    """A row with no clip left has the reason that most of its clips have."""
    ((reason, _),) = Counter(clip["reason"] for clip in clips).most_common(1)
    clip = next(clip for clip in clips if clip["reason"] == reason)
    which = f"None of its clips is left. Clip {clip['clip']}: " if len(clips) > 1 else ""
    return {"key": clip["key"], "reason": reason, "detail": which + clip["detail"]}
