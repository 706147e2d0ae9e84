"""WebDataset tars that others made: found, and scanned once for where their samples are."""

from __future__ import annotations

import glob
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import pyarrow as pa
import yaml

from mm_assets.errors import DatasetError
from mm_assets.fingerprints import fingerprint
from mm_assets.shards.dataset import NotFound
from mm_assets.shards.ranges import TarFile, read_cached, write_cached
from mm_assets.shards.tar import BadTar, split_name, walk
from mm_assets.storage import Storage, open_storage
from mm_assets.urls import is_url, public_url

PLACES = pa.schema({"key": pa.string(), "offset": pa.int64(), "size": pa.int64()})

_SPLIT_IN_NAME = re.compile(r"(?:^|[-_.])(train|val|test)(?:ing|id|idation)?(?:[-_.\d]|$)")
_METADATA = re.compile(r"__[^/]*__($|/)")


# A tar's place, its split where that is known, and the keys in it to leave out.
_Found = tuple[str, str | None, frozenset[str]]


@dataclass(frozen=True)
class ForeignTar(TarFile):
    excluded: frozenset[str]
    """Keys of samples to leave out. They are part of `identity`, and so of the name of each cached scan."""


def find_tars(patterns: Sequence[str], split: str | None) -> list[ForeignTar]:
    """The tars of a split in folders, files, globs and brace patterns such as `part-{000..009}.tar`."""
    from braceexpand import braceexpand

    found: list[_Found] = []
    for pattern in patterns:
        for place in [pattern] if os.path.exists(pattern) else braceexpand(pattern, escape=False):
            matches = list(_expand(place))
            if not matches:
                raise NotFound(f"There is no published dataset and no .tar file at {public_url(place)}.")
            found += matches
    places = {place: excluded for place, its_split, excluded in found if split in (None, its_split or "train")}
    if not places and split == "train" and all(place.endswith(".tar") for place in patterns):
        # `val-*.tar` with the default split means those tars.
        places = {place: excluded for place, _, excluded in found}
    if not places:
        raise NotFound(
            f"None of the tars at {public_url(patterns[0])} is in a split {split!r}. A tar's split comes from "
            "Energon's .nv-meta/split.yaml or from a name such as val-000.tar, and is otherwise `train`."
        )
    return [_tar_file(place, excluded) for place, excluded in places.items()]


def _expand(place: str) -> Iterator[_Found]:
    """Each tar that `place` names."""
    if not os.path.exists(place) and glob.has_magic(place):
        yield from ((match, _named_split(match), frozenset()) for match in _glob(place) if match.endswith(".tar"))
    elif os.path.isfile(place) or (place.endswith(".tar") and not os.path.isdir(place)):
        yield place, _named_split(place), frozenset()
    elif (listed := _energon_splits(open_storage(place))) is not None:
        yield from ((f"{place}/{name}", split, excluded) for name, split, excluded in listed)
    else:
        folder = place if is_url(place) else glob.escape(place)
        matches = _glob(f"{folder}/*.tar") or _glob(f"{folder}/*/*.tar")
        yield from ((match, _named_split(match, place), frozenset()) for match in matches)


def _glob(pattern: str) -> list[str]:
    if not is_url(pattern):
        return sorted(glob.glob(pattern, recursive=True))
    from mm_assets.storage.remote import RemoteStorage

    root = re.split(r"[*?\[]", pattern, maxsplit=1)[0].rpartition("/")[0]
    return [f"{root}/{name}" for name in RemoteStorage(root).glob(pattern[len(root) + 1 :])]


def _named_split(place: str, folder: str | None = None) -> str | None:
    names = place.removeprefix(f"{folder}/").split("/") if folder else place.split("/")[-1:]
    return next((match[1] for name in names if (match := _SPLIT_IN_NAME.search(name))), None)


def _energon_splits(storage: Storage) -> list[_Found] | None:
    """An entry of `exclude` is a tar's name, or that name, a slash and a sample's key."""
    from braceexpand import braceexpand

    path = ".nv-meta/split.yaml"
    if storage.stat(path) is None:
        return None
    try:
        document = yaml.safe_load(storage.read(path))
        parts = document["split_parts"]
        tars = [(name, split) for split, entries in parts.items() for entry in entries for name in braceexpand(entry)]
        excluded = {name for entry in document.get("exclude") or () for name in braceexpand(entry)}
    except (yaml.YAMLError, LookupError, TypeError, AttributeError, ValueError):
        raise DatasetError(
            f"{storage.url(path)} has an unreadable `split_parts` or `exclude`. Give the tars as a glob."
        ) from None
    keys = defaultdict(set)
    for entry in excluded:
        name, found, key = entry.partition(".tar/")
        if found:
            keys[f"{name}.tar"].add(key)
    return [(name, split, frozenset(keys[name])) for name, split in tars if name not in excluded]


def _tar_file(place: str, excluded: frozenset[str]) -> ForeignTar:
    folder, _, name = place.rpartition("/")
    storage = open_storage(folder or "/")
    stat = storage.stat(name)
    if stat is None:
        raise NotFound(f"The shard {storage.url(name)} is missing.")
    # An object has no modification time to go by, but its store has a tag for its content.
    revision = storage.revision(name) if hasattr(storage, "revision") else stat.stamp
    identity = f"{storage.url(name)} {stat.size} {revision}" + (f" {fingerprint(sorted(excluded))}" if excluded else "")
    return ForeignTar(storage, name, stat.size, identity, excluded)


def sample_places(shard: ForeignTar) -> pa.Table:
    """The key, offset and size of each sample."""
    return cached_scan(shard, "places-1", lambda: _scan(shard))


def _scan(shard: ForeignTar) -> pa.Table:
    rows = []
    with shard.storage.open(shard.name) as stream:

        def read(offset: int, count: int) -> bytes:
            stream.seek(offset)
            return stream.read(count)

        everything = walk(read, shard.size, whole=True)
        members = (member for member in everything if split_name(member.name)[1] and not _METADATA.match(member.name))
        try:
            for key, group in groupby(members, lambda member: split_name(member.name)[0]):
                if key in shard.excluded:
                    continue
                sample = list(group)
                rows.append({"key": key, "offset": sample[0].start, "size": sample[-1].end - sample[0].start})
        except BadTar as error:
            raise shard.damaged(error) from None
    return pa.Table.from_pylist(rows, PLACES)


def cached_scan(shard: TarFile, kind: str, scan: Callable[[], pa.Table]) -> pa.Table:
    """What `scan` gives, kept in the user's cache folder until the tar's size or modification time changes."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    entry = home / "mm-assets" / "scans" / f"{hashlib.sha256(os.fsencode(shard.identity)).hexdigest()[:32]}.{kind}"
    if (data := read_cached(entry)) is not None:
        return pa.ipc.open_stream(data).read_all()
    table, sink = scan(), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    write_cached(entry, sink.getvalue().to_pybytes())
    return table
