"""A commented recipe for a source, with its columns, shard size and validation share filled in."""

from __future__ import annotations

import json
import math
import os
import re
from array import array
from collections import Counter
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml

from mm_assets.encoders.identity import Identity
from mm_assets.encoders.pipelines import named_pipeline
from mm_assets.errors import BadSample, UsageError
from mm_assets.fingerprints import hash64
from mm_assets.media.probe import probe
from mm_assets.planning.sizes import estimate
from mm_assets.recipe import Recipe, make_recipe
from mm_assets.recipe.built_ins import CaptionOptions
from mm_assets.recipe.folders import why_unwritable
from mm_assets.recipe.model import Task
from mm_assets.recipe.variables import escaped
from mm_assets.sources.guess import Guess, guess_source
from mm_assets.sources.keys import Hashes, group_links, linked, media_names, naming, validation_ranks
from mm_assets.sources.locator import Locator
from mm_assets.sources.notes import Notes
from mm_assets.sources.rows import read_rows
from mm_assets.stages import graph
from mm_assets.urls import is_url, public_url
from mm_assets.words import counted

_SHARD_BYTES = 1e9
_T5_SMALL = {"text": Identity("t5", "google-t5/t5-small", "", width=512)}
_VALIDATION_SHARE, _VALIDATION_ROWS = 0.02, 2000
_SLACK = 1.0
"""Seconds by which a file that was cut may differ from its span."""

_CAPTION_ADVICE = "For one caption for all rows, set captions.template."
# An example for the keys that are shown even where they are not set, and what each means.
_SOURCE_KEYS = {
    "encoding": ("cp1252", "of the table or the caption files, if not Unicode"),
    "header": ("", "the table has none"),
    "media": ("", ""),
    "root": ("media", "where relative media paths start, if not beside the table"),
    "caption": ("", ""),
    "explode": ("", "a row for each item of these lists"),
    "start": ("", "each row is a clip of its video"),
    "end": ("", ""),
    "key": ("id", "a unique column that names each row"),
    "keep": ("[score]", "columns copied into each sample"),
    "split": ("split", "the source's own splits: a column, or `paths` for folder and file names"),
    "group": ("film", "rows that share this column's value, or their `media`, stay in one split"),
}
_SETTINGS = {
    "diffusion": """\
media:
  short_side: 512      # the aspect ratio is kept; centre-cropped to the encoder's grid
  frames: 33           # at most, for each video
  # fps: 24            # sample faster clips at this rate
text_encoder:
  model: google-t5/t5-small   # your trainer's T5, Flan-T5 or UMT5: a hub name or a folder
video_encoder:
  model: dct           # needs no weights; or your trainer's Cosmos tokenizer or diffusers VAE
layout: nemo           # or plain: safetensors, and no pickles
""",
    "clip": "media:\n  short_side: 512      # larger pictures are shrunk to this\n",
    "conversation": "",
}
_SHOTS = """\
  scenes: {min_seconds: 1}   # each shot is a clip
  # clips: true        # and a long shot several
"""
_CURATION = f"""\
columns:
  motion: motion       # needs: pip install opencv-python-headless
  sharpness: sharpness
  brightness: brightness
  borders: borders
  caption:
    use: caption
    options:
      model: {CaptionOptions().model}   # small, and weak; name a larger one
      # endpoint: http://localhost:8000/v1   # such as vLLM's, which is far faster
duplicates: near
# Choose the bounds by eye, in the report of `mm-assets build --limit 20`. Changing them computes no score again.
# filters:
#   columns:
#     motion: [0.5, null]
#     sharpness: [30, null]
#     brightness: [20, 235]
#     borders: [null, 0.3]
"""
_MODEL_WILL_CAPTION = (
    "There are no caption files, so a model will write the captions, which takes seconds for each on a CPU. "
    "For one caption for all rows, remove the column `caption` and set captions.template."
)


@dataclass(frozen=True)
class Initialised:
    path: Path
    guess: Guess
    recipe: Recipe
    warnings: list[str]


