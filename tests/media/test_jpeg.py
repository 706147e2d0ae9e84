import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from mm_assets.errors import BadSample
from mm_assets.media.jpeg import make_picture
from mm_assets.recipe.model import Limits, Media
from tests.media.files import CLIPS, opened, photo, played, psnr, resized_and_cropped, saved


def made(source, hint=None, **settings):
    return make_picture(source, Media(**{"short_side": 256, **settings}), Limits(), hint)


@pytest.mark.parametrize(
    ("kind", "source", "size"),
    [
        ("JPEG", (1024, 768), (341, 256)),
        ("JPEG", (500, 375), (341, 256)),
        ("JPEG", (1200, 1600), (256, 341)),
        ("BMP", (500, 375), (341, 256)),
        ("BMP", (101, 75), (101, 75)),
    ],
)
def test_a_picture_is_shrunk_as_pillow_would_and_never_enlarged(kind, source, size):
    data = saved(photo(*source), kind, quality=90)
    picture = made(data)
    assert (picture.width, picture.height, picture.source_width, picture.source_height) == (*size, *source)
    assert opened(picture.data).format == "JPEG"
    expected = opened(data).resize(size, Image.Resampling.BICUBIC)
    assert psnr(opened(picture.data), expected) > psnr(opened(saved(expected, "JPEG", quality=95)), expected) - 2
    assert np.abs((np.asarray(opened(picture.data), float) - expected).mean(axis=(0, 1))).max() < 0.6
    assert made(data).data == picture.data
    assert len(made(data, quality=50).data) < len(picture.data) / 2


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.mark.parametrize(
    ("mode", "size", "options"),
    [("RGB", (341, 256), {}), ("RGB", (90, 60), {"progressive": True, "icc_profile": SRGB}), ("L", (90, 60), {})],
)
def test_a_jpeg_that_needs_no_change_is_copied(mode, size, options):
    data = saved(photo(*size).convert(mode), "JPEG", **options)
    assert made(data).data == data
    with pytest.raises(BadSample, match="unreadable"):
        made(data[:-200])


def test_a_small_jpeg_is_still_turned_upright_and_made_rgb():
    exif = Image.Exif()
    exif[0x0112] = 6
    for data in (saved(photo(192, 128), "JPEG", exif=exif), saved(photo(192, 128).convert("CMYK"), "JPEG")):
        stored = opened(made(data).data)
        assert (stored.mode, dict(stored.getexif())) == ("RGB", {})
        assert psnr(stored, ImageOps.exif_transpose(opened(data)).convert("RGB")) > 33


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"image_short_side": 100}, (150, 100)),
        ({"size": (100, 90)}, (100, 90)),
        ({"size": (1000, 1000)}, (256, 256)),
        ({"buckets": {"pixels": 120 * 90}}, (120, 90)),
    ],
)
def test_the_other_size_settings_hold(settings, size):
    picture = made(saved(photo(384, 256), "JPEG"), **settings)
    assert opened(picture.data).size == (picture.width, picture.height) == size


@pytest.mark.parametrize("hint_size", [(384, 256), (192, 128)])
def test_the_hint_gets_the_pictures_geometry(hint_size):
    hint = photo(*hint_size)
    picture = made(saved(photo(384, 256), "JPEG"), saved(hint, "PNG"), size=(64, 64))
    assert opened(picture.hint).format == "PNG"
    assert psnr(opened(picture.hint), resized_and_cropped(hint, (96, 64), (64, 64))) > 48
    assert psnr(opened(picture.hint), opened(picture.data)) > 30


def test_a_hint_at_its_own_size_loses_nothing():
    noise = np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8)
    assert np.array_equal(opened(made(saved(photo(90, 60), "JPEG"), saved(noise, "PNG")).hint), noise)


def test_a_bad_hint_is_named_as_the_hint(tmp_path):
    data = saved(photo(90, 60), "JPEG")
    with pytest.raises(BadSample, match=r"hint.*60×60.*aspect ratio"):
        made(data, saved(photo(60, 60), "PNG"))
    with pytest.raises(BadSample, match="missing: The hint") as caught:
        made(data, tmp_path / "gone.png")
    assert not caught.value.lasting


def test_a_video_or_an_animation_gives_its_first_frame():
    path = CLIPS / "bikes.mp4"
    assert psnr(opened(made(path, short_side=512).data), played(path, (640, 272), "-frames:v", 1)[0]) > 38
    red, blue = (Image.new("RGB", (32, 32), colour) for colour in ("red", "blue"))
    assert psnr(opened(made(saved(red, "GIF", save_all=True, append_images=[blue])).data), red) > 45


def test_making_a_picture_imports_no_torch():
    script = (
        "import sys, mm_assets.media.decode, mm_assets.media.frames, mm_assets.media.pool, mm_assets.media.jpeg as j;"
        "j.make_picture(sys.stdin.buffer.read(), j.Media(short_side=32), j.Limits());"
        "print([name for name in ('torch', 'decord', 'pandas', 'dagster') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], input=saved(photo(90, 60), "JPEG")) == b"[]\n"
