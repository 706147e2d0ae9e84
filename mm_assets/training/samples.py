"""Random access to the samples of a published dataset, or of WebDataset tars that others made."""

from __future__ import annotations

import glob
import hashlib
import json
import operator
import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, SupportsIndex

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from mm_assets.errors import DatasetError, UsageError
from mm_assets.shards.columns import score_column
from mm_assets.shards.dataset import Dataset, NotFound, find_version
from mm_assets.shards.foreign import cached_scan, find_tars, sample_places
from mm_assets.shards.layouts import MORE_TENSORS, as_score, read_diffusion
from mm_assets.shards.ranges import RangeReader, TarFile
from mm_assets.shards.tar import BLOCK
from mm_assets.storage import open_storage
from mm_assets.training.members import decode_sample
from mm_assets.training.messages import message_fields
from mm_assets.training.more_tensors import decode_tensors, dtypes_of
from mm_assets.training.narrow import Filling, Ints, Numbering
from mm_assets.urls import is_url, public_url

Location = str | os.PathLike[str]

_KEY_FIELD = b'{"key":"'
_FACTS = pa.schema(
    {
        "latent_shape": pa.list_(pa.int32()),
        "aesthetic_score": pa.float64(),
        "reason": pa.string(),
    }
)


@dataclass(frozen=True)
class DiffusionFacts:
    """What planning an epoch needs to know of each sample."""

    shapes: NDArray[np.int32]
    """The distinct shapes of the latents, `[M, 4]`: C, T, H, W."""
    shape_numbers: Ints
    """`[N]`, into `shapes`."""
    aesthetic_score: NDArray[np.float32]
    valid: NDArray[np.bool_]
    reason: NDArray[np.object_]
    """`non_finite`, `out_of_range` or `unreadable`; empty where the sample is valid."""

    @property
    def latent_shape(self) -> NDArray[np.int32]:
        """`[N, 4]`."""
        return self.shapes[self.shape_numbers]


