"""The plan as it is stored: which rows each shard has, and all that its stages' results depend on."""

from __future__ import annotations

import functools
import io
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from mm_assets.encoders.identity import Identity
from mm_assets.engine.documents import read_checked, read_document
from mm_assets.errors import BuildError
from mm_assets.storage import Storage, StoredFile, store

PLAN_FOLDER = "work/plan"
PLAN_PATH = f"{PLAN_FOLDER}/plan.json"
PLAN_LOCK = "plan"
"""Held for planning, publishing and pinning."""

SCHEMA_VERSION = 3
"""Raise it with any change to `Plan`, and give a new field the default under which older plans still hold."""

PLACE = np.dtype([("id", "<u8"), ("row", "<i8"), ("shard", "<i4")])
"""A planned row: the hash of its key, its number in the source, and its shard's position in `Plan.shards`."""


@dataclass(frozen=True)
class PlannedShard:
    name: str
    rows: int
    digest: str
    files: dict[str, StoredFile]
    """`rows`, and `media` where the table holds the bytes. Empty in a draft, for a shard that has changed."""

    @property
    def split(self) -> str:
        return self.name.partition("-")[0]


@dataclass(frozen=True)
class CacheIndex:
    """Which old parts hold which fingerprints: `file` has sorted pairs of a prefix and a position in `parts`."""

    parts: list[str]
    """Paths, as `engine.lookup.place` gives them."""
    file: StoredFile | None


@dataclass(frozen=True)
class Reading:
    """What there is to say of one pass over the source."""

    digests: dict[str, str] = field(default_factory=dict)
    """SHA-256 of the `rows` as they were read, and of the `transform` and the `exclude` file if there are any."""
    state: str = ""
    """Changes with the rows, with their files and with the `exclude` file."""
    dropped: int = 0
    """Rows that the transform did not return."""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Plan:
    token: str
    """New each time that the plan is made, even if it comes out the same."""
    task: str
    name: str
    rows: int
    samples_per_shard: int
    shards: list[PlannedShard]
    rejected: dict[str, int]
    """Rows that got no shard, by reason."""
    column_types: dict[str, str]
    several_captions: bool
    fetches: bool
    """Whether any media has to be downloaded."""
    listing: str
    """Digest of the rows' numbers and of the plan's own rejects."""
    source: str | None
    """Fingerprint of the source's files and of how they are read, where nothing else can change a row."""
    models: dict[str, dict[str, Any]]
    """The identity of each stage's model, by role."""
    settings: dict[str, str]
    """Fingerprint of each stage's settings, in the stages' order."""
    recipe: dict[str, Any]
    files: dict[str, StoredFile]
    """`places` and `rejects`."""
    caches: dict[str, CacheIndex]
    source_types: dict[str, str] = field(default_factory=dict)
    """Of the source's columns that made columns need or fill."""
    reading: Reading = field(default_factory=Reading)
    surveyed: str = ""
    """Fingerprint of the versions that `caches` were made from."""
    retry: bool = False
    """Rows that were set aside as faulty are tried again."""
    withdrawn: bool = False
    """Rows have been erased from it, so it can no longer be built."""
    schema_version: int = 1

    @functools.cached_property
    def by_name(self) -> dict[str, PlannedShard]:
        return {shard.name: shard for shard in self.shards}

    @property
    def work(self) -> object:
        """Equal for two plans that ask the same of every stage."""
        return self.settings, [(shard.name, shard.digest) for shard in self.shards]

    def identity(self, role: str) -> Identity:
        return Identity.from_json(self.models[role])

    def stored_files(self) -> list[StoredFile]:
        indexes = [index.file for index in self.caches.values() if index.file]
        return [*self.files.values(), *indexes, *(file for shard in self.shards for file in shard.files.values())]


@dataclass(frozen=True)
class _AnyPlan:
    schema_version: int = 1


def read_plan(storage: Storage) -> Plan | None:
    """A plan of a later release is refused. Taken for a lost one, it would be replaced and its results cleaned up."""
    plan = read_document(storage, PLAN_PATH, Plan)
    found = plan or read_document(storage, PLAN_PATH, _AnyPlan)
    if found and found.schema_version > SCHEMA_VERSION:
        raise BuildError(
            f"{storage.url(PLAN_PATH)} has schema_version {found.schema_version}, and this mm-assets reads up to "
            f"{SCHEMA_VERSION}. Upgrade mm-assets. Nothing was changed."
        )
    return plan


def require_plan(storage: Storage) -> Plan:
    plan = read_plan(storage)
    if plan is None:
        raise BuildError(
            f"There is no plan in {storage.url()} yet. Materialize `plan` first, or run `mm-assets build`."
        )
    return plan


def write_array(storage: Storage, path: str, array: npt.NDArray[np.void]) -> StoredFile:
    content = io.BytesIO()
    np.save(content, array, allow_pickle=False)
    return store(storage, path, content.getvalue())


def read_array(storage: Storage, file: StoredFile) -> npt.NDArray[np.void]:
    array: npt.NDArray[np.void] = np.load(io.BytesIO(read_checked(storage, file)), allow_pickle=False)
    return array
