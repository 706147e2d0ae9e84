"""Any picture's colours as 8-bit sRGB on white."""

from __future__ import annotations

import io
from functools import cache, lru_cache

import numpy as np
from PIL import Image, ImageCms

_BITS_PER_SAMPLE = 258
_PROFILE_MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}

PQ, HLG = 16, 18
"""The HDR transfer functions, by their numbers in ITU-T H.273."""

# Nits of diffuse white (BT.2408) and of the brightest highlight that is kept apart from it.
_WHITE, _PEAK = 203.0, 1000.0
_KNEE = 0.6
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


def to_srgb(image: Image.Image) -> Image.Image:
    """A loaded picture of any mode as an RGB one."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    alpha = None
    grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    mode = "L" if grey else "CMYK" if image.mode == "CMYK" else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    if transform := profile_transform(profile, mode):
        image = transform.apply(image)
    elif mode != "RGB":
        image = image.convert("RGB")
    return image if alpha is None else on_white(image, alpha)


def on_white(image: Image.Image, alpha: Image.Image) -> Image.Image:
    canvas = Image.new("RGB", image.size, "white")
    canvas.paste(image, mask=alpha)
    return canvas


def profile_transform(profile: object, mode: str) -> ImageCms.ImageCmsTransform | None:
    """From an ICC profile to sRGB. None if that changes nothing, or the profile is one that a viewer would ignore."""
    return _transform(profile, mode) if profile and isinstance(profile, bytes) else None


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        parsed = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if _PROFILE_MODES.get(parsed.profile.xcolor_space.strip()) != mode:
            return None
        transform = ImageCms.ImageCmsTransform(
            parsed, ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")), mode, "RGB"
        )
    except (OSError, ValueError):
        return None
    if mode == "CMYK":
        return transform
    # Most embedded profiles are one of the many spellings of sRGB, which are best known by what they do.
    cube = np.indices((16, 16, 16), np.uint8).reshape(3, 64, 64).transpose(1, 2, 0) * np.uint8(17)
    chart = Image.fromarray(cube).convert(mode)
    change = np.asarray(transform.apply(chart), int) - np.asarray(chart.convert("RGB"))
    return transform if np.abs(change).max() > 2 else None


def _eight_bit(image: Image.Image) -> Image.Image:
    """Deep greyscale, which Pillow's own conversion would clip."""
    values = np.asarray(image)
    levels = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    if image.mode.startswith("I;16"):
        white = 2.0 ** getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, (16,))[0] - 1
    else:
        # 32-bit integers and floats state no range, so take the smallest usual one that holds them.
        most = float(levels.max())
        usual = (
            (1.0, 255.0, 65535.0) if image.mode == "F" else (65535.0,) if image.format == "PPM" else (255.0, 65535.0)
        )
        white = next((limit for limit in usual if most <= limit * (2 if limit == 1 else 1)), most)
    grey = Image.fromarray(np.clip(levels * (255 / white) + 0.5, 0, 255).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def tone_map(signal: np.ndarray, transfer: int, wide_gamut: bool) -> np.ndarray:
    """uint16 `[H, W, 3]` PQ or HLG as uint8 BT.709. Shadows and mid-tones keep their level; highlights roll off."""
    light = _linear_light(transfer)[signal]
    if transfer == HLG:
        light *= ((light @ _BT2020_LUMA) ** 0.2 * (_PEAK / _WHITE))[..., None]
    if wide_gamut:
        light = np.maximum(light @ _BT2020_TO_BT709.T, 0)
    # One gain for the three channels keeps the hue. Above the knee it is Reinhard's curve, reaching 1 at the peak.
    brightest = np.maximum(np.maximum(light[..., 0], light[..., 1]), np.maximum(light[..., 2], _KNEE))
    over, top = (brightest - _KNEE) / (1 - _KNEE), (_PEAK / _WHITE - _KNEE) / (1 - _KNEE)
    mapped = _KNEE + (1 - _KNEE) * np.minimum(over * (1 + over / top**2) / (1 + over), 1)
    light *= (mapped / brightest)[..., None]
    pixels: np.ndarray = (light ** (1 / 2.4) * 255 + 0.5).astype(np.uint8)
    return pixels


@cache
def _linear_light(transfer: int) -> np.ndarray:
    """For each 16-bit code, by BT.2100: display light over diffuse white for PQ, scene light for HLG."""
    code = np.linspace(0, 1, 65536)
    if transfer == PQ:
        power = code ** (1 / 78.84375)
        light = (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (16384 / 2610) * 10000 / _WHITE
    else:
        light = np.where(code <= 0.5, code**2 / 3, (np.exp((code - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return np.asarray(light, np.float32)
