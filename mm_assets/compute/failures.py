"""An error on its way from a worker, which keeps its type and its message."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mm_assets.compute.runner import ATTEMPTS
from mm_assets.engine.running import StageCall
from mm_assets.errors import BuildError

_CAUSES = 4


@dataclass(frozen=True)
class Failure:
    pickled: bytes | None
    summary: str
    trace: str
    cause: Failure | None
    """The command line looks down the chain for a full disk."""

    @classmethod
    def of(cls, error: BaseException, causes: int = _CAUSES) -> Failure:
        earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        cause = cls.of(earlier, causes - 1) if earlier and causes else None
        trace = "".join(traceback.format_exception(error, chain=False))
        return cls(_pickled(error), f"{type(error).__name__}: {error}", trace, cause)

    def error(self) -> BaseException:
        error: BaseException = RuntimeError(self.summary)
        # Its class may be one that only the worker can import.
        with suppress(Exception):
            error = pickle.loads(self.pickled or b"")
        error.add_note(f"In a worker:\n{self.trace}")
        error.__cause__ = self.cause.error() if self.cause else None
        return error


def lost_too_often(call: StageCall, shard: str, how: str) -> BuildError:
    return BuildError(
        f"The worker died each of the {ATTEMPTS} times that it ran {call.stage} of {shard} ({how}). That is most often "
        "a lack of memory: use fewer workers or a lower batch_size. Finished shards are kept."
    )


def _pickled(error: BaseException) -> bytes | None:
    # Unpickling calls the class with `args`, which fails or garbles the message if its `__init__` takes others.
    for candidate in (error, _WithoutInit(error)):
        with suppress(Exception):
            data = pickle.dumps(candidate)
            if str(pickle.loads(data)) == str(error):
                return data
    return None


@dataclass(frozen=True)
class _WithoutInit:
    error: BaseException

    def __reduce__(self) -> tuple[Callable[..., BaseException], tuple[Any, ...]]:
        return _rebuilt, (type(self.error), self.error.args, vars(self.error))


def _rebuilt(kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error