class Samples:
    """The samples of one split, by number or by key. Made by `open_dataset`.

    Places and keys are held in flat arrays, which forked workers share without copying. The keys of a dataset of ours
    are read only when they are asked for: a loader finds each in its sample.
    """

    def __init__(
        self,
        path: str,
        split: str | None,
        dataset: Dataset | None,
        tars: Sequence[TarFile],
        counts: Sequence[int],
        places: Iterable[pa.Table],
        cache_dir: Location | None,
    ) -> None:
        self.path = path
        """Opening it again gives the same samples. Several patterns are on a line each."""
        self.split = split
        self.dataset = dataset
        self.version = dataset.manifest.version if dataset else None
        self.task: str | None = dataset.manifest.task if dataset else None
        self.more_tensors = dataset.manifest.more_tensors if dataset else {}
        """The dtype of each tensor but the latent and the text."""
        self._tars = list(tars)
        self._starts = [0, *np.cumsum(counts).tolist()]
        self._offsets, self._sizes = _in_blocks(places, self._starts[-1], path)
        self._keys = None if dataset else _flat(pa.concat_tables(places)["key"])
        self._reader = RangeReader(cache_dir)

    def __repr__(self) -> str:
        return f"<{len(self):,} samples of {self.path}>"

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[i] for i in range(len(self)))

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and bool(self.indices(key))

    def __getitem__(self, item: SupportsIndex | str) -> dict[str, Any]:
        """A sample's `key`, `caption`, `json`, tensors and decoded members. Of a key's several clips, the first.

        A conversation also has `messages`, and `tools` if it offers any.
        """
        if isinstance(item, str):
            if not (found := self.indices(item)):
                raise KeyError(
                    f"There is no sample {public_url(item)!r} in the {self.split or 'whole'} split of {self.path}."
                )
            item = found[0]
        key, files = self.read(item)
        if tensors := self.decode_tensors(item, files):
            files.pop(MORE_TENSORS, None)
        try:
            sample = decode_sample(key, files)
            fields = message_fields(sample["json"], files) if self.task == "conversation" else {}
        except MemoryError:
            raise
        except Exception as error:
            raise self._undecodable(item, error) from error
        if shared := fields.keys() & tensors.keys():
            raise UsageError(
                f"The sample {key!r} of {self.path} has its own `{min(shared)}`, and an array column of that name. "
                "Rename the column in the recipe and build again, or read the sample with `files`."
            )
        return sample | tensors | fields

    def decode_tensors(self, i: SupportsIndex, files: Mapping[str, bytes]) -> dict[str, torch.Tensor]:
        """A sample's `more_tensors`, from its `files`."""
        if not self.more_tensors:
            return {}
        try:
            tensors = decode_tensors(files)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self._undecodable(i, error) from error
        if (found := dtypes_of(tensors)) != self.more_tensors:
            raise self._undecodable(i, f"it has the tensors {found}, but the manifest lists {self.more_tensors}.")
        return tensors

    def key(self, i: SupportsIndex) -> str:
        key: str = self.load_keys()[self._position(i)].as_py()
        return key

    def load_keys(self) -> pa.Array:
        if self._keys is None:
            assert self.dataset
            self._keys = _flat(self.dataset.index(["key"], self.split)["key"])
        return self._keys

    def read(self, i: SupportsIndex) -> tuple[str, dict[str, bytes]]:
        """A sample's `key` and `files`."""
        files = self.files(i)
        if self._keys is None and (info := files.get("json", b"")).startswith(_KEY_FIELD):
            with suppress(ValueError):
                return json.JSONDecoder().raw_decode(info.decode(), len(_KEY_FIELD) - 1)[0], files
        return self.key(i), files

    def files(self, i: SupportsIndex) -> dict[str, bytes]:
        """The members undecoded, by suffix without leading dots."""
        i = self._position(i)
        return self._reader.files(self._tar(i), BLOCK * int(self._offsets[i]), BLOCK * int(self._sizes[i]))

    def shard(self, i: SupportsIndex) -> str:
        """The path or URL of the tar that holds a sample."""
        return self._tar(self._position(i)).url

    def indices(self, key: str) -> list[int]:
        """The numbers of all samples with this key. A URL is found as the source had it, or as it was published."""
        for spelling in (key, public_url(key)):
            first, end = (search(self._by_key, spelling, key=self.key) for search in (bisect_left, bisect_right))
            if first < end:
                break
        return [int(i) for i in self._by_key[first:end]]

    @cached_property
    def fingerprint(self) -> str:
        """Equal for copies of the same data. Of others' tars: their names and sizes, and where their samples lie."""
        if self.dataset is not None:
            return self.dataset.manifest.fingerprint
        tars = ascii([(tar.name, tar.size) for tar in self._tars]).encode()
        return hashlib.sha256(tars + (BLOCK * self._offsets.astype("<i8")).tobytes()).hexdigest()[:32]

    def diffusion_facts(self) -> DiffusionFacts:
        """From the index; for others' tars, from one scan of each, which is cached."""
        tables: Iterable[pa.Table]
        if self.dataset is None:
            tables = [cached_scan(tar, "diffusion-2", partial(self._scan, n)) for n, tar in enumerate(self._tars)]
            reason = pa.concat_tables(tables)["reason"].to_numpy()
            if (reason == "unreadable").all():
                self._explain_unreadable()
            valid = reason == ""
        elif self.task != "diffusion":
            raise UsageError(f"{self.path} is a `{self.task}` dataset and has no latents. Use {self.task}_loader.")
        else:
            scored = [name] if (name := score_column(self.dataset.columns())) else []
            tables = self.dataset.index_parts(["latent_shape", *scored], self.split)
            tables = (table.rename_columns(dict.fromkeys(scored, "aesthetic_score")) for table in tables)
            reason, valid = np.broadcast_to(np.array("", object), len(self)), np.broadcast_to(True, len(self))
        number, numbers, scores, start = Numbering(), Filling(len(self)), np.zeros(len(self), np.float32), 0
        for table in filter(len, tables):
            numbers.add(number(pc.list_flatten(table["latent_shape"]).to_numpy().reshape(-1, 4)))
            if "aesthetic_score" in table.column_names:
                scores[start : start + len(table)] = _scores(table["aesthetic_score"])
            start += len(table)
        return DiffusionFacts(np.array(number.rows, np.int32), numbers.array, scores, valid, reason)

    def _undecodable(self, i: SupportsIndex, problem: object) -> DatasetError:
        return DatasetError(f"The sample {self.key(i)!r} in {self.shard(i)} cannot be decoded: {problem}")

    def _scan(self, shard: int) -> pa.Table:
        rows = []
        row: tuple[object, ...]
        for i in range(self._starts[shard], self._starts[shard + 1]):
            files = self.files(i)
            try:
                found = read_diffusion(files)
                score = as_score(found.info.get("aesthetic_score"))
                row = (found.latent.shape, score, found.fault() or "")
            except MemoryError:
                raise
            except Exception:
                row = ((0, 0, 0, 0), 0.0, "unreadable")
            rows.append(dict(zip(_FACTS.names, row, strict=True)))
        return pa.Table.from_pylist(rows, _FACTS)

    def _explain_unreadable(self) -> None:
        try:
            read_diffusion(self.files(0))
        except Exception as error:
            raise DatasetError(
                f"No sample of {self.path} is a diffusion sample. Of the first, in {self.shard(0)}: {error}."
            ) from None

    @cached_property
    def _by_key(self) -> Any:
        return pc.array_sort_indices(self.load_keys()).to_numpy()

    def _position(self, i: SupportsIndex) -> int:
        number = operator.index(i)
        if not -len(self) <= number < len(self):
            raise IndexError(f"There is no sample {number} among {len(self):,}.")
        return number % len(self)

    def _tar(self, i: int) -> TarFile:
        return self._tars[bisect_right(self._starts, i) - 1]


