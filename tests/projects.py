"""A small project of any task that a test can edit and build again: media, a table and a recipe.

    project = Project(tmp_path / "p", "clip", rows=8, keyed=True, validation=0.3)    # any recipe key may follow
    result = project.build()                    # without Dagster; mm_assets.build(project.path) goes through it
    project.set_text(0, "another caption")      # every edit is saved at once
    project.set(media={"short_side": 48})       # merged into the recipe; None removes a key
    assert_same_samples(project.build().path, project.from_nothing())

`cells` is how the table holds media: "paths", "bytes", or the address of a server for `project.folder`.
"""

import atexit
import functools
import io
import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from PIL import Image

from mm_assets.planning.status import status
from mm_assets.recipe import load_recipe
from mm_assets.shards.dataset import Dataset
from mm_assets.shards.layouts import read_diffusion
from mm_assets.shards.tensors import bfloat16_to_floats
from mm_assets.stages import graph
from tests.driving import drive

TASKS = ("diffusion", "clip", "control", "conversation")


def picture(seed, size=(64, 48), kind="BMP"):
    """Unlike for each seed. As BMP, all pictures of one size are equally long."""
    colours = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC).save(file, kind)
    return file.getvalue()


def clip(seed, frames=9, size=(64, 48)):
    """An MP4 of a picture that slides."""
    import av

    pixels, file = np.asarray(Image.open(io.BytesIO(picture(seed, size)))), io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=25, width=size[0], height=size[1])
        for number in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(pixels, 2 * number, 1), format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


