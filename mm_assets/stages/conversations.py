"""`conversations`: the proof that each conversation's media decodes and is what its placeholder says."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from mm_assets.engine.lookup import Conditions, stamps, within_pixel_limit
from mm_assets.engine.parts import Entry, refusal
from mm_assets.engine.plan import Plan
from mm_assets.engine.recovery import PublishedSample, Recovered
from mm_assets.engine.rows import MediaRef, Row
from mm_assets.engine.shard import Outcome, ShardRun
from mm_assets.engine.stage import CachedStage, Example, Filler, Size
from mm_assets.engine.store import update_part
from mm_assets.errors import BadSample, BuildError
from mm_assets.fingerprints import fingerprint
from mm_assets.media.jobs import CHANGED, Input, checked
from mm_assets.recipe.model import LIMIT_KEYS
from mm_assets.shards.fields import add_conversation
from mm_assets.shards.sample import Sample

_VERSION = 1
_PICTURE_FORMATS = ("gif", "webp", "png", "avif")
"""These may move and still be opened as a picture."""
_VIDEO_FORMATS = ("mp4", "mov", "mkv", "webm", "avi")


class Conversations(CachedStage):
    name = "conversations"
    description = "Each conversation checked against its media, which is decoded once to prove that it can be."
    counts_as = "media"
    shards_at_once = 2
    recovers = True

    def settings(self, plan: Plan) -> object:
        return _VERSION, self.recipe.limits.listed(*LIMIT_KEYS)

    def results(self, plan: Plan) -> Callable[[Row], list[str]]:
        return _fingerprints

    def conditions(self) -> Conditions:
        return within_pixel_limit(self.recipe)

    def recover(self, sample: PublishedSample) -> Iterator[Recovered]:
        """The index describes only a row's first media."""
        row = sample.row

        def meta() -> dict[str, Any]:
            extension, source = row["files"][0].partition(".")[2], [row["source_width"], row["source_height"]]
            still = json.loads(sample.files()["json"])["conversation"]["media"][0] == "image"
            found = {"extension": extension, "source": source, "still": still}
            is_sure = (still or extension in _VIDEO_FORMATS) and self.conditions()(found)
            return found | {"conditions": stamps(self.recipe, self.conditions())(found) if is_sure else None}

        if row.get("files"):
            yield Recovered(fingerprint(_VERSION, row["media_digest"]), meta, b"")

    def run(self, run: ShardRun) -> Outcome:
        wanted = {name: ref for row in run.rows for name, ref in zip(_fingerprints(row), row.media, strict=True)}
        results = update_part(run, self, wanted, lambda missing: _check(run, missing))
        outcome = results.outcome(run.rows, _fingerprints)
        rejects = dict(outcome.rejects)
        for row in run.rows:
            assert row.conversation
            for kind, name, ref in zip(row.conversation["media"], _fingerprints(row), row.media, strict=True):
                if row.key not in rejects and kind == "image":
                    meta = results.directory[name][0].meta
                    if not meta["still"] and meta["extension"] not in _PICTURE_FORMATS:
                        detail = f"{ref.name} is a video, but stands for <image>; put it in the `video` column."
                        rejects[row.key] = BadSample("bad_conversation", detail)
        return replace(outcome, rejects=rejects)

    def filler(self, run: ShardRun) -> Filler:
        part = run.part(self.name)

        def fill(row: Row, sample: Sample) -> Iterator[Sample]:
            assert row.conversation
            names = _fingerprints(row)
            metas = [part.require(name)[0].meta for name in names]
            media = [(meta["extension"], _content(run, ref)) for meta, ref in zip(metas, row.media, strict=True)]
            source = metas[0]["source"] if metas else (0, 0)
            add_conversation(sample, row.conversation, media, result=fingerprint(names), source=source)
            yield sample

        return fill

    def estimate(self, example: Example) -> Size:
        return Size(sample=sum(media.size for media in example.media))


def _fingerprints(row: Row) -> list[str]:
    return [fingerprint(_VERSION, ref.digest) for ref in row.media]


def _content(run: ShardRun, ref: MediaRef) -> bytes:
    media = run.media(ref)
    if isinstance(media, BadSample):
        raise BuildError(f"{ref.name} cannot be packed. {media.detail}")
    if isinstance(media, Path):
        media = media.read_bytes() if media.is_file() else b""
        if hashlib.sha256(media).hexdigest() != ref.digest:
            raise BuildError(f"{ref.name} {CHANGED}")
    return media


def _check(run: ShardRun, refs: dict[str, MediaRef]) -> Iterator[Entry]:
    names, limits = list(refs), run.recipe.limits
    jobs = ((Input(run.media(ref), ref.digest), limits) for ref in refs.values())
    for number, probe in run.timed("decode", run.decode(checked, jobs)):
        if isinstance(probe, BadSample):
            yield refusal(names[number], probe)
        else:
            meta = {
                "extension": probe.extension,
                "source": [probe.width, probe.height],
                "still": probe.duration is None,
            }
            yield Entry(names[number], meta)
