"""Read a published version back and check all of it."""

from __future__ import annotations

import hashlib
import os
import struct
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import yaml

from mm_assets.errors import DatasetError, Reason
from mm_assets.shards.checks import SampleCheck
from mm_assets.shards.dataset import Dataset, NotFound, find_version
from mm_assets.shards.manifest import ShardEntry
from mm_assets.shards.tar import END, sample_files
from mm_assets.shards.version import EMPTY_PROMPT, INDEX, REJECTED_CLIPS, REJECTS_FILE, IndexTotals, energon_metadata
from mm_assets.storage import open_storage, sha256_of
from mm_assets.storage.connection import StorageError

LISTED_PER_SHARD = 5


@dataclass(frozen=True)
class Verification:
    path: str
    version: int = 0
    """0 where the manifest cannot be read."""
    samples: int = 0
    """How many were read."""
    shards: int = 0
    rejected: int = 0
    problems: list[str] = field(default_factory=list)


def verify(path: str | os.PathLike[str], progress: Callable[[int, int], None] | None = None) -> Verification:
    """Damage is reported in `problems`. Only a path with no dataset, or storage out of reach, raises.

    `progress` is called after each shard with the samples read so far and their total.
    """
    try:
        dataset = Dataset(path)
    except NotFound:
        raise
    except DatasetError as error:
        try:
            storage = find_version(path)
        except DatasetError:
            storage = None
        return Verification((storage or open_storage(path)).url(), problems=[str(error)])
    manifest = dataset.manifest
    problems: list[str] = []
    for name, digest in manifest.files.items():
        problems += _guarded(name, partial(_file_problems, dataset, name, digest))
    problems += _guarded("the folder", partial(_folder_problems, dataset))
    problems += _guarded("the tables", partial(_row_problems, dataset))
    shards = _ShardPass(dataset, progress)
    problems += _guarded(INDEX, shards.indexed)
    problems += shards.remaining()
    problems = list(dict.fromkeys(problems))
    return Verification(dataset.path, manifest.version, shards.read, len(manifest.shards), manifest.rejected, problems)


def _guarded(subject: str, check: Callable[[], Iterator[str]]) -> Iterator[str]:
    """A damaged file can make its parser raise anything, and that is one more problem."""
    try:
        yield from check()
    except (MemoryError, StorageError):
        raise
    except FileNotFoundError as error:
        name = os.path.basename(error.filename or subject)
        yield f"{subject if subject.endswith(name) else name} is missing."
    except DatasetError as error:
        yield str(error)
    except Exception as error:
        yield f"{subject} cannot be read: {str(error).strip().rstrip('.') or type(error).__name__}."


def _file_problems(dataset: Dataset, name: str, digest: str) -> Iterator[str]:
    if sha256_of(dataset.storage, name) != digest:
        yield f"{name} does not have the SHA-256 that the manifest gives."
    energon = energon_metadata(dataset.manifest.shards)
    if name in energon and yaml.safe_load(dataset.storage.read(name)) != energon[name]:
        yield f"{name} does not agree with the manifest's shards."
    if name == EMPTY_PROMPT and not np.isfinite(dataset.empty_prompt()).all():
        yield f"{name} is not finite."


def _folder_problems(dataset: Dataset) -> Iterator[str]:
    manifest = dataset.manifest
    needed = (INDEX, REJECTS_FILE, "README.md", *energon_metadata([]), *(f"{name}.idx" for name in dataset.tars))
    yield from (f"The manifest does not list {name}." for name in needed if name not in manifest.files)
    for name in dataset.storage.names(""):
        if name.endswith(".tar") and name not in dataset.tars:
            yield f"{name} is not in the manifest, but a reader of *.tar would take it."
    if (total := sum(shard.samples for shard in manifest.shards)) != manifest.samples:
        yield f"The manifest counts {manifest.samples:,} samples, but its shards have {total:,}."
    if manifest.task != manifest.recipe.get("task"):
        yield f"The manifest's task, {manifest.task}, is not that of its recipe."
    if manifest.rows != manifest.packed + manifest.rejected:
        yield f"Of {manifest.rows:,} rows, {manifest.packed:,} are packed and {manifest.rejected:,} rejected."


def _row_problems(dataset: Dataset) -> Iterator[str]:
    manifest, index, rejects = dataset.manifest, dataset.index(["key", "member", "split"]), dataset.rejects()
    keys = pc.unique(index["key"])
    counts = {
        "samples": (len(index), manifest.samples),
        "packed rows": (len(keys), manifest.packed),
        "rejected rows": (len(rejects), manifest.rejected),
    }
    for what, (found, listed) in counts.items():
        if found != listed:
            yield f"The tables have {found:,} {what}, but the manifest counts {listed:,}."
    if repeats := len(index) - len(pc.unique(index["member"])):
        yield f"{repeats:,} samples of {INDEX} have the member name of another."
    if len(index.group_by(["key", "split"], use_threads=False).aggregate([])) != len(keys):
        yield f"A key of {INDEX} is in more than one split."
    if len(pc.unique(rejects["row"])) != len(rejects):
        yield f"A row is in {REJECTS_FILE} more than once."
    reasons = {entry["values"]: entry["counts"] for entry in pc.value_counts(rejects["reason"]).to_pylist()}
    if reasons != manifest.rejected_by_reason:
        yield f"The reasons in {REJECTS_FILE} are not those that the manifest counts."
    yield from (f"{REJECTS_FILE} has the unknown reason {name!r}." for name in reasons if name not in get_args(Reason))
    faulty = rejects.filter(pc.not_equal(rejects["reason"], "duplicate_key"))["key"]
    if len(both := faulty.filter(pc.is_in(faulty, keys))):
        yield f"{len(both):,} keys are both packed and rejected, such as {both[0].as_py()!r}."
    if manifest.has_shots:
        clips = dataset.rejected_clips()
        if Counter(clips["reason"].to_pylist()) != manifest.rejected_clips:
            yield f"The reasons in {REJECTED_CLIPS} are not those that the manifest counts."
        if count := len(clips.join(dataset.index(["key", "clip"]), ["key", "clip"], join_type="left semi")):
            yield f"{count:,} clips are both packed and left out."


