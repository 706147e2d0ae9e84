"""Encoders that a team might swap in. They need no torch, so a run that uses them starts in a moment."""

import time
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mm_assets import TextEncoderResource, VideoEncoderResource
from mm_assets.encoders.dct import DctEncoder
from mm_assets.encoders.identity import Identity
from mm_assets.encoders.results import Embedding, checked_latent
from mm_assets.grid import Grid
from mm_assets.recipe.model import TextEncoderSettings, VideoEncoderSettings
from tests.projects import Project


@dataclass(frozen=True)
class WordModel:
    """A token for each word. It waits while the file `hold` is in the project, and fails while `broken` is."""

    settings: TextEncoderSettings
    folder: Path

    def identify(self, previous=None):
        return Identity("words", "words", "words-1", width=4)

    def load(self, identity):
        with (self.folder / "loads.txt").open("a") as log:
            print(self.settings.device, self.settings.batch_size, file=log)
        return self

    def encode(self, texts):
        while (self.folder / "hold").exists():
            time.sleep(0.1)
        if (self.folder / "broken").exists():
            raise RuntimeError("The encoder is broken.")
        for index, text in enumerate(texts):
            states = np.array([[zlib.crc32(word.encode()) % 100] * 4 for word in [*text.split(), ""]], np.float16)
            yield index, Embedding(states, False, [(0, 0)] * len(states))


class Words(TextEncoderResource):
    def model(self, recipe):
        return WordModel(super().model(recipe).settings, recipe.folder)


class NanOnBlack(DctEncoder):
    def encode(self, clips):
        nan = checked_latent(np.float32([np.nan]))
        return [latent if clip.any() else nan for clip, latent in zip(clips, super().encode(clips), strict=True)]


@dataclass(frozen=True)
class FaultyModel:
    settings: VideoEncoderSettings

    def identify(self, previous=None):
        return Identity("faulty", "faulty", "faulty-1", grid=Grid())

    def load(self, identity):
        return NanOnBlack(self.settings.batch_size)


class Faulty(VideoEncoderResource):
    def model(self, recipe):
        return FaultyModel(super().model(recipe).settings)


RESOURCES = {"text_encoder": Words(), "video_encoder": Faulty()}


def project_in(folder, **settings):
    """Pictures in two shards, for `RESOURCES`. Its text model does not exist."""
    project = Project(
        folder, rows=3, keyed=True, **{"samples_per_shard": 2, "text_encoder": {"model": "./absent"}, **settings}
    )
    project.set(max_rejected=settings.get("max_rejected", 0.5))
    return project


def build_without_dagster(project):
    recipe = project.recipe
    return project.build({"text": Words().model(recipe), "video": Faulty().model(recipe)})


def blacken(project, row):
    from PIL import Image

    Image.new("RGB", (64, 48)).save(project.file(row), "BMP")
