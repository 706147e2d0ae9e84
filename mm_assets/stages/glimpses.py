"""A few captions and thumbnails of one shard, read back from a stage's files."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from mm_assets.errors import DatasetError
from mm_assets.report.gallery import media_thumbnail, stored_pictures
from mm_assets.report.page import excerpt
from mm_assets.report.thumbnails import first_frame
from mm_assets.shards.tar import sample_files
from mm_assets.stages.captions import CAPTIONS
from mm_assets.stages.documents import read_table
from mm_assets.stages.parts import DamagedPart, Part
from mm_assets.stages.pictures import PICTURES
from mm_assets.stages.previews import listed_previews
from mm_assets.stages.receipts import Receipt, read_receipt
from mm_assets.stages.stage import PACKED
from mm_assets.stages.tasks import inputs_of
from mm_assets.stages.text_embeddings import TEXT_EMBEDDINGS
from mm_assets.stages.video_latents import VIDEO_LATENTS
from mm_assets.storage import Storage

T = TypeVar("T")

# Dagster keeps these for every materialization, for good.
_CAPTIONS, _SAMPLES, _SIDE = 10, 3, 128
_LARGEST_SAMPLE = 4 * 1024**2


@dataclass(frozen=True)
class Glimpse:
    captions: list[tuple[str, str]]
    """Key and caption."""
    thumbnails: list[list[str]]
    """For each of a few samples, data URIs: the source, then what it decodes to or its hint."""
    rejects: list[tuple[str, str, str]]
    """Key, reason and detail. For `packed_shards`, of all the shard's stages."""


def glimpse(storage: Storage, task: str, receipt: Receipt) -> Glimpse:
    receipts = {receipt.stage: receipt}
    for stage in {PACKED: inputs_of(task, PACKED), TEXT_EMBEDDINGS.name: [CAPTIONS.name]}.get(receipt.stage, []):
        if earlier := read_receipt(storage, stage, receipt.shard):
            receipts[stage] = earlier
    rejects = {example[0]: example for found in receipts.values() for example in found.examples}
    samples = _first(_thumbnails(storage, receipts), _SAMPLES)
    return Glimpse(
        [(excerpt(key), excerpt(caption)) for key, caption in _first(_captions(storage, receipts), _CAPTIONS)],
        [[first_frame(uri, _SIDE) for uri in uris] for uris in samples],
        list(rejects.values()),
    )


def _first(items: Iterator[T], count: int) -> list[T]:
    try:
        return list(islice(items, count))
    except (FileNotFoundError, DamagedPart, DatasetError):
        # Another build may have replaced the file since. That is for the stages to notice.
        return []


def _captions(storage: Storage, receipts: dict[str, Receipt]) -> Iterator[tuple[str, str]]:
    if PACKED in receipts:
        rows = read_table(storage, receipts[PACKED].files["index"])
        yield from ((row["key"], row["caption"]) for row in rows if not row["clip"])
    elif CAPTIONS.name in receipts:
        rows = read_table(storage, receipts[CAPTIONS.name].files["captions"])
        yield from ((row["key"], caption) for row in rows for caption in row["captions"])


def _thumbnails(storage: Storage, receipts: dict[str, Receipt]) -> Iterator[list[str]]:
    if latents := receipts.get(VIDEO_LATENTS.name):
        with Part(storage, latents.files["part"].path) as part:
            for listed in listed_previews(latents):
                preview = part.require(listed["name"])[0].meta["preview"]
                yield [preview["source"], preview.get("decoded") or preview["channels"]]
    elif packed := receipts.get(PACKED):
        for row in read_table(storage, packed.files["index"]):
            if row["media_digest"] and row["size"] <= _LARGEST_SAMPLE:
                files = sample_files(storage.read(packed.files["tar"].path, row["offset"], row["size"]))
                yield [uri for _, uri in stored_pictures(files)]
    elif pictures := receipts.get(PICTURES.name):
        with Part(storage, pictures.files["part"].path) as part:
            for meta, data in map(part.only, part.fingerprints()):
                if "jpeg_bytes" in meta and (uri := media_thumbnail(data[: meta["jpeg_bytes"]])):
                    yield [uri]
