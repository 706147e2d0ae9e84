"""What a build published, what work it did, and where its time went."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from time import perf_counter
from typing import Any

from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import Plan
from mm_assets.engine.progress import Listener
from mm_assets.engine.receipts import Receipt
from mm_assets.shards.dataset import Dataset
from mm_assets.storage import Storage

_ADVICE = {
    "wait": "Waiting for another build took longest.",
    "plan": "Planning took longest: reading the source, and looking at each of its files and each shard.",
    "transform": "`source.transform` took longest. Each build runs it on all rows, while a column's values are kept.",
    "download": "Downloads took longest. They are kept for later builds; media on a nearer server would help.",
    "read": "Hashing the media took longest. `source.immutable: true` spares later builds a look at known files.",
    "decode": "Decoding took longest. More cores, or a lower `media.short_side` or `media.frames`, would help.",
    "load": "Loading the models took longest, which a larger build pays only once too.",
    "encode": "Encoding took longest, as it should. {remedy} would help.",
    "compute": "The columns took longest, and `{stage}` most of all. A filter on a cheaper one would spare it rows.",
    "preview": "The report's previews took longest. Each shard has a few, so a larger `samples_per_shard` would help.",
    "compare": "The search for duplicates took longest. Any change to the rows repeats it for the whole dataset.",
    "write": "Packing and writing took longest. A faster disk helps if the `output`'s is busy; else more workers.",
    "publish": "Publishing took longest: the index, the report, and a link to each tar, which on S3 is a copy.",
}


@dataclass(frozen=True)
class BuildResult:
    rows: int
    packed: int
    rejected: int
    samples: int
    shards: int
    texts_encoded: int
    media_encoded: int
    shards_written: int
    version: int
    path: str
    """The version's own folder. Give this to readers that do not resolve `current` once."""
    seconds: float
    rejected_by_reason: dict[str, int]
    rejected_examples: dict[str, tuple[str, str]]
    """For each reason, the key and detail of its first row."""
    truncated: int
    """Samples whose caption was cut."""
    longest_sequence: int
    """In latent tokens of 2×2×1 patches."""
    time: dict[str, float]
    """Seconds by activity, summed over the workers. `download` and `decode` are time spent waiting for them."""
    encoder_busy: float | None
    """The share of the encoding workers' time, from the first stage to the last and loading aside, spent encoding."""
    advice: str | None
    """On what the build waited for longest. None where that is none of the activities in `time`."""
    tiled: int = 0
    """Samples that this build encoded in tiles, for lack of memory."""
    computed: dict[str, int] = field(default_factory=dict)
    """Values that this build made, for each of the recipe's columns."""
    warnings: list[str] = field(default_factory=list)
    """What to know before training on the version, in sentences. Empty when all is well."""
    dropped_by_transform: int = 0
    """Rows that `source.transform` did not return. They are not among the `rows`."""
    rejected_clips: dict[str, int] = field(default_factory=dict)
    """With `media.scenes`, the clips that were left out, by reason."""

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __getitem__(self, name: str) -> Any:
        return self.to_json()[name]


