"""What a stage is. All that is particular to one is behind these methods, so nothing else asks for it by name."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from mm_assets.encoders.identity import Identity
from mm_assets.encoders.models import Model
from mm_assets.engine.checks import Check, Table
from mm_assets.engine.lookup import Afterwards, Conditions
from mm_assets.engine.parts import Directory, Slot
from mm_assets.engine.plan import Plan
from mm_assets.engine.receipts import Receipt
from mm_assets.engine.recovery import PublishedSample, Recovered
from mm_assets.engine.rows import Row
from mm_assets.engine.shard import Outcome, ShardRun
from mm_assets.errors import BuildError
from mm_assets.media.probe import Probe
from mm_assets.recipe import Recipe
from mm_assets.shards.sample import Sample
from mm_assets.storage import Storage

Filler = Callable[[Row, Sample], Iterable[Sample]]
"""Adds a stage's part to a row's sample. It gives several samples where the stage cut the row into clips."""


@dataclass(frozen=True)
class ExampleMedia:
    probe: Probe
    size: int
    remote: bool


@dataclass(frozen=True)
class Example:
    """A row from which sizes are estimated, with the identities of the models as far as they are known."""

    texts: Sequence[str]
    media: Sequence[ExampleMedia]
    models: Mapping[str, Identity]


@dataclass(frozen=True)
class Size:
    """Bytes for one row."""

    work: float = 0
    sample: float = 0


@dataclass(frozen=True)
class DryRun:
    """What `mm-assets plan` lets a stage see of one shard."""

    storage: Storage
    plan: Plan
    find: Callable[[Iterable[str]], dict[str, Directory]]
    """Those of the stage's results that are stored and still good, by the part that holds them."""
    built_before: Callable[[], bool]
    shard: str


@dataclass(frozen=True)
class Thumbnails:
    """Of one sample."""

    key: str
    caption: str
    pictures: list[tuple[str, str]]
    """A label and a data URI each."""


@dataclass(frozen=True)
class Preview:
    """What the UI shows of a shard. Dagster keeps it for good, so it is small."""

    tables: dict[str, Table] = field(default_factory=dict)
    thumbnails: list[Thumbnails] = field(default_factory=list)


@dataclass(frozen=True)
class Contribution:
    """What a stage adds to a version, apart from the samples."""

    models: dict[str, Identity] = field(default_factory=dict)
    tensors: dict[str, str] = field(default_factory=dict)
    """The dtype of each tensor that it put into the samples."""
    files: Callable[[], dict[str, bytes]] = dict
    unpacked: str | None = None
    """A digest of what no tar holds, such as a part of the report. A version is published anew when that changes."""


