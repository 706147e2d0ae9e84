"""Encoders without torch, so a worker starts quickly. The video one logs its work and can be made to wait or fail."""

import hashlib
import json
import os
import signal
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mm_assets.encoders.dct import DctEncoder
from mm_assets.encoders.identity import Identity
from mm_assets.encoders.results import Embedding
from mm_assets.errors import BuildError
from mm_assets.grid import Grid
from mm_assets.recipe.model import TextEncoderSettings, VideoEncoderSettings

SETTINGS = {"text_encoder": {"model": "letters"}, "samples_per_shard": 3}
HELD_AT = 5
"""With the order `hold`, a process waits at this clip: the second of its second shard."""


class Overheated(BuildError):
    def __init__(self, degrees, card):
        super().__init__(f"Card {card} is at {degrees} degrees.")


@dataclass(frozen=True)
class Letters:
    settings: TextEncoderSettings = TextEncoderSettings(model="letters")  # noqa: RUF009

    def identify(self, previous=None):
        return Identity("letters", "letters", "letters", width=4)

    def load(self, identity):
        return self

    def encode(self, texts):
        for number, text in enumerate(texts):
            codes = np.array([*text.encode(), 0])
            yield number, Embedding(np.sin(np.outer(codes, [1, 2, 3, 4])).astype("f2"), False, [(0, 0)] * len(codes))


@dataclass(frozen=True)
class Watched:
    """Its orders are files in `folder`: `hold`, `die` and `overheat`."""

    folder: Path
    settings: VideoEncoderSettings = VideoEncoderSettings(model="watched")  # noqa: RUF009

    def identify(self, previous=None):
        return Identity("watched", "watched", "watched", grid=Grid())

    def load(self, identity):
        return _Encoder(self.folder, self.settings.device)

    def order(self, name):
        (self.folder / name).touch()

    def release(self):
        (self.folder / "hold").unlink(missing_ok=True)

    def held(self):
        return sorted(int(file.suffix[1:]) for file in self.folder.glob("held.*"))

    def log(self):
        file = self.folder / "log"
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []

    def repeated(self):
        """How many times a clip was encoded again."""
        return len(self.log()) - len({entry["clip"] for entry in self.log()})


_seen = Counter()


class _Encoder(DctEncoder):
    def __init__(self, folder, device):
        super().__init__(1)
        self._folder, self._device = folder, device

    def encode(self, clips):
        folder = self._folder
        _seen[folder] += 1
        if _seen[folder] == HELD_AT and (folder / "hold").exists():
            (folder / f"held.{os.getpid()}").touch()
            until(lambda: not (folder / "hold").exists())
        entry = {"pid": os.getpid(), "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"), "device": self._device}
        with (folder / "log").open("a") as log:
            log.write(json.dumps(entry | {"clip": hashlib.sha256(clips[0].tobytes()).hexdigest()}) + "\n")
        if (folder / "die").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        if (folder / "overheat").exists():
            raise Overheated(105, 3) from OSError(28, "No space left on device")
        return super().encode(clips)


def watched_models(folder):
    Path(folder).mkdir(exist_ok=True)
    return {"text": Letters(), "video": Watched(Path(folder))}


def as_resources(models):
    return {f"{role}_encoder": model for role, model in models.items()}


def workers_of(out, stage):
    """The process that each shard's receipt names."""
    receipts = sorted(Path(out).glob(f"work/{stage}/*/receipt.json"))
    return {file.parent.name: int(json.loads(file.read_text())["worker"].rpartition(":")[2]) for file in receipts}


def until(condition, seconds=360, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never came true."
        time.sleep(pause)
    return result
