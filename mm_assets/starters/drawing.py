"""The demo's pictures and clips: a coloured shape in a landscape."""

from __future__ import annotations

import itertools
import math
import random
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw

_COLOURS = {"red": (214, 48, 49), "yellow": (253, 203, 60), "blue": (40, 96, 220), "white": (245, 245, 245)}
_CORNERS = {"triangle": 3, "square": 4, "disc": 48}
# The sky at the top, the sky at the horizon, and the ground.
_PLACES = {
    "over a green meadow": ((96, 165, 230), (214, 234, 248), (74, 150, 72)),
    "over the sea at sunset": ((70, 50, 120), (250, 150, 90), (24, 70, 110)),
    "in the desert": ((130, 190, 225), (250, 236, 200), (216, 170, 100)),
    "in the night sky": ((8, 10, 36), (44, 54, 104), (20, 28, 32)),
}
_MOTIONS = {"drifts to the right": (1, 0), "drifts to the left": (-1, 0), "rises": (0, -1), "sinks": (0, 1)}
_SIZES = ((320, 240), (256, 256), (240, 320))
_CLIP_SIZE, _CLIP_FPS = (320, 192), 12
_OVERSAMPLING = 2


@dataclass(frozen=True)
class Scene:
    colour: str
    shape: str
    place: str
    motion: str | None
    size: tuple[int, int]
    frames: int
    seed: int

    @property
    def caption(self) -> str:
        return " ".join(filter(None, ("A", self.colour, self.shape, self.motion, self.place))) + "."

    def draw(self, moment: float = 0.5, outline: bool = False) -> Image.Image:
        """The scene at a `moment` between 0 and 1; with `outline`, only its edges, white on black."""
        chance = random.Random(self.seed)
        width, height = (side * _OVERSAMPLING for side in self.size)
        top, horizon, ground = _PLACES[self.place]
        sky = np.linspace(top, horizon, height).astype(np.uint8)[:, None].repeat(width, axis=1)
        picture = Image.fromarray(sky * (not outline))
        pen = ImageDraw.Draw(picture)

        phase = chance.uniform(0, math.tau)
        hills = [(x, height * (0.78 + 0.05 * math.sin(phase + 5 * x / width))) for x in range(0, width + 8, 8)]
        across, down = _MOTIONS[self.motion] if self.motion else (0, 0)
        x = width * (chance.uniform(0.4, 0.6) + 0.4 * across * (moment - 0.5))
        y = height * (chance.uniform(0.35, 0.45) + 0.3 * down * (moment - 0.5))
        circle, corners = (x, y, min(width, height) * chance.uniform(0.16, 0.24)), _CORNERS[self.shape]
        if outline:
            pen.line(hills, "white", 4)
            pen.regular_polygon(circle, corners, outline="white", width=4)
        else:
            pen.polygon([*hills, (width, height), (0, height)], ground)
            pen.regular_polygon(circle, corners, fill=_COLOURS[self.colour])
        return picture.reduce(_OVERSAMPLING)

    def save(self, stem: Path) -> Path:
        if self.motion is None:
            self.draw().save(stem.with_suffix(".jpg"), quality=92)
            return stem.with_suffix(".jpg")
        with av.open(stem.with_suffix(".mp4"), "w") as container:
            stream = container.add_stream("libx264", rate=_CLIP_FPS, options={"crf": "18"})
            stream.width, stream.height = self.size
            for frame in range(self.frames):
                pixels = np.asarray(self.draw(frame / (self.frames - 1)))
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(stream.encode())
        return stem.with_suffix(".mp4")


def scenes(clips: bool) -> list[Scene]:
    """48 scenes, no two alike; with `clips`, every fifth moves."""
    found = []
    for number, (colour, shape, place) in enumerate(itertools.product(_COLOURS, _CORNERS, _PLACES)):
        if clips and number % 5 == 0:
            motion, frames = list(_MOTIONS)[number // 5 % 4], 17 if number % 3 else 9
            found.append(Scene(colour, shape, place, motion, _CLIP_SIZE, frames, number))
        else:
            found.append(Scene(colour, shape, place, None, _SIZES[number % 3], 1, number))
    return found
