"""What every command prints, and how it ends. Results go to standard output; all else to standard error."""

from __future__ import annotations

import errno
import json
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any, TextIO

import typer

from mm_assets.errors import BuildError, MMAssetsError
from mm_assets.urls import without_secrets

_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_INTERRUPTED = 130
_WORK_IS_KEPT = "Finished work is kept: run the command again to go on."

Printer = Callable[[Mapping[str, Any], str], None]
"""Takes a result as data and as text, and prints the one that was asked for."""


def printable(text: str) -> str:
    """A key or a caption must not steer the terminal."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match.group()):02x}", text)


def tell(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


@contextmanager
def _result_stream() -> Iterator[TextIO]:
    """Standard output. What hooks, libraries and their child processes write to it meanwhile goes to standard error."""
    stdout = sys.stdout
    with ExitStack() as held:
        if sys.__stdout__ and stdout is sys.__stdout__:
            stdout = held.enter_context(open(os.dup(1), "w", encoding=stdout.encoding, errors=stdout.errors))
            held.callback(os.dup2, stdout.fileno(), 1)
            os.dup2(2, 1)
        held.enter_context(redirect_stdout(sys.stderr))
        yield stdout


@contextmanager
def command(as_json: bool = False, interrupted: str = _WORK_IS_KEPT) -> Iterator[Printer]:
    """Turn errors into a message and an exit status, and keep the prints of hooks and libraries out of the result."""
    with _result_stream() as stdout:
        yield from _explaining_errors(as_json, stdout, interrupted)


def _explaining_errors(as_json: bool, stdout: TextIO, interrupted: str) -> Iterator[Printer]:
    def show(data: Mapping[str, Any], text: str) -> None:
        print(json.dumps(data, default=str) if as_json else printable(text), file=stdout, flush=True)

    def fail(message: str, status: int) -> typer.Exit:
        tell(f"error: {message}")
        if as_json:
            show({"error": message}, "")
        return typer.Exit(status)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield show
    except MMAssetsError as error:
        raise fail(str(error), error.exit_status) from None
    except KeyboardInterrupt:
        raise fail(f"Interrupted. {interrupted}", _INTERRUPTED) from None
    except Exception as error:
        if explained := _explained(error):
            raise fail(explained, BuildError.exit_status) from None
        if as_json:
            show({"error": without_secrets(f"{type(error).__name__}: {error}")}, "")
        raise


def _explained(error: BaseException | None) -> str | None:
    """A message for a failure of the machine, wherever in the chain of causes it is."""
    seen = set()
    # Dagster raises a step's error from its own wrapper of it, which makes the chain a ring.
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        code = getattr(error, "errno", None)
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or "database or disk is full" in str(error):
            return f"The disk is full ({error}). Free some space and run the command again; finished work is kept."
        if code in (errno.EACCES, errno.EROFS, errno.EPERM, errno.ENOTDIR, errno.EEXIST, errno.EIO):
            return f"Cannot read or write a file ({error}). Check the path and its permissions."
        if isinstance(error, UnicodeEncodeError) and error.encoding == sys.getfilesystemencoding() != "utf-8":
            return f"This locale's encoding, {error.encoding}, cannot spell {error.object[:200]!r}. Set PYTHONUTF8=1."
        error = error.__cause__ or error.__context__
    return None
