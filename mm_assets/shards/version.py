"""A version's folder: the shards, and all that describes them."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import yaml

from mm_assets.errors import BuildError
from mm_assets.recipe.model import Layout
from mm_assets.shards.card import dataset_card
from mm_assets.shards.columns import CLIPS, COMMON_TYPES, FULL_CONVERSATION, LATENT_TYPES, OPTIONAL_FIELDS, REJECTS
from mm_assets.shards.manifest import Manifest, ShardEntry, write_manifest
from mm_assets.shards.tar import sample_files
from mm_assets.shards.writing import WrittenShard
from mm_assets.storage import Storage, recording, store

INDEX, REJECTS_FILE, EMPTY_PROMPT = "index.parquet", "rejects.parquet", "empty_prompt.safetensors"
REJECTED_CLIPS, TILED = "rejected_clips.parquet", "tiled.json"
ROW_GROUP = 32_768


@dataclass(frozen=True)
class Reject:
    key: str
    row: int
    """0-based, among the source's rows."""
    reason: str
    detail: str


@dataclass
class IndexTotals:
    """What the manifest and the card say about the index, added up one shard at a time."""

    truncated: int = 0
    longest_sequence: int = 0
    suffixes: set[str] = field(default_factory=set)

    def add(self, shard: pa.Table) -> None:
        if "files" in shard.column_names:
            self.suffixes.update(pc.unique(pc.list_flatten(shard["files"])).to_pylist())
        if "latent_shape" in shard.column_names:
            shapes = pc.list_flatten(shard["latent_shape"]).to_numpy().reshape(-1, 4).astype(np.int64)
            self.longest_sequence = max(self.longest_sequence, int(shapes[:, 1:].prod(axis=1).max()) // 4)
            # The clips of a row may share its captions.
            texts = zip(shard["key"].to_pylist(), shard["caption"].to_pylist(), strict=True)
            by_row = dict(zip(texts, shard["caption_truncated"].to_pylist(), strict=True))
            self.truncated += sum(map(sum, by_row.values()))


def write_version(
    storage: Storage,
    folder: str,
    *,
    version: int,
    fingerprint: str,
    recipe: Mapping[str, Any],
    layout: Layout,
    models: Mapping[str, Mapping[str, Any]],
    shards: Sequence[WrittenShard],
    rejects: Iterable[Reject],
    rows: int,
    tensors: Mapping[str, str],
    files: Mapping[str, bytes],
    rejected_clips: pa.Table | None = None,
    in_place: Container[str] = (),
    before_manifest: Callable[[Manifest], object] = id,
) -> Manifest:
    """Fill the staging `folder`, the manifest last.

    `recipe` is in its public form. `tensors` has the dtype of each of a sample's tensors. `files` are further small
    files, such as `EMPTY_PROMPT`.
    Shards without samples are left out, because Energon and `datasets` fail on them. Tars that are `in_place`
    are listed and not linked. `before_manifest` may add files that the manifest does not list.
    """
    shards = sorted((shard for shard in shards if shard.samples), key=lambda shard: (len(shard.name), shard.name))
    shards.sort(key=lambda shard: shard.split)
    linked = [shard for shard in shards if shard.name not in in_place]
    sources = {shard.name: shard.tar for shard in linked} | {f"{shard.name}.idx": shard.idx for shard in linked}
    # On object storage each link is a request.
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: storage.link(sources[name].path, f"{folder}/{name}"), sources))
    digests = {f"{shard.name}.idx": shard.idx.sha256 for shard in shards}

    totals, reasons = IndexTotals(), Counter[str]()
    no_rows = pa.schema(COMMON_TYPES | (LATENT_TYPES if "latent" in tensors else {}))
    first, parts = _first_json(storage, shards[0]) if shards else {}, _index_parts(storage, shards, totals)
    if "conversation" in first and OPTIONAL_FIELDS in (_index_of(storage, s).schema_arrow.metadata for s in shards):
        first["conversation"] = FULL_CONVERSATION
        parts = (part.replace_schema_metadata(OPTIONAL_FIELDS) for part in parts)
    digests[INDEX] = _write_table(storage, f"{folder}/{INDEX}", parts, no_rows)
    digests[REJECTS_FILE] = _write_table(storage, f"{folder}/{REJECTS_FILE}", _reject_parts(rejects, reasons), REJECTS)
    extra = {}
    if rejected_clips is not None:
        digests[REJECTED_CLIPS] = _write_table(storage, f"{folder}/{REJECTED_CLIPS}", iter([rejected_clips]), CLIPS)
        extra["rejected_clips"] = dict(sorted(Counter(rejected_clips["reason"].to_pylist()).items()))
    packed, rejected = sum(shard.rows for shard in shards), reasons.total()
    if rows != packed + rejected:
        raise BuildError(
            f"The source has {rows:,} rows, but {packed:,} are packed and {rejected:,} set aside. "
            "Nothing is published until each row is accounted for once."
        )

    entries = [
        ShardEntry(name=s.name, split=s.split, samples=s.samples, size=s.tar.size, sha256=s.tar.sha256) for s in shards
    ]
    manifest = Manifest(
        version=version,
        fingerprint=fingerprint,
        name=recipe["name"],
        task=recipe["task"],
        layout=layout,
        recipe=dict(recipe),
        models=json.loads(json.dumps(dict(models))),
        tensors=dict(tensors),
        rows=rows,
        packed=packed,
        rejected=rejected,
        samples=sum(shard.samples for shard in shards),
        rejected_by_reason=dict(sorted(reasons.items())),
        truncated=totals.truncated,
        longest_sequence=totals.longest_sequence,
        shards=entries,
        files={},
        extra=extra,
    )
    small = {name: yaml.safe_dump(data, sort_keys=False).encode() for name, data in energon_metadata(entries).items()}
    small["README.md"] = dataset_card(manifest, first, sorted(totals.suffixes)).encode()
    small |= files
    digests |= {name: store(storage, f"{folder}/{name}", content).sha256 for name, content in small.items()}
    manifest = manifest.model_copy(update={"files": dict(sorted(digests.items()))})
    before_manifest(manifest)
    write_manifest(storage, folder, manifest)
    return manifest


