"""Still pictures."""

from __future__ import annotations

import re
from typing import BinaryIO

import av
import numpy as np
import simplejpeg
from av.video.frame import VideoFrame
from PIL import Image, ImageFile

from mm_assets.errors import BadSample
from mm_assets.media.colour import HLG, PQ, profile_transform, to_srgb
from mm_assets.media.files import damaged, decoding, read_at
from mm_assets.media.geometry import Geometry, check_pixels
from mm_assets.media.jpeg_xl import read_header
from mm_assets.media.scaling import UPRIGHT, Orientation, render_frame, render_pixels
from mm_assets.picture_formats import EXTENSIONS, picture_reader
from mm_assets.recipe.model import Limits

_ORIENTATION = 0x0112
_JPEG_PLANES = ("yuvj420p", "yuvj422p", "yuvj444p", "yuvj440p")
# libjpeg's warnings that mean lost pixels. The others, such as stray bytes between segments, do no harm.
_LOST_PIXELS = re.compile(r"premature end|bad huffman|bad arithmetic|instead of RST", re.IGNORECASE)
_HDR_TAGS = {
    "AVIF": re.compile(rb"colrnclx\0.\0[%c%c]" % (PQ, HLG), re.DOTALL),
    "PNG": re.compile(rb"\0\0\0\x04cICP.[%c%c]" % (PQ, HLG), re.DOTALL),
}
_HDR_PROFILE = re.compile(rb"cicp\0\0\0\0.[%c%c]" % (PQ, HLG), re.DOTALL)


def open_image(file: BinaryIO, kind: str, limits: Limits) -> ImageFile.ImageFile:
    """Parse the header. `Image.open` would apply Pillow's process-wide pixel limit in place of the recipe's."""
    reader = picture_reader(kind)
    if kind == "JXL":
        _check_jpeg_xl(file, limits)
    file.seek(0)
    with decoding(f"{kind} picture"):
        image = reader(file, "")
    check_pixels(image.size, limits)
    if _is_hdr(file, kind, image):
        raise BadSample("unreadable", "The picture is HDR (PQ or HLG) and would look washed out; convert it to sRGB.")
    # The plug-in hands 16-bit grey with alpha to Pillow as 8-bit, which scrambles it.
    if kind == "JXL" and image.mode == "LA" and len(getattr(image, "_data", b"")) > 2 * image.width * image.height:
        raise BadSample("unreadable", "Deep grey JPEG XL with transparency cannot be read; convert it to PNG.")
    return image


def _check_jpeg_xl(file: BinaryIO, limits: Limits) -> None:
    with decoding("JXL picture"):
        header = read_header(file)
    check_pixels(header.size, limits)
    if header.is_animated:
        raise BadSample("unreadable", "Animated JPEG XL cannot be read; convert it to a video or an animated PNG.")


def _is_hdr(file: BinaryIO, kind: str, image: Image.Image) -> bool:
    if kind in ("HEIF", "JXL"):
        # Only the main picture's tags count: an iPhone stores an HDR gain map beside an ordinary picture.
        transfer = image.info.get("nclx_profile", {}).get("transfer_characteristics")
        return transfer in (PQ, HLG) or bool(_HDR_PROFILE.search(image.info.get("icc_profile") or b""))
    return kind in _HDR_TAGS and bool(_HDR_TAGS[kind].search(read_at(file, 0, 4096)))


def exif_orientation(image: Image.Image) -> Orientation:
    # The decoders of these turn the picture themselves. A JPEG that was repacked as JPEG XL comes out as that JPEG.
    if image.format in ("TIFF", "HEIF", "JXL") and not getattr(image, "jpeg", False):
        return UPRIGHT
    try:
        with decoding("EXIF"):
            # PNG's own method decodes the picture to look for tags behind it.
            return Orientation.from_exif(Image.Image.getexif(image).get(_ORIENTATION))
    except BadSample:
        return UPRIGHT


