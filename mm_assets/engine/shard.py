"""What a stage is given for one shard, and what it gives back."""

from __future__ import annotations

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from mm_assets.engine.documents import new_stem
from mm_assets.engine.originals import Originals
from mm_assets.engine.parts import Part
from mm_assets.engine.plan import Plan, PlannedShard
from mm_assets.engine.receipts import Receipt, folder_of
from mm_assets.engine.rows import MediaRef, Row, source_fingerprint
from mm_assets.errors import BadSample
from mm_assets.media.pool import Stream, shared_pool
from mm_assets.recipe import Recipe
from mm_assets.sources.locator import Locator
from mm_assets.storage import Storage, StoredFile

J = TypeVar("J")
T = TypeVar("T")


@dataclass(frozen=True)
class Outcome:
    digest: str
    """Of all that later stages can see of the result. While it stays the same, they do not run again."""
    files: dict[str, StoredFile]
    rows: int
    reused: int = 0
    encoded: int = 0
    rejects: dict[str, BadSample] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    provisional: bool = False
    """Its inputs were not those that the plan saw, so another plan has it run again."""


@dataclass
class ShardRun:
    """One stage at work on one shard."""

    recipe: Recipe
    storage: Storage
    plan: Plan
    stage: str
    shard: PlannedShard
    inputs: dict[str, Receipt]
    """Of all the stages that lead to this one, in their order."""
    previous: Receipt | None
    has_its_tar: Callable[[], bool]
    """Whether the tar is whole that the previous receipt's part points at, if it points at one."""
    force: bool
    load: Callable[[], Any] | None
    decoders: int | None
    advance: Callable[[float], None]
    """Takes the share of the shard that is done. It raises if the build is being stopped."""
    resources: ExitStack
    rows: list[Row] = field(default_factory=list)
    """As the stages before left them: with their made columns, and without their rejects."""
    set_aside: list[Row] = field(default_factory=list)
    """The rows whose media was read, and which a stage before has dropped since."""
    rejected: set[str] = field(default_factory=set)
    """The keys that any stage before has dropped."""
    timings: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    _parts: dict[str, Part] = field(default_factory=dict)
    _gpu_seconds: float = 0.0

    def new_stem(self) -> str:
        return new_stem(folder_of(self.stage, self.shard.name))

    def open(self, path: str) -> Part:
        if path not in self._parts:
            self._parts[path] = self.resources.enter_context(Part(self.storage, path))
        return self._parts[path]

    def part(self, stage: str) -> Part:
        return self.open(self.inputs[stage].files["part"].path)

    def load_model(self) -> Any:
        assert self.load
        with self.timing("load"):
            return self.load()

    def decode(self, function: Callable[[J], Iterator[T]], jobs: Iterable[J]) -> Stream[T]:
        """Start the decoder processes on `jobs` now. What is left of them is cancelled when the run ends."""
        stream = shared_pool(self.decoders).stream(function, jobs, self.recipe.limits.decode_seconds)
        self.resources.callback(stream.close)
        return stream

    @functools.cached_property
    def locator(self) -> Locator:
        return Locator(self.recipe)

    def media(self, ref: MediaRef, downloads: StoredFile | None = None) -> Path | bytes | BadSample:
        """The user's own file, or the bytes that the table held or that the first stage downloaded.

        An original that was let go is fetched again, and only that can fail.
        """
        if not ref.typed:
            return self.open(self.shard.files["media"].path).only(ref.digest)[1]
        if path := self.locator.local_path(ref.typed):
            return path
        part = self.open(downloads.path) if downloads else self.part(next(iter(self.inputs)))
        meta, data = part.only(source_fingerprint(self.recipe, ref))
        return data if data or not meta["size"] else self._originals.fetch(ref)

    @functools.cached_property
    def _originals(self) -> Originals:
        typed = (ref.typed for row in self.rows for ref in row.media if ref.typed)
        originals = Originals(self.locator, [cell for cell in typed if not self.locator.local_path(cell)])
        self.resources.callback(originals.close)
        return originals

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.timings[activity] += time.perf_counter() - start

    def count_gpu_time(self, encoder: object) -> None:
        """A GPU also encodes while the host writes, which waiting for it does not show."""
        if seconds := getattr(encoder, "take_gpu_seconds", float)():
            self._gpu_seconds += seconds
            self.timings["encode"] = max(self.timings["encode"], self._gpu_seconds)

    def timed(self, activity: str, items: Iterable[T]) -> Iterator[T]:
        """`items`, with the time spent waiting for each put down to `activity`."""
        start = time.perf_counter()
        for item in items:
            self.timings[activity] += time.perf_counter() - start
            yield item
            start = time.perf_counter()
