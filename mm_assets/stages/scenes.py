"""`scenes`: each video cut into its shots. The stages after it see each clip as a row."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby, islice
from operator import itemgetter

import numpy as np

from mm_assets.engine.checks import Table
from mm_assets.engine.cuts import CLIPS, DAMAGED, Record, as_rows, read_clips, row_reject
from mm_assets.engine.documents import write_table
from mm_assets.engine.lookup import Conditions, Places, within_pixel_limit
from mm_assets.engine.parts import DamagedPart, Entry, fault_in, refusal
from mm_assets.engine.plan import Plan
from mm_assets.engine.receipts import Receipt
from mm_assets.engine.rows import Row
from mm_assets.engine.shard import Outcome, ShardRun
from mm_assets.engine.stage import CachedStage, DryRun, Preview
from mm_assets.engine.store import update_part
from mm_assets.errors import BadSample
from mm_assets.fingerprints import fingerprint
from mm_assets.grid import Grid
from mm_assets.media.jobs import Input, changes_of
from mm_assets.media.shots import CHANGE, windows
from mm_assets.recipe.model import LIMIT_KEYS
from mm_assets.report.excerpts import excerpt
from mm_assets.shards import columns
from mm_assets.stages.video_latents import VideoLatents
from mm_assets.storage import Storage

_VERSION = 1
_SHOWN = 20
_KEYS = ("frames", "min_frames", "fps", "clips", "scenes.min_seconds", "scenes.trim", "scenes.threshold")


class Scenes(CachedStage):
    """What is stored for a file is how much each frame changes, so no setting makes it decode the file again."""

    name = "scenes"
    description = "The cuts of each video, and the clips that lie between them."
    counts_as = "values"
    cuts = True
    is_packed = False

    def settings(self, plan: Plan) -> object:
        grid = _grid(plan)
        return (
            _VERSION,
            self.recipe.media.listed(*_KEYS),
            grid and grid.temporal,
            self.recipe.limits.listed(*LIMIT_KEYS),
        )

    def results(self, plan: Plan) -> Callable[[Row], list[str]]:
        return lambda row: [_name(row)]

    def conditions(self) -> Conditions:
        return within_pixel_limit(self.recipe)

    def run(self, run: ShardRun) -> Outcome:
        wanted = {_name(row): row for row in run.rows}
        results = update_part(run, self, wanted, functools.partial(_measured, run))
        clips, grid = list[Record](), _grid(run.plan)
        rejects: dict[str, BadSample] = {}
        for row in run.rows:
            found = results.fault(_name(row)) or self._clips(row, grid, run.open(results.file.path).only(_name(row))[1])
            if isinstance(found, BadSample):
                rejects[row.key] = found
                continue
            clips += found
            if all(clip["reason"] for clip in found):
                rejects[row.key] = BadSample(*itemgetter("reason", "detail")(row_reject(found)))
        table = write_table(run.storage, f"{run.new_stem()}.parquet", columns.CLIPS, clips)
        good = {name for name in wanted if not results.fault(name)}
        reasons = Counter(clip["reason"] for clip in clips if clip["key"] not in rejects)
        facts, made = {CLIPS: reasons[None], DAMAGED: reasons["unreadable"]}, len(good & results.made)
        files = {"part": results.file, CLIPS: table}
        return Outcome(fingerprint(clips), files, len(run.rows), len(good) - made, made, rejects, facts)

    def hand_on(self, run: ShardRun, rows: list[Row]) -> list[Row]:
        return as_rows(rows, read_clips(run.storage, run.inputs[self.name]))

    def foresee(self, dry: DryRun, rows: list[Row]) -> list[Row]:
        """A file that has not been looked at yet counts as one clip."""
        known: dict[str, bytes | BadSample] = {}
        for where, directory in dry.find(map(_name, rows)).items():
            with suppress(DamagedPart), Places(dry.storage, self).open(where) as part:
                known |= {name: fault_in(slots) or part.read(slots[0]) for name, slots in directory.items()}
        changes = ((row, known.get(_name(row), b"")) for row in rows)
        found = (self._clips(row, _grid(dry.plan), data) for row, data in changes if isinstance(data, bytes))
        return as_rows(rows, (clip for clips in found if not isinstance(clips, BadSample) for clip in clips))

    def preview(self, storage: Storage, receipt: Receipt) -> Preview:
        clips = islice((clip for clip in read_clips(storage, receipt) if clip["start"] is not None), _SHOWN)
        shown = [(excerpt(c["key"]), c["clip"], c["start"], c["end"], c["detail"] or "") for c in clips]
        return Preview({"shots": Table(("key", "clip", "start", "end", "left out"), shown)})

    def _clips(self, row: Row, grid: Grid | None, changes: bytes) -> list[Record] | BadSample:
        """A picture has no `changes`, and is one clip."""
        whole: Record = dict.fromkeys(columns.CLIPS.names) | {"key": row.key, "clip": 0}
        media = self.recipe.media
        assert media.scenes
        try:
            found = windows(np.frombuffer(changes, CHANGE), row.span, media, media.scenes, grid) if changes else []
        except BadSample as fault:
            return fault
        return [
            whole
            | {"clip": number, "start": window.start, "end": window.end}
            | ({"reason": window.fault.reason, "detail": window.fault.detail} if window.fault else {})
            for number, window in enumerate(found)
        ] or [whole]


def _grid(plan: Plan) -> Grid | None:
    return plan.identity(VideoLatents.role).grid


def _name(row: Row) -> str:
    return fingerprint(Scenes.name, _VERSION, row.media[0].digest)


def _measured(run: ShardRun, rows: dict[str, Row]) -> Iterator[Entry]:
    jobs = ((Input(run.media(row.media[0]), row.media[0].digest), run.recipe.limits) for row in rows.values())
    names = list(rows)
    for number, items in groupby(run.timed("decode", run.decode(changes_of, jobs)), itemgetter(0)):
        stretches = [stretch for _, stretch in items]
        if isinstance(last := stretches[-1], BadSample):
            yield refusal(names[number], last)
        else:
            data = b"".join(each.frames.tobytes() for each in stretches if not isinstance(each, BadSample))
            yield Entry(names[number], {"source": list(last.source)}, data)
