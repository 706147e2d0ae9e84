"""The receipts set against a plan: which shards are up to date, and why the others are not."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

from mm_assets.engine.catalog import CATALOG
from mm_assets.engine.documents import across
from mm_assets.engine.parts import DamagedPart
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import Plan
from mm_assets.engine.receipt_copies import ReceiptReader, all_receipts, stage_folders
from mm_assets.engine.receipts import DECISION, SEEN, Receipt, lock_name, read_receipt, read_rejects, write_receipt
from mm_assets.engine.stage import Aftermath, WholeStage
from mm_assets.engine.versions import KeptFiles, version_numbers
from mm_assets.fingerprints import fingerprint
from mm_assets.storage import LockHeld, Storage, StoredFile, confirmed
from mm_assets.storage.listed import ListedStorage, listed

NEW = "not built yet"
CHANGED = "its rows, files or settings changed"
LOST = "a file of it is lost or damaged"
RETRY = "some rows failed in a way that may pass"
ELSEWHERE = "it looks at all shards, and some have changed"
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
    """Write down what spares the next look work: the new stamps of files that were copied, and the receipts' copies.

    The caller holds the plan's lock.
    """
    _tars: dict[StoredFile, StoredFile | None] = field(default_factory=dict)
    _read: ReceiptReader | None = None

    def expected(self, stage: str, shard: str, fresh: dict[str, Receipt]) -> str:
        """The fingerprint that the stage's receipt has when it is up to date."""
        inputs = [fresh[name].digest for name in self.pipeline.inputs[stage]]
        return fingerprint(stage, self.plan.settings.get(stage), inputs or self.plan.by_name[shard].digest)

    def state(self, shard: str, until: str | None = None, retries: bool = True) -> ShardState:
        """Without `retries`, a receipt is fresh even if some of its rows are due for another try."""
        reader = self._read or partial(read_receipt, self.storage)
        state, read = ShardState(), functools.cache(lambda stage: reader(stage, shard))
        for stage in self.pipeline:
            receipt = read(stage.name)
            if receipt is None:
                state.stale[stage.name] = NEW
            elif any(name in state.stale for name in stage.follows):
                state.stale[stage.name] = WAITING
            elif receipt.fingerprint != self.expected(stage.name, shard, state.fresh):
                state.stale[stage.name] = CHANGED
            elif (retries or stage.name == until) and self._is_due_again(receipt, read):
                state.stale[stage.name] = RETRY
            elif located := self._located(receipt):
                state.fresh[stage.name] = located
            else:
                state.stale[stage.name] = LOST
            if stage.name == until:
                break
        return state

    def states(self, hindsight: bool = True) -> dict[str, ShardState]:
        """Unlike `state`, it notices that other shards have made a whole stage stale, and says so in the first shard.

        With `hindsight`, what the later stages have found can do that too.
        """
        names, whole = list(self.plan.by_name), self.pipeline.whole
        storage = listed(self.storage, self._folders())
        look = replace(self, storage=storage, _read=all_receipts(storage, self.plan, keep=self.restamp))
        states = dict(zip(names, across(storage, look.state, names), strict=True))
        is_done = whole and states and all(whole.name in state.fresh for state in states.values())
        if whole and is_done and not self._still_holds(whole, states, hindsight):
            del states[names[0]].fresh[whole.name]
            states[names[0]].stale = {whole.name: ELSEWHERE} | states[names[0]].stale
        return states

    def seen_by_whole(self, states: Mapping[str, ShardState]) -> str:
        whole = self.pipeline.whole
        assert whole
        return fingerprint([(shard, self.expected(whole.name, shard, state.fresh)) for shard, state in states.items()])

    def aftermath(self, shard: str, state: ShardState) -> Aftermath:
        whole = self.pipeline.whole
        assert whole
        reasons: dict[str, str] = {}
        # A row that the whole stage has dropped since is in a later receipt only from before.
        for name in reversed((whole.name, *self.pipeline.after(whole.name))):
            with suppress(DamagedPart):
                receipt = read_receipt(self.storage, name, shard)
                reasons |= (
                    {each["key"]: each["reason"] for each in read_rejects(self.storage, receipt)} if receipt else {}
                )
        return Aftermath(reasons, self.pipeline.last in state.fresh)

    def _folders(self) -> Iterator[str]:
        """Those with the files that fresh receipts name."""
        yield from (*stage_folders(self.plan), CATALOG)
        yield from (f"versions/{number}" for number in version_numbers(self.storage)[-1:])

    def _still_holds(self, whole: WholeStage, states: Mapping[str, ShardState], hindsight: bool) -> bool:
        receipts, later = [state.fresh[whole.name] for state in states.values()], self.pipeline.after(whole.name)
        marks = {(receipt.facts[SEEN], receipt.facts[DECISION]) for receipt in receipts}
        if len(marks) > 1 or marks.pop()[0] != self.seen_by_whole(states):
            return False

        def is_overtaken(state: ShardState) -> bool:
            return whole.is_overtaken(self.storage, state.fresh[whole.name], [state.fresh[name] for name in later])

        packed = [state for state in states.values() if hindsight and not state.stale]
        return not any(across(self.storage, is_overtaken, packed))

    def _is_due_again(self, receipt: Receipt, read: Callable[[str], Receipt | None]) -> bool:
        """The first stage fetches the media, so it also runs again for the faults that later stages met."""
        if receipt.retry_after not in (None, self.plan.token):
            return True
        stages = self.pipeline.stages if receipt.stage == self.pipeline.first else [receipt.stage]
        return receipt.plan != self.plan.token and any(
            (self.plan.retry and other.has_faults) or (other.doubts_downloads and receipt.stage == self.pipeline.first)
            for other in filter(None, map(read, stages))
            if other.plan != self.plan.token
        )

    @functools.cached_property
    def _kept(self) -> KeptFiles:
        return KeptFiles(self.storage)

    def tar(self, file: StoredFile) -> StoredFile | None:
        """Where a tar is today. A published one is kept only in its versions."""
        if file not in self._tars:
            self._tars[file] = next(filter(None, map(partial(confirmed, self.storage), self._copies(file))), None)
        return self._tars[file]

    def _copies(self, file: StoredFile) -> Iterator[StoredFile]:
        in_work = [] if file.path.startswith("versions/") else [file]
        published = (replace(file, path=path) for path in self._kept.paths(file.sha256))
        # Asking first for a tar that publishing has removed would cost a request for each shard.
        is_gone = isinstance(self.storage, ListedStorage) and self.storage.listed_tag(file.path) is None
        return chain(published, in_work) if is_gone else chain(in_work, published)

    def _located(self, receipt: Receipt) -> Receipt | None:
        files: dict[str, StoredFile] = {}
        for role, file in receipt.files.items():
            found = self.tar(file) if role == "tar" else confirmed(self.storage, file)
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
