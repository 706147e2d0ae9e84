"""HEIC and JPEG XL, which Pillow reads through the plug-ins of two extras."""

import io
import sys

import numpy as np
import pillow_heif
import pillow_jxl
import pytest
from PIL import Image, ImageOps

from mm_assets.media.opening import open_picture
from mm_assets.recipe.model import Limits
from tests.media.files import COLOURS, fault, ffmpeg, flat_areas, opened, photo, psnr, quadrants, saved


def heic(image, **options):
    file = io.BytesIO()
    source = image if isinstance(image, pillow_heif.HeifFile) else pillow_heif.from_pillow(image)
    source.save(file, quality=90, enc_params={"preset": "ultrafast"}, **options)
    return file.getvalue()


def jxl(pixels, options=""):
    png = saved(pixels, "PNG")
    return ffmpeg("-i", "-", "-c:v", "libjxl", "-effort", 1, *options.split(), "-f", "image2pipe", "-", data=png)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def upright(image, orientation):
    return ImageOps.exif_transpose(opened(saved(image, "PNG", exif=exif(orientation))))


@pytest.mark.parametrize("orientation", [1, 5, 6])
def test_a_tiled_heic_is_whole_and_turned_once(orientation):
    """As an iPhone writes it: a grid of tiles that overhangs the picture, and the turn both in a box and in EXIF."""
    data = heic(photo(150, 100), tile_size=64, exif=exif(orientation))
    assert b"grid" in data and (orientation == 1 or b"irot" in data)
    assert psnr(open_picture(data), upright(photo(150, 100), orientation)) > 33


@pytest.mark.parametrize("mode", ["RGB;16", "L;16"])
def test_a_heic_of_ten_bits_is_scaled_to_eight(mode):
    pixels = quadrants() if mode == "RGB;16" else quadrants()[..., 0]
    data = heic(pillow_heif.from_bytes(mode, (96, 64), (pixels.astype("<u2") * 257).tobytes()))
    assert pillow_heif.open_heif(data).info["bit_depth"] == 10
    assert np.abs(flat_areas(open_picture(data)) - flat_areas(Image.fromarray(pixels).convert("RGB"))).max() <= 3


@pytest.mark.parametrize("encode", [heic, jxl])
def test_transparency_is_composited_on_white(encode):
    image = Image.fromarray(np.dstack([quadrants(), quadrants()[..., 1]]))
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    assert np.abs(flat_areas(open_picture(encode(image))) - flat_areas(expected)).max() <= 4


def test_a_heic_of_several_pictures_gives_the_primary_one():
    pictures = pillow_heif.from_pillow(photo(64, 64))
    pictures.add_from_pillow(Image.fromarray(quadrants()))
    assert np.abs(flat_areas(open_picture(heic(pictures, primary_index=1))) - COLOURS).max() <= 3


@pytest.mark.parametrize("layout", ["rgb24", "rgb48le", "gray", "gray16le", "ya8"])
def test_jpeg_xl_that_ffmpeg_wrote_without_loss_is_its_source(layout):
    image = photo(90, 70).convert("RGB" if "rgb" in layout else "L")
    assert psnr(open_picture(jxl(image, f"-distance 0 -pix_fmt {layout}")), image.convert("RGB")) > 40


@pytest.mark.parametrize("gives_the_jpeg_back", [True, False])
def test_jpeg_xl_is_turned_once(gives_the_jpeg_back):
    jpeg = saved(quadrants(), "JPEG", quality=95, exif=exif(6))
    data = bytes(pillow_jxl.Encoder(mode="RGB", quality=100, use_container=True)(jpeg, 96, 64, jpeg_encode=True))
    assert b"jbrd" in data and b"Exif" in data
    found = open_picture(data if gives_the_jpeg_back else data.replace(b"jbrd", b"free"))
    assert found.size == (64, 96)
    assert np.abs(flat_areas(found) - flat_areas(ImageOps.exif_transpose(opened(jpeg)))).max() <= 3


@pytest.mark.parametrize("size", [(96, 64), (40, 72), (701, 33), (3, 9000)])
@pytest.mark.parametrize("boxed", [False, True])
def test_jpeg_xl_is_too_large_by_its_header_alone(size, boxed):
    data = saved(Image.new("RGB", size), "JXL", effort=1, use_container=boxed)
    found = fault(data[:-4], limits=Limits(pixels=2000))
    assert found.reason == "too_large" and f"{size[0]}×{size[1]}" in found.detail


def test_what_the_plug_ins_would_show_wrongly_is_set_aside():
    image = Image.fromarray(quadrants())
    # The header of 96×64 pixels, with the bits for further fields and for an animation set.
    animated = b"\xff\x0a\x0f\x05\x01" + bytes(32)
    for data, cause in [
        (heic(image, color_primaries=9, transfer_characteristics=18), "HDR"),
        (jxl(image, "-pix_fmt rgb48le -color_primaries bt2020 -color_trc smpte2084"), "HDR"),
        (jxl(image, "-pix_fmt ya16le"), "grey JPEG XL with transparency"),
        (animated, "Animated"),
        (heic(image)[:-30], "damaged"),
        (jxl(image)[:-30], "damaged"),
        (saved(image, "JXL", use_container=True)[:34], "damaged"),
    ]:
        found = fault(data)
        assert (found.reason, found.lasting) == ("unreadable", True) and cause in found.detail


@pytest.mark.parametrize(
    ("encode", "module", "package"), [(heic, "pillow_heif", "pillow-heif"), (jxl, "pillow_jxl", "pillow-jxl-plugin")]
)
def test_without_its_plug_in_a_picture_names_the_package_and_is_tried_again(encode, module, package, monkeypatch):
    data = encode(photo(64, 64))
    monkeypatch.setitem(sys.modules, module, None)
    found = fault(data)
    assert f"pip install {package}`" in found.detail and not found.lasting
