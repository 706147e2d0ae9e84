"""Which reader a file gets, and which of a folder's files are the source."""

from __future__ import annotations

import gzip
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO, cast

from mm_assets.errors import RecipeError
from mm_assets.recipe.model import Recipe
from mm_assets.sources.arrow import read_arrow
from mm_assets.sources.chunks import Chunk, Request
from mm_assets.sources.delimited import read_csv, read_tsv
from mm_assets.sources.files import SourceFile, find_files, is_zipped
from mm_assets.sources.json_document import read_json
from mm_assets.sources.json_lines import read_json_lines
from mm_assets.sources.media_folder import FOLDER_COLUMN, Pair, passed_over, read_media_folder, with_sidecars
from mm_assets.sources.parquet import read_parquet
from mm_assets.sources.spreadsheets import read_workbook
from mm_assets.sources.suffixes import CAPTIONS, MEDIA, WORKBOOKS, suffix_of
from mm_assets.sources.tars import read_tar
from mm_assets.sources.zips import zip_members
from mm_assets.urls import public_url
from mm_assets.words import counted, some

Reader = Callable[[BinaryIO, str, Request], Iterator[Chunk]]

READERS: dict[str, Reader] = {
    "parquet": read_parquet,
    "pq": read_parquet,
    "csv": read_csv,
    "tsv": read_tsv,
    "json": read_json,
    "jsonl": read_json_lines,
    "ndjson": read_json_lines,
    "tar": read_tar,
    "tgz": read_tar,
    "arrow": read_arrow,
    "feather": read_arrow,
    **dict.fromkeys(WORKBOOKS, read_workbook),
}

_NOT_TABLES = {
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zxz": "compressed with xz. Unpack it, or use gzip",
    b"bzh91ay": "compressed with bzip2. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
    b"<!doctype html": "a web page. Use the link to the raw file",
    b"<html": "a web page. Use the link to the raw file",
}
_METADATA = re.compile(r"(_stats|dataset_infos?|dataset_dict|state|manifest)\.json$|(^|/)cache-[^/]*\.arrow$")
_COCO_CAPTIONS = re.compile(r"(^|/)captions_\w+\.json$")
_COCO_OTHERS = re.compile(r"(^|/)(instances|person_keypoints|stuff|panoptic|image_info)_[\w-]+\.json$")


@dataclass(frozen=True)
class Contents:
    """A source is tables, or media files with their caption files."""

    tables: list[SourceFile]
    media: list[Pair]
    passed_over: Sequence[str] = ()


def find_contents(recipe: Recipe) -> Contents:
    files, whole_folder = find_files(recipe)
    if is_zipped(recipe):
        files, whole_folder = zip_members(files[0]), True
    if not whole_folder and not with_sidecars(files):
        tars = [file for file in files if _reader_by_name(file) is read_tar]
        return Contents(tars or files, [])
    files = files if whole_folder else files + _sidecars_beside(recipe, files)
    pairs = with_sidecars(files)
    known = [(file, sidecar) for file, sidecar in pairs if suffix_of(file.name) in MEDIA]
    captions = {suffix_of(sidecar.name) for _, sidecar in known if sidecar}
    tables = _tables_among(files, known) if whole_folder else []
    if tars := [file for file in tables if _reader_by_name(file) is read_tar]:
        return Contents(tars, [])
    # Workbooks and Arrow files also lie about as notes and caches, so they are the source only for want of another.
    needs_captions = (
        not recipe.made_captions and recipe.captions.uses_caption and recipe.source.caption != FOLDER_COLUMN
    )
    tables = [file for file in tables if _reader_by_name(file) not in (read_workbook, read_arrow)] or (
        tables if (needs_captions and not captions) or not known else []
    )
    if tables and CAPTIONS[0] not in captions:
        return Contents(tables, [])
    if not pairs:
        fix = "Name one of its zip files." if any(suffix_of(file.name) == "zip" for file in files) else ""
        raise RecipeError(
            f"The source {public_url(recipe.source.path)} holds no tables, tars, pictures or videos. "
            + (fix or "Check source.path.")
        )
    return Contents([], pairs, passed_over(files, pairs))


def _tables_among(files: list[SourceFile], pairs: list[Pair]) -> list[SourceFile]:
    stems = {file.name.rpartition(".")[0] for file, _ in pairs}
    is_coco = any(_COCO_CAPTIONS.search(file.name) for file in files)
    return [
        file
        for file in files
        if _reader_by_name(file)
        and not _METADATA.search(file.name)
        and not (is_coco and _COCO_OTHERS.search(file.name))
        and not (suffix_of(file.name) == "json" and file.name[:-5] in stems)
    ]


def _sidecars_beside(recipe: Recipe, files: list[SourceFile]) -> list[SourceFile]:
    """The caption files of a pattern such as `photos/*.jpg`, which does not match them."""
    stem, _, suffix = recipe.source.path.rpartition(".")
    if suffix.lower() not in MEDIA or any(suffix_of(file.name) in CAPTIONS for file in files):
        return []
    found = []
    for suffix in CAPTIONS:
        source = recipe.source.model_copy(update={"path": f"{stem}*.{suffix}".replace(f"**.{suffix}", f"*.{suffix}")})
        with suppress(RecipeError):
            found += find_files(recipe.model_copy(update={"source": source}))[0]
    own = {sidecar for _, sidecar in with_sidecars(files + found)}
    return [file for file in found if file in own]


def read_chunks(contents: Contents, request: Request) -> Iterator[tuple[str, str, Chunk]]:
    """Each chunk, after its file's label and its file's name within the source."""
    if lost := contents.passed_over:
        request.notes.warn(
            "passed over",
            f"Passed over {counted(len(lost), 'file')} of the source that no row has as its media or caption: "
            f"{some(lost)}. Give a picture or video of another kind a caption file, and move other files away.",
        )
    for chunk in read_media_folder(contents.media, request):
        yield "A folder of media", "", chunk
    for file in contents.tables:
        label = file.label
        try:
            with file.open() as stream:
                for chunk in _read(stream, file, request):
                    yield label, file.name, chunk
        except OSError as error:
            raise RecipeError(f"Cannot read {label}: {error.strerror or error}. Check the file.") from None


def _read(stream: BinaryIO, file: SourceFile, request: Request) -> Iterator[Chunk]:
    try:
        if _head(stream).startswith(b"\x1f\x8b"):
            stream = cast(BinaryIO, gzip.GzipFile(fileobj=stream, mode="rb"))
        yield from _reader(file, _head(stream))(stream, file.label, request)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise RecipeError(f"{file.label} is a gzip file that is damaged or cut short. Copy it again.") from None


def _head(stream: BinaryIO) -> bytes:
    head = stream.read(512)
    stream.seek(0)
    return head


def _reader_by_name(file: SourceFile) -> Reader | None:
    return READERS.get(suffix_of(file.name.lower().removesuffix(".gz")))


def _reader(file: SourceFile, head: bytes) -> Reader:
    for mark, what in _NOT_TABLES.items():
        if head.lstrip().lower().startswith(mark.lower()):
            raise RecipeError(f"{file.label} is {what}.")
    if head.startswith(b"PAR1\x15"):
        return read_parquet
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return read_arrow
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return read_workbook
    if head[257:262] == b"ustar":
        return read_tar
    # Programs also save CSV under the name of a workbook.
    by_name = None if suffix_of(file.name) in WORKBOOKS else _reader_by_name(file)
    return by_name or (read_json if head.lstrip(b"\xef\xbb\xbf \r\n\t")[:1] in b"[{" else read_csv)
