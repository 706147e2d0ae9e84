"""The result store: find the results in old parts that are still good, make the rest, write the shard's new part."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from mm_assets.engine.documents import across
from mm_assets.engine.parts import DamagedPart, Directory, Entry, Part, PartWriter, Slot, fault_in
from mm_assets.engine.plan import CacheIndex, read_array
from mm_assets.engine.receipts import Receipt, folder_of, read_receipt
from mm_assets.engine.rows import Row
from mm_assets.engine.shard import Outcome, ShardRun
from mm_assets.errors import BadSample
from mm_assets.fingerprints import fingerprint
from mm_assets.recipe import Recipe
from mm_assets.recipe.model import LIMIT_KEYS
from mm_assets.storage import Storage, StoredFile, confirmed, sha256_of

T = TypeVar("T")

Conditions = Callable[[dict[str, Any]], object]
"""From a result's meta, the settings that shape that kind of result: `frames` does not shape a still picture.

They are JSON data, and hashable.
"""

_LOCATION = np.dtype([("prefix", "<u8"), ("part", "<u4")])


def _prefixes(fingerprints: Iterable[str]) -> npt.NDArray[np.uint64]:
    return np.frombuffer(bytes.fromhex("".join(text[:16] for text in fingerprints)), ">u8").astype(np.uint64)


@dataclass(frozen=True)
class ResultIndex:
    """A stage's old parts, by the fingerprints that they hold.

    It is made with the plan and not updated while the plan stands. A resumed build so reuses just what an
    undisturbed one would, forms the same batches, and writes the same bytes.
    """

    parts: list[str]
    table: npt.NDArray[np.void]

    @classmethod
    def survey(cls, storage: Storage, stage: str) -> ResultIndex:
        def paths_of(shard: str) -> list[tuple[bool, str]]:
            receipt = read_receipt(storage, stage, shard)
            return [(path != part_path(receipt), path) for path in own_parts(storage, stage, shard, receipt)]

        def table_of(numbered: tuple[int, str]) -> npt.NDArray[np.void]:
            try:
                with Part(storage, numbered[1]) as part:
                    prefixes = _prefixes(part.fingerprints())
            except (DamagedPart, ValueError):
                prefixes = _prefixes([])
            table = np.empty(len(prefixes), _LOCATION)
            table["prefix"], table["part"] = prefixes, numbered[0]
            return table

        # Parts that a receipt names come first: after a forced run they are the newer.
        found = across(storage, paths_of, storage.names(f"work/{stage}"))
        parts = [path for _, path in sorted(pair for pairs in found for pair in pairs)]
        table = np.concatenate([np.empty(0, _LOCATION), *across(storage, table_of, enumerate(parts))])
        return cls(parts, table[np.argsort(table["prefix"], kind="stable")])

    @classmethod
    def load(cls, storage: Storage, index: CacheIndex | None) -> ResultIndex:
        if index is None or index.file is None or not confirmed(storage, index.file):
            return cls([], np.empty(0, _LOCATION))
        return cls(index.parts, read_array(storage, index.file))

    def of(self, fingerprints: Sequence[str]) -> dict[str, list[str]]:
        """The parts that may hold some of `fingerprints`, in order of preference, each with those."""
        wanted, prefixes = _prefixes(fingerprints), self.table["prefix"]
        firsts, ends = np.searchsorted(prefixes, wanted, "left"), np.searchsorted(prefixes, wanted, "right")
        by_part: dict[int, list[str]] = defaultdict(list)
        for name, first, end in zip(fingerprints, firsts.tolist(), ends.tolist(), strict=True):
            # A caption that every shard shares is in a part of each; a few are enough.
            for number in self.table["part"][first : min(end, first + 8)].tolist():
                by_part[number].append(name)
        return {self.parts[number]: by_part[number] for number in sorted(by_part)}


def part_path(receipt: Receipt | None) -> str | None:
    return receipt.files["part"].path if receipt and "part" in receipt.files else None


def own_parts(storage: Storage, stage: str, shard: str, receipt: Receipt | None) -> list[str]:
    """The shard's parts, the receipt's first. One whose receipt was lost, or never written, is as good as ever."""
    folder = folder_of(stage, shard)
    paths = [f"{folder}/{name}" for name in storage.names(folder) if name.endswith(".arrow")]
    return sorted(paths, key=lambda path: path != part_path(receipt))


def stamps(recipe: Recipe, conditions: Conditions) -> Callable[[dict[str, Any]], str]:
    """Gives the stamp under which a result is stored. It is reused only while today's recipe gives the same."""
    limits = recipe.limits.listed(*LIMIT_KEYS)
    stamp = functools.cache(lambda shaping, refused: fingerprint(shaping, limits if refused else None))
    return lambda meta: stamp(conditions(meta), "reason" in meta)


def within_pixel_limit(recipe: Recipe) -> Conditions:
    """For a result whose meta has the `source` size of what was decoded for it, if anything was."""
    return lambda meta: "source" not in meta or meta["source"][0] * meta["source"][1] <= recipe.limits.pixels


