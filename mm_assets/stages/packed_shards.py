"""`packed_shards`: one WebDataset tar and its index, of the rows that no stage set aside."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice

from mm_assets.engine.checks import Check, Verdict
from mm_assets.engine.documents import read_table
from mm_assets.engine.plan import Plan
from mm_assets.engine.receipts import Receipt, read_receipt
from mm_assets.engine.rows import Row
from mm_assets.engine.shard import Outcome, ShardRun
from mm_assets.engine.stage import Contribution, Example, Filler, Preview, Size, Stage, Thumbnails
from mm_assets.errors import Unfit
from mm_assets.fingerprints import fingerprint
from mm_assets.recipe import Recipe
from mm_assets.report.excerpts import excerpt
from mm_assets.report.gallery import stored_pictures
from mm_assets.report.latents import packed_thumbnails
from mm_assets.report.previews import small_thumbnails
from mm_assets.shards.columns import score_column
from mm_assets.shards.sample import Sample
from mm_assets.shards.tar import sample_files
from mm_assets.shards.writing import count_samples, write_shard
from mm_assets.sources.columns import cast
from mm_assets.stages.captions import caption_table
from mm_assets.stages.conditions import ClipTensor
from mm_assets.stages.video_latents import VideoLatents
from mm_assets.storage import Storage

_VERSION = 1
_TAR_BYTES = 5000
_BRIDGE_TOKENS = 512
_CAPTIONS_READ = 100
_LARGEST_SHOWN = 4 * 1024**2


def _readable(receipt: Receipt) -> Verdict:
    written, read = receipt.facts["samples"], receipt.facts["read_back"]
    return Verdict(read == written, f"{read} of {written} samples read back.", "error", {"samples": read})


class PackedShards(Stage):
    name = "packed_shards"
    description = "One WebDataset tar and its index, of the rows that no stage set aside."
    checks = (Check("shard_readable", "The tar is read back as a WebDataset, and its samples counted.", _readable),)

    def __init__(self, recipe: Recipe, earlier: Sequence[Stage]) -> None:
        followed = {name for stage in earlier for name in stage.follows}
        super().__init__(recipe, *(stage for stage in earlier if stage.name not in followed))
        self._earlier = tuple(earlier)

    def settings(self, plan: Plan) -> object:
        task = self.recipe.task
        layout, score = task == "diffusion" and self.recipe.layout, score_column(plan.column_types)
        # The first release wrote a score of 0.0 where its column is spelled in another way.
        respelled = [score] if layout and score not in (None, "aesthetic_score") else []
        return _VERSION, task, layout, plan.column_types, plan.several_captions, *respelled

    def run(self, run: ShardRun) -> Outcome:
        made = [pair for stage in self._earlier for pair in stage.index_columns(run.inputs[stage.name]).items()]
        types, name = run.plan.column_types | dict(sorted(made)), f"{run.shard.name}.tar"
        with run.timing("write"):
            fillers = [filler for stage in self._earlier if (filler := stage.filler(run))]
            samples = (sample for row in run.rows for sample in _filled(row, _blank(row, run.plan), fillers))
            layout = self.recipe.stored_layout
            shard = write_shard(run.storage, run.new_stem(), name, run.shard.split, samples, types, layout)
            read_back = count_samples(run.storage, shard.tar.path)
        files, rows = {"tar": shard.tar, "idx": shard.idx, "index": shard.index}, shard.rows
        facts = {"samples": shard.samples, "read_back": read_back}
        return Outcome(fingerprint(shard.tar.sha256, shard.index.sha256), files, rows, 0, rows, facts=facts)

    def estimate(self, example: Example) -> Size:
        return Size(work=sum(stage.estimate(example).sample for stage in self._earlier) + _TAR_BYTES)

    def counts(self, receipt: Receipt) -> dict[str, int]:
        return {"written": int(receipt.rows > 0 and not receipt.skipped)}

    def preview(self, storage: Storage, receipt: Receipt) -> Preview:
        # A tar of latents holds nothing to look at.
        if any(isinstance(stage, VideoLatents) for stage in self._earlier):
            latents = read_receipt(storage, VideoLatents.name, receipt.shard)
            shown = packed_thumbnails(storage, latents, receipt) if latents else []
        else:
            shown = small_thumbnails(_stored_pictures(storage, receipt))
        rows = ((excerpt(row["key"]), excerpt(row["caption"])) for row in read_table(storage, receipt.files["index"]))
        captions = dict.fromkeys([*((sample.key, sample.caption) for sample in shown), *islice(rows, _CAPTIONS_READ)])
        return Preview(caption_table(captions), shown)

    def conclude(self, storage: Storage, plan: Plan, receipts: Sequence[Receipt]) -> Contribution:
        for receipt in receipts:
            if not _readable(receipt).passed:
                raise Unfit(
                    f"{receipt.shard} does not read back whole. Materialize its {self.name} with `force: true`."
                )
        return Contribution()

    def plan_warnings(self, plan: Plan) -> Iterator[str]:
        if self.recipe.stored_layout != "bridge":
            return
        if unread := [f"`{stage.name}`" for stage in self._earlier if isinstance(stage, ClipTensor)]:
            yield f"Megatron-Bridge trains without {', '.join(unread)}. Train with diffusion_loader to use them."
        if self.recipe.text_encoder.max_tokens > _BRIDGE_TOKENS:
            yield f"Megatron-Bridge cuts embeddings at {_BRIDGE_TOKENS} tokens. Remove text_encoder.max_tokens."
        if not (vae := plan.identity(VideoLatents.role)).details["normalized"]:
            yield f"Megatron-Bridge takes scaled latents, and those of {vae.model} are not. Remove video_encoder.model."


def _blank(row: Row, plan: Plan) -> Sample:
    kept = {name: cast(row.columns.get(name), kind) for name, kind in plan.column_types.items()}
    return Sample(row.source_key, row.clip or 0, kept=kept)


def _filled(row: Row, sample: Sample, fillers: Sequence[Filler]) -> Iterator[Sample]:
    if not fillers:
        yield sample
        return
    for further in fillers[0](row, sample):
        yield from _filled(row, further, fillers[1:])


def _stored_pictures(storage: Storage, receipt: Receipt) -> Iterator[Thumbnails]:
    for row in read_table(storage, receipt.files["index"]):
        if row["media_digest"] and row["size"] <= _LARGEST_SHOWN:
            files = sample_files(storage.read(receipt.files["tar"].path, row["offset"], row["size"]))
            yield Thumbnails(row["key"], row["caption"], stored_pictures(files))
