"""`text_embeddings`: the text encoder's states for each distinct caption, and a pipeline's other text tensors."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mm_assets.encoders.mismatches import t5_mismatches
from mm_assets.encoders.models import Model, TextEncoder
from mm_assets.encoders.pipeline_models import text_model
from mm_assets.encoders.pipelines import NamedPipeline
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
from mm_assets.shards.layouts import PROMPT_TENSORS, read_diffusion, read_more_tensors
from mm_assets.shards.sample import Sample, StoredText
from mm_assets.shards.tensors import BFLOAT16, dtype_name, dump_tensors, load_tensors
from mm_assets.shards.version import EMPTY_PROMPT
from mm_assets.stages.captions import Captions
from mm_assets.storage import Storage
from mm_assets.words import counted

_VERSION = 1
_MANY_CUT = 0.1
_CHARACTERS_PER_TOKEN, _USUAL_WIDTH = 3.8, 4096


class TextEmbeddings(CachedStage):
    name = "text_embeddings"
    description = "The text encoders' states for each caption, with its token count and whether it was cut."
    role = "text"
    counts_as = "texts"
    recovers = True
    checks = (Check("embeddings_finite", "No NaN or Inf, and nothing that overflows fp16.", all_finite),)

    def __init__(self, recipe: Recipe, captions: Captions, pipeline: NamedPipeline | None = None) -> None:
        super().__init__(recipe, captions)
        self._captions, self._pipeline = captions, pipeline

    def model(self) -> Model[TextEncoder]:
        return text_model(self.recipe, self._pipeline)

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

        is_prompt = model["kind"] == "prompt"
        listed = [name for name in PROMPT_TENSORS if is_prompt and name in sample.manifest.tensors]

        def meta(states: NDArray[Any], truncated: bool, beside: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
            stamp = stamps(self.recipe, self.conditions())({})
            return _meta(states, truncated, beside if is_prompt else None) | {"conditions": stamp}

        def meta_of(number: int) -> dict[str, Any]:
            files = sample.files()
            beside = {name: read_more_tensors(files)[name][number] for name in listed}
            return meta(read_diffusion(files).texts[number], row["caption_truncated"][number], beside)

        captions = json.loads(sample.files()["json"])["captions"] if row["caption_tokens"][1:] else [row["caption"]]
        for number, caption in enumerate(captions):
            content = f"{'prompt' if listed else 'text'} {number}"
            yield Recovered(name_of(caption), functools.partial(meta_of, number), content)
        if sample.is_first and (file := sample.beside(EMPTY_PROMPT)):
            tensors = load_tensors(file)
            states, beside = tensors["text"], {name: tensors[name][0] for name in listed}
            data = text_bytes(states, [] if is_prompt else [(0, 0)] * len(states), beside.values())
            yield Recovered(name_of(""), lambda: meta(states, False, beside), data)

    def run(self, run: ShardRun) -> Outcome:
        name_of = self._fingerprints(run.plan)
        # The empty prompt is stored for classifier-free guidance. It is no row's caption, so it is not counted.
        wanted = {name_of(text): text for row in run.rows for text in row.texts} | {name_of(""): ""}
        used: dict[str, str] = {}
        results = update_part(run, self, wanted, lambda missing: _encode(run, missing, used))
        cut = sum(results.directory[name_of(row.texts[0])][0].meta.get("truncated", False) for row in run.rows)
        facts: dict[str, Any] = {"truncated": cut, **used}
        metas = (slots[0].meta for _, slots in sorted(results.directory.items()))
        if tensors := next((meta["tensors"] for meta in metas if "tensors" in meta), None):
            facts["tensors"] = {name: dtype for name, dtype, _ in tensors}
        return replace(results.outcome(run.rows, self.results(run.plan)), facts=facts)

    def filler(self, run: ShardRun) -> Filler:
        part, name_of = run.part(self.name), self._fingerprints(run.plan)

        def fill(row: Row, sample: Sample) -> Iterator[Sample]:
            add_texts(sample, [_read(part, name_of(text), text) for text in row.texts], run.plan.several_captions)
            yield sample

        return fill

    def estimate(self, example: Example) -> Size:
        most, model = self.recipe.text_encoder.max_tokens, example.models.get(self.role)
        is_padded = self._pipeline and self._pipeline.family.returns and self._pipeline.family.is_padded
        tokens = sum(most if is_padded else min(len(text) / _CHARACTERS_PER_TOKEN + 1, most) for text in example.texts)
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
                text = _read(part, name, "")
            beside = {name: array[None] for name, array in text.beside.items()}
            return {EMPTY_PROMPT: dump_tensors({"text": text.states, **beside})}

        identity = plan.identity(self.role)
        tensors = next((each.facts["tensors"] for each in receipts if "tensors" in each.facts), {"text": "float16"})
        # The manifest names the pipeline for the loaders, so naming one publishes a version even of equal tars.
        return Contribution({self.role: identity}, tensors, empty_prompt, identity.details.get("pipeline"))

    def plan_warnings(self, plan: Plan) -> Iterable[str]:
        return t5_mismatches(self.recipe, plan.identity(self.role))

    def warnings(self, receipts: Sequence[Receipt]) -> Iterator[str]:
        cut, rows = sum(receipt.facts["truncated"] for receipt in receipts), sum(receipt.rows for receipt in receipts)
        if cut > _MANY_CUT * rows:
            yield (
                f"The caption of {cut:,} of {counted(rows, 'row')} is cut at text_encoder.max_tokens. "
                "Shorten the captions, or raise the limit if the trainer takes more."
            )

    def _fingerprints(self, plan: Plan) -> Callable[[str], str]:
        return functools.partial(fingerprint, _VERSION, plan.identity(self.role).fingerprint)


def _meta(states: NDArray[Any], truncated: bool, beside: Mapping[str, NDArray[Any]] | None) -> dict[str, Any]:
    """`beside` is None for our own T5, whose data is `[L, D]` fp16 states, then `[L, 2]` int32 character offsets.

    A pipeline's data is the `tensors` that its meta lists.
    """
    meta: dict[str, Any] = {"shape": list(states.shape), "truncated": truncated}
    if beside is not None:
        meta["tensors"] = [
            [name, dtype_name(each), list(each.shape)] for name, each in {"text": states, **beside}.items()
        ]
    return meta


def _read(part: Part, name: str, caption: str) -> StoredText:
    meta, data = part.only(name)
    arrays, start = {}, 0
    for tensor, dtype, shape in meta.get("tensors") or [["text", "float16", meta["shape"]]]:
        kind = BFLOAT16 if dtype == "bfloat16" else np.dtype(dtype)
        arrays[tensor] = np.frombuffer(data, kind, math.prod(shape), start).reshape(shape)
        start += arrays[tensor].nbytes
    offsets = np.frombuffer(data[start:], "<i4").reshape(-1, 2).tolist()
    return StoredText(caption, arrays.pop("text"), meta["truncated"], list(map(tuple, offsets)), arrays)


def _encode(run: ShardRun, texts: dict[str, str], used: dict[str, str]) -> Iterator[Entry]:
    """Notes in `used` where the encoder ran."""
    encoder: TextEncoder = run.load_model()
    used |= placement(encoder)
    # The empty prompt gets a batch of its own, so that every shard stores the same bytes for it.
    for names in ([name for name in texts if texts[name]], [name for name in texts if not texts[name]]):
        for number, result in run.timed("encode", encoder.encode([texts[name] for name in names]) if names else ()):
            if isinstance(result, BadSample):
                yield refusal(names[number], result)
            elif (found := result.beside) is None:
                states = result.states.astype("<f2", copy=False)
                yield Entry(names[number], _meta(states, result.truncated, None), text_bytes(states, result.offsets))
            else:
                states, beside = _typed(result.states), {n: _typed(found[n]) for n in PROMPT_TENSORS if n in found}
                yield Entry(
                    names[number], _meta(states, result.truncated, beside), text_bytes(states, [], beside.values())
                )
    run.count_gpu_time(encoder)


def _typed(array: NDArray[Any]) -> NDArray[Any]:
    return array.view(BFLOAT16) if array.dtype == np.uint16 else array
