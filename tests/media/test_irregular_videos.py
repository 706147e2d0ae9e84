"""Recordings that were joined, that change their shape, or whose container states a crop."""

import struct

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from mm_assets.media.frames import FrameRequest, sample_frames, spaced_frames
from mm_assets.media.probe import probe
from mm_assets.recipe.model import Limits
from tests.media.files import (
    H264,
    clip,
    fault,
    ffmpeg,
    flat_areas,
    numbered,
    numbers,
    played,
    psnr,
    quadrants,
    results,
    video,
)


def joined(path, *pieces):
    path.write_bytes(b"".join(piece.read_bytes() for piece in pieces))
    return path


@pytest.mark.parametrize(
    ("suffix", "options", "offsets"),
    [
        ("ts", f"{H264} -g 25 -bf 0", (0, 0)),
        ("ts", f"{H264} -g 25 -bf 2", (0, 500)),
        ("ts", f"{H264} -g 25 -bf 2", (500, 0)),
        ("mpg", "-c:v mpeg2video -q:v 2 -bf 2", (0, 500)),
    ],
)
def test_joined_recordings_follow_one_another_as_in_ffmpeg(tmp_path, suffix, options, offsets):
    pieces = [
        video(tmp_path / f"{len(frames)}.{suffix}", frames, f"{options} -output_ts_offset {offset}")
        for frames, offset in zip(np.split(numbered(225), [75]), offsets, strict=True)
    ]
    path = joined(tmp_path / f"joined.{suffix}", *pieces)
    at_25_fps = numbers(played(path, (64, 32), "-vf", "fps=25"))
    assert at_25_fps == list(range(225))
    assert probe(path, Limits()).duration == 9
    spans = [(7.12, 7.32), (2.6, 2.8), (2.92, 3.12), (0, 0.2)]
    expected = [at_25_fps[round(start * 25) : round(end * 25)] for start, end in spans]
    together = dict(results(path, spans))
    assert [numbers(together[index].frames) for index in range(len(spans))] == expected
    assert [numbers(clip(path, span).frames) for span in spans] == expected
    assert numbers(sample_frames(path, 5)) == at_25_fps[::56]
    assert "pyav" in fault(path, decoder="decord").detail


def test_a_short_gap_in_a_transport_stream_keeps_its_length(tmp_path):
    path = video(tmp_path / "gap.ts", numbered(50), f"{H264} -bf 0 -vf setpts=PTS+75*gte(N\\,25) -fps_mode passthrough")
    assert numbers(clip(path, (4, 4.2)).frames) == [25, 26, 27, 28, 29]


def disc(width, height):
    image = Image.new("RGB", (width, height))
    ImageDraw.Draw(image).circle((width / 2, height / 2), min(width, height) / 5, "white")
    return image


@pytest.mark.parametrize(
    ("suffix", "first", "second", "stored"),
    [
        ("webm", (256, 144), (144, 256), "144x256"),
        ("ts", (144, 256), (256, 144), "256x144"),
        ("ts", (192, 144), (256, 144), "192x144"),
        ("ts", (256, 144), (256, 144), "128x144"),
    ],
)
def test_a_disc_stays_round_when_the_video_changes_its_shape(tmp_path, suffix, first, second, stored):
    options = "-c:v libvpx -crf 4 -b:v 1M" if suffix == "webm" else f"{H264} -bf 2"
    video(tmp_path / f"a.{suffix}", [disc(*first)] * 12, f"{options} -vf setsar=1")
    video(tmp_path / f"b.{suffix}", [disc(*second)] * 9, f"{options} -vf setsar=1,scale={stored}")
    (tmp_path / "list").write_text(f"file a.{suffix}\nfile b.{suffix}\n")
    ffmpeg("-f", "concat", "-i", tmp_path / "list", "-c", "copy", path := tmp_path / f"both.{suffix}")
    expected = [disc(*first)] * 12 + [ImageOps.fit(disc(*second), first)] * 9
    for frames in (clip(path, short_side=144).frames, sample_frames(path, "all")):
        assert min(psnr(*pair) for pair in zip(frames, expected, strict=True)) > 26
    assert psnr(clip(path, (0.6, None), short_side=144).frames[0], expected[-1]) > 26
    if first != second:
        assert "pyav" in fault(path, decoder="decord").detail


def padded(left, right, top, bottom):
    frame = np.full((64 + top + bottom, 96 + left + right, 3), (0, 255, 0), np.uint8)
    frame[top : top + 64, left : left + 96] = quadrants()
    return [frame] * 5


def with_clean_aperture(path, right, down):
    """96×64, with its centre so far from the frame's. The sample description is in the last box, so no data moves."""
    data = bytearray(path.read_bytes())
    box = struct.pack(">I4s8i", 40, b"clap", 96, 1, 64, 1, right, 1, down, 1)
    at = data.index(b"moov") - 4
    for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        at = data.index(name, at) - 4
        (length,) = struct.unpack_from(">I", data, at)
        struct.pack_into(">I", data, at, length + len(box))
    data[at + length : at + length] = box
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "margins", "options"),
    [
        ("centred.mov", (0, 0, 16, 16), ""),
        ("corner.mp4", (32, 0, 0, 16), "-vf scale=out_color_matrix=bt709 -colorspace bt709"),
        ("bottom.mkv", (0, 0, 0, 32), "-write_crc32 0"),
    ],
)
def test_the_crop_that_a_container_states_is_applied(tmp_path, name, margins, options):
    left, right, top, bottom = margins
    path = video(tmp_path / name, padded(*margins), f"{H264} {options}")
    expected = played(path, (96, 64), "-vf", f"crop=96:64:{left}:{top}")
    if name.endswith("mkv"):
        # PixelCropBottom takes the place of DisplayUnit.
        path.write_bytes(path.read_bytes().replace(b"\x54\xb2\x81\x04", b"\x54\xaa\x81" + bytes([bottom])))
    else:
        with_clean_aperture(path, (left - right) // 2, (top - bottom) // 2)
    ((spaced,),) = spaced_frames(path, [None], [FrameRequest(5, 64)], Limits())
    for frames in (clip(path).frames, sample_frames(path, "all"), spaced.pixels):
        assert psnr(frames, expected) > 28
        assert np.abs(flat_areas(frames[4]) - flat_areas(expected[4])).max() <= 3
    assert "pyav" in fault(path, decoder="decord").detail


def test_a_crop_is_applied_before_the_video_is_turned(tmp_path):
    path = video(tmp_path / "turned.mov", padded(32, 0, 0, 16))
    data = bytearray(path.read_bytes())
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, 0, 1 << 16, 0, -1 << 16, 0)
    path.write_bytes(data)
    with_clean_aperture(path, 16, -8)
    assert psnr(clip(path).frames[0], np.rot90(quadrants(), -1)) > 28
