import io
import socket
import struct
import sys
from unittest.mock import Mock

import av
import numpy as np
import pytest
from PIL import Image

from mm_assets.errors import BadSample, RecipeError, UsageError
from mm_assets.grid import Grid
from mm_assets.media.frames import sample_frames
from mm_assets.media.geometry import check_settings
from mm_assets.media.probe import Probe, check_decodes, probe
from mm_assets.recipe.model import Limits, Media
from tests.media.files import (
    CLIPS,
    COLOURS,
    H264,
    clip,
    fault,
    ffmpeg,
    flat_areas,
    numbered,
    numbers,
    photo,
    played,
    psnr,
    quadrants,
    resized_and_cropped,
    results,
    saved,
    video,
)

DECODERS = pytest.mark.parametrize("decoder", ["pyav", "decord"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("videos")


@pytest.fixture(scope="module")
def counting(folder):
    return video(folder / "counting.mp4", numbered(100), f"{H264} -g 30 -movflags faststart")


@pytest.fixture(scope="module")
def coloured(folder):
    return video(folder / "coloured.mp4", [quadrants()] * 5)


def with_matrix(path, tmp_path, a, b, c, d):
    data = bytearray(path.read_bytes())
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a << 16, b << 16, 0, c << 16, d << 16)
    (tmp_path / "turned.mp4").write_bytes(data)
    return tmp_path / "turned.mp4"


TURNS = [(0, 1, -1, 0), (-1, 0, 0, -1), (0, -1, 1, 0)]
FLIPS = [(-1, 0, 0, 1), (1, 0, 0, -1), (0, 1, 1, 0), (0, -1, -1, 0)]


@pytest.mark.parametrize("matrix", TURNS + FLIPS)
def test_the_display_matrix_is_applied(coloured, tmp_path, matrix):
    path, size = with_matrix(coloured, tmp_path, *matrix), (96, 64) if matrix[0] else (64, 96)
    expected = flat_areas(played(path, size)[0])
    assert np.abs(expected - COLOURS).max() > 100
    assert probe(path, Limits()) == Probe(*size, 0.2, "mp4")
    for frames in (clip(path).frames, sample_frames(path, "all")):
        assert frames.shape == (5, size[1], size[0], 3)
        assert np.abs(flat_areas(frames[4]) - expected).max() <= 3
    if matrix in TURNS:
        assert np.abs(flat_areas(clip(path, decoder="decord").frames[0]) - expected).max() <= 3
    else:
        assert "pyav" in fault(path, decoder="decord").detail


@DECODERS
def test_non_square_pixels_get_their_displayed_shape(tmp_path, decoder):
    path = video(tmp_path / "wide.mp4", [photo(64, 64)], f"{H264} -vf setsar=2")
    result = clip(path, decoder=decoder)
    assert (result.source_width, result.source_height) == (128, 64)
    assert psnr(result.frames, played(path, (128, 64), "-vf", "scale=iw*sar:ih")) > 32
    assert clip(with_matrix(path, tmp_path, *TURNS[0]), decoder=decoder).frames.shape == (1, 128, 64, 3)


def tagged(matrix, levels):
    return f"-vf scale=out_color_matrix={matrix}:out_range={levels} -colorspace {matrix} -color_range {levels}"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("untagged.mp4", H264),
        ("709.mp4", f"{H264} {tagged('bt709', 'tv')}"),
        ("709-full.mp4", f"{H264} {tagged('bt709', 'pc')}"),
        ("601-full.mkv", f"{H264} {tagged('smpte170m', 'pc')}"),
        ("10-bit.mp4", f"{H264} -pix_fmt yuv420p10le {tagged('bt709', 'tv')}"),
        ("vp9.webm", f"-c:v libvpx-vp9 -crf 10 -pix_fmt yuv420p {tagged('bt709', 'pc')}"),
        ("av1.mp4", f"-c:v libaom-av1 -cpu-used 8 -crf 10 -pix_fmt yuv420p {tagged('bt709', 'tv')}"),
        ("mjpeg.avi", "-c:v mjpeg -q:v 2"),
    ],
)
def test_colours_are_ffmpegs(tmp_path, name, options):
    path = video(tmp_path / name, [quadrants()], options)
    expected = flat_areas(played(path, (96, 64))[0])
    for side in (32, 64):
        areas = flat_areas(clip(path, short_side=side).frames[0])
        assert np.abs(areas - expected).max() <= 3
        assert np.abs(areas - COLOURS).max() <= 3
    if name == "av1.mp4":
        assert "pyav" in fault(path, decoder="decord").detail
    else:
        assert np.abs(flat_areas(clip(path, decoder="decord").frames[0]) - expected).max() <= 3


