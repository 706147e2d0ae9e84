"""A folder of pictures and videos, each with its caption in a `.txt` file of the same name."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from mm_assets.errors import BadSample
from mm_assets.sources.chunks import CHUNK_ROWS, Chunk, Request
from mm_assets.sources.files import SourceFile
from mm_assets.sources.suffixes import MEDIA, suffix_of
from mm_assets.sources.text import well_formed, whole_text

_MAX_CAPTION_BYTES = 4 * 1024**2

Pair = tuple[SourceFile, SourceFile | None]


def with_sidecars(files: Sequence[SourceFile]) -> list[Pair]:
    """Each media file with its caption file: `a.txt` or `a.jpg.txt` for `a.jpg`."""
    texts = {unicodedata.normalize("NFC", file.name[:-4]): file for file in files if suffix_of(file.name) == "txt"}
    media = ((unicodedata.normalize("NFC", file.name), file) for file in files if suffix_of(file.name) in MEDIA)
    return [(file, texts.get(name) or texts.get(name.rpartition(".")[0])) for name, file in media]


def read_media_folder(pairs: Sequence[Pair], request: Request) -> Iterator[Chunk]:
    for start in range(0, len(pairs), CHUNK_ROWS):
        part = pairs[start : start + CHUNK_ROWS]
        if part[0][0].store is None:
            found = [_caption(sidecar, request) for _, sidecar in part]
        else:
            with ThreadPoolExecutor(16) as pool:
                found = list(pool.map(lambda pair: _caption(pair[1], request), part))
        names = [well_formed(file.name) for file, _ in part]
        faults = {row: caption for row, caption in enumerate(found) if isinstance(caption, BadSample)}
        for row, name in enumerate(names):
            if name != part[row][0].name:
                faults[row] = BadSample("unreadable", f"The name of {name} is not valid UTF-8. Rename the file.")
        captions = [None if isinstance(caption, BadSample) else caption for caption in found]
        yield Chunk(len(part), ["media", "caption"], {"media": names, "caption": captions}, faults=faults)


def _caption(sidecar: SourceFile | None, request: Request) -> str | BadSample | None:
    if sidecar is None:
        return None
    name = well_formed(sidecar.name)
    try:
        with sidecar.open() as stream:
            data = stream.read(_MAX_CAPTION_BYTES + 1)
    except (FileNotFoundError, PermissionError) as error:
        return BadSample("no_caption", f"{name} cannot be read: {error.strerror}.", lasting=False)
    if len(data) > _MAX_CAPTION_BYTES:
        return BadSample("too_large", f"{name} is larger than 4 MB.")
    text = whole_text(data, request.encoding)
    if text is None:
        return BadSample("no_caption", f"{name} is in an unknown encoding. Save it as UTF-8, or set source.encoding.")
    return text.strip()