def write_recipe(
    source: str, path: Path, task: Task | None = None, force: bool = False, model: str | None = None
) -> Initialised:
    """`model` is a diffusers pipeline: a hub name, or a folder as the shell would find it."""
    if obstacle := f"{path} is a folder" if os.path.isdir(path) else why_unwritable(path.parent):
        raise UsageError(f"Cannot write the recipe: {obstacle}. Name another file with --output.")
    if path.exists() and not force:
        raise UsageError(f"{path} is there already. Name another file with --output, or pass --force to replace it.")
    if task and task not in _SETTINGS:
        raise UsageError("The hint column cannot be guessed. Use `--task clip`, then set `task` and `source.hint`.")
    guess, folder = guess_source(source), path.absolute().parent
    task = task or ("diffusion" if model else guess.task)

    def from_recipe(place: str) -> str:
        return place if is_url(place) or os.path.isabs(place) else os.path.relpath(place, folder)

    places = {"path": source} | ({"root": guess.source["root"]} if "root" in guess.source else {})
    found = guess.source | {key: from_recipe(place) for key, place in places.items()}
    warnings = list(guess.warnings)
    if "start" in found:
        times = f"{found['start']!r} and {found['end']!r}"
        if _are_cut_already(guess, source):
            del found["start"], found["end"]
            warnings.append(f"The videos are as long as the spans in {times}, so they are taken for cut already.")
        elif task != guess.task:
            raise UsageError(f"Each row is a clip of its video, by {times}. Only `--task diffusion` cuts clips.")
        else:
            warnings.append(f"Each row is cut from its video by {times}. If the files are cut already, remove those.")
    data = {
        "name": _name(source),
        "task": task,
        "source": found,
        "output": "out" if path.stem == "recipe" else f"{path.stem}-out",
        "max_removed": 0.5,
        "downloads": {"skip_noai": True},
    }
    if model:
        data["model"] = from_recipe(model) if os.path.isdir(model) else model
    curation = _curation(guess) if guess.uncaptioned else ""
    shots = _SHOTS if guess.uncaptioned == "footage" and task == guess.task else ""
    if curation:
        data |= yaml.safe_load(curation) | {"media": yaml.safe_load(shots) or {}}
        warnings.append(_MODEL_WILL_CAPTION)
    recipe = make_recipe(data, folder)
    if named := named_pipeline(recipe):
        family = named.usual(recipe)
        motion = {"frames": family.frames, "fps": family.fps} if family.fps else {}
        shape = {"size": family.size} if family.fps else {"buckets": {"pixels": math.prod(family.size)}}
        recipe = make_recipe(data | {"media": shape | motion | (yaml.safe_load(shots) or {})}, folder)
    examples = [(row.texts, row.media) for row in guess.examples if not row.fault]
    size = recipe.samples_per_shard
    if examples:
        pipeline = graph.pipeline(recipe)
        encoders = {role: each for role, each in pipeline.models().items() if not role.startswith("column ")}
        models = {role: each.identify(None) for role, each in encoders.items()} if model else _T5_SMALL
        size = max(1, int(float(f"{_SHARD_BYTES / estimate(pipeline, examples, models)[pipeline.last]:.2g}")))
    groups, said = _rehearse(recipe)
    validation = 0.0 if recipe.source.split else _validation_share(groups, guess.rows)
    recipe = recipe.model_copy(update={"samples_per_shard": size, "validation": validation})
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(
        _text(recipe, guess, found).replace("\nmedia:\n", f"\nmedia:\n{shots}") + curation, encoding="utf-8"
    )
    return Initialised(path, guess, recipe, warnings + said)


def _curation(guess: Guess) -> str:
    lines = _CURATION.splitlines(keepends=True)
    has_motion = guess.uncaptioned == "footage"
    return "".join(line for line in lines if has_motion or "motion" not in line)


def _are_cut_already(guess: Guess, source: str) -> bool:
    """MSR-VTT and Kinetics give each clip's times in the film that it was cut from."""
    data = {"name": "guess", "output": "out", "source": {"path": source, **guess.source}}
    locator, fits = Locator(recipe := make_recipe(data, Path.cwd())), []
    for row in (row for row in guess.examples if not row.fault):
        start, end = row.span or (0, None)
        if start > _SLACK and end and isinstance(cell := row.media[0], str) and (file := locator.local_path(cell)):
            with suppress(BadSample):
                fits.append(abs((probe(file, recipe.limits).duration or 0) - (end - start)) <= _SLACK)
    return 2 * sum(fits) > len(fits)


def _name(source: str) -> str:
    last = source.partition("?")[0].rstrip("/") if is_url(source) else os.path.abspath(source)
    return re.sub(r"[^A-Za-z0-9]+", "_", os.path.basename(last).partition(".")[0]).strip("_")[:40] or "dataset"