@pytest.mark.parametrize("transfer", ["smpte2084", "arib-std-b67"])
def test_hdr_is_tone_mapped(tmp_path, transfer):
    picture = (quadrants() * 0.85).astype(np.uint8) if transfer == "smpte2084" else quadrants() * 0 + np.uint8(150)
    # The mid-tones of an SDR picture, put into HDR with white at 203 nits, should come back.
    # HLG is tried on grey: zimg applies its system gamma to each channel, where BT.2100 applies it to luminance.
    convert = "format=gbrpf32le,zscale=tin=bt709:pin=bt709:t=linear:p=bt2020," + (
        f"zscale=t={transfer}:npl=203:m=bt2020nc:r=tv,format=yuv420p10le"
    )
    tags = f"-color_trc {transfer} -color_primaries bt2020 -colorspace bt2020nc"
    path = video(tmp_path / "hdr.mkv", [picture], f"-vf {convert} -c:v ffv1 {tags}")
    assert np.abs(flat_areas(played(path, (96, 64))[0]) - flat_areas(picture)).max() > 15
    for side in (32, 64):
        assert np.abs(flat_areas(clip(path, short_side=side).frames[0]) - flat_areas(picture)).max() <= 5
    assert "HDR" in fault(path, decoder="decord").detail


@pytest.mark.parametrize(
    ("name", "options"), [("png.mov", "-c:v png"), ("vp9.webm", "-c:v libvpx-vp9 -crf 4 -pix_fmt yuva420p")]
)
def test_transparent_video_is_on_white(tmp_path, name, options):
    alpha = np.array([[0, 255], [255, 0]], np.uint8).repeat(32, 0).repeat(48, 1)
    path = video(tmp_path / name, [np.dstack([quadrants(), alpha])] * 5, options)
    expected = [[(255, 255, 255), COLOURS[0, 1]], [COLOURS[1, 0], (255, 255, 255)]]
    assert np.abs(flat_areas(clip(path, short_side=32).frames[4]) - expected).max() <= 3


def test_real_footage_agrees_with_ffmpeg_and_pillows_bicubic():
    path = CLIPS / "bigbuckbunny.mp4"
    shown = played(path, (1280, 720), "-frames:v", 5, "-sws_flags", "accurate_rnd+full_chroma_int")
    expected = [resized_and_cropped(Image.fromarray(frame), (455, 256), (448, 256)) for frame in shown]
    assert psnr(clip(path, short_side=256, frames=5).frames, expected) > 42


def test_odd_sides_are_cropped_to_the_grid(tmp_path):
    path = video(tmp_path / "odd.mkv", [photo(101, 75)], "-c:v ffv1 -pix_fmt yuv444p")
    assert psnr(clip(path, short_side=512).frames, played(path, (101, 75))[:, 5:69, 2:98]) > 48


@DECODERS
@pytest.mark.parametrize(("count", "frames", "length"), [(33, 33, 33), (32, 33, 29), (100, 36, 33), (4, 33, 1)])
def test_a_clip_has_the_longest_valid_length_and_no_repeats(counting, decoder, count, frames, length):
    first = 100 - count
    result = clip(counting, (first / 25, None), frames=frames, decoder=decoder)
    assert numbers(result.frames) == list(range(first, first + length))
    assert (result.fps, result.still, result.start) == (25, False, pytest.approx(first / 25))


