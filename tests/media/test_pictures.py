import errno
import io
import os
import struct
import subprocess
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile, ImageOps, PngImagePlugin

from mm_assets.errors import BadSample
from mm_assets.media.jpeg import make_picture
from mm_assets.media.opening import open_picture
from mm_assets.media.probe import Probe, check_decodes, probe
from mm_assets.recipe.model import Limits, Media
from tests.media.files import (
    COLOURS,
    clip,
    fault,
    flat_areas,
    numbered,
    numbers,
    opened,
    photo,
    psnr,
    quadrants,
    resized_and_cropped,
    results,
    saved,
)


@pytest.mark.parametrize("before", [b"IDAT", b"IEND"])
@pytest.mark.parametrize(
    ("name", "start"), [(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0"), (b"zTXt", b"Raw profile type exif\0\0")]
)
def test_megabytes_of_text_in_a_png_change_nothing(name, start, before):
    data = with_chunk(saved(quadrants(), "PNG"), before, name, start + zlib.compress(b" " * 1_200_000))
    assert np.array_equal(open_picture(data), quadrants())


def test_a_png_whose_text_is_a_bomb_is_too_large():
    bomb = b"Comment\0\0" + zlib.compress(bytes(65 << 20), 1)
    found = fault(with_chunk(saved(quadrants(), "PNG"), b"IDAT", b"zTXt", bomb))
    assert found.reason == "too_large" and "64 MiB of metadata" in found.detail


def with_chunk(png, before, name, content):
    at = png.index(before) - 4
    chunk = struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))
    return png[:at] + chunk + png[at:]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(quadrants(192, 128), kind, exif=exif, speed=10)
    upright = ImageOps.exif_transpose(opened(data)).convert("RGB")
    result = clip(data)
    assert (result.source_width, result.source_height) == upright.size == ((192, 128), (128, 192))[orientation > 4]
    assert result.frames.shape == (1, upright.height // 2, upright.width // 2, 3)
    assert np.abs(flat_areas(result.frames[0]) - flat_areas(upright)).max() <= 2
    assert psnr(open_picture(data), upright) > 60


def test_broken_exif_is_ignored():
    assert clip(saved(quadrants(), "JPEG", exif=b"Exif\0\0nonsense")).frames.shape == (1, 64, 96, 3)


@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("RGBA", "TIFF")])
def test_transparency_is_composited_on_white(mode, kind):
    alpha = np.array([[0, 128], [255, 0]], np.uint8).repeat(64, 0).repeat(96, 1)
    image = Image.fromarray(np.dstack([quadrants(192, 128), alpha])).convert(mode)
    shown = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    result = clip(saved(image, kind, lossless=True, exact=True))
    assert psnr(result.frames[0], shown.resize((96, 64))) > 48


@pytest.mark.parametrize(("mode", "kind"), [("P", "PNG"), ("P", "GIF"), ("RGB", "PNG"), ("L", "PNG"), ("I;16", "PNG")])
def test_a_transparent_colour_key_is_white(mode, kind):
    image = Image.fromarray(quadrants())
    image = image.quantize(4) if mode == "P" else image.convert("L").convert(mode) if mode != "RGB" else image
    areas = flat_areas(clip(saved(image, kind, transparency=image.getpixel((0, 0)))).frames[0])
    assert (areas.min(axis=2) == 255).tolist() == [[True, False], [False, False]]


@pytest.mark.parametrize(
    ("kind", "dtype", "white"),
    [("PNG", "<u2", 65535), ("TIFF", ">u2", 65535), ("PPM", "<u2", 65535), ("TIFF", "<i4", 65535), ("TIFF", "<f4", 1)],
)
def test_deep_pictures_are_scaled_and_not_clipped(kind, dtype, white):
    levels = np.tile(np.arange(256), (64, 1))
    result = clip(saved((levels * white / 255).astype(dtype), kind))
    assert np.array_equal(result.frames[0], np.dstack([levels] * 3))


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("CMYK", "JPEG", {}),
        ("CMYK", "TIFF", {}),
        ("L", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "JPEG", {"keep_rgb": True}),
        ("RGB", "JPEG", {"subsampling": "4:2:2"}),
        ("RGB", "JPEG", {"comment": "CS=ITU601"}),
        ("P", "PNG", {}),
        ("1", "PNG", {}),
        ("LAB", "TIFF", {}),
    ],
)
def test_other_colour_modes_become_rgb(mode, kind, options):
    data = saved(photo(384, 256).convert(mode), kind, **options)
    assert psnr(clip(data).frames[0], opened(data).convert("RGB").resize((96, 64))) > 40


