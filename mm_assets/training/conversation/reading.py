"""Conversations by number, from a build or straight from a source file."""

from __future__ import annotations

import hashlib
import json
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from mm_assets.errors import BadSample, DatasetError, UsageError
from mm_assets.fingerprints import hash64
from mm_assets.media.probe import check_decodes
from mm_assets.recipe import Recipe, make_recipe
from mm_assets.shards.dataset import NotFound
from mm_assets.sources.keys import media_names, naming, validation_ranks
from mm_assets.sources.locator import Locator
from mm_assets.sources.rows import SourceRow, read_rows
from mm_assets.training.loader import Source
from mm_assets.training.more_tensors import Tensors
from mm_assets.training.samples import Samples, open_samples
from mm_assets.urls import is_url, public_url

SOURCE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet")

# These may move and still be opened as a picture.
_PICTURE_FORMATS = ("gif", "webp", "png", "avif")
_RECORDS = pa.schema({"key": pa.string(), "conversation": pa.string(), "media": pa.list_(pa.large_binary())})
# A media cell is held as one of these marks, then its path or its content.
_PATH, _CONTENT = b"p", b"c"


class Stored(NamedTuple):
    key: str
    conversation: dict[str, Any]
    media: list[bytes]
    tensors: Tensors


class Conversations(Protocol):
    source: Source

    def read(self, number: int) -> Stored: ...


def open_conversations(
    path: Any,
    split: str,
    cache_dir: str | None,
    media_root: str | os.PathLike[str] | None,
    validation: float,
    check_media: bool,
) -> Conversations:
    if not (isinstance(path, str) and path.lower().removesuffix(".gz").endswith(SOURCE_SUFFIXES)):
        return Built(open_samples(path, split, cache_dir))
    source = {"path": _absolute(path), "root": None if media_root is None else _absolute(os.fspath(media_root))}
    settings = {"name": "direct", "task": "conversation", "source": source, "output": "none", "validation": validation}
    return Direct(make_recipe(settings, Path.cwd(), "What conversation_loader was given"), split, check_media)


class Built:
    def __init__(self, samples: Samples) -> None:
        if samples.task is None:
            raise UsageError(f"{samples.path} holds others' tars. Give a `conversation` build, or its .json or .jsonl.")
        if samples.task != "conversation":
            raise UsageError(f"{samples.path} is a `{samples.task}` dataset. Read it with {samples.task}_loader.")
        self._samples = samples
        self.source = Source.of(samples)

    def read(self, number: int) -> Stored:
        key, files = self._samples.read(number)
        info = json.loads(files["json"])
        media, tensors = [files[name] for name in info["files"]], self._samples.decode_tensors(number, files)
        return Stored(key, info["conversation"], media, tensors)


class Direct:
    """One split of a source, with the keys, splits and rejects that a build would give it.

    The turns are held in Arrow arrays, which forked workers share. Media are read when they are drawn.
    """

    def __init__(self, recipe: Recipe, split: str, check_media: bool) -> None:
        self._recipe = recipe
        self._locators: dict[int, Locator] = {}
        path = public_url(recipe.source.path)
        if split != "train" and not (split == "val" and recipe.validation):
            raise NotFound(f"{path} has no split {split!r}. Give `validation`, the share of rows for the split 'val'.")
        left_out: Counter[str] = Counter()
        seen: set[str] = set()
        digest, batches = hashlib.sha256(), []
        for chunk in read_rows(recipe):
            rows = {}
            for row in chunk:
                names = naming(row, media_names(row))
                in_val = validation_ranks(np.array([hash64(names.group)], np.uint64))[0] < recipe.validation
                if row.fault:
                    # It has no split, so it is counted once, with the training split.
                    left_out[row.fault.reason] += split == "train"
                elif in_val == (split == "val"):
                    if names.key in seen:
                        left_out["duplicate_key"] += 1
                    else:
                        rows[names.key] = row
                        seen.add(names.key)
            reasons = self._reasons(list(rows.values()), check_media)
            left_out.update(filter(None, reasons))
            usable = [item for item, reason in zip(rows.items(), reasons, strict=True) if not reason]
            digest.update("".join(key for key, _ in usable).encode())
            batches.append(pa.RecordBatch.from_pylist([_record(key, row) for key, row in usable], _RECORDS))
        self._records = pa.Table.from_batches(batches, _RECORDS)
        self.source = Source(path, digest.hexdigest()[:16], len(self._records), dict(+left_out))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_locators": {}}

    def read(self, number: int) -> Stored:
        (record,) = self._records.slice(number, 1).to_pylist()
        cells = [cell[1:].decode() if cell[:1] == _PATH else cell[1:] for cell in record["media"]]
        try:
            media = [self._content(cell) for cell in cells]
        except BadSample as fault:
            raise DatasetError(f"Conversation {record['key']!r} of {self.source.path}: {fault.detail}") from None
        return Stored(record["key"], json.loads(record["conversation"]), media, {})

    @property
    def _locator(self) -> Locator:
        """One for each process, as a forked worker would share an archive's file position with the others."""
        if os.getpid() not in self._locators:
            self._locators[os.getpid()] = Locator(self._recipe)
        return self._locators[os.getpid()]

    def _content(self, cell: str | bytes) -> bytes:
        (content,) = [cell] if isinstance(cell, bytes) else self._locator.fetch([cell])
        if isinstance(content, BadSample):
            raise content
        return content

    def _reasons(self, rows: list[SourceRow], decode: bool) -> list[str | None]:
        """For each row, why its media cannot be used."""
        signature = self._locator.signature
        missing = [any(isinstance(cell, str) and signature(cell) == "missing" for cell in row.media) for row in rows]
        if not decode:
            return ["missing" if gone else None for gone in missing]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
            return list(pool.map(lambda row, gone: "missing" if gone else self._undecodable(row), rows, missing))

    def _undecodable(self, row: SourceRow) -> str | None:
        assert row.conversation
        for kind, cell in zip(row.conversation["media"], row.media, strict=True):
            try:
                found = check_decodes(self._content(cell), self._recipe.limits)
            except BadSample as fault:
                return fault.reason
            if kind == "image" and found.duration is not None and found.extension not in _PICTURE_FORMATS:
                return "bad_conversation"
        return None


def _record(key: str, row: SourceRow) -> dict[str, Any]:
    media = [_CONTENT + cell if isinstance(cell, bytes) else _PATH + cell.encode() for cell in row.media]
    return {"key": key, "conversation": json.dumps(row.conversation, ensure_ascii=False), "media": media}


def _absolute(path: str) -> str:
    return path if is_url(path) else os.path.abspath(os.path.expanduser(path))
