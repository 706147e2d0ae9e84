"""What a build published, what work it did, and where its time went."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from typing import Any

from mm_assets.shards.dataset import Dataset
from mm_assets.stages.ledger import Pending
from mm_assets.stages.plans import Plan
from mm_assets.stages.progress import Listener
from mm_assets.stages.receipts import Receipt
from mm_assets.stages.stage import PACKED
from mm_assets.stages.tasks import TASKS
from mm_assets.storage import Storage

_ADVICE = {
    "download": "Downloads took longest. They are kept for later builds; media on a nearer server would help.",
    "read": "Hashing the media took longest. `source.immutable: true` spares later builds a look at known files.",
    "decode": "Decoding took longest. More cores, or a lower `media.short_side` or `media.frames`, would help.",
    "load": "Loading the models took longest, which a larger build pays only once too.",
    "encode": "Encoding took longest, as it should. A GPU, more of them (`compute`), or `precision: bf16` would help.",
    "write": "Writing took longest. An `output` on a faster disk would help.",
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
    """The share of the encoding stages' time, loading aside, in which an encoder was at work."""
    advice: str | None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __getitem__(self, name: str) -> Any:
        return self.to_json()[name]


class Tally(Listener):
    """Adds up the receipts of one build."""

    def __init__(self) -> None:
        self.pending: Pending = {}
        self._task = "diffusion"
        self._counts: Counter[str] = Counter()
        self._time: dict[str, float] = defaultdict(float)
        self._encoding_seconds = 0.0

    def planned(self, plan: Plan, pending: Pending) -> None:
        self._task, self.pending = plan.task, pending

    def finished(self, receipt: Receipt) -> None:
        if receipt.skipped:
            return
        stage = TASKS[self._task][receipt.stage]
        if stage.caching and stage.caching.counts_as:
            self._counts[stage.caching.counts_as] += receipt.encoded
        self._counts["shards"] += stage.name == PACKED and receipt.rows > 0
        for activity, seconds in receipt.timings.items():
            self._time[activity] += seconds
        if "encode" in receipt.timings:
            self._encoding_seconds += receipt.seconds - receipt.timings.get("load", 0.0)

    def result(self, storage: Storage, seconds: float) -> BuildResult:
        dataset = Dataset(storage.url(f"versions/{storage.current()}"))
        manifest, time = dataset.manifest, self._time
        longest = max(_ADVICE, key=lambda activity: time.get(activity, 0.0))
        return BuildResult(
            rows=manifest.rows,
            packed=manifest.packed,
            rejected=manifest.rejected,
            samples=manifest.samples,
            shards=len(manifest.shards),
            texts_encoded=self._counts["texts"],
            media_encoded=self._counts["media"],
            shards_written=self._counts["shards"],
            version=manifest.version,
            path=dataset.path,
            seconds=round(seconds, 3),
            rejected_by_reason=dict(manifest.rejected_by_reason),
            rejected_examples=_examples(dataset),
            truncated=manifest.truncated,
            longest_sequence=manifest.longest_sequence,
            time={activity: round(spent, 3) for activity, spent in time.items()},
            encoder_busy=round(time["encode"] / self._encoding_seconds, 3) if self._encoding_seconds else None,
            advice=_ADVICE[longest] if time else None,
        )


def _examples(dataset: Dataset) -> dict[str, tuple[str, str]]:
    examples: dict[str, tuple[str, str]] = {}
    for batch in dataset.rejects().to_batches(10_000) if dataset.manifest.rejected else ():
        if len(examples) < len(dataset.manifest.rejected_by_reason):
            for reject in batch.to_pylist():
                examples.setdefault(reject["reason"], (reject["key"], reject["detail"]))
    return examples
