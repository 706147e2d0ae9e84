"""`packed_shards`: one WebDataset tar and its index, of the rows that no stage set aside."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from mm_assets.errors import BuildError
from mm_assets.fingerprints import fingerprint
from mm_assets.recipe import Recipe
from mm_assets.shards.fields import add_conversation, add_latent, add_origin, add_picture, add_texts
from mm_assets.shards.sample import Sample
from mm_assets.shards.writing import WrittenShard, count_samples, write_shard
from mm_assets.sources.columns import cast
from mm_assets.stages.captions import load_captions
from mm_assets.stages.conversations import CONVERSATIONS, checked_fingerprints
from mm_assets.stages.decoding import CHANGED
from mm_assets.stages.pictures import PICTURES, picture_fingerprints
from mm_assets.stages.plans import Plan
from mm_assets.stages.receipts import Receipt, read_rejects
from mm_assets.stages.rows import MediaRef, Row
from mm_assets.stages.stage import PACKED, Outcome, ShardRun, Stage
from mm_assets.stages.text_embeddings import TEXT_EMBEDDINGS, read_text, text_fingerprints
from mm_assets.stages.video_latents import VIDEO_LATENTS, latent_fingerprints

Packer = Callable[[ShardRun, Sequence[Row]], Iterator[Sample]]


def packing_stage(earlier: Sequence[Stage], samples: Packer) -> Stage:
    def run_packing(run: ShardRun) -> Outcome:
        set_aside = {reject["key"] for receipt in run.inputs.values() for reject in read_rejects(run.storage, receipt)}
        rows = [row for row in run.rows() if row.key not in set_aside]
        name, split = f"{run.shard.name}.tar", run.shard.split
        with run.timing("write"):
            layout = run.recipe.layout if run.plan.models else "plain"
            shard = write_shard(
                run.storage, run.new_stem(), name, split, samples(run, rows), run.plan.column_types, layout
            )
            read_back = count_samples(run.storage, shard.tar.path)
        files = {"tar": shard.tar, "idx": shard.idx, "index": shard.index}
        facts = {"samples": shard.samples, "read_back": read_back}
        return Outcome(fingerprint(shard.tar.sha256, shard.index.sha256), files, len(rows), 0, len(rows), facts=facts)

    return Stage(
        name=PACKED,
        description="One WebDataset tar and its index, of the rows that no stage set aside.",
        follows=tuple(stage.name for stage in earlier if not any(stage.name in other.follows for other in earlier)),
        settings=_settings,
        run=run_packing,
    )


def _settings(recipe: Recipe, plan: Plan) -> object:
    return 1, recipe.task, recipe.task == "diffusion" and recipe.layout, plan.column_types, plan.several_captions


def written_shard(receipt: Receipt) -> WrittenShard:
    split, files = receipt.shard.partition("-")[0], receipt.files
    return WrittenShard(
        f"{receipt.shard}.tar",
        split,
        receipt.facts["samples"],
        receipt.rows,
        files["tar"],
        files["idx"],
        files["index"],
    )


def _sample(run: ShardRun, row: Row) -> Sample:
    kept = {name: cast(row.columns.get(name), kind) for name, kind in run.plan.column_types.items()}
    name, digest = (row.media[0].name, row.media[0].digest) if row.media else ("", "")
    add_origin(sample := Sample(row.key, kept=kept), name, digest)
    return sample


def diffusion_samples(run: ShardRun, rows: Sequence[Row]) -> Iterator[Sample]:
    captions, embeddings, latents = load_captions(run), run.part(TEXT_EMBEDDINGS.name), run.part(VIDEO_LATENTS.name)
    text_name, latent_names = text_fingerprints(run.plan), latent_fingerprints(run.recipe, run.plan)
    for row in rows:
        texts = [read_text(embeddings, text_name(caption), caption) for caption in captions[row.key]]
        (name,) = latent_names(row)
        for slot in latents.require(name):
            meta = slot.meta
            frames, height, width = meta["pixels"]
            add_texts(sample := _sample(run, row), texts, run.plan.several_captions)
            add_latent(
                sample,
                np.frombuffer(latents.read(slot), np.uint16).reshape(meta["shape"]),
                clip=slot.piece,
                result=fingerprint(name, meta["conditions"]),
                source=meta["source"],
                width=width,
                height=height,
                num_frames=frames,
                framerate=meta["fps"],
                start=meta["start"],
            )
            yield sample


def picture_samples(run: ShardRun, rows: Sequence[Row]) -> Iterator[Sample]:
    captions, pictures, names_of = (
        load_captions(run),
        run.part(PICTURES.name),
        picture_fingerprints(run.recipe, run.plan),
    )
    for row in rows:
        (name,) = names_of(row)
        meta, data = pictures.only(name)
        jpeg, hint = data[: meta["jpeg_bytes"]], data[meta["jpeg_bytes"] :] or None
        width, height = meta["size"]
        sample = _sample(run, row)
        add_picture(
            sample, captions[row.key], jpeg, hint, result=name, source=meta["source"], width=width, height=height
        )
        yield sample


def conversation_samples(run: ShardRun, rows: Sequence[Row]) -> Iterator[Sample]:
    checks = run.part(CONVERSATIONS.name)
    for row in rows:
        assert row.conversation
        names = checked_fingerprints(row)
        metas = [checks.require(name)[0].meta for name in names]
        media = [(meta["extension"], _content(run, ref)) for meta, ref in zip(metas, row.media, strict=True)]
        sample, source = _sample(run, row), metas[0]["source"] if metas else (0, 0)
        add_conversation(sample, row.conversation, media, result=fingerprint(names), source=source)
        yield sample


def _content(run: ShardRun, ref: MediaRef) -> bytes:
    media = run.media(ref)
    if isinstance(media, Path):
        media = media.read_bytes() if media.is_file() else b""
        if hashlib.sha256(media).hexdigest() != ref.digest:
            raise BuildError(f"{ref.name} {CHANGED}")
    return media