def _rehearse(recipe: Recipe) -> tuple[Hashes, list[str]]:
    """The groups of the rows that can be used, and what a build would say of the others and of the source."""
    locator, groups, notes, rows = Locator(recipe), array("Q"), Notes(), 0
    links, splits, by_media = array("Q"), set[str | None](), recipe.source.groups_by_media
    faults: Counter[str] = Counter()
    first: dict[str, str] = {}
    for row in (row for chunk in read_rows(recipe, notes) for row in chunk):
        rows += 1
        lost = (cell for cell in row.media if isinstance(cell, str) and locator.signature(cell) == "missing")
        if not (fault := row.fault) and not (
            row.conversation or recipe.made_captions or any(text.strip() for text in row.texts)
        ):
            cause = "The cell is empty." if row.table else "Beside a picture a.jpg, its caption belongs in a.txt."
            fault = BadSample("no_caption", f"{cause} {_CAPTION_ADVICE}")
        if not fault and (cell := next(lost, None)):
            fault = BadSample("missing", f"There is no file {public_url(cell)[:200]!r}. Check source.root.")
        if fault:
            faults[fault.reason] += 1
            first.setdefault(fault.reason, fault.detail)
        else:
            groups.append(hash64(naming(row, names := media_names(row), by_media).group))
            links.extend(group_links(row, names) if by_media else ())
            splits.add(row.split)
    said = [
        f"{count:,} of {counted(rows, 'row')} will be set aside as {why}. {first[why]}" for why, count in faults.items()
    ]
    if faults.total() > recipe.max_rejected * rows:
        said.append("That is more than max_rejected allows, so a build would publish nothing.")
    if recipe.source.split and "val" not in splits:
        said.append("The source's splits have no `val`, which NeMo needs. Set `validation` to take one from `train`.")
    return linked(np.frombuffer(groups, np.uint64), links), [*notes.warnings.values(), *said]


def _validation_share(groups: Hashes, rows: int) -> float:
    """A short decimal that puts a few usable rows into `val` and leaves some in `train`."""
    ranks = np.unique(validation_ranks(groups))
    if len(ranks) < 2:
        return 0.0
    # More than one, since a row may yet turn out to be unreadable.
    wanted = max(1, min(max(3, round(_VALIDATION_SHARE * rows)), _VALIDATION_ROWS, len(ranks) // 4))
    low, high = ranks[wanted - 1], ranks[min(2 * wanted - 1, len(ranks) - 1)]
    shares = (math.floor(low * 10**digits + 1) / 10**digits for digits in range(2, 13))
    return next(float(share) for share in shares if low < share <= high)


def _quoted(value: object) -> str:
    """JSON is YAML. Characters that YAML would take for line breaks or refuse stay escaped."""
    readable = json.dumps(value, ensure_ascii=False)
    return readable if readable.isprintable() else json.dumps(value)


def _text(recipe: Recipe, guess: Guess, found: Container[str]) -> str:
    source, share = recipe.source, np.format_float_positional(recipe.validation, trim="0")
    lines = [
        f"# {guess.rows:,} rows, with the columns {_quoted(guess.columns)}.",
        "# Check the guesses below. `mm-assets plan` says what a build would do, and `mm-assets build` does it.",
        f"name: {_quoted(recipe.name)}",
        f"model: {_quoted(escaped(recipe.model))}" if recipe.model else f"task: {recipe.task}",
        "source:",
        f"  path: {_quoted(escaped(source.path))}",
    ]
    for key, (example, meaning) in _SOURCE_KEYS.items():
        if key in found:
            value = escaped(source.root or "") if key == "root" else getattr(source, key)
            lines.append(f"  {key}: {_quoted(value)}" + (f"   # {meaning}" if meaning else ""))
        elif example:
            lines.append(f"  # {key}: {example}   # {meaning}")
    if source.caption == "caption" and recipe.has_captions and not any(row.texts for row in guess.examples):
        lines += ["# captions:", "#   template: a photo of my dog   # one caption for all rows"]
    lines += [
        f"output: {_quoted(escaped(recipe.output))}",
        f"samples_per_shard: {recipe.samples_per_shard}   # about 1 GB a shard, with the settings below",
        f"validation: {share}   # of the training rows; NeMo needs a `val` split",
        "max_rejected: 0.25   # above this share of faulty rows, nothing is published",
        "max_removed: 0.5     # or above this share of the last version's rows gone",
        "# exclude: bad.txt   # keys to leave out, one to a line",
        "downloads:",
        "  skip_noai: true    # leave out media whose server opts out of AI training",
    ]
    return "\n".join(lines) + "\n" + (_model_settings(recipe) if recipe.model else _SETTINGS[recipe.task])


def _model_settings(recipe: Recipe) -> str:
    media = recipe.media
    if media.buckets:
        return f"media:\n  buckets: {{pixels: {media.buckets.pixels}}}   # a few shapes of the model's usual area\n"
    return (
        f"media:\n  size: {_quoted(media.size)}   # the model's usual width and height\n"
        f"  frames: {_quoted(media.frames)}   # at most; a list of lengths makes batches fuller\n"
        f"  fps: {media.fps:g}   # faster clips are sampled at this rate\n"
    )