@functools.cache
def tiny_t5(seed=0):
    """A folder that all projects of this process share. Copy it before changing it."""
    from tests.models import save_t5

    folder = tempfile.mkdtemp(prefix="tiny-t5-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return save_t5(folder, seed=seed)


class Project:
    """`rows` are dicts of `id`, `text`, `file`, `hint` and `score`. For `diffusion`, every fourth file is a clip.

    Rows have hints for `control`, and where `source` names the column. With `model`, no tiny T5 is named.
    """

    def __init__(self, folder, task="diffusion", rows=10, *, keyed=False, cells="paths", **settings):
        self.folder, self.task, self.cells = Path(folder), task, cells
        self.rows, self._made = [], 0
        (self.folder / "media").mkdir(parents=True)
        self.settings = {
            "name": "tiny",
            "task": task,
            "source": {"path": "rows.parquet"},
            "output": "out",
            "samples_per_shard": 4,
            "media": {"short_side": 32, "frames": 5},
        }
        self.settings["source"] |= ({"key": "id"} if keyed else {}) | ({"hint": "hint"} if task == "control" else {})
        self.settings["source"] |= {"hint": "hint"} if "hint" in settings.get("source", {}) else {}
        if task == "diffusion" and "model" not in settings and "model" not in settings.get("text_encoder", {}):
            self.settings["text_encoder"] = {"model": str(tiny_t5())}
        self.add_rows(rows)
        self.set(**settings)

    @property
    def path(self):
        return self.folder / "recipe.yaml"

    @property
    def out(self):
        return self.folder / self.settings["output"]

    @property
    def recipe(self):
        return load_recipe(self.path)

    @property
    def pipeline(self):
        return graph.pipeline(self.recipe)

    def build(self, models=None, **how):
        return drive(self.recipe, models, **how)

    def status(self):
        return status(self.recipe)

    def from_nothing(self, models=None):
        """The path of today's source and recipe, built into a new output."""
        output = tempfile.mkdtemp(prefix="fresh-", dir=self.folder.parent)
        return drive(self.recipe.model_copy(update={"output": output}), models).path

    def set(self, **settings):
        self.settings = _merged(self.settings, settings)
        self.path.write_text(yaml.safe_dump(self.settings, sort_keys=False))

    def save(self):
        """Write the table. Call it after changing `rows` directly."""
        pq.write_table(pa.Table.from_pylist([self._record(row) for row in self.rows]), self.folder / "rows.parquet")

    def add_rows(self, count, at=None):
        for _ in range(count):
            number = self._next()
            moving = self.task == "diffusion" and number % 4 == 3
            row = {"id": f"row-{number}", "text": f"a photo of cat {number}", "score": number / 2}
            row["file"] = f"media/{number}.{'mp4' if moving else 'bmp'}"
            self.file(row).write_bytes(clip(number) if moving else picture(number))
            if "hint" in self.settings["source"]:
                row["hint"], seed = f"media/{number}-hint.{'mp4' if moving else 'png'}", 10_000 + number
                self.file(row, "hint").write_bytes(clip(seed) if moving else picture(seed, kind="PNG"))
            self.rows.insert(len(self.rows) if at is None else at, row)
        self.save()

    def remove_row(self, number):
        del self.rows[number]
        self.save()

    def set_text(self, number, text):
        """The caption, or a conversation's answer."""
        self.rows[number]["text"] = text
        self.save()

    def file(self, row, column="file"):
        """The media of a row, or of the row of that number."""
        return self.folder / (self.rows[row] if isinstance(row, int) else row)[column]

    def replace_file(self, number, content=None, column="file"):
        """Other content under the same name and mtime; by default a new picture, as long as a BMP before it."""
        file = self.file(number, column)
        before = file.stat()
        file.write_bytes(picture(self._next()) if content is None else content)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        if self.cells == "bytes":
            self.save()

    def rename_file(self, number):
        file, name = self.file(number), f"media/renamed-{self._next()}{self.file(number).suffix}"
        file.rename(self.folder / name)
        self.rows[number]["file"] = name
        self.save()

    def _next(self):
        self._made += 1
        return self._made - 1

    def _record(self, row):
        def cell(column):
            if self.cells == "bytes":
                return self.file(row, column).read_bytes()
            return row[column] if self.cells == "paths" else f"{self.cells}/{row[column]}"

        record = {"id": row["id"], "score": row["score"]}
        if self.task == "conversation":
            turns = [{"from": "human", "value": "<image>\nWhat is it?"}, {"from": "gpt", "value": row["text"]}]
            return record | {"image": cell("file"), "conversations": turns}
        return (
            record | {"media": cell("file"), "caption": row["text"]} | ({"hint": cell("hint")} if "hint" in row else {})
        )


def _merged(settings, changes):
    merged = dict(settings)
    for name, value in changes.items():
        before = settings.get(name)
        merged[name] = _merged(before if isinstance(before, dict) else {}, value) if isinstance(value, dict) else value
    return {name: value for name, value in merged.items() if value is not None}


def samples_of(path):
    """By key and clip: a sample's index row without its place, its JSON, and its other files or `tensors`."""
    dataset, samples = Dataset(path), {}
    for row in dataset.index().to_pylist():
        files = dataset.read(row.pop("shard"), row.pop("offset"), row.pop("size"))
        sample = {"index": row, "json": json.loads(files["json"]), "files": files, "tensors": []}
        if dataset.manifest.task == "diffusion":
            tensors = read_diffusion(files)
            sample |= {"files": sorted(files), "tensors": [bfloat16_to_floats(tensors.latent), *tensors.texts]}
            if more := [name for name in files if name.endswith("more_tensors.safetensors")]:
                sample["more_tensors"] = files[more[0]]
        assert samples.setdefault((row["key"], row["clip"]), sample) is sample, f"{row['key']} is packed twice"
    return samples


def rejects_of(path):
    """Each key's reason."""
    return {reject["key"]: reject["reason"] for reject in Dataset(path).rejects().to_pylist()}


def tars_of(path):
    return {file.name: file.read_bytes() for file in sorted(Path(path).glob("*.tar"))}


def assert_same_samples(path, other):
    """Equal keys, splits, JSON, files and rejects, and tensors equal within rounding. Shards may differ."""
    ours, theirs = samples_of(path), samples_of(other)
    assert sorted(ours) == sorted(theirs)
    for name, sample in ours.items():
        for tensor, expected in zip(sample.pop("tensors"), theirs[name].pop("tensors"), strict=True):
            np.testing.assert_allclose(tensor, expected, rtol=2**-7, atol=2e-3, equal_nan=False, err_msg=str(name))
        assert sample == theirs[name], name
    assert Dataset(path).rejects().to_pylist() == Dataset(other).rejects().to_pylist()
