"""`text_embeddings`: T5 states of each distinct caption, unpadded."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mm_assets.encoders.models import TextEncoder, TextModel
from mm_assets.encoders.results import placement
from mm_assets.engine.checks import Check, all_finite
from mm_assets.engine.lookup import stamps
from mm_assets.engine.parts import Entry, Part, fault_in, refusal
from mm_assets.engine.plan import Plan
from mm_assets.engine.receipts import Receipt, read_receipt
from mm_assets.engine.recovery import PublishedSample, Recovered
from mm_assets.engine.rows import Row
from mm_assets.engine.shard import Outcome, ShardRun
from mm_assets.engine.stage import CachedStage, Contribution, Example, Filler, Preview, Size
from mm_assets.engine.store import update_part
from mm_assets.errors import BadSample
from mm_assets.fingerprints import fingerprint
from mm_assets.recipe import Recipe
from mm_assets.shards.contents import text_bytes
from mm_assets.shards.fields import add_texts
from mm_assets.shards.layouts import read_diffusion
from mm_assets.shards.sample import Sample, StoredText
from mm_assets.shards.tensors import dump_tensors, load_tensors
from mm_assets.shards.version import EMPTY_PROMPT
from mm_assets.stages.captions import Captions
from mm_assets.storage import Storage
from mm_assets.words import counted

_VERSION = 1
_MANY_CUT = 0.1
_CHARACTERS_PER_TOKEN, _USUAL_WIDTH = 3.8, 4096


class TextEmbeddings(CachedStage):
    name = "text_embeddings"
    description = "T5 states of each caption: unpadded fp16, with token count, truncation flag and character offsets."
    role = "text"
    counts_as = "texts"
    recovers = True
    checks = (Check("embeddings_finite", "No NaN or Inf, and nothing that overflows fp16.", all_finite),)

    def __init__(self, recipe: Recipe, captions: Captions) -> None:
        super().__init__(recipe, captions)
        self._captions = captions

    def model(self) -> TextModel:
        return TextModel(self.recipe.text_encoder, self.recipe.folder)

    def settings(self, plan: Plan) -> object:
        return _VERSION, plan.identity(self.role).fingerprint

    def results(self, plan: Plan) -> Callable[[Row], list[str]]:
        name_of = self._fingerprints(plan)
        return lambda row: [name_of(text) for text in row.texts]

    def recover(self, sample: PublishedSample) -> Iterator[Recovered]:
        row, model = sample.row, sample.manifest.models.get(self.role)
        if model is None or row["clip"]:
            return
        name_of = functools.partial(fingerprint, _VERSION, model["fingerprint"])

        def meta(shape: Sequence[int], truncated: bool) -> dict[str, Any]:
            return {
                "shape": list(shape),
                "truncated": truncated,
                "conditions": stamps(self.recipe, self.conditions())({}),
            }

        def meta_of(number: int) -> dict[str, Any]:
            return meta(read_diffusion(sample.files()).texts[number].shape, row["caption_truncated"][number])

        captions = json.loads(sample.files()["json"])["captions"] if row["caption_tokens"][1:] else [row["caption"]]
        for number, caption in enumerate(captions):
            yield Recovered(name_of(caption), functools.partial(meta_of, number), f"text {number}")
        if sample.is_first and (file := sample.beside(EMPTY_PROMPT)):
            states = load_tensors(file)["text"]
            yield Recovered(name_of(""), lambda: meta(states.shape, False), text_bytes(states, [(0, 0)] * len(states)))

    def run(self, run: ShardRun) -> Outcome:
        name_of = self._fingerprints(run.plan)
        # The empty prompt is stored for classifier-free guidance. It is no row's caption, so it is not counted.
        wanted = {name_of(text): text for row in run.rows for text in row.texts} | {name_of(""): ""}
        used: dict[str, str] = {}
        results = update_part(run, self, wanted, lambda missing: _encode(run, missing, used))
        cut = sum(results.directory[name_of(row.texts[0])][0].meta.get("truncated", False) for row in run.rows)
        return replace(results.outcome(run.rows, self.results(run.plan)), facts={"truncated": cut, **used})

    def filler(self, run: ShardRun) -> Filler:
        part, name_of = run.part(self.name), self._fingerprints(run.plan)

        def fill(row: Row, sample: Sample) -> Iterator[Sample]:
            add_texts(sample, [_read(part, name_of(text), text) for text in row.texts], run.plan.several_captions)
            yield sample

        return fill

    def estimate(self, example: Example) -> Size:
        most, model = self.recipe.text_encoder.max_tokens, example.models.get(self.role)
        tokens = sum(min(len(text) / _CHARACTERS_PER_TOKEN + 1, most) for text in example.texts)
        size = tokens * (2 * ((model and model.width) or _USUAL_WIDTH) + 8)
        return Size(size, size)

    def preview(self, storage: Storage, receipt: Receipt) -> Preview:
        captions = read_receipt(storage, self._captions.name, receipt.shard)
        return self._captions.preview(storage, captions) if captions else Preview()

    def conclude(self, storage: Storage, plan: Plan, receipts: Sequence[Receipt]) -> Contribution:
        def empty_prompt() -> dict[str, bytes]:
            name = self._fingerprints(plan)("")
            with Part(storage, receipts[0].files["part"].path) as part:
                if fault_in(part.require(name)):
                    return {}
                return {EMPTY_PROMPT: dump_tensors({"text": _read(part, name, "").states})}

        return Contribution({self.role: plan.identity(self.role)}, {"text": "float16"}, empty_prompt)

    def warnings(self, receipts: Sequence[Receipt]) -> Iterator[str]:
        cut, rows = sum(receipt.facts["truncated"] for receipt in receipts), sum(receipt.rows for receipt in receipts)
        if cut > _MANY_CUT * rows:
            yield (
                f"The caption of {cut:,} of {counted(rows, 'row')} is cut at text_encoder.max_tokens. "
                "Shorten the captions, or raise the limit if the trainer takes more."
            )

    def _fingerprints(self, plan: Plan) -> Callable[[str], str]:
        return functools.partial(fingerprint, _VERSION, plan.identity(self.role).fingerprint)


def _read(part: Part, name: str, caption: str) -> StoredText:
    """An entry's data is `[L, D]` fp16 states, then `[L, 2]` int32 character offsets."""
    meta, data = part.only(name)
    length, width = meta["shape"]
    states = np.frombuffer(data, "<f2", length * width).reshape(length, width)
    offsets = np.frombuffer(data, "<i4", offset=states.nbytes).reshape(-1, 2)
    return StoredText(caption, states, meta["truncated"], [(start, end) for start, end in offsets.tolist()])


def _encode(run: ShardRun, texts: dict[str, str], used: dict[str, str]) -> Iterator[Entry]:
    """Notes in `used` where the encoder ran."""
    encoder: TextEncoder = run.load_model()
    used |= placement(encoder)
    # The empty prompt gets a batch of its own, so that every shard stores the same bytes for it.
    for names in ([name for name in texts if texts[name]], [name for name in texts if not texts[name]]):
        for number, result in run.timed("encode", encoder.encode([texts[name] for name in names]) if names else ()):
            if isinstance(result, BadSample):
                yield refusal(names[number], result)
            else:
                data = text_bytes(result.states, result.offsets)
                yield Entry(names[number], {"shape": list(result.states.shape), "truncated": result.truncated}, data)
    run.count_gpu_time(encoder)
