"""The report's section on changes: counts and examples, from a bounded amount of reading."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mm_assets.report.contrast import contrasted
from mm_assets.report.differences import ComparedRow, Comparison, Flags
from mm_assets.report.hashes import Positions
from mm_assets.report.row_changes import Version

READS = ((2000, 32 * 1024), (64, 1024**2))
"""So many rows are read, and so many bytes from the end of each. The second try is for long JSON and large arrays."""
_EXAMPLES = 5


@dataclass(frozen=True)
class Example:
    name: str
    old: str
    new: str
    part: str = ""


@dataclass(frozen=True)
class Group:
    title: str
    count: int
    examples: list[Example]


@dataclass(frozen=True)
class Changes:
    totals: dict[str, int]
    groups: list[Group]
    unread: int
    """Rows in rewritten tars whose samples may hold changes that are not counted."""
    remark: str


def changes(comparison: Comparison) -> Changes:
    counts, shown = Counter[str](), defaultdict[str, list[int]](list)
    order = np.argsort(comparison.patterns, kind="stable")
    ends = np.cumsum(np.bincount(comparison.patterns, minlength=len(comparison.foreseen)))
    for foreseen, numbers in zip(comparison.foreseen, np.split(order, ends[:-1]), strict=True):
        for change in foreseen if len(numbers) else ():
            counts[change.kind] += len(numbers)
            shown[change.kind] = sorted([*shown[change.kind], *numbers[:_EXAMPLES].tolist()])[:_EXAMPLES]

    doubtful = comparison.rewritten & ~comparison.told_by_index(READS[0][1])
    rows = _read(comparison, doubtful, {number for numbers in shown.values() for number in numbers})
    changed = comparison.explained.copy()
    for number, row in sorted(rows.items()):
        changed[number], doubtful[number] = bool(row.changes), doubtful[number] and not row.complete
        foreseen_kinds = {change.kind for change in comparison.foreseen[comparison.patterns[number]]}
        for kind in dict.fromkeys(change.kind for change in row.changes if change.kind not in foreseen_kinds):
            counts[kind] += 1
            shown[kind].append(number)

    moved = np.flatnonzero(comparison.moved & ~changed)
    groups = [
        _settings(comparison),
        *_added_and_removed(comparison),
        *(_of_kind(kind, counts[kind], [rows[n] for n in shown[kind][:_EXAMPLES]]) for kind in sorted(counts)),
        Group("Only moved", len(moved), [Example(*move) for move in comparison.moves(moved[:_EXAMPLES])]),
        *_rejects(comparison),
    ]
    totals = {
        "Added": len(comparison.added),
        "Removed": len(comparison.removed),
        "Changed": int(changed.sum()),
        "Only moved to another shard": len(moved),
    }
    groups = [group for group in groups if group.count]
    return Changes(totals, groups, int(doubtful.sum()), _remark(comparison, bool(groups)))


def _read(comparison: Comparison, doubtful: Flags, examples: set[int]) -> dict[int, ComparedRow]:
    """The examples, then the rows of which the index shows no change, then the others."""
    first = (np.flatnonzero(doubtful & side)[: READS[0][0]] for side in (~comparison.explained, comparison.explained))
    waiting = list(dict.fromkeys([*sorted(examples), *np.concatenate(list(first)).tolist()]))
    rows: dict[int, ComparedRow] = {}
    for count, most in READS:
        some = waiting[: count if rows else max(count, len(examples))]
        rows |= zip(some, comparison.rows(np.array(some, np.int64), most), strict=True)
        waiting = [number for number in some if not rows[number].complete]
    return rows


def _remark(comparison: Comparison, found: bool) -> str:
    shards = ", ".join(f"{len(names):,} {how}" for how, names in comparison.shards.items() if names)
    if shards:
        return f"Shards: {shards}."
    if found:
        return "The shards are the same."
    return "Nothing that is stored differs. The values of a column with `store: false` are not compared."


def _settings(comparison: Comparison) -> Group:
    def example(name: str, *values: object) -> Example:
        old, new = (json.dumps(value, ensure_ascii=False) for value in values)
        if not name.startswith("captions.") and any(mark in old + new for mark in "/\\"):
            return Example(name, "", "changed; the report leaves out paths")
        return Example(name, *contrasted(old, new))

    return Group("Settings", len(comparison.settings), [example(*setting) for setting in comparison.settings])


def _added_and_removed(comparison: Comparison) -> Iterator[Group]:
    def group(title: str, version: Version, positions: Positions, form: str = "{caption}") -> Group:
        rows = version.index.rows(positions[:_EXAMPLES], ["key", "caption"])
        return Group(title, len(positions), [Example(row["key"], "", form.format_map(row)) for row in rows])

    yield group("Added", comparison.new, comparison.added[~comparison.came_back])
    yield group("Added, and set aside before", comparison.new, comparison.added[comparison.came_back])
    yield group("Removed", comparison.old, comparison.removed[~comparison.set_aside])
    # A row may have been excluded for what its caption says.
    yield group("Removed, and set aside now", comparison.old, comparison.removed[comparison.set_aside], "")


def _of_kind(kind: str, count: int, rows: list[ComparedRow]) -> Group:
    examples = []
    for row in rows:
        change = next(change for change in row.changes if change.kind == kind)
        part = change.name if change.name and change.kind == change.what else ""
        examples.append(Example(row.key, *contrasted(change.old, change.new), part))
    return Group(f"Changed: {kind}", count, examples)


def _rejects(comparison: Comparison) -> Iterator[Group]:
    def texts(version: Version, positions: Positions, form: str = "{reason}: {detail}") -> list[tuple[str, str]]:
        rows = version.rejects.rows(positions[:_EXAMPLES], ["key", "row", "reason", "detail"])
        return [(row["key"], form.format_map(row)) for row in rows]

    def pairs(title: str, positions: tuple[Positions, Positions], *form: str) -> Group:
        sides = zip(texts(old, positions[0], *form), texts(new, positions[1], *form), strict=True)
        return Group(title, len(positions[0]), [Example(key, before, now) for (key, before), (_, now) in sides])

    old, new, rejects = comparison.old, comparison.new, comparison.rejects
    yield Group("New rejects", len(rejects.added), [Example(key, "", why) for key, why in texts(new, rejects.added)])
    gone = [Example(key, why, "") for key, why in texts(old, rejects.removed)]
    yield Group("Former rejects", len(rejects.removed), gone)
    yield pairs("Rejects with another reason", rejects.changed)
    yield pairs("Rejects at another row of the source", rejects.renumbered, "row {row:,}")