def test_a_short_clip_is_too_short(counting, coloured):
    assert len(clip(coloured, min_frames=5).frames) == 5
    assert fault(coloured, min_frames=6).reason == "too_short"
    assert fault(counting, (60, 70)).reason == fault(counting, (1e300, None)).reason == "too_short"


def test_a_clip_that_fills_no_listed_length_is_too_short_and_a_still_passes(coloured):
    detail = "too_short: The clip has 5 frames; the shortest length in media.frames is 9."
    assert str(fault(coloured, frames=[9, 17])) == detail
    assert "min_frames is 6" in fault(coloured, frames=[5, 9], min_frames=6).detail
    assert len(clip(saved(quadrants(), "PNG"), frames=[9, 17]).frames) == 1


def test_frames_are_counted_by_decoding(tmp_path):
    data = bytearray(video(tmp_path / "lying.avi", numbered(10), "-c:v mpeg4 -q:v 2").read_bytes())
    struct.pack_into("<I", data, data.index(b"avih") + 24, 500)
    struct.pack_into("<I", data, data.index(b"strh") + 40, 500)
    live = video(tmp_path / "live.mkv", numbered(10), f"{H264} -live 1")
    for source in (bytes(data), live):
        assert numbers(clip(source).frames) == list(range(9))
        assert numbers(sample_frames(source, "last")) == [9]
        assert probe(source, Limits()).duration == 0.4


@DECODERS
@pytest.mark.parametrize(
    ("fps", "expected", "rate"),
    [
        (5, [0, 5, 10, 15, 20], 5),
        (10, [0, 2, 5, 7, 10], 10),
        (20, [0, 1, 2, 4, 5], 20),
        (25, [0, 1, 2, 3, 4], 25),
        (60, [0, 1, 2, 3, 4], 25),
    ],
)
def test_fps_takes_the_nearest_frames_and_never_repeats(counting, decoder, fps, expected, rate):
    result = clip(counting, fps=fps, frames=5, decoder=decoder)
    assert (numbers(result.frames), result.fps) == (expected, rate)


def test_a_variable_frame_rate_is_sampled_by_timestamp(tmp_path):
    # 50 frames a second for 0.4 s, then 10.
    uneven = r"-vf select=lt(n\,20)+not(mod(n\,5)) -fps_mode vfr"
    path = video(tmp_path / "uneven.mkv", numbered(61), f"{H264} {uneven}", rate=50)
    result = clip(path, fps=10)
    assert (numbers(result.frames), result.fps) == (list(range(0, 61, 5)), 10)
    whole = clip(path)
    assert numbers(whole.frames) == numbers(played(path, (64, 32)))
    assert whole.fps == pytest.approx(28 / 1.2, abs=0.001)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("open-gop.mp4", f"{H264} -g 24 -x264-params open-gop=1:b-adapt=0:scenecut=0"),
        ("late.mkv", f"{H264} -g 24 -output_ts_offset 7"),
        ("no-index.ts", f"{H264} -g 50"),
        ("b-frames.avi", f"{H264} -g 24 -x264-params b-adapt=0"),
        ("plain.avi", "-c:v mpeg4 -q:v 2 -g 24"),
        ("raw.h264", f"{H264} -g 24"),
        ("program.mpg", "-c:v mpeg2video -q:v 2 -bf 2"),
        ("vp9.webm", "-c:v libvpx-vp9 -cpu-used 8 -g 24"),
    ],
)
def test_spans_are_frame_exact_alone_and_together(tmp_path, name, options):
    path = video(tmp_path / name, numbered(250), options, rate="30000/1001")
    cuts = [(200, 209), (23, 28), (0, 5), (25, 34), (34, 39), (245, 250), (23, 28), (95, 100), (48, 53)]
    spans = [(round(first * 1.001 / 30, 3), round(last * 1.001 / 30, 3)) for first, last in cuts]
    together = dict(results(path, spans))
    for index, (first, last) in enumerate(cuts):
        alone = clip(path, spans[index])
        assert numbers(alone.frames) == list(range(first, last))
        assert np.array_equal(alone.frames, together[index].frames)
        assert (alone.start, alone.fps) == (together[index].start, together[index].fps)
        assert (alone.start, alone.fps) == pytest.approx((spans[index][0], 30 / 1.001), abs=0.002)
    assert numbers(sample_frames(path, 3)) == [0, 124, 249]


