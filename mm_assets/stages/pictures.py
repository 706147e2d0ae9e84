"""`pictures`: upright sRGB JPEGs for the `clip` task, and with lossless hints for `control`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from mm_assets.errors import BadSample
from mm_assets.fingerprints import fingerprint
from mm_assets.media.pool import shared_pool
from mm_assets.recipe import Recipe
from mm_assets.stages.cache import update_part
from mm_assets.stages.decoding import Input, picture_of, with_settings
from mm_assets.stages.parts import Entry, refusal
from mm_assets.stages.plans import Plan
from mm_assets.stages.rows import Row
from mm_assets.stages.stage import RAW, Caching, Conditions, Outcome, ShardRun, Stage

_VERSION = 1


def _shaping(recipe: Recipe) -> dict[str, Any]:
    return recipe.media.model_dump(include={"short_side", "image_short_side", "size", "buckets", "quality"})


def picture_fingerprints(recipe: Recipe, plan: Plan) -> Callable[[Row], list[str]]:
    settings = fingerprint(_VERSION, _shaping(recipe))
    return lambda row: [fingerprint(settings, [ref.digest for ref in row.media])]


def within_pixel_limit(recipe: Recipe) -> Conditions:
    return lambda meta: "reason" in meta or meta["source"][0] * meta["source"][1] <= recipe.limits.pixels


def _run(run: ShardRun) -> Outcome:
    rows, names_of = run.rows(), picture_fingerprints(run.recipe, run.plan)
    results = update_part(run, {names_of(row)[0]: row for row in rows}, lambda missing: _convert(run, missing))
    return results.outcome(rows, names_of)


def _convert(run: ShardRun, rows: dict[str, Row]) -> Iterator[Entry]:
    """An entry's data is the JPEG, then the hint's PNG."""
    recipe, names = run.recipe, list(rows)
    inputs = ([Input(run.media(ref), ref.digest) for ref in row.media] for row in rows.values())
    convert = with_settings(picture_of, recipe.media, recipe.limits)
    stream = shared_pool().stream(convert, inputs, recipe.limits.decode_seconds)
    run.resources.callback(stream.close)
    for number, picture in run.timed("decode", stream):
        if isinstance(picture, BadSample):
            yield refusal(names[number], picture)
            continue
        meta = {
            "size": [picture.width, picture.height],
            "source": [picture.source_width, picture.source_height],
            "jpeg_bytes": len(picture.data),
        }
        yield Entry(names[number], meta, picture.data + (picture.hint or b""))


PICTURES = Stage(
    name="pictures",
    description="Each picture as an upright sRGB JPEG, shrunk and never enlarged; its hint as a PNG of equal geometry.",
    follows=(RAW,),
    settings=lambda recipe, plan: (_VERSION, _shaping(recipe), recipe.limits.model_dump()),
    run=_run,
    caching=Caching(picture_fingerprints, within_pixel_limit, "media"),
    shards_at_once=2,
)
