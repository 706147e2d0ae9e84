"""Finding results that were made before: in `work/`, in the kept versions, and in the outputs that `reuse` names."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
import numpy.typing as npt

from mm_assets.engine.catalog import Listing, read_listing
from mm_assets.engine.documents import across
from mm_assets.engine.parts import DamagedPart, Directory, Part, Slot
from mm_assets.engine.plan import CacheIndex, Plan, read_array
from mm_assets.engine.receipts import Receipt, folder_of, read_receipt
from mm_assets.engine.recovery import PublishedSample, Recovered, RecoveredPart
from mm_assets.engine.versions import KeptFiles, kept_manifests
from mm_assets.fingerprints import fingerprint
from mm_assets.recipe import Recipe
from mm_assets.recipe.model import LIMIT_KEYS
from mm_assets.storage import Storage, open_storage

Conditions = Callable[[dict[str, Any]], object]
"""From a result's meta, the settings that shape that kind of result: `frames` does not shape a still picture.

They are JSON data, and hashable.
"""

Afterwards = Literal["catalog", "work", "let go"]

ONCE = "once"
"""A result with this key in its meta serves the build that made it, and no other."""

_LOCATION = np.dtype([("prefix", "<u8"), ("part", "<u4")])


class Cached(Protocol):
    """What a lookup asks of a stage. `CachedStage` describes the members."""

    name: str
    recipe: Recipe
    recovers: bool
    afterwards: Afterwards

    def conditions(self) -> Conditions: ...
    def accepts(self, slot: Slot, is_foreign: bool, plan: Plan) -> bool: ...
    def recover(self, sample: PublishedSample) -> Iterable[Recovered]: ...


def stamps(recipe: Recipe, conditions: Conditions) -> Callable[[dict[str, Any]], str]:
    """Gives the stamp under which a result is stored. It is reused only while today's recipe gives the same."""
    limits = recipe.limits.listed(*LIMIT_KEYS)
    stamp = functools.cache(lambda shaping, refused: fingerprint(shaping, limits if refused else None))
    return lambda meta: stamp(conditions(meta), "reason" in meta)


def within_pixel_limit(recipe: Recipe) -> Conditions:
    """For a result whose meta has the `source` size of what was decoded for it, if anything was."""
    return lambda meta: "source" not in meta or meta["source"][0] * meta["source"][1] <= recipe.limits.pixels


def place(root: str, path: str) -> str:
    """How an index names a part: by its path, after the root of its output if that is not the build's own."""
    return f"{root}|{path}" if root else path


class Places:
    """Opens what an index names, for one job."""

    def __init__(self, storage: Storage, stage: Cached) -> None:
        self.stage = stage
        self._storage = functools.cache(lambda root: open_storage(root) if root else storage)
        self._kept = functools.cache(lambda root: KeptFiles(self._storage(root)))

    def open(self, where: str) -> Part | RecoveredPart:
        root, _, path = where.rpartition("|")
        if path.endswith(".tar"):
            return RecoveredPart(self._storage(root), path, self.stage.recover)
        return Part(self._storage(root), path, self._kept(root))


def part_path(receipt: Receipt | None) -> str | None:
    return receipt.files["part"].path if receipt and "part" in receipt.files else None


def own_parts(storage: Storage, stage: str, shard: str, receipt: Receipt | None) -> list[str]:
    """The shard's parts, the receipt's first. One whose receipt was lost, or never written, is as good as ever."""
    folder = folder_of(stage, shard)
    paths = [f"{folder}/{name}" for name in storage.names(folder) if name.endswith(".arrow")]
    return list(dict.fromkeys(filter(None, (part_path(receipt), *paths))))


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
    def survey(cls, storage: Storage, stage: Cached, is_first: bool) -> ResultIndex:
        """The parts come in order of preference: the build's own output first, and in each output the newest."""
        found: dict[str, npt.NDArray[np.uint64]] = {}
        for root in ("", *stage.recipe.reused_outputs):
            found |= _survey(open_storage(root) if root else storage, root, stage, is_first)
        return cls.of_prefixes({where: prefixes for where, prefixes in found.items() if len(prefixes)})

    @classmethod
    def of_parts(cls, storage: Storage, paths: Sequence[str]) -> ResultIndex:
        found = across(storage, lambda path: _held(lambda: Part(storage, path)), paths)
        return cls.of_prefixes({path: held for path, held in zip(paths, found, strict=True) if held is not None})

    @classmethod
    def of_prefixes(cls, found: dict[str, npt.NDArray[np.uint64]]) -> ResultIndex:
        table = np.empty(sum(map(len, found.values())), _LOCATION)
        table["prefix"] = np.concatenate([_prefixes([]), *found.values()])
        table["part"] = np.repeat(np.arange(len(found)), [len(prefixes) for prefixes in found.values()])
        return cls(list(found), table[np.argsort(table["prefix"], kind="stable")])

    @classmethod
    def load(cls, storage: Storage, index: CacheIndex | None) -> ResultIndex:
        return cls(index.parts, read_array(storage, index.file)) if index and index.file else cls.of_prefixes({})

    @functools.cached_property
    def _sorted(self) -> npt.NDArray[np.uint64]:
        return np.ascontiguousarray(self.table["prefix"])

    def first(self, name: str) -> str | None:
        """The part that is preferred for one result."""
        prefix = np.uint64(int(name[:16], 16))
        at = int(np.searchsorted(self._sorted, prefix))
        return self.parts[self.table["part"][at]] if at < len(self.table) and self._sorted[at] == prefix else None

    def of(self, fingerprints: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
        """The parts that may hold some of `fingerprints`, in order of preference, each with those."""
        wanted = _prefixes(fingerprints)
        firsts, ends = np.searchsorted(self._sorted, wanted, "left"), np.searchsorted(self._sorted, wanted, "right")
        # A caption that every shard shares is in a part of each, so there can be a million pairs.
        names = np.repeat(np.arange(len(wanted)), ends - firsts)
        parts = self.table["part"][np.arange(len(names)) + (ends - np.cumsum(ends - firsts))[names]]
        order = np.argsort(parts, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(parts[order])) + 1) if len(order) else ():
            yield self.parts[parts[group[0]]], [fingerprints[number] for number in names[group].tolist()]


