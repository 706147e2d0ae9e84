"""A small source and its recipe, for each task."""

from __future__ import annotations

import csv
import json
from pathlib import Path

from mm_assets.errors import UsageError
from mm_assets.recipe.folders import why_unwritable
from mm_assets.recipe.model import Task
from mm_assets.starters.drawing import Scene, scenes

_HEADER = "# Written by `mm-assets demo`. Edit it or the files in source/, and build again.\n"
_RECIPE = """\
name: {name}
task: {task}
source:
{source}
output: out
samples_per_shard: 16
validation: 0.1
"""
_TABLE = "  path: source/rows.csv\n  key: id"
_SOURCES = {
    "diffusion": f"{_TABLE}\n  keep: [aesthetic_score]",
    "clip": _TABLE,
    "control": f"{_TABLE}\n  hint: hint",
    "conversation": "  path: source/conversations.json",
}
_SETTINGS = {
    "diffusion": "media:\n  short_side: 128\n  frames: 17\n"
    "text_encoder:\n  model: google-t5/t5-small\nvideo_encoder:\n  model: dct\n",
    "clip": "media:\n  short_side: 224\n",
    "control": "media:\n  short_side: 224\n",
    "conversation": "",
}


def write_demo(folder: Path, task: Task = "diffusion") -> Path:
    """Draw the demo's source in `folder`, and return its recipe. A demo that is there already is left as it is."""
    recipe, source = folder / "recipe.yaml", folder / "source"
    if obstacle := why_unwritable(folder):
        raise UsageError(f"Cannot write the demo: {obstacle}. Name another folder.")
    if recipe.exists():
        text = recipe.read_text(errors="replace")
        if not text.startswith(_HEADER) or f"\ntask: {task}\n" not in text:
            raise UsageError(f"{recipe} is not the recipe of the {task} demo. Name another folder for the demo.")
    elif source.exists():
        raise UsageError(f"{source} is there already, and the demo would write into it. Name another folder.")
    else:
        folder.mkdir(parents=True, exist_ok=True)
        name = "demo" if task == "diffusion" else f"demo_{task}"
        recipe.write_text(_HEADER + _RECIPE.format(name=name, task=task, source=_SOURCES[task]) + _SETTINGS[task])
    table = source / ("conversations.json" if task == "conversation" else "rows.csv")
    if not table.exists():
        _draw(table, task)
    return recipe


def _draw(table: Path, task: Task) -> None:
    (table.parent / "media").mkdir(parents=True, exist_ok=True)
    drawn = scenes(clips=task in ("diffusion", "conversation"))
    paths = [f"media/{scene.save(table.parent / 'media' / f'{scene.seed:02d}').name}" for scene in drawn]
    if task == "conversation":
        table.write_text(json.dumps([_conversation(*pair) for pair in zip(drawn, paths, strict=True)], indent=1))
        return
    rows = []
    for scene, path in zip(drawn, paths, strict=True):
        row = {"id": f"scene-{scene.seed:02d}", "media": path, "caption": scene.caption}
        if task == "diffusion":
            row["aesthetic_score"] = str(4 + scene.seed % 7 / 2)
        if task == "control":
            row["hint"] = f"media/{scene.seed:02d}-edges.png"
            scene.draw(outline=True).save(table.parent / row["hint"])
        rows.append(row)
    with table.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def _conversation(scene: Scene, path: str) -> dict[str, object]:
    media: dict[str, object]
    if scene.motion:
        media, texts = {"video": path}, ["<video>\nWhat happens here?", scene.caption]
    elif scene.seed % 8 == 1:
        media, texts = {}, [f"Imagine this: {scene.caption} What colour is the shape?", f"It is {scene.colour}."]
    else:
        media = {"image": path}
        texts = ["<image>\nWhat is in the picture?", scene.caption, "What colour is it?", f"It is {scene.colour}."]
    turns = [{"from": "gpt" if number % 2 else "human", "value": text} for number, text in enumerate(texts)]
    return {"id": f"scene-{scene.seed:02d}", **media, "conversations": turns}