def test_frames_hidden_by_an_edit_list_are_not_shown(counting, tmp_path):
    ffmpeg("-ss", 0.4, "-i", counting, "-c", "copy", tmp_path / "trimmed.mp4")
    assert numbers(clip(tmp_path / "trimmed.mp4", frames=5).frames) == [10, 11, 12, 13, 14]
    assert numbers(sample_frames(tmp_path / "trimmed.mp4", "middle")) == [55]


@DECODERS
@pytest.mark.parametrize(
    ("span", "settings", "windows"),
    [
        (None, {"clips": True}, [(0, 33), (33, 33), (66, 33)]),
        (None, {"clips": True, "frames": 43}, [(0, 41), (41, 41), (82, 17)]),
        (None, {"clips": True, "frames": 41, "min_frames": 21}, [(0, 41), (41, 41)]),
        (None, {"clips": 2, "frames": 9}, [(0, 9), (9, 9)]),
        ((1, 1.6), {"clips": True, "frames": 9}, [(25, 9), (34, 5)]),
        ((1, 1.12), {"clips": True, "frames": 1}, [(25, 1), (26, 1), (27, 1)]),
        (None, {"frames": [17, 33]}, [(0, 33)]),
        ((1, 2), {"frames": [5, 17, 33]}, [(25, 17)]),
        ((1, 1.16), {"clips": True, "frames": [1, 5]}, [(25, 1)]),
        (None, {"clips": True, "frames": [1, 5, 13, 41]}, [(0, 41), (41, 41), (82, 13), (95, 5)]),
        (None, {"clips": True, "frames": [1, 9, 81]}, [(0, 81), (81, 9), (90, 9)]),
        (None, {"clips": 2, "frames": [9, 81]}, [(0, 81), (81, 9)]),
        (None, {"clips": True, "frames": [5, 13, 81], "min_frames": 6}, [(0, 81), (81, 13)]),
    ],
)
def test_clips_are_consecutive_windows(counting, decoder, span, settings, windows):
    clips = [result for _, result in results(counting, [span], decoder=decoder, **settings)]
    assert [numbers(one.frames) for one in clips] == [list(range(first, first + count)) for first, count in windows]
    assert [one.start for one in clips] == pytest.approx([first / 25 for first, _ in windows])


def test_a_file_is_opened_once_for_all_its_spans(counting, monkeypatch):
    opening = Mock(wraps=open)
    monkeypatch.setattr("mm_assets.media.files.open", opening, raising=False)
    assert len(results(counting, [(3, None), None, (0, 1), (9, None)], frames=5)) == 4
    assert opening.call_count == 1


def test_every_span_of_a_bad_file_gets_its_fault():
    assert [(index, result.reason) for index, result in results(b"", [(0, 1), (1, 2)])] == [
        (0, "unreadable"),
        (1, "unreadable"),
    ]


