"""Encoders and inputs for the tests of this package."""

from pathlib import Path

import numpy as np
import skimage.data
import torch
from PIL import Image

from mm_assets.encoders.models import CustomVideoModel, TextModel, VideoModel
from mm_assets.grid import Grid
from mm_assets.recipe.model import TextEncoderSettings, VideoEncoderSettings

COSMOS_JIT = "Cosmos-0.1-Tokenizer-CV4x8x8"
PHOTOGRAPHS = Path(skimage.data.__file__).parent


def text_model(folder, model, **settings):
    return TextModel(TextEncoderSettings(model=model, **{"device": "cpu", **settings}), folder)


def video_model(folder, model, **settings):
    return VideoModel(VideoEncoderSettings(model=model, **{"device": "cpu", **settings}), folder)


def loaded(model):
    return model.load(model.identify(None))


def wrapped(network, **settings):
    return loaded(CustomVideoModel(network, "mine", VideoEncoderSettings(**{"device": "cpu", **settings})))


def panning(frames, height, width, start=0):
    """A clip that pans over a photograph."""
    picture = np.asarray(Image.open(PHOTOGRAPHS / "astronaut.png").convert("RGB"))
    return np.stack([picture[start + i :, start + i :][:height, :width] for i in range(frames)])


def as_input(clip):
    return torch.tensor(clip).permute(3, 0, 1, 2)[None] / 127.5 - 1


def relative_error(found, expected):
    return np.linalg.norm(found - np.asarray(expected)) / np.linalg.norm(expected)


class Pooling(torch.nn.Module):
    """A small encoder of the factory protocol: the mean of each block. It notes what it was given."""

    grid = Grid(spatial=8, temporal=4, channels=3)

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(1.0))
        self.seen = []

    def encode(self, pixels):
        self.seen.append((tuple(pixels.shape), pixels.dtype))
        padded = torch.cat([pixels[:, :, :1]] * 3 + [pixels], dim=2)
        return torch.nn.functional.avg_pool3d(padded.float(), (4, 8, 8)).to(pixels.dtype) * self.gain

    def decode(self, latents):
        return torch.nn.functional.interpolate(latents, scale_factor=(4, 8, 8))[:, :, 3:]
