"""What the stages ask of the decoder processes. Those import this module, so it stays light."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from mm_assets.errors import BadSample
from mm_assets.grid import Grid
from mm_assets.media.decode import Clip, FirstFrame, decode, decode_first_frames, decode_hints
from mm_assets.media.frames import FrameRequest, SpacedFrames, spaced_frames
from mm_assets.media.hints import blaming_hint
from mm_assets.media.jpeg import Picture, make_picture
from mm_assets.media.probe import Probe, check_decodes, probe
from mm_assets.media.shots import Changes, changes_in
from mm_assets.recipe.model import Limits, Media

CHANGED = "changed or vanished after it was hashed. The next build reads it anew, unless source.immutable is set."

R = TypeVar("R")
Span = tuple[float, float | None] | None


@dataclass(frozen=True)
class Input:
    source: Path | bytes | BadSample
    """A fault where the media could not be had."""
    digest: str

    @property
    def content(self) -> Path | bytes:
        if isinstance(self.source, BadSample):
            raise self.source
        return self.source

    def confirm(self) -> None:
        """A result is stored under its media's digest, so it must not come from a file that has changed since."""
        if isinstance(self.source, Path):
            try:
                same = file_digest(self.source) == self.digest
            except OSError:
                same = False
            if not same:
                raise _changed()

    @contextmanager
    def confirmed(self) -> Iterator[None]:
        """Around decoding. A fault is stored under the digest just as a result is, and a swap may be undone in time."""
        signature = self.signature()
        try:
            yield
        except BadSample:
            self.confirm_since(signature)
            raise
        self.confirm_since(signature)

    def confirm_since(self, signature: str) -> None:
        self.confirm()
        if self.signature() != signature:
            raise _changed()

    def signature(self) -> str:
        """Changes when the file does, and costs less to learn than its digest."""
        try:
            found = self.source.stat() if isinstance(self.source, Path) else None
        except OSError:
            return "missing"
        return f"{found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}" if found else ""


def _changed() -> BadSample:
    return BadSample("missing", f"The file {CHANGED}", lasting=False)


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as stream:
        while chunk := stream.read(1 << 16):
            digest.update(chunk)
    return digest.hexdigest()


def with_settings(function: Callable[[Any], Iterator[R]], *settings: object) -> Callable[[object], Iterator[R]]:
    """`function` of `(media, *settings)` as one of the media alone, so that a worker unpickles the settings once."""
    return partial(_joined, function, settings)


def _joined(function: Callable[[Any], Iterator[R]], settings: tuple[object, ...], media: object) -> Iterator[R]:
    return function((media, *settings))


def clips_of(job: tuple[Input, Media, Grid, Limits, list[Span]]) -> Iterator[tuple[int, Clip | BadSample]]:
    media, settings, grid, limits, spans = job
    with media.confirmed():
        yield from decode(media.content, settings, grid, limits, spans)


def first_frames_of(job: tuple[Input, Media, Grid, Limits, list[Span]]) -> Iterator[tuple[int, FirstFrame | BadSample]]:
    media, settings, grid, limits, spans = job
    with media.confirmed():
        yield from decode_first_frames(media.content, settings, grid, limits, spans)


def hints_of(job: tuple[Input, Input, Media, Grid, Limits, list[Span]]) -> Iterator[tuple[int, Clip | BadSample]]:
    media, hint, settings, grid, limits, spans = job
    signature = hint.signature()
    with media.confirmed():
        source = media.content
        with blaming_hint():
            hint_source = hint.content
        yield from decode_hints(source, hint_source, settings, grid, limits, spans)
    with blaming_hint():
        hint.confirm_since(signature)


def frames_of(
    job: tuple[Input, list[Span], list[FrameRequest], Limits],
) -> Iterator[tuple[list[SpacedFrames] | BadSample]]:
    """An item for each span. Each is used as soon as it arrives, so the file is confirmed before it is given."""
    media, spans, requests, limits = job
    signature = media.signature()
    media.confirm()
    try:
        for frames in spaced_frames(media.content, spans, requests, limits):
            if media.signature() != signature:
                raise _changed()
            yield (frames,)
    except BadSample:
        media.confirm()
        raise


def changes_of(job: tuple[Input, Limits]) -> Iterator[Changes]:
    media, limits = job
    with media.confirmed():
        yield from changes_in(media.content, limits)


def picture_of(job: tuple[list[Input], Media, Limits]) -> Iterator[Picture]:
    inputs, settings, limits = job
    with ExitStack() as confirming:
        for media in inputs:
            confirming.enter_context(media.confirmed())
        picture = make_picture(inputs[0].content, settings, limits, *(hint.content for hint in inputs[1:]))
    yield picture


def checked(job: tuple[Input, Limits]) -> Iterator[Probe]:
    media, limits = job
    with media.confirmed():
        found = check_decodes(media.content, limits)
    yield found


def probed(job: tuple[Path | bytes | BadSample, Limits]) -> Iterator[Probe]:
    source, limits = job
    yield probe(Input(source, "").content, limits)
