"""What a file's name says that it is. This only picks files; they are decoded by content."""

from __future__ import annotations

PICTURES = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "apng", "webp", "avif", "gif", "tif", "tiff", "bmp", "heic", "heif"}
    | {"jxl", "jp2", "j2k", "ppm", "pgm", "pnm"}
)
VIDEOS = frozenset(
    {"mp4", "m4v", "mov", "mkv", "webm", "avi", "mpg", "mpeg", "mts", "m2ts", "wmv", "flv", "ogv", "3gp"}
    | {"ts", "mxf", "y4m", "vob"}
)
MEDIA = PICTURES | VIDEOS
SOUNDS = frozenset({"wav", "mp3", "flac", "m4a", "ogg", "opus"})
CAPTIONS = ("txt", "caption")
"""The first is preferred."""
WORKBOOKS = ("xlsx", "xlsm", "xls", "ods")
TABLES = frozenset(
    {
        "parquet",
        "pq",
        "arrow",
        "feather",
        "csv",
        "tsv",
        "json",
        "jsonl",
        "ndjson",
        "tar",
        "tgz",
        "gz",
        "zip",
        *WORKBOOKS,
    }
)


def suffix_of(name: str) -> str:
    _, dot, suffix = name.rpartition(".")
    return suffix.lower() if dot else ""


def names_media(text: str) -> bool:
    return suffix_of(text.partition("?")[0].strip()) in MEDIA