@pytest.mark.parametrize("extension", ["mp4", "mkv", "avi"])
def test_a_video_that_is_cut_short_is_unreadable(counting, tmp_path, extension):
    path = counting if extension == "mp4" else video(tmp_path / f"whole.{extension}", numbered(100))
    data = path.read_bytes()
    assert check_decodes(data + b"a trailer of some length", Limits()) == Probe(64, 32, 4.0, extension)
    for length in (20, len(data) // 4, len(data) * 9 // 10):
        assert fault(data[:length], frames=5).reason == "unreadable"


def test_a_header_that_claims_a_huge_table_is_no_shortage_of_memory(counting):
    data = bytearray(counting.read_bytes())
    struct.pack_into(">I", data, data.index(b"stts") + 8, 2**32 - 1)
    with pytest.raises(MemoryError):
        av.open(io.BytesIO(data))
    assert fault(bytes(data)).reason == "unreadable"


def test_damage_costs_only_the_spans_that_show_it(tmp_path):
    frames = [np.roll(photo(96, 64), number * 3, 1) for number in range(30)]
    path = video(tmp_path / "whole.mp4", frames, f"{H264} -g 10 -bf 0 -sc_threshold 0")
    with av.open(str(path)) as container:
        packet = list(container.demux())[10]
    data = bytearray(path.read_bytes())
    data[packet.pos + packet.size // 2 : packet.pos + packet.size] = bytes(packet.size - packet.size // 2)
    spans = [(0, 0.36), (0.4, 0.6), (0.6, 0.8), (0.8, None)]
    together = [result for _, result in results(bytes(data), spans)]
    assert [isinstance(result, BadSample) for result in together] == [False, True, True, False]
    assert str(fault(bytes(data), spans[2])) == str(together[2])
    assert np.array_equal(together[3].frames, clip(path, spans[3]).frames)
    with pytest.raises(BadSample, match="damaged"):
        check_decodes(bytes(data), Limits())


@pytest.mark.parametrize("name", ["plain.wav", "cover.mp3", "cover.m4a"])
def test_audio_is_unreadable_even_with_cover_art(tmp_path, name):
    (tmp_path / "cover.jpg").write_bytes(saved(photo(96, 64), "JPEG"))
    cover = ["-i", tmp_path / "cover.jpg", "-map", 0, "-map", 1, "-c:v", "copy", "-disposition:v", "attached_pic"]
    ffmpeg("-f", "lavfi", "-i", "sine=d=0.2", *(cover if "cover" in name else []), tmp_path / name)
    assert str(fault(tmp_path / name)) == "unreadable: The file holds only audio."


@DECODERS
def test_a_playlist_reaches_no_other_file_or_server(counting, decoder, monkeypatch):
    monkeypatch.chdir(counting.parent)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{}\n#EXT-X-ENDLIST\n"
        playlists = {
            "list.ffconcat": f"ffconcat version 1.0\nfile {counting.name}\n",
            "local.m3u8": hls.format(counting),
            "remote.m3u8": hls.format(f"http://127.0.0.1:{server.getsockname()[1]}/0.ts"),
        }
        for name, text in playlists.items():
            counting.with_name(name).write_text(text)
            assert fault(counting.with_name(name), decoder=decoder).reason == "unreadable"
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_video_above_the_pixel_limit_is_too_large(coloured):
    assert fault(coloured, limits=Limits(pixels=6000)).reason == "too_large"


def test_without_decord_the_error_says_how_to_get_it(coloured, monkeypatch):
    monkeypatch.setitem(sys.modules, "decord", None)
    for call in (lambda: check_settings(Media(decoder="decord"), Grid()), lambda: results(coloured, decoder="decord")):
        with pytest.raises(RecipeError, match="pip install decord"):
            call()


@DECODERS
@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        ("first", [0]),
        ("middle", [50]),
        ("last", [99]),
        ("all", list(range(100))),
        (4, [0, 33, 66, 99]),
        (103, [*range(100), 99, 99, 99]),
    ],
)
def test_sample_frames(counting, decoder, frames, expected):
    assert numbers(sample_frames(counting.read_bytes(), frames, decoder)) == expected


@pytest.mark.parametrize("frames", [0, "some", True])
def test_a_wrong_choice_of_frames_is_a_usage_error(counting, frames):
    with pytest.raises(UsageError, match="first, middle, last"):
        sample_frames(counting, frames)


@pytest.mark.parametrize("width", [48, 64, 72])
def test_decord_gives_the_right_pixels_or_sets_the_video_aside(tmp_path, width):
    path = video(tmp_path / "narrow.mp4", [quadrants(width, 32)] * 5)
    ((_, found),) = results(path, decoder="decord", short_side=32)
    if isinstance(found, BadSample):
        assert width != 64 and "pyav" in found.detail
    else:
        assert np.abs(flat_areas(found.frames[0]) - flat_areas(played(path, (width, 32))[0])).max() <= 3
