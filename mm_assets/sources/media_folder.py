"""A folder of pictures and videos, each with its caption in a `.txt` or `.caption` file of the same name."""

from __future__ import annotations

import posixpath
import re
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mm_assets.errors import BadSample
from mm_assets.sources.chunks import CHUNK_ROWS, Chunk, Request
from mm_assets.sources.files import SourceFile
from mm_assets.sources.lookups import folded
from mm_assets.sources.suffixes import CAPTIONS, MEDIA, TABLES, suffix_of
from mm_assets.sources.text import NotText, well_formed, whole_text

FOLDER_COLUMN = "folder"
_MAX_CAPTION_BYTES = 4 * 1024**2
_OF_A_PROJECT = re.compile(r"(readme|licen[cs]e|copying)(\..*)?|thumbs\.db|desktop\.ini|.*\.(ya?ml|toml|py|md|ipynb)")

Pair = tuple[SourceFile, SourceFile | None]


def with_sidecars(files: Sequence[SourceFile]) -> list[Pair]:
    """Each media file with its caption file: `a.txt` or `a.jpg.txt` for `a.jpg`.

    A file of an unknown kind is media if it has a caption that no known one has.
    """
    texts = {_stem(file): file for suffix in reversed(CAPTIONS) for file in files if suffix_of(file.name) == suffix}
    taken = {_stem(file) for file in files if suffix_of(file.name) in MEDIA}
    pairs = []
    for file in files:
        suffix, own, stem = suffix_of(file.name), texts.get(unicodedata.normalize("NFC", file.name)), _stem(file)
        sidecar = own or (texts.get(stem) if suffix in MEDIA or stem not in taken else None)
        if suffix in MEDIA or (sidecar and not (suffix in CAPTIONS or suffix in TABLES or _is_of_a_project(file))):
            pairs.append((file, sidecar))
    return pairs


def passed_over(files: Sequence[SourceFile], pairs: Sequence[Pair]) -> list[str]:
    """The files that belong to no row. Not a README, nor what a tool left beside a picture under its name."""
    stems = {name for file, _ in pairs for name in (_stem(file), unicodedata.normalize("NFC", file.name))}
    return [well_formed(file.name) for file in files if _stem(file) not in stems and not _is_of_a_project(file)]


def _stem(file: SourceFile) -> str:
    return unicodedata.normalize("NFC", posixpath.splitext(file.name)[0])


def _is_of_a_project(file: SourceFile) -> bool:
    return _OF_A_PROJECT.fullmatch(posixpath.basename(file.name).lower()) is not None


def read_media_folder(pairs: Sequence[Pair], request: Request) -> Iterator[Chunk]:
    for start in range(0, len(pairs), CHUNK_ROWS):
        part = pairs[start : start + CHUNK_ROWS]
        if part[0][0].store is None:
            found = [_caption(sidecar, _content(sidecar), request) for _, sidecar in part]
        else:
            with ThreadPoolExecutor(16) as pool:
                contents = pool.map(_content, (sidecar for _, sidecar in part))
                found = [_caption(sidecar, data, request) for (_, sidecar), data in zip(part, contents, strict=True)]
        names = [well_formed(file.name) for file, _ in part]
        faults = {row: caption for row, caption in enumerate(found) if isinstance(caption, BadSample)}
        for row, name in enumerate(names):
            if name != part[row][0].name:
                faults[row] = BadSample("unreadable", f"The name of {name} is not valid UTF-8. {_renaming()}")
        columns: dict[str, Sequence[Any]] = {
            "media": names,
            "caption": [None if isinstance(caption, BadSample) else caption for caption in found],
        }
        # Only on request, since the cells of a source column take the place of a made column's values.
        if FOLDER_COLUMN in map(folded, request.expected):
            columns[FOLDER_COLUMN] = [posixpath.basename(posixpath.dirname(name)) or None for name in names]
        yield Chunk(len(part), list(columns), columns, faults=faults)


def _renaming() -> str:
    return "Rename the file." if sys.getfilesystemencoding() == "utf-8" else "Rename the file, or set PYTHONUTF8=1."


def _content(sidecar: SourceFile | None) -> bytes | BadSample | None:
    if sidecar is None:
        return None
    try:
        with sidecar.open() as stream:
            return stream.read(_MAX_CAPTION_BYTES + 1)
    except (FileNotFoundError, PermissionError) as error:
        return BadSample("no_caption", f"{well_formed(sidecar.name)} cannot be read: {error.strerror}.", lasting=False)


def _caption(sidecar: SourceFile | None, data: bytes | BadSample | None, request: Request) -> str | BadSample | None:
    if sidecar is None or not isinstance(data, bytes):
        return data if isinstance(data, BadSample) else None
    name = well_formed(sidecar.name)
    if len(data) > _MAX_CAPTION_BYTES:
        return BadSample("too_large", f"{name} is larger than 4 MB.")
    if data.startswith(b"version https://git-lfs"):
        return BadSample("no_caption", f"{name} is a Git LFS pointer. Run `git lfs pull`.")
    try:
        return whole_text(data, name, request.encoding, request.notes).strip()
    except NotText as error:
        return BadSample("no_caption", str(error))