def wide_profile():
    """sRGB's profile with the primaries of Display P3."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {b"rXYZ": (0.5151, 0.2412, -0.001), b"gXYZ": (0.292, 0.6922, 0.0419), b"bXYZ": (0.1571, 0.0666, 0.784)}
    for tag, values in primaries.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in values))
    return bytes(profile)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("side", [64, 128])
def test_a_colour_profile_is_converted_to_srgb(kind, side):
    data = saved(quadrants(192, 128), kind, icc_profile=wide_profile())
    expected = flat_areas(
        ImageCms.profileToProfile(opened(data), io.BytesIO(wide_profile()), ImageCms.createProfile("sRGB"))
    )
    assert np.abs(expected - COLOURS).max() > 20
    assert np.abs(flat_areas(clip(data, short_side=side).frames[0]) - expected).max() <= 3
    stored = opened(make_picture(data, Media(short_side=side), Limits()).data)
    assert np.abs(flat_areas(stored) - expected).max() <= 3
    assert "icc_profile" not in stored.info


def one_tag_profile(kind, tag, body):
    size = 144 + len(body)
    header = struct.pack(">I4xI12s12x4s", size, 0x02100000, kind, b"acsp").ljust(128, b"\0")
    return header + struct.pack(">I4sII", 1, tag, 144, len(body)) + body


@pytest.mark.parametrize("mode", ["L", "CMYK"])
def test_grey_and_cmyk_profiles_are_applied(mode):
    if mode == "L":
        profile = one_tag_profile(b"mntrGRAYXYZ ", b"kTRC", b"curv" + struct.pack(">4xIH2x", 1, 256))  # Linear.
    else:
        inks = np.indices((2,) * 4).reshape(4, 16).T
        lab = ((255, 128, 128) + inks @ [(-50, -30, -40), (-60, 70, 0), (-10, 0, 80), (-130, 0, 0)]).astype(np.uint8)
        head = b"mft1" + struct.pack(">4x3Bx9i", 4, 3, 2, *np.eye(3, dtype=int).ravel() << 16)
        ramp = bytes(range(256))
        profile = one_tag_profile(b"prtrCMYKLab ", b"A2B0", head + ramp * 4 + lab.tobytes() + ramp * 3)
    data = saved(Image.fromarray(quadrants()).convert(mode), "JPEG", icc_profile=profile)
    shown = ImageCms.profileToProfile(
        opened(data), io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
    )
    assert psnr(shown, opened(data).convert("RGB")) < 25
    assert psnr(clip(data).frames[0], shown) > 50


@pytest.mark.parametrize(("mode", "profile"), [("RGB", b"not a profile"), ("L", wide_profile())], ids=["junk", "unfit"])
def test_an_unusable_profile_is_ignored(mode, profile):
    image = photo(96, 64).convert(mode)
    assert np.array_equal(clip(saved(image, "PNG", icc_profile=profile)).frames[0], image.convert("RGB"))


def test_an_hdr_picture_is_set_aside():
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([9, 16, 0, 1]))
    avif = saved(quadrants(), "AVIF", speed=10)
    transfer = avif.index(b"colrnclx") + 11
    for data in (saved(quadrants(), "PNG", pnginfo=chunks), avif[:transfer] + b"\x12" + avif[transfer + 1 :]):
        assert "HDR" in fault(data).detail


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "TIFF", "BMP"])
def test_a_picture_is_read_by_content(tmp_path, kind):
    path = tmp_path / "wrong.mp4"
    path.write_bytes(saved(photo(96, 64), kind, speed=10))
    result = clip(path, min_frames=9)
    assert (result.still, result.fps) == (True, 1.0)
    assert psnr(result.frames[0], Image.open(path).convert("RGB")) > 60
    assert (
        probe(path, Limits())
        == check_decodes(path, Limits())
        == Probe(96, 64, None, kind.lower().replace("jpeg", "jpg"))
    )


def animation(kind, count=10, **options):
    first, *rest = map(Image.fromarray, numbered(count))
    return saved(first, kind, **{"save_all": True, "append_images": rest, "duration": 50, "speed": 10, **options})


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF"])
def test_an_animation_is_a_clip(kind):
    data = animation(kind)
    result = clip(data)
    assert (numbers(result.frames), result.fps, result.still) == (list(range(9)), 20, False)
    assert probe(data, Limits()).duration == 0.5
    assert numbers(clip(data, (0.25, None)).frames) == [5, 6, 7, 8, 9]
    assert fault(data[: len(data) * 9 // 10], frames=1).reason == "unreadable"


def test_a_transparent_animation_is_on_white():
    frames = [Image.new("RGBA", (64, 32), (255, 0, 0, 0)) for _ in range(5)]
    for number, frame in enumerate(frames):
        frame.paste((0, 0, 255, 255), (number * 8, 0, number * 8 + 8, 32))
    result = clip(saved(frames[0], "GIF", save_all=True, append_images=frames[1:], disposal=2))
    expected = np.where(np.array(frames)[..., 3:] > 0, (0, 0, 255), 255)
    assert np.array_equal(result.frames, expected)
    assert result.fps == 10


@pytest.mark.parametrize("kind", ["MPO", "TIFF"])
def test_further_pages_do_not_make_a_clip(kind):
    result = clip(animation(kind))
    assert (result.still, numbers(result.frames)) == (True, [0])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "TIFF", "BMP"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_truncated_picture_is_unreadable(kind):
    data = saved(photo(192, 128), kind, speed=10)
    for length in (0, 3, 30, len(data) // 2, len(data) * 19 // 20):
        assert fault(data[:length]).reason == "unreadable"
        with pytest.raises(BadSample, match="unreadable"):
            check_decodes(data[:length], Limits())


@pytest.mark.parametrize(
    ("mode", "options"),
    [("RGB", {}), ("RGB", {"restart_marker_rows": 1}), ("RGB", {"progressive": True}), ("L", {}), ("CMYK", {})],
)
@pytest.mark.parametrize("side", [32, 128])
def test_a_cut_jpeg_with_an_end_marker_is_never_a_grey_half(mode, options, side):
    data = saved(photo(192, 128).convert(mode), "JPEG", **options)
    cuts = [len(data) * share // 100 for share in range(30, 100, 7)]
    if "restart_marker_rows" in options:
        cuts += [data.index(b"\xff\xd3"), data.index(b"\xff\xd3") + 2]
    for length in cuts:
        cut = data[:length] + b"\xff\xd9"
        assert fault(cut, short_side=side).reason == "unreadable"
        with pytest.raises(BadSample, match="unreadable"):
            make_picture(cut, Media(short_side=side), Limits())


@pytest.mark.parametrize("side", [64, 128])
def test_harmless_flaws_of_a_jpeg_pass_and_hide_no_damage(side):
    data = saved(photo(192, 128), "JPEG")
    flawed = data.replace(b"\xff\xda", b"\0\0\0\xff\xda", 1)
    for variant in (flawed, data + b"a trailer", data[:-2] + bytes(20) + data[-2:]):
        assert psnr(clip(variant, short_side=side).frames, clip(data, short_side=side).frames) > 40
    assert fault(flawed[: len(data) // 2] + b"\xff\xd9", short_side=side).reason == "unreadable"


def test_a_web_page_is_unreadable(tmp_path):
    path = tmp_path / "photo.jpg"
    path.write_text("<!DOCTYPE html><html><body>Not found</body></html>")
    result = fault(path)
    assert (result.reason, result.lasting) == ("unreadable", True)
    assert "HTML" in result.detail


def test_postscript_starts_no_program(monkeypatch):
    data, started = saved(photo(96, 64), "EPS"), []
    monkeypatch.setattr(subprocess, "Popen", lambda *arguments, **_: started.append(arguments))
    assert fault(data).reason == "unreadable"
    assert not started


def test_too_many_pixels_are_refused_from_the_header():
    data = bytearray(saved(quadrants(), "PNG"))
    data[16:24] = struct.pack(">II", 60_000, 50_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    assert str(fault(bytes(data))) == "too_large: It is 60000×50000, above limits.pixels (250,000,000)."
    assert fault(saved(quadrants(), "JPEG"), limits=Limits(pixels=6000)).reason == "too_large"


def test_a_strip_that_resizing_would_blow_up_is_too_large_unless_it_is_cropped():
    strip = photo(20_000, 2)
    assert fault(saved(strip, "PNG"), short_side=512, upscale=True).reason == "too_large"
    result = clip(saved(strip, "PNG"), size=(512, 512), upscale=True)
    assert psnr(result.frames[0], strip.resize((512, 512), box=(9_999, 0, 10_001, 2))) > 60


def test_a_file_that_cannot_be_opened_is_tried_again_later(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    for name, reason in {"gone": "missing", ".": "unreadable", "pipe": "unreadable", "loop": "unreadable"}.items():
        result = fault(tmp_path / name)
        assert (result.reason, result.lasting) == (reason, False)
        assert str(tmp_path) not in result.detail


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.EIO, "Input/output error")])
def test_a_fault_of_the_machine_is_no_bad_sample(monkeypatch, error):
    def fail(_):
        raise error

    data = saved(quadrants(), "PNG")
    monkeypatch.setattr(ImageFile.ImageFile, "load", fail)
    with pytest.raises(type(error)):
        results(data)


@pytest.mark.parametrize(
    ("kind", "source", "side", "resized", "output"),
    [
        ("JPEG", (1024, 768), 512, (683, 512), (672, 512)),
        ("JPEG", (1600, 1200), 256, (341, 256), (336, 256)),
        ("JPEG", (2048, 1536), 96, (128, 96), (128, 96)),
        ("JPEG", (1599, 1067), 256, (384, 256), (384, 256)),
        ("JPEG", (500, 375), 256, (341, 256), (336, 256)),
        ("JPEG", (300, 200), 256, (384, 256), (384, 256)),
        ("BMP", (427, 640), 256, (256, 384), (256, 384)),
        ("BMP", (12, 8), 64, (96, 64), (96, 64)),
    ],
)
def test_the_fast_resize_agrees_with_a_full_decode_and_pillows_bicubic(kind, source, side, resized, output):
    data = saved(photo(*source), kind, quality=90)
    expected = resized_and_cropped(opened(data), resized, output)
    frames = clip(data, short_side=side, upscale=True).frames
    assert psnr(frames[0], expected) > 42
    assert np.abs((frames[0] - expected.astype(float)).mean(axis=(0, 1))).max() < 0.6
    assert frames.flags.c_contiguous and frames.flags.writeable
    assert np.array_equal(frames, clip(data, short_side=side, upscale=True).frames)


@pytest.mark.parametrize("kind", ["JPEG", "BMP"])
@pytest.mark.parametrize("side", [96, 600, 1024])
def test_resizing_does_not_shift(kind, side):
    radius = np.hypot(*(np.indices((side, side)) - (side - 1) / 2)) / side
    spot = (np.exp(-((radius * 6) ** 2))[..., None] * (255, 40, 0) + 30 * np.array([0, 1, 1])).astype(np.uint8)
    red = np.maximum(clip(saved(spot, kind, quality=98)).frames[0, ..., 0] - 10.0, 0)
    assert (np.indices(red.shape) * red).sum(axis=(1, 2)) / red.sum() == pytest.approx([31.5, 31.5], abs=0.05)


@pytest.mark.parametrize("kind", ["JPEG", "BMP"])
def test_resizing_does_not_alias(kind):
    stripes = np.tile(np.array([255, 0, 0], np.uint8), (510, 170))
    assert clip(saved(np.dstack([stripes] * 3), kind, quality=98)).frames[0, 4:-4, 4:-4].std() < 4  # of 120
