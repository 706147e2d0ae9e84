"""A user's file of columns, which logs each item that it is given."""

import json
from collections import Counter

import numpy as np
from PIL import Image

from mm_assets.shards.dataset import Dataset
from tests.projects import Project

MINE = """
import json
import os
from pathlib import Path

import numpy as np

from mm_assets import Item, Reject


def log(name, items, **facts):
    with (Path(__file__).parent.parent / "calls").open("a") as file:
        for item in items:
            entry = {"name": name, "shape": item.frames.shape, "batch": len(items), "pid": os.getpid()}
            file.write(json.dumps(entry | facts) + "\\n")


def brightness(items: list[Item]) -> list[float | Reject]:
    log("brightness", items)
    return [float(item.frames.mean()) if item.frames.any() else Reject("all black") for item in items]


def colour(items, scale=1):
    log("colour", items)
    return [item.frames.mean(axis=(0, 1, 2)).astype(np.float32) * scale for item in items]


def tint(items):
    log("tint", items)
    return [("red", "green", "blue")[item.columns["colour"].argmax()] for item in items]
"""
BRIGHTNESS = {"brightness": "mine:brightness"}
ALL = BRIGHTNESS | {"colour": "mine:colour", "tint": {"use": "mine:tint", "needs": ["colour"], "frames": 0}}


def with_columns(tmp_path, columns, task="clip", code="", **settings):
    """`code` is added to the file."""
    project = Project(tmp_path / "p", task, **{"keyed": True, "columns": columns} | settings)
    (project.folder / "mine.py").write_text(MINE + code)
    return project


def edit_code(project, old, new, name="mine.py"):
    file = project.folder / name
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def calls(project):
    """What has been logged since the last time."""
    file = project.folder.parent / "calls"
    lines = file.read_text().splitlines() if file.exists() else []
    file.unlink(missing_ok=True)
    return list(map(json.loads, lines))


def counts(project):
    return Counter(call["name"] for call in calls(project))


def values(result, name):
    return {row["key"]: row[name] for row in Dataset(result.path).index(["key", name]).to_pylist()}


def pixels(project):
    """By key, each still picture as Pillow reads it."""
    stills = (row for row in project.rows if row["file"].endswith(".bmp"))
    return {row["id"]: np.asarray(Image.open(project.file(row))) for row in stills}
