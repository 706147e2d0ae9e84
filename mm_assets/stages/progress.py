"""Where a build says how far it is, for a listener in the same process."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mm_assets.stages.ledger import Pending
    from mm_assets.stages.plans import Plan
    from mm_assets.stages.receipts import Receipt


class Listener:
    """Ignores everything. Override what matters."""

    def note(self, message: str) -> None:
        """Something that the user should know now, such as what the build is waiting for."""

    def planned(self, plan: Plan, pending: Pending) -> None:
        """The work ahead is known."""

    def started(self, stage: str) -> None:
        """A stage begins on a range of shards."""

    def advanced(self, stage: str, shard: str, share: float) -> None:
        """A stage has done this share of a shard."""

    def finished(self, receipt: Receipt) -> None:
        """A stage has done a shard."""


_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


def listeners() -> tuple[Listener, ...]:
    return _listeners.get()
