"""`conversations`: the proof that each conversation's media decodes and is what its placeholder says."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from mm_assets.errors import BadSample
from mm_assets.fingerprints import fingerprint
from mm_assets.media.pool import shared_pool
from mm_assets.stages.cache import update_part
from mm_assets.stages.decoding import Input, checked
from mm_assets.stages.parts import Entry, refusal
from mm_assets.stages.pictures import within_pixel_limit
from mm_assets.stages.rows import MediaRef, Row
from mm_assets.stages.stage import RAW, Caching, Outcome, ShardRun, Stage

_VERSION = 1
_PICTURE_FORMATS = ("gif", "webp", "png", "avif")
"""These may move and still be opened as a picture."""


def checked_fingerprints(row: Row) -> list[str]:
    return [fingerprint(_VERSION, ref.digest) for ref in row.media]


def _run(run: ShardRun) -> Outcome:
    rows = run.rows()
    wanted = {name: ref for row in rows for name, ref in zip(checked_fingerprints(row), row.media, strict=True)}
    results = update_part(run, wanted, lambda missing: _check(run, missing))
    outcome = results.outcome(rows, checked_fingerprints)
    rejects = dict(outcome.rejects)
    for row in rows:
        assert row.conversation
        for kind, name, ref in zip(row.conversation["media"], checked_fingerprints(row), row.media, strict=True):
            if row.key not in rejects and kind == "image":
                meta = results.directory[name][0].meta
                if not meta["still"] and meta["extension"] not in _PICTURE_FORMATS:
                    detail = f"{ref.name} is a video, but stands for <image>; put it in the `video` column."
                    rejects[row.key] = BadSample("bad_conversation", detail)
    return replace(outcome, rejects=rejects)


def _check(run: ShardRun, refs: dict[str, MediaRef]) -> Iterator[Entry]:
    names, limits = list(refs), run.recipe.limits
    jobs = ((Input(run.media(ref), ref.digest), limits) for ref in refs.values())
    stream = shared_pool().stream(checked, jobs, limits.decode_seconds)
    run.resources.callback(stream.close)
    for number, probe in run.timed("decode", stream):
        if isinstance(probe, BadSample):
            yield refusal(names[number], probe)
        else:
            meta = {
                "extension": probe.extension,
                "source": [probe.width, probe.height],
                "still": probe.duration is None,
            }
            yield Entry(names[number], meta)


CONVERSATIONS = Stage(
    name="conversations",
    description="Each conversation checked against its media, which is decoded once to prove that it can be.",
    follows=(RAW,),
    settings=lambda recipe, plan: (_VERSION, recipe.limits.model_dump()),
    run=_run,
    caching=Caching(lambda recipe, plan: checked_fingerprints, within_pixel_limit, "media"),
    shards_at_once=2,
)
