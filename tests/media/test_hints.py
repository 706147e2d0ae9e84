"""Hints and first frames, which follow the clips that the media gives."""

from dataclasses import replace
from unittest.mock import Mock

import av
import numpy as np
import pytest

from mm_assets.errors import BadSample
from mm_assets.grid import Grid
from mm_assets.media import videos
from mm_assets.media.jobs import Input, clips_of, file_digest, first_frames_of, hints_of
from mm_assets.recipe.model import Limits, Media
from tests.media.files import H264, numbered, numbers, photo, psnr, resized_and_cropped, saved, video

DECODERS = pytest.mark.parametrize("decoder", ["pyav", "decord"])
SPANS = [(2, 3), None, (9, None), (0.4, 1.3)]
CUTS = pytest.mark.parametrize(
    "settings", [{}, {"clips": True, "frames": [5, 13, 41]}, {"clips": 3, "frames": [5, 17], "fps": 10}]
)
STILL = saved(numbered(8)[7], "PNG")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("hints")


@pytest.fixture(scope="module")
def counting(folder):
    return video(folder / "counting.mp4", numbered(100), f"{H264} -g 30")


@pytest.fixture(scope="module")
def from_100(folder):
    """As long as `counting`, and twice as large."""
    return video(folder / "from-100.mkv", numbered(200)[100:].repeat(2, 1).repeat(2, 2), f"{H264} -g 24")


@pytest.fixture
def rendering(monkeypatch):
    monkeypatch.setattr(videos, "_render", Mock(wraps=videos._render))
    return videos._render


def run(job, *sources, spans=(None,), **settings):
    inputs = [one if isinstance(one, Input) else Input(one, digest(one)) for one in sources]
    settings = Media(**{"short_side": 32, **settings})
    return list(job((*inputs, settings, Grid(), Limits(), list(spans))))


def digest(source):
    return "" if isinstance(source, bytes | BadSample) else file_digest(source)


def hinted(media, hint, span=None, **settings):
    ((_, result),) = run(hints_of, media, hint, spans=[span], **settings)
    return result


def apart_from_frames(items):
    return [(index, str(one) if isinstance(one, BadSample) else replace(one, frames=None)) for index, one in items]


def good(items):
    return [one for _, one in items if not isinstance(one, BadSample)]


@CUTS
def test_a_hint_has_the_medias_clips_and_only_it_is_rendered(counting, from_100, rendering, settings):
    hints = run(hints_of, counting, from_100, spans=SPANS, **settings)
    assert rendering.call_count == sum(len(hint.frames) for hint in good(hints))
    clips = run(clips_of, counting, spans=SPANS, **settings)
    assert apart_from_frames(hints) == apart_from_frames(clips)
    assert len(good(clips)) == len(clips) - 1
    for hint, clip in zip(good(hints), good(clips), strict=True):
        assert hint.frames.shape == clip.frames.shape
        assert numbers(hint.frames) == [100 + number for number in numbers(clip.frames)]


def test_a_hint_has_the_medias_crop():
    hint = photo(192, 128)
    result = hinted(saved(photo(384, 256), "JPEG"), saved(hint, "PNG"), size=(64, 64))
    assert psnr(result.frames[0], resized_and_cropped(hint, (96, 64), (64, 64))) > 48
    assert (result.source_width, result.source_height, result.still) == (384, 256, True)


@DECODERS
@pytest.mark.parametrize(
    ("rate", "expected"),
    [(10, [30, 31, 31, 32, 32]), (12.5, [38, 38, 39, 39, 40]), (60, [182, 185, 187, 190, 192])],
)
def test_a_hint_at_another_rate_gives_its_nearest_frames(counting, tmp_path, decoder, rate, expected):
    hint = video(tmp_path / "hint.mp4", numbered(int(4 * rate)), f"{H264} -g 31", rate)
    assert numbers(hinted(counting, hint, (3.04, None), frames=5, decoder=decoder).frames) == expected
    assert numbers(hinted(counting, hint, (3.96, None), decoder=decoder).frames) == [
        min(round(3.96 * rate), int(4 * rate) - 1)
    ]


