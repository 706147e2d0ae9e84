"""`text_embeddings`: T5 states of each distinct caption, unpadded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from mm_assets.encoders.models import TextEncoder
from mm_assets.encoders.results import placement
from mm_assets.errors import BadSample
from mm_assets.fingerprints import fingerprint
from mm_assets.recipe import Recipe
from mm_assets.shards.sample import StoredText
from mm_assets.stages.cache import update_part
from mm_assets.stages.captions import CAPTIONS, captions_of, load_captions
from mm_assets.stages.parts import Entry, Part, refusal
from mm_assets.stages.plans import Plan
from mm_assets.stages.rows import Row
from mm_assets.stages.stage import Caching, Outcome, ShardRun, Stage

_VERSION = 1


def text_fingerprints(plan: Plan) -> Callable[[str], str]:
    return functools.partial(fingerprint, _VERSION, plan.identity("text").fingerprint)


def read_text(part: Part, name: str, caption: str) -> StoredText:
    """An entry's data is `[L, D]` fp16 states, then `[L, 2]` int32 character offsets."""
    meta, data = part.only(name)
    length, width = meta["shape"]
    states = np.frombuffer(data, "<f2", length * width).reshape(length, width)
    offsets = np.frombuffer(data, "<i4", offset=states.nbytes).reshape(-1, 2)
    return StoredText(caption, states, meta["truncated"], [(start, end) for start, end in offsets.tolist()])


def _run(run: ShardRun) -> Outcome:
    captions, name_of = load_captions(run), text_fingerprints(run.plan)
    # The empty prompt is stored for classifier-free guidance. It is no row's caption, so it is not counted.
    wanted = {name_of(text): text for texts in (*captions.values(), [""]) for text in texts}
    used: dict[str, str] = {}
    results = update_part(run, wanted, lambda missing: _encode(run, missing, used))
    outcome = results.outcome(run.rows(), lambda row: [name_of(text) for text in captions[row.key]])
    cut = sum(results.directory[name_of(texts[0])][0].meta.get("truncated", False) for texts in captions.values())
    return replace(outcome, facts={"truncated": cut, **used})


def _encode(run: ShardRun, texts: dict[str, str], used: dict[str, str]) -> Iterator[Entry]:
    """Notes in `used` where the encoder ran."""
    encoder: TextEncoder = run.load_encoder()
    used |= placement(encoder)
    # The empty prompt gets a batch of its own, so that every shard stores the same bytes for it.
    for names in ([name for name in texts if texts[name]], [name for name in texts if not texts[name]]):
        for number, result in run.timed("encode", encoder.encode([texts[name] for name in names]) if names else ()):
            if isinstance(result, BadSample):
                yield refusal(names[number], result)
            else:
                data = result.states.astype("<f2").tobytes() + np.array(result.offsets, "<i4").tobytes()
                yield Entry(names[number], {"shape": list(result.states.shape), "truncated": result.truncated}, data)
    run.count_gpu_time(encoder)


def _inputs(recipe: Recipe, plan: Plan) -> Callable[[Row], list[str]]:
    name_of = text_fingerprints(plan)
    return lambda row: [name_of(text) for text in captions_of(row, recipe.captions)]


TEXT_EMBEDDINGS = Stage(
    name="text_embeddings",
    description="T5 states of each caption: unpadded fp16, with token count, truncation flag and character offsets.",
    follows=(CAPTIONS.name,),
    settings=lambda recipe, plan: (_VERSION, plan.identity("text").fingerprint),
    run=_run,
    encoder="text",
    caching=Caching(_inputs, lambda recipe: lambda meta: None, "texts"),
)
