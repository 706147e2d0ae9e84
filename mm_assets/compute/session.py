"""What stays between the steps and runs of one command: its workers, and its models on their GPUs."""

from __future__ import annotations

import atexit
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from mm_assets.compute.seat import vacate_gpu
from mm_assets.compute.worker import Worker


@dataclass
class Session:
    keeps_gpu: bool
    """If not, a step that ends gives up Dagster's `gpu` pool, and another process's model needs the room."""
    idle: list[Worker] = field(default_factory=list)

    def close(self) -> None:
        while self.idle:
            self.idle.pop().stop()


_of_process = Session(keeps_gpu=False)
atexit.register(_of_process.close)
_current: ContextVar[Session] = ContextVar("session", default=_of_process)


def current_session() -> Session:
    return _current.get()


@contextmanager
def one_command() -> Iterator[None]:
    """Workers and models stay as they are until the block ends. After it, no worker is left and no GPU is held."""
    session = Session(keeps_gpu=True)
    token = _current.set(session)
    try:
        yield
    finally:
        _current.reset(token)
        session.close()
        vacate_gpu()