def _held(opened: Callable[[], Part | RecoveredPart]) -> npt.NDArray[np.uint64] | None:
    with suppress(DamagedPart, ValueError), opened() as part:
        return _prefixes(part.fingerprints())
    return None


def _survey(storage: Storage, root: str, stage: Cached, is_first: bool) -> dict[str, npt.NDArray[np.uint64]]:
    def in_work(shard: str) -> list[tuple[bool, str]]:
        receipt = read_receipt(storage, stage.name, shard)
        return [(path != part_path(receipt), path) for path in own_parts(storage, stage.name, shard, receipt)]

    def look_at(paths: Iterable[str]) -> None:
        new = [path for path in dict.fromkeys(paths) if path not in held]
        found = across(storage, lambda path: _held(lambda: places.open(path)), new)
        held.update(zip(new, found, strict=True))

    places = Places(storage, stage)
    held: dict[str, npt.NDArray[np.uint64] | None] = {}
    # Parts that a receipt names come first: after a forced run they are the newer.
    pairs = across(storage, in_work, storage.names(f"work/{stage.name}"))
    look_at(path for _, path in sorted(pair for found in pairs for pair in found))
    unlisted: dict[str, str] = {}
    listed: set[str] = set()
    for number, manifest in kept_manifests(storage):
        listing = read_listing(storage, manifest.fingerprint) or Listing()
        parts = [(shard.tar, shard.parts.get(stage.name)) for shard in listing.shards.values()]
        look_at([*(path for _, path in parts if path), *(listing.originals if is_first else ())])
        listed.update(tar for tar, path in parts if not path or held[path] is not None)
        unlisted = {shard.sha256: f"versions/{number}/{shard.name}" for shard in manifest.shards} | unlisted
    look_at(path for tar, path in unlisted.items() if stage.recovers and tar not in listed)
    return {place(root, path): prefixes for path, prefixes in held.items() if prefixes is not None}


def is_fault(slot: Slot) -> bool:
    return "reason" in slot.meta or slot.meta.get("dropped", [""])[0] == "non_finite"


def find_results(
    places: Places,
    plan: Plan,
    wanted: Iterable[str],
    own: Sequence[str],
    index: Callable[[], ResultIndex],
    retry: bool = False,
    tried: Container[str] = (),
    faults_in: str | None = None,
) -> dict[str, Directory]:
    """The wanted results that are still good, by the part that holds them. The shard's `own` are tried first.

    With `retry`, a fault is not good. Nor is one that another output met, on another machine perhaps. The parts that
    were `tried` are passed over. With `faults_in`, only the faults of that part are good.
    """
    stage = places.stage
    missing, stamp = dict.fromkeys(wanted), stamps(stage.recipe, stage.conditions())
    found: dict[str, Directory] = {}

    def is_good(slot: Slot, where: str) -> bool:
        is_foreign = "|" in where
        if ONCE in slot.meta or (is_fault(slot) and (retry or is_foreign or faults_in not in (None, where))):
            return False
        return slot.meta.get("conditions") == stamp(slot.meta) and stage.accepts(slot, is_foreign, plan)

    def search(where: str, names: list[str]) -> None:
        if where not in tried and (names := [name for name in names if name in missing]):
            with suppress(DamagedPart), places.open(where) as part:
                for name in names:
                    slots = part.slots(name)
                    if slots and all(is_good(slot, where) and not part.is_lost(slot) for slot in slots):
                        found.setdefault(where, {})[name] = slots
                        missing.pop(name, None)

    for path in own:
        search(path, list(missing))
    for where, names in index().of(list(missing)) if missing else ():
        search(where, names)
        if not missing:
            break
    return found
