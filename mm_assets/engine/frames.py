"""A few frames of each row, decoded once for several stages.

The first such stage leaves the frames in a part, in a folder of `work/` that the last one to want them uses up.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import chain, groupby, repeat
from operator import itemgetter

import numpy as np

from mm_assets.engine.documents import new_stem
from mm_assets.engine.lookup import within_pixel_limit
from mm_assets.engine.parts import DamagedPart, Entry, Part, PartWriter
from mm_assets.engine.receipts import folder_of
from mm_assets.engine.rows import Row
from mm_assets.engine.shard import ShardRun
from mm_assets.errors import BadSample
from mm_assets.fingerprints import fingerprint
from mm_assets.media.frames import FrameRequest, SpacedFrames
from mm_assets.media.jobs import Input, frames_of

FOLDER_NAME = re.compile(r"frames-\d+x\d+")

_NONE = SpacedFrames(np.empty((0, 0, 0, 3), np.uint8), (0, 0))

Decoded = SpacedFrames | BadSample


def frames_for(
    run: ShardRun, request: FrameRequest, rows: Mapping[str, Row], share: bool, later: Sequence[FrameRequest] = ()
) -> Iterator[tuple[str, Decoded]]:
    """Each name of `rows` with the frames of its first media, or with none where it has no media. Starts decoding now.

    The order follows from the rows alone, whatever was shared, so a resumed build forms the same batches.
    A video that has to be decoded also leaves the frames of the `later` requests.
    """
    bare = [name for name, row in rows.items() if not (request.count and row.media)]
    by_file: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(rows.keys() - bare, key=lambda name: ((rows[name].span or (0.0,))[0], name)):
        digest = rows[name].media[0].digest
        by_file[digest][fingerprint(digest, rows[name].span)].append(name)
    clips = {clip: names for file in by_file.values() for clip, names in file.items()}
    folder = folder_of(request.folder, run.shard.name)
    shared = _shared(run, folder) if clips else {}
    due = [[rows[names[0]] for clip, names in file.items() if clip not in shared] for file in by_file.values()]
    decoded = _decode(run, [request, *later], list(filter(None, due)))

    def all_frames() -> Iterator[tuple[str, Decoded]]:
        yield from zip(bare, repeat(_NONE))
        with ExitStack() as opened:
            paths = (f"{new_stem(folder_of(each.folder, run.shard.name))}.arrow" for each in (request, *later))
            writers = [opened.enter_context(PartWriter(run.storage, path)) for path in paths]
            for clip, names in clips.items():
                found = [_read(shared[clip], clip)] if clip in shared else next(decoded)
                if clip not in shared and not isinstance(found, BadSample):
                    for writer, frames in list(zip(writers, found, strict=False))[0 if share else 1 :]:
                        meta = {"shape": frames.pixels.shape, "source": frames.source}
                        writer.add(Entry(clip, meta, frames.pixels.tobytes()))
                yield from zip(names, repeat(found if isinstance(found, BadSample) else found[0]))
            for writer in (writer for writer in writers if writer.directory):
                writer.finish()

    return all_frames()


def _shared(run: ShardRun, folder: str) -> dict[str, Part]:
    found: dict[str, Part] = {}
    allowed = within_pixel_limit(run.recipe)
    for name in run.storage.names(folder):
        with suppress(DamagedPart):
            if name.endswith(".arrow"):
                part = run.open(f"{folder}/{name}")
                # It may be left from a build with a higher limit.
                found |= {clip: part for clip in part.fingerprints() if allowed(part.slots(clip)[0].meta)}
    return found


def _read(part: Part, clip: str) -> SpacedFrames:
    meta, data = part.only(clip)
    return SpacedFrames(np.frombuffer(data, np.uint8).reshape(meta["shape"]), tuple(meta["source"]))


def _decode(
    run: ShardRun, requests: list[FrameRequest], files: list[list[Row]]
) -> Iterator[list[SpacedFrames] | BadSample]:
    """One result for each row of each file. A fault of the whole file is that of all its rows that are left."""
    inputs = ((Input(run.media(ref := rows[0].media[0]), ref.digest), [row.span for row in rows]) for rows in files)
    jobs = ((media, spans, requests, run.recipe.limits) for media, spans in inputs)
    stream = run.decode(frames_of, jobs) if files else ()

    def results() -> Iterator[list[SpacedFrames] | BadSample]:
        for number, items in groupby(stream, itemgetter(0)):
            found = chain.from_iterable(repeat(item) if isinstance(item, BadSample) else item for _, item in items)
            yield from (frames for _, frames in zip(files[number], found, strict=False))

    return results()
