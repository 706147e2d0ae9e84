"""The picture formats that Pillow reads. No other plug-in is asked, so none that runs a program, as EPS does."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import BinaryIO

from PIL import Image, ImageFile, PngImagePlugin

from mm_assets.errors import BadSample

_PLUGINS = {
    "JPEG": "Jpeg",
    "PNG": "Png",
    "WEBP": "WebP",
    "GIF": "Gif",
    "AVIF": "Avif",
    "TIFF": "Tiff",
    "BMP": "Bmp",
    "JPEG2000": "Jpeg2K",
    "PPM": "Ppm",
}
for _plugin in _PLUGINS.values():
    import_module(f"PIL.{_plugin}ImagePlugin")

EXTENSIONS = {name: name.lower() for name in (*_PLUGINS, "JXL")} | {"JPEG": "jpg", "JPEG2000": "jp2", "HEIF": "heic"}
"""By Pillow's name of the format."""

# Editors leave megabytes of XMP in a PNG, and Pillow refuses a chunk above 1 MiB. Its limit for the total stays.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)

_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_JXL_SIGNATURES = (b"\xff\x0a", b"\0\0\0\x0cJXL \r\n\x87\n")


def picture_format(head: bytes) -> str | None:
    """Pillow's name for the format of a file whose first 64 bytes these are."""
    if head[4:8] == b"ftyp" and head[8:12] in _HEIF_BRANDS and b"avif" not in head and b"avis" not in head:
        return "HEIF"
    if head.startswith(_JXL_SIGNATURES):
        return "JXL"
    return next((name for name in _PLUGINS if (accepts := Image.OPEN[name][1]) and accepts(head) is True), None)


def picture_reader(kind: str) -> Callable[[BinaryIO, str], ImageFile.ImageFile]:
    """Pillow's class for a format. Where its extra is not installed, raises a fault that the next build tries again."""
    try:
        if kind == "HEIF":
            import pillow_heif

            pillow_heif.options.DECODE_THREADS = 1
            return pillow_heif.HeifImageFile
        if kind == "JXL":
            from pillow_jxl import JpegXLImagePlugin

            JpegXLImagePlugin.DECODE_THREADS = 0
            return JpegXLImagePlugin.JXLImageFile
    except ImportError:
        name, package = ("HEIC", "pillow-heif") if kind == "HEIF" else ("JPEG XL", "pillow-jxl-plugin")
        detail = f"Reading {name} needs a plug-in; run `pip install {package}`."
        raise BadSample("unreadable", detail, lasting=False) from None
    return Image.OPEN[kind][0]
