"""How a build says how far it is."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from mm_assets.engine.plan import Plan
from mm_assets.engine.receipts import Receipt

Due = Mapping[str, Collection[str]]
"""The stages to run for each shard, with the shards in the order in which they are taken."""


class Listener:
    """Passes everything on to `others`. Override what matters."""

    others: tuple[Listener, ...] = ()

    def __init__(self, *others: Listener) -> None:
        self.others = others

    def __reduce__(self) -> tuple[type[Listener], tuple[()]]:
        """A listener stays in its process. A call that is sent elsewhere arrives with a silent one."""
        return Listener, ()

    def note(self, message: str) -> None:
        """Something that the user should know now, such as what the build is waiting for."""
        for other in self.others:
            other.note(message)

    def planned(self, plan: Plan, due: Due) -> None:
        """The work ahead is known. With `duplicates` it is called again, for the work before and after that stage."""
        for other in self.others:
            other.planned(plan, due)

    def started(self, stage: str) -> None:
        """A stage begins on a range of shards."""
        for other in self.others:
            other.started(stage)

    def advanced(self, stage: str, shard: str, share: float) -> None:
        """A stage has done this share of a shard."""
        for other in self.others:
            other.advanced(stage, shard, share)

    def finished(self, receipt: Receipt) -> None:
        """A stage has done a shard."""
        for other in self.others:
            other.finished(receipt)

    def spent(self, activity: str, seconds: float) -> None:
        """The build has waited so long for something that is no shard's, such as planning."""
        for other in self.others:
            other.spent(activity, seconds)


@contextmanager
def spending(listener: Listener, activity: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    listener.spent(activity, time.perf_counter() - start)


SILENT = Listener()