class _ShardPass:
    """Each tar is read once, from start to end, beside its rows of the index."""

    def __init__(self, dataset: Dataset, progress: Callable[[int, int], None] | None) -> None:
        self._dataset, self._progress = dataset, progress
        self._waiting = {shard.name: shard for shard in dataset.manifest.shards}
        self._check = SampleCheck(dataset.manifest)
        self._totals = IndexTotals()
        self.read = 0

    def indexed(self) -> Iterator[str]:
        manifest = self._dataset.manifest
        with self._dataset.storage.open(INDEX) as stream:
            batches = pq.ParquetFile(stream, pre_buffer=False).iter_batches(4096, use_threads=False)
            for name, group in groupby((row for batch in batches for row in batch.to_pylist()), itemgetter("shard")):
                if name not in self._waiting:
                    yield f"{INDEX} has rows of {name!r} that the manifest does not account for."
                    continue
                rows = list(group)
                self._totals.add(pa.Table.from_pylist(rows))
                shard = self._waiting.pop(name)
                yield from _guarded(f"{name}.idx", partial(self._offset_problems, shard, rows))
                yield from _guarded(name, partial(self._tar_problems, shard, rows))
                if self._progress:
                    self._progress(self.read, manifest.samples)
        yield from (f"{INDEX} has no rows of {name}." for name in self._waiting)
        if (self._totals.truncated, self._totals.longest_sequence) != (manifest.truncated, manifest.longest_sequence):
            yield f"The manifest's `truncated` or `longest_sequence` is not that of {INDEX}."

    def remaining(self) -> Iterator[str]:
        """The shards that a damaged index did not lead to are still hashed."""
        for name, shard in self._waiting.items():
            yield from _guarded(name, partial(_file_problems, self._dataset, name, shard.sha256))

    def _offset_problems(self, shard: ShardEntry, rows: list[dict[str, Any]]) -> Iterator[str]:
        if len(rows) != shard.samples:
            yield f"{shard.name} has {len(rows):,} rows in the index, but {shard.samples:,} samples in the manifest."
        if any(row["split"] != shard.split for row in rows):
            yield f"The index puts samples of {shard.name} in another split than {shard.split}."
        offsets = [*(row["offset"] for row in rows), rows[-1]["offset"] + rows[-1]["size"]]
        if self._dataset.storage.read(f"{shard.name}.idx") != struct.pack(f"<{len(offsets)}Q", *offsets):
            yield f"{shard.name}.idx does not have the offsets of the index."

    def _tar_problems(self, shard: ShardEntry, rows: list[dict[str, Any]]) -> Iterator[str]:
        digest, faults = hashlib.sha256(), 0
        with self._dataset.storage.open(shard.name) as stream:
            size = stream.seek(0, os.SEEK_END)
            if size != shard.size:
                change = "truncated" if size < shard.size else "too long"
                yield f"{shard.name} is {change}: it has {size:,} bytes in place of {shard.size:,}."
                return
            stream.seek(0)
            for row in rows:
                if row["offset"] != stream.tell() or not 0 < row["size"] <= size - stream.tell():
                    yield f"The index does not have the place of {row['key']!r} in {shard.name}."
                    break
                digest.update(data := stream.read(row["size"]))
                self.read += 1
                for fault in _guarded("it", partial(self._sample_problems, data, row)):
                    faults += 1
                    if faults <= LISTED_PER_SHARD:
                        yield f"{shard.name}, sample {row['key']!r}: {fault}"
            else:
                digest.update(rest := stream.read(len(END) + 1))
                if rest != END:
                    yield f"{shard.name} does not end after the index's last sample."
            while chunk := stream.read(8 * 1024**2):
                digest.update(chunk)
        if faults > LISTED_PER_SHARD:
            yield f"{shard.name} has {faults - LISTED_PER_SHARD:,} more faults in its samples."
        if digest.hexdigest() != shard.sha256:
            yield f"{shard.name} does not have the SHA-256 that the manifest gives."

    def _sample_problems(self, data: bytes, row: dict[str, Any]) -> Iterator[str]:
        if not data.startswith(f"{row['member']}.".encode()):
            yield f"it is not named {row['member']}, as the index says."
        yield from self._check.problems(sample_files(data), row)
