"""A project whose table a test writes cell by cell, and encoders with known faults."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from mm_assets.shards.dataset import Dataset
from tests.projects import Project

ENCODERS = """
import torch
from mm_assets.grid import Grid

class Blind:
    grid = Grid(spatial=2, temporal=1, channels=3)

    def encode(self, pixels):
        return torch.nn.functional.avg_pool3d(self.given(pixels), (1, 2, 2))

    def given(self, pixels):
        return pixels

class Sound(Blind):
    def decode(self, latents):
        return torch.nn.functional.interpolate(latents, scale_factor=(1, 2, 2))

class ZeroToOne(Sound):
    def given(self, pixels):
        return (pixels + 1) / 2

class Swapped(Sound):
    def given(self, pixels):
        return pixels.flip(1)

class Starved(Blind):
    def decode(self, latents):
        raise torch.OutOfMemoryError("CUDA out of memory.")

class Broken(Blind):
    def decode(self, latents):
        raise FileNotFoundError(__file__)
"""


class Table(Project):
    """`rows` are written as they are, and keyed by `id`. `files` maps a name to its content."""

    def __init__(self, folder, rows, files, task="diffusion", **settings):
        super().__init__(folder, task, rows=0, keyed=True, **{"samples_per_shard": 100, **settings})
        for name, content in files.items():
            (self.folder / name).write_bytes(content)
        self.rows = [{"caption": f"a photo of {row['id']}", **row} for row in rows]
        self.save()

    @classmethod
    def of_files(cls, folder, files, task="diffusion", **settings):
        """One row for each file, keyed by its name without the suffix."""
        return cls(folder, [{"id": name.partition(".")[0], "media": name} for name in files], files, task, **settings)

    def save(self):
        columns = dict.fromkeys(name for row in self.rows for name in row)
        table = pa.table({name: [row.get(name) for row in self.rows] for name in columns})
        if columns:
            pq.write_table(table, self.folder / "rows.parquet")


def use_encoder(project, name):
    (project.folder / "faulty.py").write_text(ENCODERS)
    project.set(video_encoder={"model": f"faulty:{name}"})
    return project


def work_of(result):
    return result.texts_encoded, result.media_encoded


def column_of(result, *columns):
    """By key, of each row's last sample."""
    rows = Dataset(result.path).index().to_pylist()
    return {row["key"]: tuple(row[name] for name in columns) if columns[1:] else row[columns[0]] for row in rows}


def members_of(result, key, clip=0):
    dataset = Dataset(result.path)
    (row,) = (row for row in dataset.index().to_pylist() if (row["key"], row["clip"]) == (key, clip))
    return dataset.read(row["shard"], row["offset"], row["size"])


def json_of(result, key):
    return json.loads(members_of(result, key)["json"])
