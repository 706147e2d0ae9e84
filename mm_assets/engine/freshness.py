"""The receipts set against a plan: which shards are up to date, and why the others are not."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from mm_assets.engine.documents import across
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import Plan
from mm_assets.engine.receipts import Receipt, lock_name, read_receipt, write_receipt
from mm_assets.errors import DatasetError
from mm_assets.fingerprints import fingerprint
from mm_assets.shards.manifest import Manifest, read_manifest
from mm_assets.storage import LockHeld, Storage, StoredFile, confirmed

NEW = "not built yet"
CHANGED = "its rows, files or settings changed"
LOST = "a file of it is lost or damaged"
RETRY = "some rows failed in a way that may pass"
WAITING = "an earlier stage is out of date"

Pending = dict[str, dict[str, str]]
"""For each shard that is out of date, the reason by stage."""


@dataclass
class ShardState:
    fresh: dict[str, Receipt] = field(default_factory=dict)
    """Receipts that match the plan, with their files where those are today."""
    stale: dict[str, str] = field(default_factory=dict)


@dataclass
class Freshness:
    storage: Storage
    pipeline: Pipeline
    plan: Plan
    restamp: bool = False
    """Write down the new stamps of files that were copied, so that they are hashed only once."""

    def expected(self, stage: str, shard: str, fresh: dict[str, Receipt]) -> str:
        """The fingerprint that the stage's receipt has when it is up to date."""
        inputs = [fresh[name].digest for name in self.pipeline.inputs[stage]]
        return fingerprint(stage, self.plan.settings.get(stage), inputs or self.plan.by_name[shard].digest)

    def state(self, shard: str, until: str | None = None, retries: bool = True) -> ShardState:
        """Without `retries`, a receipt is fresh even if some of its rows are due for another try."""
        state = ShardState()
        for stage in self.pipeline:
            receipt = read_receipt(self.storage, stage.name, shard)
            if receipt is None:
                state.stale[stage.name] = NEW
            elif any(name in state.stale for name in stage.follows):
                state.stale[stage.name] = WAITING
            elif receipt.fingerprint != self.expected(stage.name, shard, state.fresh):
                state.stale[stage.name] = CHANGED
            elif (retries or stage.name == until) and receipt.retry_after not in (None, self.plan.token):
                state.stale[stage.name] = RETRY
            elif located := self._located(receipt):
                state.fresh[stage.name] = located
            else:
                state.stale[stage.name] = LOST
            if stage.name == until:
                break
        return state

    def states(self) -> dict[str, ShardState]:
        names = list(self.plan.by_name)
        return dict(zip(names, across(self.storage, self.state, names), strict=True))

    @functools.cached_property
    def _published(self) -> tuple[int | None, Manifest | None]:
        """The version that holds the published tars: the current one, or the latest if `current` is lost."""
        version = self.storage.current() or max(version_numbers(self.storage), default=None)
        return version, version_manifest(self.storage, version)

    @functools.cached_property
    def _listed(self) -> set[tuple[str, str]]:
        _, manifest = self._published
        return {(shard.name, shard.sha256) for shard in manifest.shards} if manifest else set()

    def _published_tar(self, name: str, file: StoredFile) -> StoredFile | None:
        version, manifest = self._published
        if version is None or (manifest and (name, file.sha256) not in self._listed):
            return None
        # With no manifest to say which tar has this name, only its content does: no file has the stamp -1.
        stamp = file.stamp if manifest else -1
        return confirmed(self.storage, replace(file, path=f"versions/{version}/{name}", stamp=stamp))

    def _located(self, receipt: Receipt) -> Receipt | None:
        files: dict[str, StoredFile] = {}
        for role, file in receipt.files.items():
            found = confirmed(self.storage, file)
            # A published tar is kept only in its versions, so that object storage does not hold it twice.
            if found is None and role == "tar":
                found = self._published_tar(f"{receipt.shard}.tar", file)
            if found is None:
                return None
            files[role] = found
        if self.restamp and any(files[role].stamp != file.stamp for role, file in receipt.files.items()):
            stamped = {role: replace(file, stamp=files[role].stamp) for role, file in receipt.files.items()}
            with suppress(LockHeld), self.storage.lock(lock_name(receipt.stage, receipt.shard), wait=False):
                if read_receipt(self.storage, receipt.stage, receipt.shard) == receipt:
                    write_receipt(self.storage, replace(receipt, files=stamped))
        return replace(receipt, files=files)


def pending_in(states: Mapping[str, ShardState]) -> Pending:
    return {name: state.stale for name, state in states.items() if state.stale}


def version_numbers(storage: Storage) -> list[int]:
    return sorted(int(name) for name in storage.names("versions") if name.isdecimal())


def version_manifest(storage: Storage, version: int | None) -> Manifest | None:
    """None where the version is not there or not whole."""
    try:
        return None if version is None else read_manifest(storage, f"versions/{version}")
    except DatasetError:
        return None
