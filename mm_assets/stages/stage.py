"""What a stage is, what it is given for one shard, and what it gives back."""

from __future__ import annotations

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from mm_assets.encoders.models import Model
from mm_assets.errors import BadSample
from mm_assets.fingerprints import fingerprint
from mm_assets.recipe import Recipe
from mm_assets.sources.formats import READERS
from mm_assets.sources.locator import Locator
from mm_assets.sources.suffixes import suffix_of
from mm_assets.stages.documents import new_stem
from mm_assets.stages.parts import Part
from mm_assets.stages.plans import Plan, PlannedShard, Role
from mm_assets.stages.receipts import Receipt, folder_of
from mm_assets.stages.rows import MediaRef, Row, load_rows
from mm_assets.storage import Storage, StoredFile
from mm_assets.urls import is_url

T = TypeVar("T")

RAW = "raw_parquet"
PACKED = "packed_shards"


@dataclass(frozen=True)
class Outcome:
    digest: str
    files: dict[str, StoredFile]
    rows: int
    reused: int = 0
    encoded: int = 0
    rejects: dict[str, BadSample] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)


Conditions = Callable[[dict[str, Any]], object]
"""From a result's meta, the settings that shape that kind of result: `frames` does not shape a still picture.

They are JSON data, and hashable.
"""


@dataclass(frozen=True)
class Caching:
    """How a stage's results are found again."""

    inputs: Callable[[Recipe, Plan], Callable[[Row], list[str]]]
    """Gives the function from a row to the fingerprints of the results that it needs."""
    conditions: Callable[[Recipe], Conditions]
    counts_as: Literal["texts", "media"] | None


@dataclass(frozen=True)
class Stage:
    name: str
    description: str
    follows: tuple[str, ...]
    """The stages just before it. It can read what those read, too."""
    settings: Callable[[Recipe, Plan], object]
    """All that shapes the result apart from the inputs, the version of the stage's own code included."""
    run: Callable[[ShardRun], Outcome]
    encoder: Role | None = None
    caching: Caching | None = None
    shards_at_once: int = 1
    """When it runs ahead. A second keeps the decoders busy while the first is opened, synced and closed."""


@dataclass
class ShardRun:
    """One stage at work on one shard."""

    recipe: Recipe
    storage: Storage
    plan: Plan
    stage: Stage
    shard: PlannedShard
    inputs: dict[str, Receipt]
    previous: Receipt | None
    model: Model[Any] | None
    force: bool
    resources: ExitStack
    timings: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    _parts: dict[str, Part] = field(default_factory=dict)
    _gpu_seconds: float = 0.0

    def new_stem(self) -> str:
        return new_stem(folder_of(self.stage.name, self.shard.name))

    def rows(self) -> list[Row]:
        """The rows that `raw_parquet` let through."""
        return load_rows(self.storage, self.inputs[RAW].files["rows"])

    def open(self, file: StoredFile) -> Part:
        if file.path not in self._parts:
            self._parts[file.path] = self.resources.enter_context(Part(self.storage, file.path))
        return self._parts[file.path]

    def part(self, stage: str) -> Part:
        return self.open(self.inputs[stage].files["part"])

    def load_encoder(self) -> Any:
        assert self.model and self.stage.encoder
        with self.timing("load"):
            return self.model.load(self.plan.identity(self.stage.encoder))

    @functools.cached_property
    def locator(self) -> Locator:
        return Locator(self.recipe)

    def media(self, ref: MediaRef, downloads: StoredFile | None = None) -> Path | bytes:
        """The user's own file, or the bytes that the table held or that were downloaded."""
        if not ref.typed:
            return self.open(self.shard.files["media"]).only(ref.digest)[1]
        if path := self.locator.local_path(ref.typed):
            return path
        part = self.open(downloads or self.inputs[RAW].files["part"])
        return part.only(source_fingerprint(self.recipe, ref))[1]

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


def source_fingerprint(recipe: Recipe, ref: MediaRef) -> str:
    """Stands for a file as the plan saw it. While it is the same, the file is not read again."""
    # A signature tells one root's file from another's. Without one, only the recipe's own words do.
    root = None if ref.signature or is_url(ref.typed) else recipe.source.root or _folder_named(recipe.source.path)
    return fingerprint(ref.typed, ref.signature, root)


def _folder_named(source: str) -> str:
    """A table may be renamed within its folder. Any other source may be a folder itself."""
    folder, _, name = (source.partition("?")[0] if is_url(source) else source).rpartition("/")
    return folder if suffix_of(name.lower().removesuffix(".gz")) in READERS else source
