"""Which reader a file gets, and which of a folder's files are the source."""

from __future__ import annotations

import gzip
import posixpath
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, cast

from mm_assets.errors import RecipeError
from mm_assets.recipe.model import Recipe
from mm_assets.sources.chunks import Chunk, Request
from mm_assets.sources.delimited import read_csv, read_tsv
from mm_assets.sources.files import SourceFile, find_files
from mm_assets.sources.json_document import read_json
from mm_assets.sources.json_lines import read_json_lines
from mm_assets.sources.media_folder import Pair, read_media_folder, with_sidecars
from mm_assets.sources.parquet import read_parquet
from mm_assets.sources.suffixes import MEDIA, suffix_of
from mm_assets.sources.tars import read_tar
from mm_assets.urls import public_url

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
}

_NOT_TABLES = {
    b"PK\x03\x04": "a spreadsheet or a zip file. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel file. Save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zxz": "compressed with xz. Unpack it, or use gzip",
    b"bzh91ay": "compressed with bzip2. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
    b"<!doctype html": "a web page. Use the link to the raw file",
    b"<html": "a web page. Use the link to the raw file",
}
_METADATA = ("_stats.json", "dataset_info.json", "dataset_infos.json", "state.json", "manifest.json")


@dataclass(frozen=True)
class Contents:
    """A source is tables, or media files with their caption files."""

    tables: list[SourceFile]
    media: list[Pair]


def find_contents(recipe: Recipe) -> Contents:
    files, whole_folder = find_files(recipe)
    pairs = with_sidecars(files)
    if not whole_folder and not pairs:
        tars = [file for file in files if _reader_by_name(file) is read_tar]
        return Contents(tars or files, [])
    if not whole_folder:
        return Contents([], with_sidecars(files + _sidecars_beside(recipe, files)))
    stems = {file.name.rpartition(".")[0] for file, _ in pairs}
    tables = [
        file
        for file in files
        if _reader_by_name(file)
        and not file.name.endswith(_METADATA)
        and not (suffix_of(file.name) == "json" and file.name[:-5] in stems)
    ]
    if tars := [file for file in tables if _reader_by_name(file) is read_tar]:
        return Contents(tars, [])
    if tables and not any(sidecar for _, sidecar in pairs):
        return Contents(tables, [])
    if not pairs:
        raise RecipeError(
            f"The source {public_url(recipe.source.path)} holds no tables, tars, pictures or videos. Check source.path."
        )
    return Contents([], pairs)


def _sidecars_beside(recipe: Recipe, files: list[SourceFile]) -> list[SourceFile]:
    """The caption files of a pattern such as `photos/*.jpg`, which does not match them."""
    stem, _, suffix = recipe.source.path.rpartition(".")
    if suffix.lower() not in MEDIA or any(suffix_of(file.name) == "txt" for file in files):
        return []
    source = recipe.source.model_copy(update={"path": f"{stem}*.txt".replace("**.txt", "*.txt")})
    try:
        return find_files(recipe.model_copy(update={"source": source}))[0]
    except RecipeError:
        return []


def read_chunks(contents: Contents, request: Request) -> Iterator[tuple[str, str, Chunk]]:
    """Each chunk, after its file's label and its file's subfolder within the source."""
    for chunk in read_media_folder(contents.media, request):
        yield "A folder of media", "", chunk
    for file in contents.tables:
        label, subfolder = file.label, posixpath.dirname(file.name)
        try:
            with file.open() as stream:
                for chunk in _read(stream, file, request):
                    yield label, subfolder, chunk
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
    if head[257:262] == b"ustar":
        return read_tar
    return _reader_by_name(file) or (read_json if head.lstrip(b"\xef\xbb\xbf \r\n\t")[:1] in b"[{" else read_csv)
