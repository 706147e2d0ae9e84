"""A small source and its recipe, for each task."""

from __future__ import annotations

import csv
import json
from collections.abc import Callable
from dataclasses import dataclass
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
_KEYED = "\n  key: id"
_PICTURES = "media:\n  short_side: 224\n"
_ENCODERS = """\
media:
  short_side: 128
  frames: 17
text_encoder:
  model: google-t5/t5-small
video_encoder:
  model: dct
"""


@dataclass(frozen=True)
class Demo:
    name: str
    table: str
    source: str
    """Further lines of the recipe's `source`."""
    settings: str
    row: Callable[[Scene, Path], dict[str, object]]
    """The table's row for a scene that has been saved in this file."""
    has_clips: bool = False


def write_demo(folder: Path, task: Task = "diffusion") -> Path:
    """Draw the demo's source in `folder`, and return its recipe. A demo that is there already is left as it is."""
    demo, recipe, source = DEMOS[task], folder / "recipe.yaml", folder / "source"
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
        keys = f"  path: source/{demo.table}{demo.source}"
        recipe.write_text(_HEADER + _RECIPE.format(name=demo.name, task=task, source=keys) + demo.settings)
    if not (source / demo.table).exists():
        _draw(source / demo.table, demo)
    return recipe


def _draw(table: Path, demo: Demo) -> None:
    media = table.parent / "media"
    media.mkdir(parents=True, exist_ok=True)
    rows = [demo.row(scene, scene.save(media / f"{scene.seed:02d}")) for scene in scenes(clips=demo.has_clips)]
    if table.suffix == ".json":
        table.write_text(json.dumps(rows, indent=1))
        return
    with table.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def _captioned(scene: Scene, file: Path) -> dict[str, object]:
    return {"id": f"scene-{scene.seed:02d}", "media": f"media/{file.name}", "caption": scene.caption}


def _scored(scene: Scene, file: Path) -> dict[str, object]:
    return _captioned(scene, file) | {"aesthetic_score": str(4 + scene.seed % 7 / 2)}


def _hinted(scene: Scene, file: Path) -> dict[str, object]:
    hint = file.with_name(f"{scene.seed:02d}-edges.png")
    scene.draw(outline=True).save(hint)
    return _captioned(scene, file) | {"hint": f"media/{hint.name}"}


def _conversation(scene: Scene, file: Path) -> dict[str, object]:
    media: dict[str, object]
    path = f"media/{file.name}"
    if scene.motion:
        media, texts = {"video": path}, ["<video>\nWhat happens here?", scene.caption]
    elif scene.seed % 8 == 1:
        media, texts = {}, [f"Imagine this: {scene.caption} What colour is the shape?", f"It is {scene.colour}."]
    else:
        media = {"image": path}
        texts = ["<image>\nWhat is in the picture?", scene.caption, "What colour is it?", f"It is {scene.colour}."]
    turns = [{"from": "gpt" if number % 2 else "human", "value": text} for number, text in enumerate(texts)]
    return {"id": f"scene-{scene.seed:02d}", **media, "conversations": turns}


DEMOS: dict[Task, Demo] = {
    "diffusion": Demo("demo", "rows.csv", f"{_KEYED}\n  keep: [aesthetic_score]", _ENCODERS, _scored, has_clips=True),
    "clip": Demo("demo_clip", "rows.csv", _KEYED, _PICTURES, _captioned),
    "control": Demo("demo_control", "rows.csv", f"{_KEYED}\n  hint: hint", _PICTURES, _hinted),
    "conversation": Demo("demo_conversation", "conversations.json", "", "", _conversation, has_clips=True),
}