def energon_metadata(shards: Sequence[ShardEntry]) -> dict[str, dict[str, Any]]:
    """The content of each of Megatron-Energon's YAML files."""
    parts = {split: [shard.name for shard in shards if shard.split == split] for split in ("train", "val", "test")}
    return {
        ".nv-meta/.info.yaml": {"shard_counts": {shard.name: shard.samples for shard in shards}},
        ".nv-meta/split.yaml": {"split_parts": parts, "exclude": []},
        ".nv-meta/dataset.yaml": {"__module__": "megatron.energon", "__class__": "CrudeWebdataset"},
    }


def _index_of(storage: Storage, shard: WrittenShard) -> pq.ParquetFile:
    return pq.ParquetFile(pa.BufferReader(storage.read(shard.index.path)))


def _index_parts(storage: Storage, shards: Sequence[WrittenShard], totals: IndexTotals) -> Iterator[pa.Table]:
    waiting: list[pa.Table] = []
    schema = None
    for shard in shards:
        table = _index_of(storage, shard).read(use_threads=False)
        schema = schema or table.schema
        if table.schema != schema:
            raise BuildError(f"{shard.name} was packed with other columns than {shards[0].name}; pack them again.")
        totals.add(table)
        waiting.append(table)
        if sum(map(len, waiting)) >= ROW_GROUP or shard is shards[-1]:
            yield pa.concat_tables(waiting)
            waiting = []


def _reject_parts(rejects: Iterable[Reject], reasons: Counter[str]) -> Iterator[pa.Table]:
    remaining = iter(rejects)
    while chunk := list(islice(remaining, ROW_GROUP)):
        reasons.update(reject.reason for reject in chunk)
        yield pa.table({name: [getattr(reject, name) for reject in chunk] for name in REJECTS.names}, REJECTS)


def _write_table(storage: Storage, path: str, parts: Iterator[pa.Table], if_empty: pa.Schema) -> str:
    """Write the parts as one Parquet file, and return its SHA-256."""
    part = next(parts, None)
    schema = if_empty if part is None else part.schema
    with recording(storage, path) as stream, pq.ParquetWriter(stream, schema, compression="zstd") as writer:
        while part is not None:
            writer.write_table(part)
            part = next(parts, None)
    return stream.stored.sha256


def _first_json(storage: Storage, shard: WrittenShard) -> Any:
    end = int.from_bytes(storage.read(shard.idx.path, 8, 8), "little")
    return json.loads(sample_files(storage.read(shard.tar.path, 0, end))["json"])