class Tally(Listener):
    """Adds up the receipts of one build, and the time for which it waited for each stage."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._made: Counter[str] = Counter()
        self._shards = self._tiled = 0
        self._stages: dict[str, _StageTime] = defaultdict(_StageTime)
        self._between: dict[str, float] = defaultdict(float)
        self._began: float | None = None
        self._heard = perf_counter()
        # Counted for each step, since on Ray every step has other processes.
        self._encoding: set[str] = set()
        self._most_encoding = 0

    def started(self, stage: str) -> None:
        self._heard, self._encoding = perf_counter(), set()

    def finished(self, receipt: Receipt) -> None:
        if receipt.skipped:
            return
        spent = self._stages[receipt.stage]
        self._made[receipt.stage] += receipt.encoded
        self._shards += receipt.stage == self._pipeline.last and receipt.rows > 0
        self._tiled += receipt.facts.get("tiled", 0)
        since, self._heard = self._heard, perf_counter()
        self._began = since if self._began is None else self._began
        spent.waited += self._heard - since
        spent.worked += receipt.seconds
        for activity, seconds in receipt.timings.items():
            spent.activities[activity] += seconds
        if "encode" in receipt.timings:
            self._encoding.add(receipt.worker)
            self._most_encoding = max(self._most_encoding, len(self._encoding))
            spent.remedy = _remedy(self._pipeline.stages[receipt.stage].role, receipt.facts)

    def spent(self, activity: str, seconds: float) -> None:
        self._between[activity] += seconds

    def work(self) -> dict[str, Any]:
        """Under the names of `BuildResult`'s fields."""
        texts, media, values = (self._pipeline.counted_as(what) for what in ("texts", "media", "values"))
        return {
            "texts_encoded": sum(self._made[name] for name in texts),
            "media_encoded": sum(self._made[name] for name in media),
            "computed": {name: self._made[name] for name in values},
            "shards_written": self._shards,
            "tiled": self._tiled,
        }

    def time(self) -> dict[str, float]:
        return _summed([self._between, *(stage.activities for stage in self._stages.values())])

    def encoder_busy(self) -> float | None:
        time = _summed(stage.activities for stage in self._stages.values())
        if self._began is None or not time.get("encode"):
            return None
        available = (self._heard - self._began) * self._most_encoding - time.get("load", 0.0)
        return round(time["encode"] / max(available, time["encode"]), 3)

    def advice(self, seconds: float = 0.0) -> str | None:
        """For a build of so many `seconds`. None if more of them went to no activity, as to starting up."""
        waits = _summed([self._between, *(stage.waits() for stage in self._stages.values())])
        longest = max(_ADVICE, key=lambda activity: waits.get(activity, 0.0))
        if waits.get(longest, 0.0) <= max(seconds - sum(waits.values()), 0.0):
            return None
        if not self._stages:
            return _ADVICE[longest]
        slowest = max(self._stages, key=lambda name: self._stages[name].waits().get(longest, 0.0))
        return _ADVICE[longest].format(stage=slowest, remedy=self._stages[slowest].remedy)

    def result(self, storage: Storage, seconds: float, plan: Plan, warnings: list[str]) -> BuildResult:
        dataset = Dataset(storage.url(f"versions/{storage.current()}"))
        manifest = dataset.manifest
        return BuildResult(
            rows=manifest.rows,
            packed=manifest.packed,
            rejected=manifest.rejected,
            samples=manifest.samples,
            shards=len(manifest.shards),
            version=manifest.version,
            path=dataset.path,
            seconds=round(seconds, 3),
            rejected_by_reason=dict(manifest.rejected_by_reason),
            rejected_examples=_examples(dataset),
            truncated=manifest.truncated,
            longest_sequence=manifest.longest_sequence,
            time={activity: round(spent, 3) for activity, spent in self.time().items()},
            encoder_busy=self.encoder_busy(),
            advice=self.advice(seconds),
            warnings=warnings,
            dropped_by_transform=plan.reading.dropped,
            rejected_clips=dict(manifest.rejected_clips or {}),
            **self.work(),
        )


@dataclass
class _StageTime:
    waited: float = 0.0
    """Wall time of its steps. For a stage in the background, only what the other stages did not hide."""
    worked: float = 0.0
    activities: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    remedy: str = ""

    def waits(self) -> dict[str, float]:
        """The wait, shared out among the activities. What a step takes beyond the work is none of theirs."""
        share = self.waited / self.worked if self.worked > self.waited else 1.0
        return {activity: share * seconds for activity, seconds in self.activities.items()}


def _summed(timings: Iterable[Mapping[str, float]]) -> dict[str, float]:
    total: dict[str, float] = defaultdict(float)
    for timing in timings:
        for activity, seconds in timing.items():
            total[activity] += seconds
    return total


def _remedy(role: str, facts: Mapping[str, Any]) -> str:
    """What would make an encoder faster, given where it ran."""
    if facts.get("device") != "cuda":
        return "A GPU" if facts.get("device") == "cpu" else "More workers (`compute`)"
    can_halve = facts["dtype"] == "float32" and role in ("text", "video")
    return "More GPUs (`compute`)" + (f", or `{role}_encoder.precision: bf16`," if can_halve else "")


def _examples(dataset: Dataset) -> dict[str, tuple[str, str]]:
    examples: dict[str, tuple[str, str]] = {}
    for batch in dataset.rejects().to_batches(10_000) if dataset.manifest.rejected else ():
        if len(examples) < len(dataset.manifest.rejected_by_reason):
            for reject in batch.to_pylist():
                examples.setdefault(reject["reason"], (reject["key"], reject["detail"]))
    return examples
