"""Which file names are pictures and videos. This only picks files; they are decoded by content."""

from __future__ import annotations

PICTURES = frozenset({"jpg", "jpeg", "jpe", "jfif", "png", "webp", "avif", "gif", "tif", "tiff", "bmp", "heic", "heif"})
VIDEOS = frozenset(
    {"mp4", "m4v", "mov", "mkv", "webm", "avi", "mpg", "mpeg", "mts", "m2ts", "wmv", "flv", "ogv", "3gp"}
)
MEDIA = PICTURES | VIDEOS


def suffix_of(name: str) -> str:
    _, dot, suffix = name.rpartition(".")
    return suffix.lower() if dot else ""


def names_media(text: str) -> bool:
    return suffix_of(text.partition("?")[0].strip()) in MEDIA
