"""The result store: find the results in old parts that are still good, make the rest, write the shard's new part."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from mm_assets.engine.lookup import Cached, Places, ResultIndex, find_results, own_parts, part_path, stamps
from mm_assets.engine.parts import DamagedPart, Directory, Entry, Part, PartWriter, Slot, fault_in
from mm_assets.engine.recovery import RecoveredPart
from mm_assets.engine.rows import Row
from mm_assets.engine.shard import Outcome, ShardRun
from mm_assets.errors import BadSample, BuildError, Interrupted
from mm_assets.fingerprints import fingerprint
from mm_assets.storage import StoredFile, confirmed, sha256_of

T = TypeVar("T")

_SAVE_SECONDS = 10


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
    stage: Cached,
    wanted: Mapping[str, T],
    make: Callable[[dict[str, T]], Iterator[Entry]],
    spare: Iterable[str] = (),
    anew: Container[str] = (),
) -> Results:
    """Give the shard a part with a result for each of `wanted`. `make` is called only for those that no part has.

    The `spare` results are not needed now. Those that some part has are kept, and the others are not made.
    Those in `anew` are made even if a part has them.
    """
    storage, stamp = run.storage, stamps(run.recipe, stage.conditions())
    own, index = own_parts(storage, run.stage, run.shard.name, run.previous), run.plan.caches.get(run.stage)
    sought = () if run.force else (name for name in (*wanted, *spare) if name not in anew)
    places = Places(storage, stage)
    load_index = functools.cache(lambda: ResultIndex.load(storage, index))
    # A fault that may pass is not stored, so an older part's lasting fault of the same input would take its place.
    faults_in = part_path(run.previous) if run.previous and run.previous.passing else None
    found = find_results(places, run.plan, sought, own, load_index, run.plan.retry, faults_in=faults_in)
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

        try:
            add_new([name for name in wanted if name not in reusable])
        except Interrupted:
            if writer.directory:
                writer.finish()
            raise
        may_stay = [path for path in own if path.startswith("work/") or stage.afterwards != "work"]
        if not writer.directory and (kept := _unchanged_part(run, may_stay, found)):
            return Results(kept, found[kept.path], made, passing)
        tried: set[str] = set()
        with run.timing("write"):
            while found:
                tried.update(found)
                damaged = [name for where in found for name in _copy(places, where, found[where], writer)]
                found = find_results(places, run.plan, damaged, own, load_index, run.plan.retry, tried)
        add_new([name for name in wanted if name in reusable and name not in writer.directory])
        with run.timing("write"):
            return Results(writer.finish(), writer.directory, made, passing)


def saved_meanwhile(run: ShardRun, stage: Cached, entries: Iterator[Entry]) -> Iterator[Entry]:
    """For small results that cost much and do not depend on their batch. A kill loses only the last few seconds'."""
    stamp, unsaved, since = stamps(run.recipe, stage.conditions()), list[Entry](), time.monotonic()

    def save() -> None:
        with PartWriter(run.storage, f"{run.new_stem()}.arrow") as writer:
            for entry in unsaved:
                writer.add(replace(entry, meta=entry.meta | {"conditions": stamp(entry.meta)}))
            writer.finish()
        unsaved.clear()

    try:
        for entry in entries:
            unsaved += [] if "reason" in entry.meta else [entry]
            if unsaved and time.monotonic() - since >= _SAVE_SECONDS:
                save()
                since = time.monotonic()
            yield entry
    except (KeyboardInterrupt, BuildError):
        if unsaved:
            save()
        raise


def _unchanged_part(run: ShardRun, own: Sequence[str], found: dict[str, Directory]) -> StoredFile | None:
    """The shard's own part that holds just what was `found`, if there is one and it is whole."""
    if len(found) != 1 or (path := next(iter(found))) not in own:
        return None
    with suppress(DamagedPart), Part(run.storage, path) as part:
        if len(part.fingerprints()) != len(found[path]):
            return None
        if run.previous and path == part_path(run.previous):
            return confirmed(run.storage, run.previous.files["part"]) if run.has_its_tar() else None
        # No receipt vouches for it, but each entry has its own digest.
        for slot in (slot for slots in found[path].values() for slot in slots):
            part.read(slot)
        if stat := run.storage.stat(path):
            return StoredFile(path, stat.size, sha256_of(run.storage, path), stat.stamp)
    return None


def _copy(places: Places, where: str, directory: Directory, writer: PartWriter) -> list[str]:
    """Copy results from an old part or a published tar; returns those that turned out to be damaged."""

    def copied(part: Part | RecoveredPart, name: str, slots: list[Slot]) -> bool:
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
        part = places.open(where)
    except DamagedPart:
        return list(directory)
    with part:
        in_file_order = sorted(directory.items(), key=lambda item: item[1][0].position)
        return [name for name, slots in in_file_order if not copied(part, name, slots)]