def find_results(
    storage: Storage,
    wanted: Iterable[str],
    own: Sequence[str],
    index: Callable[[], ResultIndex],
    stamp: Callable[[dict[str, Any]], str],
) -> dict[str, Directory]:
    """The wanted results that are still good, by the part that holds them. The shard's `own` are tried first."""
    missing = dict.fromkeys(wanted)
    found: dict[str, Directory] = {}

    def search(path: str, names: list[str]) -> None:
        if names := [name for name in names if name in missing]:
            try:
                with Part(storage, path) as part:
                    held = {name: part.slots(name) for name in names}
            except DamagedPart:
                return
            for name, slots in held.items():
                if slots and all(slot.meta.get("conditions") == stamp(slot.meta) for slot in slots):
                    found.setdefault(path, {})[name] = slots
                    del missing[name]

    for path in own:
        search(path, list(missing))
    if missing:
        for path, names in index().of(list(missing)).items():
            search(path, names)
    return found


@dataclass(frozen=True)
class Results:
    """A shard's part, brought up to date."""

    file: StoredFile
    directory: Directory
    made: set[str]
    passing: dict[str, BadSample]
    """Faults that may pass, which a part does not remember."""

    def fault(self, name: str) -> BadSample | None:
        return self.passing.get(name) or fault_in(self.directory[name])

    def outcome(self, rows: Sequence[Row], inputs: Callable[[Row], list[str]]) -> Outcome:
        needs = {row.key: inputs(row) for row in rows}
        faults = {key: next(filter(None, map(self.fault, names)), None) for key, names in needs.items()}
        good = sorted({name for names in needs.values() for name in names if not self.fault(name)})
        content = [(name, [(slot.meta, slot.sha256) for slot in self.directory[name]]) for name in good]
        encoded = len(self.made.intersection(good))
        rejects = {key: fault for key, fault in faults.items() if fault}
        return Outcome(fingerprint(content), {"part": self.file}, len(rows), len(good) - encoded, encoded, rejects)


def update_part(
    run: ShardRun,
    conditions: Conditions,
    wanted: Mapping[str, T],
    make: Callable[[dict[str, T]], Iterator[Entry]],
    spare: Iterable[str] = (),
) -> Results:
    """Give the shard a part with a result for each of `wanted`. `make` is called only for those that no part has.

    The `spare` results are not needed now. Those that some part has are kept, and the others are not made.
    """
    storage, stamp = run.storage, stamps(run.recipe, conditions)
    own, index = own_parts(storage, run.stage, run.shard.name, run.previous), run.plan.caches.get(run.stage)
    sought = () if run.force else (*wanted, *spare)
    found = find_results(storage, sought, own, lambda: ResultIndex.load(storage, index), stamp)
    reusable = {name for directory in found.values() for name in directory if name in wanted}
    made: set[str] = set()
    passing: dict[str, BadSample] = {}

    with PartWriter(storage, f"{run.new_stem()}.arrow") as writer:

        def add_new(names: list[str]) -> None:
            for entry in make({name: wanted[name] for name in names}) if names else ():
                made.add(entry.fingerprint)
                if entry.meta.get("lasting") is False:
                    passing[entry.fingerprint] = BadSample(entry.meta["reason"], entry.meta["detail"], lasting=False)
                    # Pieces made before the fault are no whole result: the entry spoils them for reuse.
                    if entry.piece:
                        writer.add(entry)
                    continue
                with run.timing("write"):
                    meta = entry.meta | {"conditions": stamp(entry.meta)}
                    writer.add(Entry(entry.fingerprint, meta, entry.data, entry.piece, entry.sha256))
                run.advance((len(made) + len(reusable)) / len(wanted))

        add_new([name for name in wanted if name not in reusable])
        if not writer.directory and (kept := _unchanged_part(run, own, found)):
            return Results(kept, found[kept.path], made, passing)
        with run.timing("write"):
            damaged = [name for path, directory in found.items() for name in _copy(storage, path, directory, writer)]
        add_new([name for name in damaged if name in wanted])
        with run.timing("write"):
            return Results(writer.finish(), writer.directory, made, passing)


def _unchanged_part(run: ShardRun, own: Sequence[str], found: dict[str, Directory]) -> StoredFile | None:
    """The shard's own part that holds just what was `found`, if there is one and it is whole."""
    if len(found) != 1 or (path := next(iter(found))) not in own:
        return None
    with suppress(DamagedPart), Part(run.storage, path) as part:
        if len(part.fingerprints()) != len(found[path]):
            return None
        if run.previous and path == part_path(run.previous):
            return confirmed(run.storage, run.previous.files["part"])
        # No receipt vouches for it, but each entry has its own digest.
        for slot in (slot for slots in found[path].values() for slot in slots):
            part.read(slot)
        if stat := run.storage.stat(path):
            return StoredFile(path, stat.size, sha256_of(run.storage, path), stat.stamp)
    return None


def _copy(storage: Storage, path: str, directory: Directory, writer: PartWriter) -> list[str]:
    """Copy results from an old part; returns those that turned out to be damaged."""

    def copied(part: Part, name: str, slots: list[Slot]) -> bool:
        try:
            # All pieces are checked before any is written, and a long video's are too large to hold together.
            for slot in slots[1:]:
                part.read(slot)
            for slot in slots:
                writer.add(Entry(name, slot.meta, part.read(slot), slot.piece, slot.sha256))
        except DamagedPart:
            return False
        return True

    try:
        part = Part(storage, path)
    except DamagedPart:
        return list(directory)
    with part:
        in_file_order = sorted(directory.items(), key=lambda item: item[1][0].batch)
        return [name for name, slots in in_file_order if not copied(part, name, slots)]
