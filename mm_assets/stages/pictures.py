"""`pictures`: upright sRGB JPEGs for the `clip` task, and with lossless hints for `control`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from mm_assets.engine.lookup import Conditions, stamps, within_pixel_limit
from mm_assets.engine.parts import Entry, Part, refusal
from mm_assets.engine.plan import Plan
from mm_assets.engine.receipts import Receipt
from mm_assets.engine.recovery import PublishedSample, Recovered
from mm_assets.engine.rows import Row
from mm_assets.engine.shard import Outcome, ShardRun
from mm_assets.engine.stage import CachedStage, Example, Filler, Preview, Size, Thumbnails
from mm_assets.engine.store import update_part
from mm_assets.errors import BadSample
from mm_assets.fingerprints import fingerprint
from mm_assets.grid import Grid
from mm_assets.media.geometry import output_size
from mm_assets.media.jobs import Input, picture_of, with_settings
from mm_assets.recipe.model import GEOMETRY_KEYS, LIMIT_KEYS
from mm_assets.report.gallery import media_thumbnail
from mm_assets.report.previews import LABELS, labels_of, small_thumbnails
from mm_assets.shards.fields import add_picture
from mm_assets.shards.sample import Sample
from mm_assets.storage import Storage

_VERSION = 1
_JPEG_BYTES_PER_PIXEL, _PNG_BYTES_PER_PIXEL = 0.35, 0.6


class Pictures(CachedStage):
    name = "pictures"
    description = (
        "Each picture as an upright sRGB JPEG, shrunk and never enlarged; its hint as a PNG of equal geometry."
    )
    counts_as = "media"
    shards_at_once = 2
    recovers = True

    def settings(self, plan: Plan) -> object:
        return _VERSION, self._shaping(), self.recipe.limits.listed(*LIMIT_KEYS)

    def results(self, plan: Plan) -> Callable[[Row], list[str]]:
        settings = fingerprint(_VERSION, self._shaping())
        return lambda row: [fingerprint(settings, [ref.digest for ref in row.media])]

    def conditions(self) -> Conditions:
        return within_pixel_limit(self.recipe)

    def recover(self, sample: PublishedSample) -> Iterator[Recovered]:
        row = sample.row
        if sample.manifest.task in ("clip", "control"):
            meta: dict[str, Any] = {
                "size": [row["width"], row["height"]],
                "source": [row["source_width"], row["source_height"]],
            }
            if within_pixel_limit(self.recipe)(meta):
                meta["conditions"] = stamps(self.recipe, self.conditions())(meta)
                yield Recovered(
                    row["media_fingerprint"], lambda: meta | {"jpeg_bytes": len(sample.files()["jpg"])}, "picture"
                )

    def run(self, run: ShardRun) -> Outcome:
        names_of = self.results(run.plan)
        wanted = {names_of(row)[0]: row for row in run.rows}
        results = update_part(run, self, wanted, lambda missing: _convert(run, missing))
        labels = labels_of((name, row) for name, row in wanted.items() if not results.fault(name))
        return replace(results.outcome(run.rows, names_of), facts=labels)

    def filler(self, run: ShardRun) -> Filler:
        part, names_of = run.part(self.name), self.results(run.plan)

        def fill(row: Row, sample: Sample) -> Iterator[Sample]:
            (name,) = names_of(row)
            meta, data = part.only(name)
            jpeg, hint = data[: meta["jpeg_bytes"]], data[meta["jpeg_bytes"] :] or None
            width, height = meta["size"]
            add_picture(sample, row.texts, jpeg, hint, result=name, source=meta["source"], width=width, height=height)
            yield sample

        return fill

    def estimate(self, example: Example) -> Size:
        probe, rate = example.media[0].probe, _JPEG_BYTES_PER_PIXEL + _PNG_BYTES_PER_PIXEL * len(example.media[1:])
        try:
            pixels = math.prod(
                output_size(probe.width, probe.height, probe.duration is None, self.recipe.media, Grid())
            )
        except BadSample:
            return Size()
        return Size(size := min(pixels, probe.width * probe.height) * rate, size)

    def preview(self, storage: Storage, receipt: Receipt) -> Preview:
        with Part(storage, receipt.files["part"].path) as part:
            return Preview(thumbnails=small_thumbnails(_thumbnails(part, receipt)))

    def _shaping(self) -> dict[str, Any]:
        return self.recipe.media.listed(*GEOMETRY_KEYS, "quality")


def _thumbnails(part: Part, receipt: Receipt) -> Iterator[Thumbnails]:
    for name, key, caption in receipt.facts.get(LABELS, ()):
        meta, data = part.only(name)
        if uri := media_thumbnail(data[: meta["jpeg_bytes"]]):
            yield Thumbnails(key, caption, [("picture", uri)])


def _convert(run: ShardRun, rows: dict[str, Row]) -> Iterator[Entry]:
    """An entry's data is the JPEG, then the hint's PNG."""
    recipe, names = run.recipe, list(rows)
    inputs = ([Input(run.media(ref), ref.digest) for ref in row.media] for row in rows.values())
    convert = with_settings(picture_of, recipe.media, recipe.limits)
    for number, picture in run.timed("decode", run.decode(convert, inputs)):
        if isinstance(picture, BadSample):
            yield refusal(names[number], picture)
            continue
        meta = {
            "size": [picture.width, picture.height],
            "source": [picture.source_width, picture.source_height],
            "jpeg_bytes": len(picture.data),
        }
        yield Entry(names[number], meta, picture.data + (picture.hint or b""))
