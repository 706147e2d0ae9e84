"""Pictures of the few rows that the report's sections name. They need not be packed, so their sources are decoded."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from mm_assets.engine.frames import frames_for
from mm_assets.engine.freshness import Freshness, ShardState
from mm_assets.engine.running import StageCall, shard_run
from mm_assets.media.frames import FrameRequest, SpacedFrames
from mm_assets.report.thumbnails import thumbnail

_FRAMES = FrameRequest(4, 160)


@dataclass(frozen=True)
class Shown:
    key: str
    shard: str
    text: str


@dataclass(frozen=True)
class Picture:
    uri: str
    source: tuple[int, int]


class Illustrated(ABC):
    @abstractmethod
    def shown(self) -> list[Shown]: ...


def pictures_for(
    sections: Iterable[object], freshness: Freshness, states: Mapping[str, ShardState]
) -> dict[str, Picture]:
    """By key. There is none of a file that does not decode, or that would have to be fetched again."""
    wanted, pictures = defaultdict(set), {}
    for shown in (row for section in sections if isinstance(section, Illustrated) for row in section.shown()):
        wanted[shown.shard].add(shown.key)
    call = StageCall(freshness.pipeline, freshness.plan, freshness.pipeline.last)
    for shard, keys in wanted.items():
        with shard_run(call, freshness, shard, states[shard].fresh) as run:
            rows = {row.key: row for row in (*run.rows, *run.set_aside) if row.key in keys and row.media}
            if not run.recipe.downloads.keep:
                cells = ((key, row.media[0].typed) for key, row in rows.items())
                rows = {key: rows[key] for key, cell in cells if not cell or run.locator.local_path(cell)}
            for key, frames in frames_for(run, _FRAMES, rows, share=False):
                if isinstance(frames, SpacedFrames):
                    pictures[key] = Picture(thumbnail(frames.pixels, 2), frames.source)
    return pictures
