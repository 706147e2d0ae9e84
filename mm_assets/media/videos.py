"""Video through PyAV."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cached_property, partial
from itertools import chain
from typing import Any, BinaryIO, NamedTuple, cast

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.codeccontext import VideoCodecContext
from av.video.frame import VideoFrame
from PIL import Image

from mm_assets.errors import BadSample
from mm_assets.media.colour import HLG, PQ, on_white, tone_map
from mm_assets.media.containers import demuxer, extension, open_container
from mm_assets.media.cropping import Margins, margins_to_fill, stated_margins, without_margins
from mm_assets.media.files import damaged, decoding
from mm_assets.media.footage import SLACK, Frame
from mm_assets.media.geometry import Geometry, check_pixels
from mm_assets.media.scaling import (
    UPRIGHT,
    Orientation,
    converted,
    render_frame,
    render_pixels,
    resized,
    suits_swscale,
)
from mm_assets.recipe.model import Limits

_BT709_PRIMARIES = 1
_ICTCP_MATRICES = (14, 15)
# WebM keeps transparency beside the picture, where only libvpx looks.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_NO_TIMESTAMPS = ("h264", "hevc", "m4v", "mpegvideo", "obu")
# Seconds by which a timestamp may step back or ahead before it counts as a new clock. The ffmpeg program has the same.
_JUMP_BACK, _JUMP_AHEAD = 0.1, 10.0
_MOST_REORDERED = 16


class Decoded(NamedTuple):
    frame: VideoFrame
    time: float
    is_damaged: bool
    pixel_aspect: Fraction
    """As the codec states it. The container may overrule that for the whole video."""


class Video:
    key_times: Sequence[float] = ()

    def __init__(self, file: BinaryIO, limits: Limits) -> None:
        self._file, self._limits = file, limits
        self._open()
        try:
            self._describe()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._unread: Iterator[Decoded] | None = None
        self._container.close()

    def _open(self) -> None:
        self._container = open_container(self._file)
        streams = [s for s in self._container.streams.video if not s.disposition & Disposition.attached_pic]
        if not streams or streams[0].codec_context is None:
            audio_only = not streams and len(self._container.streams.audio) > 0
            self.close()
            raise BadSample(
                "unreadable",
                "The file holds only audio." if audio_only else "The file holds no video of a known codec.",
            )
        self._stream = next((s for s in streams if s.disposition & Disposition.default and s.codec_context), streams[0])
        self._decoder = self._stream.codec_context
        alpha = any(name.lower() == "alpha_mode" and value == "1" for name, value in self._stream.metadata.items())
        if alpha and self._decoder.name in _ALPHA_DECODERS:
            self._decoder = cast(VideoCodecContext, av.CodecContext.create(_ALPHA_DECODERS[self._decoder.name], "r"))
        self._decoder.thread_count = 1
        if self._decoder.name == "mjpeg":
            self._decoder.options = {"err_detect": "explode"}

    def _describe(self) -> None:
        stream, kind = self._stream, demuxer(self._container)
        check_pixels((stream.width, stream.height), self._limits)
        self.extension = extension(self._container, self._file)
        self.rate = float(stream.guessed_rate or stream.average_rate or 25)
        self._tick = float(stream.time_base or 0)
        # AVI times its packets in decoding order, which is not the order of display when there are B-frames.
        self._timed = not (kind in _NO_TIMESTAMPS or (kind == "avi" and stream.codec_context.has_b_frames))
        # An MPEG program stream stamps only some frames, and after a seek FFmpeg gives the stamps to the wrong ones.
        self._seekable = self._timed and kind != "mpeg"
        self._may_jump = bool(self._container.format.flags & cast(int, av.format.Flags.ts_discont.value))
        self._origin: int | None = None
        # The display matrix and the colour tags come with the frames.
        decoded = self._decode()
        first = next(decoded, None)
        if first is None:
            raise damaged("video")
        self._unread = chain([first], decoded)
        frame = first.frame
        if frame.colorspace in _ICTCP_MATRICES or stream.codec_context.codec_tag in ("dvh1", "dvhe"):
            raise BadSample("unreadable", "The video is Dolby Vision or ICtCp HDR; convert it to HDR10 or to SDR.")
        self.orientation = _orientation(frame)
        self.is_plain = frame.color_trc not in (PQ, HLG) and not _has_alpha(frame)
        self.stored = frame.width, frame.height
        margins = stated_margins(self._container, stream.index) if kind in ("mov", "matroska") else Margins()
        self._margins = margins if min(margins.inside(self.stored)) > 0 else Margins()
        width, height = self._margins.inside(self.stored)
        self._first_pixel_aspect, self._aspect = first.pixel_aspect, width * first.pixel_aspect / height
        self.size = self.orientation.turn((max(1, round(width * (stream.sample_aspect_ratio or 1))), height))
        check_pixels(self.size, self._limits)

    @property
    def seeks(self) -> bool:
        return self._seekable and not self.is_joined

    @cached_property
    def is_joined(self) -> bool:
        """Whether the timestamps jump, so that FFmpeg cannot seek by them. Finding out may read the whole file."""
        if not self._may_jump:
            return False
        with decoding("video"), open_container(self._file) as container:
            return any(shift for _, shift in self._packets(container))

    def _packets(self, container: InputContainer) -> Iterator[tuple[av.Packet[Any], int]]:
        """Each packet, and the ticks by which it was moved so that recordings that were joined follow one another."""
        shift, step = 0, 0
        last: int | None = None

        def is_jump(ticks: int, frames: int) -> bool:
            return not -_JUMP_BACK <= ticks * self._tick <= frames * step * self._tick + _JUMP_AHEAD

        for packet in container.demux(container.streams[self._stream.index]):
            if self._may_jump and packet.dts is not None:
                if last is not None and is_jump(packet.dts + shift - last, 1):
                    shift = last + step - packet.dts
                step = packet.duration or round(1 / self.rate / self._tick)
                # FFmpeg guesses the times that a program stream leaves out, and at a join from the wrong clock.
                if packet.pts is not None and is_jump(packet.pts - packet.dts, _MOST_REORDERED):
                    packet.pts = None
                last = packet.dts = packet.dts + shift
            elif last is not None:
                last += step
            if shift and packet.pts is not None:
                packet.pts += shift
            yield packet, shift

    def duration(self) -> float:
        if demuxer(self._container) == "mov" and self._stream.duration:
            return round(self._stream.duration * self._tick, 6)
        # Other headers state the length of the longest stream, or a guess, or nothing.
        times = self.listed_times()
        return round(times[-1] + (times[-1] - times[-2] if len(times) > 1 else 1 / self.rate), 6) if times else 0.0

    def listed_times(self) -> list[float]:
        with decoding("video"), open_container(self._file) as container:
            packets = (packet for packet, _ in self._packets(container) if packet.size and not packet.is_discard)
            listed = [(packet.pts, packet.is_keyframe) for packet in packets]
        stamps = [pts for pts, _ in listed]
        if not self._timed or self._origin is None or None in stamps:
            return [number / self.rate for number in range(len(stamps))]
        self.key_times = sorted((pts - self._origin) * self._tick for pts, key in listed if key and pts is not None)
        return sorted((pts - self._origin) * self._tick for pts in stamps if pts is not None and pts >= self._origin)

    def frames(self, start: float) -> Iterator[Frame]:
        for frame, time, is_damaged, pixel_aspect in self._from(start):
            margins = self._margins_of(frame, pixel_aspect)
            yield Frame(time, partial(self._render, frame, margins), is_damaged, any(margins))

    def _margins_of(self, frame: VideoFrame, pixel_aspect: Fraction) -> Margins:
        """A frame of another shape than the first, as after a phone was turned, is cropped and not stretched."""
        size = frame.width, frame.height
        if (size, pixel_aspect) == (self.stored, self._first_pixel_aspect):
            return self._margins
        return margins_to_fill(size, pixel_aspect, self._aspect)

    def _from(self, start: float) -> Iterator[Decoded]:
        unread, self._unread = self._unread, None
        # Where there is no index, as in MPEG-TS, a seek lands past the key frame that is needed: try further back.
        margin = 0.0
        while start - margin > SLACK and margin < 100 and self._origin is not None and self.seeks:
            unread = None
            try:
                with decoding("video"):
                    offset = min((start - margin + SLACK) / self._tick, 2.0**53)
                    self._container.seek(self._origin + int(offset), stream=self._stream)
            except BadSample:
                break
            self._decoder.flush_buffers()
            decoded = self._decode()
            first = next(decoded, None)
            if first and first.time <= start + SLACK and first.frame.key_frame and first.frame.pts is not None:
                return chain([first], decoded)
            margin = max(1.0, margin * 4)
        if unread is not None:
            return unread
        # Not every container can seek to its very first packet.
        self.close()
        self._open()
        return self._decode()

    def _decode(self) -> Iterator[Decoded]:
        """Damage spreads from frame to frame, so it is taken to last until the next key frame."""
        damaged_at: float | None = None
        last: Decoded | None = None
        for frame in self._frames_and_failures():
            if not isinstance(frame, VideoFrame):
                damaged_at = frame
                continue
            check_pixels((frame.width, frame.height), self._limits)
            is_unshown = damaged_at is not None and last is not None and not last.is_damaged
            if frame.is_corrupt:
                damaged_at = max(frame.pts or 0, damaged_at or 0)
            elif frame.key_frame and damaged_at is not None and (last is None or (frame.pts or math.inf) > damaged_at):
                damaged_at = None
            if self._origin is None:
                self._origin = frame.pts
            time = last.time + 1 / self.rate if last else 0.0
            if self._timed and frame.pts is not None and self._origin is not None:
                stamped = (frame.pts - self._origin) * self._tick
                time = stamped if last is None or stamped > last.time else time
            # All frames up to this key frame were lost, so a stand-in shows the damage.
            if last and is_unshown and damaged_at is None and time > last.time + 1.5 / self.rate:
                yield last._replace(time=last.time + 1 / self.rate, is_damaged=True)
            # The decoder is a few frames ahead of those that it gives, and only a key frame changes the pixels' shape.
            stated = last.pixel_aspect if last and not frame.key_frame else self._decoder.sample_aspect_ratio
            last = Decoded(frame, time, damaged_at is not None, stated or Fraction(1))
            yield last
        if last and damaged_at is not None and not last.is_damaged:
            yield last._replace(time=last.time + 1 / self.rate, is_damaged=True)

    def _frames_and_failures(self) -> Iterator[VideoFrame | float]:
        """Each frame, and the timestamp of each packet that does not decode."""
        packets = (packet for packet, _ in self._packets(self._container))
        while True:
            with decoding("video"):
                packet = next(packets, None)
            if packet is None:
                return
            # An empty packet with a time means "show the last frame again"; to a decoder it would mean the end.
            if not packet.size and (packet.pts is not None or packet.dts is not None):
                continue
            try:
                with decoding("video"):
                    frames = self._decoder.decode(packet)
            except BadSample:
                yield packet.pts or 0
            else:
                yield from frames

    def _render(self, frame: VideoFrame, margins: Margins, geometry: Geometry) -> np.ndarray:
        try:
            return _render(without_margins(frame, margins), self.orientation, geometry)
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            raise BadSample(
                "unreadable", f"FFmpeg cannot convert the video's colours ({frame.format.name})."
            ) from error


def _render(frame: VideoFrame, orientation: Orientation, geometry: Geometry) -> np.ndarray:
    if frame.color_trc in (PQ, HLG):
        transfer, wide_gamut = frame.color_trc, frame.color_primaries != _BT709_PRIMARIES
        if suits_swscale((frame.width, frame.height), orientation, geometry):
            frame = resized(frame, orientation.turn(geometry.resized), "rgb48le")
        return render_pixels(tone_map(converted(frame, "rgb48le"), transfer, wide_gamut), orientation, geometry)
    if _has_alpha(frame):
        # Before resizing, or the colours under the transparency would bleed into its edges.
        image = Image.fromarray(converted(frame, "rgba"))
        return render_pixels(np.asarray(on_white(image, image)), orientation, geometry)
    return render_frame(frame, orientation, geometry)


def _has_alpha(frame: VideoFrame) -> bool:
    return frame.format.has_palette or any(component.is_alpha for component in frame.format.components)


def _orientation(frame: VideoFrame) -> Orientation:
    """The nearest quarter turn of the display matrix, with its flips, which `frame.rotation` leaves out."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return UPRIGHT
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    # A stored (x, y) is shown at (a x + c y, b x + d y).
    return Orientation(True, c < 0, b < 0) if abs(b) > abs(a) else Orientation(False, a < 0, d < 0)