@DECODERS
@pytest.mark.parametrize("name", ["hint.mp4", "hint.mkv"])
def test_a_hint_that_ends_one_frame_early_is_too_short(counting, tmp_path, decoder, name):
    hint = video(tmp_path / name, numbered(65))
    first, second, third = (one for _, one in run(hints_of, counting, hint, clips=True, decoder=decoder))
    assert numbers(first.frames) == list(range(33))
    assert str(second) == "too_short: The hint: it ends at 2.60 s, and the clip has a frame at 2.60 s."
    assert third.reason == hinted(counting, hint, (3.5, None), decoder=decoder).reason == "too_short"
    assert numbers(hinted(counting, hint, (1.28, None), decoder=decoder).frames) == list(range(32, 65))


def test_a_still_hint_is_repeated_and_a_still_takes_a_videos_first_frame(counting, from_100):
    repeated, first = hinted(counting, STILL), hinted(STILL, from_100, (1, 2))
    assert (numbers(repeated.frames), repeated.still, repeated.fps) == ([7] * 33, False, 25)
    assert (numbers(first.frames), first.still) == ([100], True)


def test_a_fault_says_whether_it_is_the_hints(counting):
    cut_short = saved(photo(64, 32), "PNG")[:-400]
    assert str(hinted(counting, saved(photo(64, 64), "PNG"))) == (
        "unreadable: The hint: it is 64×64 and the picture is 64×32; they need the same aspect ratio."
    )
    assert hinted(counting, b"").detail == "The hint: the file is empty."
    assert hinted(counting, cut_short).detail == "The hint: the PNG picture is damaged or cut short."
    assert hinted(cut_short, STILL).detail == "The PNG picture is damaged or cut short."
    with pytest.raises(BadSample, match="download: The hint: the server said 404") as caught:
        hinted(counting, BadSample("download", "The server said 404.", lasting=False))
    assert not caught.value.lasting


def test_damage_in_a_hint_costs_the_clips_that_show_it(counting, tmp_path):
    frames = [np.roll(photo(128, 64), number * 3, 1) for number in range(30)]
    path = video(tmp_path / "whole.mp4", frames, f"{H264} -g 10 -bf 0 -sc_threshold 0")
    with av.open(str(path)) as container:
        packet = list(container.demux())[10]
    data = bytearray(path.read_bytes())
    data[packet.pos + packet.size // 2 : packet.pos + packet.size] = bytes(packet.size - packet.size // 2)
    results = [one for _, one in run(hints_of, counting, bytes(data), clips=6, frames=5)]
    assert [isinstance(one, BadSample) for one in results] == [False, False, True, True, False, False]
    assert results[2].detail.startswith("The hint: the video, at 0.40 s, is damaged")


def test_a_file_that_changed_since_it_was_hashed_gives_no_result(counting, from_100):
    for job, sources, subject in [
        (hints_of, (Input(counting, "another"), from_100), "The file"),
        (hints_of, (counting, Input(from_100, "another")), "The hint: the file"),
        (first_frames_of, (Input(counting, "another"),), "The file"),
    ]:
        with pytest.raises(BadSample, match=f"missing: {subject} changed"):
            run(job, *sources, frames=5)


@CUTS
@pytest.mark.parametrize("kind", ["mp4", "h264", "still"])
def test_first_frames_are_those_of_the_whole_clips(counting, tmp_path, rendering, kind, settings):
    source = {"mp4": counting, "still": STILL}.get(kind) or video(tmp_path / "raw.h264", numbered(100))
    firsts = run(first_frames_of, source, spans=SPANS, **settings)
    # A span may end in frames that fill no clip, of which the first is rendered before that is known.
    assert rendering.call_count <= len(firsts) + 1
    clips = run(clips_of, source, spans=SPANS, **settings)
    assert apart_from_frames((i, getattr(one, "clip", one)) for i, one in firsts) == apart_from_frames(clips)
    for first, clip in zip(good(firsts), good(clips), strict=True):
        assert np.array_equal(first.clip.frames, clip.frames[:1])
        assert first.length == len(clip.frames)