class Still:
    """A picture whose header has been read. `size` is as displayed."""

    def __init__(self, file: BinaryIO, kind: str, image: ImageFile.ImageFile) -> None:
        self.file, self.kind, self.image = file, kind, image
        self.extension = EXTENSIONS[kind]
        self.orientation = exif_orientation(image)
        self.size = self.orientation.turn(image.size)
        self._stored = image.size

    @property
    def is_srgb_jpeg(self) -> bool:
        """Whether a reader that knows nothing of profiles gets the right colours."""
        return (
            self.kind == "JPEG"
            and self.image.mode in ("RGB", "L")
            and profile_transform(self.image.info.get("icc_profile"), self.image.mode) is None
        )

    def check(self) -> None:
        """Prove that all of it decodes."""
        if self.kind == "JPEG" and self._libjpeg(8) is not None:
            return
        self._pixels(8)

    def render(self, geometry: Geometry) -> np.ndarray:
        """Upright sRGB, uint8 `[H, W, 3]` of the output size. The result may be a view."""
        # swscale stretches the chroma of a side that it does not divide, by a pixel at the far edge.
        even = self._stored[0] % 2 == 0 and self._stored[1] % 2 == 0
        shrink = self.size[0] / geometry.resized[0]
        frame = self.planes(geometry) if shrink != 1 and (even or shrink >= 3) else None
        if frame is None:
            return render_pixels(self._pixels(self._reduction(geometry)), self.orientation, geometry)
        pixels = render_frame(frame, self.orientation, geometry)
        transform = profile_transform(self.image.info.get("icc_profile"), "RGB")
        return np.asarray(transform.apply(Image.fromarray(pixels))) if transform else pixels

    def planes(self, geometry: Geometry) -> VideoFrame | None:
        """An ordinary JPEG's YCbCr planes, which are half the bytes of RGB to resize. None for any other picture."""
        info = self.image.info
        if self.kind != "JPEG" or self.image.mode != "RGB" or "progressive" in info or info.get("adobe_transform") == 0:
            return None
        reduction = self._reduction(geometry)
        data = read_at(self.file, 0)
        try:
            with decoding("JPEG picture"):
                (frame,) = _mjpeg(data, reduction)
        except BadSample:
            return None  # libjpeg has the last word on what is damaged.
        whole = (frame.width * reduction, frame.height * reduction) == self._stored
        return frame if whole and frame.format.name in _JPEG_PLANES else None

    def _reduction(self, geometry: Geometry) -> int:
        """By how much a JPEG can be shrunk in its DCT.

        That filter is poor, so the last factor of two is left to the bicubic one. A factor that does not divide the
        sides would shift the picture.
        """
        room = min(self.size[0] / geometry.resized[0], self.size[1] / geometry.resized[1]) / 2
        return next((n for n in (8, 4, 2) if n <= room and self.size[0] % n == 0 and self.size[1] % n == 0), 1)

    def _pixels(self, reduction: int) -> np.ndarray:
        """As stored, uint8 `[H, W, 3]`; a JPEG is smaller by `reduction`."""
        if self.kind == "JPEG":
            # Pillow fills in grey after an early end marker, so libjpeg is asked even where Pillow does the decoding.
            pixels = self._libjpeg(reduction if self.is_srgb_jpeg else 8)
            if pixels is not None and self.is_srgb_jpeg:
                return pixels
            if pixels is None and not self._ffmpeg_finds_no_gap():
                raise damaged("JPEG picture")
            self.image.draft(None, (max(1, self._stored[0] // reduction), max(1, self._stored[1] // reduction)))
        with decoding(f"{self.kind} picture"):
            self.image.load()
        return np.asarray(to_srgb(self.image))

    def _libjpeg(self, reduction: int) -> np.ndarray | None:
        """None if it stopped at something that loses no pixels, or at a kind of JPEG that only Pillow reads."""
        width, height = (-(-side // reduction) for side in self._stored)
        least = {"min_width": width, "min_height": height} if reduction > 1 else {}
        try:
            pixels: np.ndarray = simplejpeg.decode_jpeg(read_at(self.file, 0), **least)
        except ValueError as error:
            if "insufficient memory" in str(error).lower():
                raise MemoryError(str(error)) from error
            if _LOST_PIXELS.search(str(error)):
                raise damaged("JPEG picture") from error
            return None
        return pixels

    def _ffmpeg_finds_no_gap(self) -> bool:
        """libjpeg stops at its first warning, so a harmless one would hide a missing half."""
        try:
            _mjpeg(read_at(self.file, 0), 1)
        except av.FFmpegError as error:
            return not isinstance(error, av.InvalidDataError)
        return True


def _mjpeg(data: bytes, reduction: int) -> list[VideoFrame]:
    decoder = av.CodecContext.create("mjpeg", "r")
    decoder.thread_count = 1
    decoder.options = {"err_detect": "explode", "lowres": str(reduction.bit_length() - 1)}
    return decoder.decode(av.Packet(data))
