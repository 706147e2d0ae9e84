"""The samples that the report shows, and the latents' statistics."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mm_assets.grid import Grid
from mm_assets.media.decode import Clip, decode
from mm_assets.recipe.model import Limits, Media
from mm_assets.report.excerpts import told_turn
from mm_assets.report.round_trips import RoundTrip
from mm_assets.report.tables import Table
from mm_assets.report.thumbnails import SIDE, thumbnail
from mm_assets.shards.layouts import media_suffixes
from mm_assets.shards.tar import sample_files
from mm_assets.storage import Storage

TYPICAL, WORST = 12, 6
_LARGEST_SAMPLE = 64 * 1024**2
_MEDIA_SHOWN, _TURNS_SHOWN = 2, 4
_SMALL = Media(short_side=SIDE, upscale=False, frames=9, fps=6)
_ANY_SHAPE = Grid(spatial=1, temporal=1, channels=3)


@dataclass(frozen=True)
class Card:
    row: Mapping[str, Any]
    """The sample's row of the index."""
    pictures: list[tuple[str, str]]
    """A label and a data URI each."""
    trip: RoundTrip | None = None
    turns: list[tuple[str, str]] = field(default_factory=list)


@dataclass(frozen=True)
class Channels:
    samples: int
    mean: list[float]
    deviation: list[float]


@dataclass(frozen=True)
class Gallery:
    typical: list[Card]
    worst: list[Card] = field(default_factory=list)
    trips: list[RoundTrip] = field(default_factory=list)
    """Of all the samples that were chosen at random and decoded."""
    suspects: int = 0
    """Samples that were decoded because their latents promised a poor result."""
    undecoded: str | None = None
    channels: Channels | None = None


def stored_gallery(storage: Storage, folder: str, index: Table, samples: int) -> Gallery:
    """Samples spread evenly over the shards, whose order is shuffled. A sample of latents has no picture."""
    cards = []
    for row in index.take(np.linspace(0, samples - 1, min(samples, TYPICAL), dtype=int)).values():
        if row["size"] > _LARGEST_SAMPLE or "latent_shape" in row:
            cards.append(Card(row, []))
            continue
        files = sample_files(storage.read(f"{folder}/{row['shard']}", row["offset"], row["size"]))
        turns = json.loads(files["json"]).get("conversation", {}).get("turns", [])
        cards.append(Card(row, stored_pictures(files), turns=[*map(told_turn, turns[:_TURNS_SHOWN])]))
    return Gallery(cards)


def stored_pictures(files: Mapping[str, bytes]) -> list[tuple[str, str]]:
    """Thumbnails of a sample's first media members, with their labels."""
    labels = {"jpg": "picture", "png": "hint"}
    suffixes = sorted(media_suffixes(files))[:_MEDIA_SHOWN]
    return [(labels.get(suffix, suffix), uri) for suffix in suffixes if (uri := media_thumbnail(files[suffix]))]


def media_thumbnail(content: bytes) -> str | None:
    """Of a picture, or of a video's first moments."""
    (_, clip), *_ = decode(content, _SMALL, _ANY_SHAPE, Limits())
    return thumbnail(clip.frames, clip.fps) if isinstance(clip, Clip) else None