def _in_blocks(places: Iterable[pa.Table], count: int, path: str) -> tuple[Ints, Ints]:
    """The offsets and sizes of `count` samples, in tar blocks."""
    offsets, sizes = Filling(count), Filling(count)
    for table in places:
        if (count := count - len(table)) < 0:
            break
        offsets.add(table["offset"].to_numpy() // BLOCK)
        sizes.add(table["size"].to_numpy() // BLOCK)
    if count:
        raise DatasetError(f"The index and the manifest of {path} disagree. Run `mm-assets verify` on it.")
    return offsets.array, sizes.array


def _flat(keys: pa.ChunkedArray) -> pa.Array:
    return keys.cast(pa.large_string()).combine_chunks()


def _scores(column: pa.ChunkedArray) -> NDArray[np.float32]:
    if pa.types.is_string(column.type):
        return np.array([as_score(text) for text in column.to_pylist()], np.float32)
    return np.asarray(column.cast(pa.float32(), safe=False).fill_null(0).to_numpy())


def open_dataset(
    path: Location | Sequence[Location], split: str | None = "train", cache_dir: Location | None = None
) -> Samples:
    """Open a split, or with None all of them.

    `path` is a dataset of ours (`out`, `out/current` or `out/versions/N`) or others' tars (a folder, a glob, a brace
    pattern, or a list of those), on disk or at a URL. `current` is resolved once, so a rebuild changes nothing under
    a running trainer. With `cache_dir`, each sample that is read is kept there on local disk.
    """
    samples = open_samples(path, split, cache_dir)
    # Now, or each of a DataLoader's workers would read them for itself.
    samples.load_keys()
    return samples


def open_samples(
    path: Location | Sequence[Location], split: str | None = "train", cache_dir: Location | None = None
) -> Samples:
    """`open_dataset` for a loader, which needs no list of the keys."""
    typed = os.fspath(path).split("\n") if isinstance(path, str | os.PathLike) else [os.fspath(one) for one in path]
    if not typed or not all(typed):
        raise NotFound("No dataset was given: the path is empty.")
    places = [_absolute(place) for place in typed]
    folders = [
        place for place in places if os.path.isdir(place) or not (place.endswith(".tar") or glob.has_magic(place))
    ]
    ours = [place for place in folders if find_version(place) is not None]
    if ours and len(places) > 1:
        raise UsageError(f"{public_url(ours[0])} is a published dataset: open it alone. The loaders can blend several.")
    if ours:
        return _published(Dataset(ours[0], cache_dir), split, cache_dir)
    for folder in folders:
        if open_storage(folder).names("versions") or open_storage(folder).names("work/locks"):
            raise NotFound(f"Nothing is published in {public_url(folder)} yet. Run `mm-assets build` to its end.")
    tars = find_tars(places, split)
    scans = [sample_places(tar) for tar in tars]
    fixed = "\n".join(map(public_url, places))
    if not any(map(len, scans)):
        raise NotFound(f"The tars at {fixed} hold no samples. WebDataset members are named NAME.SUFFIX.")
    return Samples(fixed, split, None, tars, [len(scan) for scan in scans], scans, cache_dir)


def _absolute(place: str) -> str:
    place = place.removeprefix("file://")
    return place.rstrip("/") if is_url(place) else os.path.abspath(os.path.expanduser(place))


def _published(dataset: Dataset, split: str | None, cache_dir: Location | None) -> Samples:
    shards = [shard for shard in dataset.manifest.shards if split in (None, shard.split)]
    if not shards:
        there = ", ".join(f"{name} ({count:,} samples)" for name, count in dataset.manifest.splits.items()) or "none"
        keys = {"val": "Raise `validation`", "test": "Set source.split"}
        advice = f" {keys[split]} in the recipe and build again." if split in keys else ""
        raise NotFound(f"{dataset.path} has no samples in a split {split!r}. Its splits: {there}.{advice}")
    tars = [dataset.tars[shard.name] for shard in shards]
    # On object storage this would be a request for each shard from each rank; there a short read shows the same.
    if not is_url(dataset.path):
        for tar in tars:
            tar.check_size()
    counts, places = [shard.samples for shard in shards], dataset.index_parts(["offset", "size"], split)
    return Samples(dataset.path, split, dataset, tars, counts, places, cache_dir)