class Stage(ABC):
    """One asset with a partition for each shard. A stage is pickled for the workers, so it holds only settings."""

    name: str
    description: str
    checks: Sequence[Check] = ()
    role: str = ""
    """The name of its model in the plan, if it has one. Such a stage runs on the workers, one step at a time."""
    shares_gpu = True
    """Its model makes room by itself when another needs it. If not, it has the GPU alone."""
    shards_at_once = 1
    """In the background. A second keeps the decoders busy while the first is opened, synced and closed."""
    cuts = False
    """It hands on a row for each clip: see `engine.cuts`."""
    uses_up: str | None = None
    """A folder of `work/` that earlier stages fill for it. A shard's part of that goes once this stage is done."""

    def __init__(self, recipe: Recipe, *follows: Stage) -> None:
        self.recipe = recipe
        self.follows = tuple(stage.name for stage in follows)
        """The stages just before it. It can read what those read, too."""

    @abstractmethod
    def settings(self, plan: Plan) -> object:
        """All that shapes the result apart from the inputs, the version of the stage's own code included."""

    @abstractmethod
    def run(self, run: ShardRun) -> Outcome: ...

    def model(self) -> Model[Any] | None:
        """As the recipe sets it."""
        return None

    @property
    def takes_gpu(self) -> bool:
        return bool(self.role)

    def hand_on(self, run: ShardRun, rows: list[Row]) -> list[Row]:
        """The rows with what this stage made of them, for the later stage of `run`. The engine drops the rejects."""
        return rows

    def foresee(self, dry: DryRun, rows: list[Row]) -> list[Row]:
        """The rows that it would hand on, as far as that is known with no model and no download."""
        return rows

    def filler(self, run: ShardRun) -> Filler | None:
        """`run` is that of the stage that packs."""
        return None

    def index_columns(self, receipt: Receipt) -> dict[str, str]:
        """The type of each value that its filler puts into a sample's `kept`."""
        return {}

    def estimate(self, example: Example) -> Size:
        return Size()

    def counts(self, receipt: Receipt) -> dict[str, int]:
        """The work that the receipt stands for, under the names that the UI shows."""
        return {}

    def preview(self, storage: Storage, receipt: Receipt) -> Preview:
        return Preview()

    def conclude(self, storage: Storage, plan: Plan, receipts: Sequence[Receipt]) -> Contribution:
        """Sees the whole dataset before it is published, and raises `Unfit` if the shards do not go together."""
        return Contribution()

    def plan_warnings(self, plan: Plan) -> Iterable[str]:
        """What is doubtful about its settings, in sentences. They are said before any work."""
        return ()

    def warnings(self, receipts: Sequence[Receipt]) -> Iterable[str]:
        """What a careful person would want to know of these shards before training on them, in sentences."""
        return ()

    def report(self, storage: Storage, receipts: Sequence[Receipt], packed: Sequence[Receipt]) -> object:
        """Its section of the report, if it has one."""
        return None


class CachedStage(Stage):
    """A stage that keeps its results in the result store, each under a fingerprint of its inputs."""

    counts_as: Literal["texts", "media", "values"] | None = None
    """What a build's summary calls the results."""
    has_own_file = False
    """The results are made of a file of the row that no other stage encodes."""
    is_packed = True
    """The samples hold the results' data, which is read from the tar once that is published."""
    afterwards: Afterwards = "catalog"
    """What publishing does with the part: moves it to the catalog, leaves it, or moves it without its data."""
    recovers = False
    """Whether it has a `recover`."""

    @abstractmethod
    def results(self, plan: Plan) -> Callable[[Row], list[str]]:
        """Gives the function from a row to the fingerprints of the results that it needs."""

    def counts(self, receipt: Receipt) -> dict[str, int]:
        return {"encoded": receipt.encoded, "reused": receipt.reused}

    def conditions(self) -> Conditions:
        return lambda meta: None

    def accepts(self, slot: Slot, is_foreign: bool, plan: Plan) -> bool:
        """Whether a result with the right conditions will do. A foreign one is from another output."""
        return True

    def recover(self, sample: PublishedSample) -> Iterable[Recovered]:
        """Its results in a sample of a version that the catalog does not list."""
        return ()


@dataclass(frozen=True)
class Aftermath:
    """What became of a shard's rows in a whole stage and after it, when they last got there."""

    reasons: Mapping[str, str]
    """Why a row was set aside, by key."""
    is_complete: bool
    """The shard is packed as it is today, so its other rows are in the tar."""


@dataclass(frozen=True)
class Decision:
    digest: str
    outcome: Callable[[ShardRun], Outcome]
    """Writes a shard's part of it. The run has no rows."""


class WholeStage(Stage):
    """One asset without partitions, which sees all shards at once. It still leaves a receipt for each."""

    def run(self, run: ShardRun) -> Outcome:
        raise BuildError(f"{self.name} looks at the whole dataset, and cannot run on one shard.")

    @abstractmethod
    def judge(self, shards: Iterable[tuple[ShardRun, Aftermath]]) -> Decision:
        """Each run is open only until the next is asked for."""

    @abstractmethod
    def is_overtaken(self, storage: Storage, receipt: Receipt, later: Sequence[Receipt]) -> bool:
        """Whether the later stages of a shard have found what would change its decision."""
