"""One published version, opened for reading."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from mm_assets.errors import DatasetError, UsageError
from mm_assets.shards.columns import CLIPS
from mm_assets.shards.manifest import MANIFEST, read_manifest
from mm_assets.shards.ranges import RangeReader, TarFile
from mm_assets.shards.tensors import as_numbers, load_tensors
from mm_assets.shards.version import EMPTY_PROMPT, INDEX, REJECTED_CLIPS, REJECTS_FILE
from mm_assets.storage import Storage, open_storage
from mm_assets.urls import is_url

_VERSION_FOLDER = re.compile(r".*/versions/\d+")


class NotFound(UsageError, DatasetError):
    """The call names a dataset or a split that is not there."""


def find_version(path: str | os.PathLike[str]) -> Storage | None:
    """The fixed folder that `out`, `out/current` or `out/versions/N` means now; None if it is no dataset of ours."""
    location = os.fspath(path).removeprefix("file://")
    remote = is_url(location)
    location = location.rstrip("/") if remote else os.path.realpath(os.path.expanduser(location))
    parent, _, name = location.rpartition("/")
    if remote and name in ("current", "current.json"):
        location = parent
    storage = open_storage(location)
    if _VERSION_FOLDER.fullmatch(location):
        return storage
    if (version := storage.current()) is not None:
        return open_storage(f"{location}/versions/{version}")
    # A version copied to another place, perhaps in part. Other tools write a `manifest.json` too.
    if storage.stat(INDEX) and storage.stat(REJECTS_FILE):
        return storage
    if storage.stat(MANIFEST) and b'"format_version"' in storage.read(MANIFEST, 0, 100):
        return storage
    # Copying with a tool that follows links makes `current` a real folder.
    return open_storage(f"{location}/current") if storage.stat(f"current/{MANIFEST}") else None


def find_numbered_version(path: str, version: int) -> str:
    """Version `version` of the dataset at `path`. A lone copy of a version, or what is not ours, is `path` itself."""
    if os.path.isfile(path):
        return path
    found = find_version(path)
    location = path.rstrip("/") if found is None else found.url()
    root = re.sub(r"/(current(\.json)?|versions/\d+)$", "", location)
    numbered = f"{root}/versions/{version}"
    return numbered if _VERSION_FOLDER.fullmatch(location) or open_storage(numbered).stat(MANIFEST) else path


class Dataset:
    """Takes `out`, `out/current` or `out/versions/N`, as a path or URL, and stays on the version that it found.

    With `cache_dir`, each sample that is read is kept there. Picklable, and safe in threads and after a fork.
    """

    def __init__(self, path: str | os.PathLike[str], cache_dir: str | os.PathLike[str] | None = None) -> None:
        storage = find_version(path)
        if storage is None:
            raise NotFound(
                f"There is no published dataset at {open_storage(path).url()}. "
                "Give a recipe's `output`, its `current` or one of its `versions/N`; `mm-assets build` publishes one."
            )
        self.storage = storage
        self.path = storage.url()
        self.manifest = read_manifest(storage)
        self.tars = {
            shard.name: TarFile(storage, shard.name, shard.size, shard.sha256) for shard in self.manifest.shards
        }
        self._reader = RangeReader(cache_dir)

    def __repr__(self) -> str:
        return f"Dataset({self.path!r})"

    def index(self, columns: Sequence[str] | None = None, split: str | None = None) -> pa.Table:
        """One row for each sample, in the order of the shards."""
        if split is None:
            return self._table(INDEX, columns)
        table = self._table(INDEX, None if columns is None else list(dict.fromkeys((*columns, "split"))))
        chosen = pc.equal(table["split"], split)
        table = table if columns is None else table.select(list(columns))
        return table if pc.all(chosen).as_py() else table.filter(chosen)

    def index_parts(self, columns: Sequence[str], split: str | None = None) -> Iterator[pa.Table]:
        """`index`, a few thousand rows at a time."""
        with self._parquet(INDEX, columns, read_dictionary=["split"]) as file:
            for group in range(file.num_row_groups):
                table = file.read_row_group(group, [*columns, "split"], use_threads=False)
                if split is not None and pc.unique(table["split"]).to_pylist() != [split]:
                    table = table.filter(pc.equal(table["split"], split))
                yield table.select(list(columns))

    def columns(self) -> list[str]:
        """The names of the index's columns."""
        with self._parquet(INDEX) as file:
            return list(file.schema_arrow.names)

    def rejects(self) -> pa.Table:
        return self._table(REJECTS_FILE, None)

    def rejected_clips(self) -> pa.Table:
        """The clips that were left out. There are none without `media.scenes`."""
        return self._table(REJECTED_CLIPS, None) if self.manifest.has_shots else CLIPS.empty_table()

    def read(self, shard: str, offset: int, size: int) -> dict[str, bytes]:
        """One sample's members, by suffix without leading dots: `pth`, `json`, `0.jpg`. One ranged read."""
        if shard not in self.tars:
            raise DatasetError(f"The manifest of {self.path} lists no shard {shard!r}.")
        return self._reader.files(self.tars[shard], offset, size)

    def empty_prompt(self) -> NDArray[Any]:
        """The embedding of the empty caption, `[L, D]`: fp16, or float32 where it is stored in bf16."""
        return as_numbers(self.empty_prompt_tensors()["text"])

    def empty_prompt_tensors(self) -> dict[str, NDArray[Any]]:
        """`text` and the other tensors of the empty caption, as a sample with that one caption would store them."""
        if EMPTY_PROMPT not in self.manifest.files:
            raise DatasetError(f"{self.path} stores no embedding of the empty prompt; only `diffusion` builds do.")
        try:
            tensors = load_tensors(self.storage.read(EMPTY_PROMPT))
            return {"text": tensors["text"], **tensors}
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise self._damaged(EMPTY_PROMPT, error) from None

    def _table(self, name: str, columns: Sequence[str] | None) -> pa.Table:
        with self._parquet(name, columns) as file:
            return file.read(None if columns is None else list(columns), use_threads=False)

    @contextmanager
    def _parquet(self, name: str, columns: Sequence[str] | None = None, **options: Any) -> Iterator[pq.ParquetFile]:
        try:
            with self.storage.open(name) as stream:
                # Arrow's threads would not survive the fork of a loader's workers.
                file = pq.ParquetFile(stream, pre_buffer=False, **options)
                if unknown := [column for column in columns or () if column not in file.schema_arrow.names]:
                    known = ", ".join(file.schema_arrow.names)
                    raise NotFound(f"{self.storage.url(name)} has no column {unknown[0]!r}. It has: {known}.")
                yield file
        except (OSError, pa.ArrowException) as error:
            raise self._damaged(name, error) from None

    def _damaged(self, name: str, error: Exception) -> DatasetError:
        problem = "it is missing" if isinstance(error, FileNotFoundError) else str(error).strip().rstrip(".")
        return DatasetError(f"{self.storage.url(name)} cannot be read: {problem}. `mm-assets build` repairs a dataset.")
