"""The SHA-256 of local files, and whether each is still the file that the plan saw."""

from __future__ import annotations

import errno
import hashlib
import itertools
import os
import stat
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mm_assets.errors import BadSample
from mm_assets.sources.files import stat_signature

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
_COARSEST_CLOCK_NS = 2 * 10**9


@dataclass(frozen=True, slots=True)
class FileDigest:
    sha256: str
    doubt: Literal["changed", "unsure"] | None
    """Why the planned signature must not come to stand for this digest."""


def local_digests(files: Sequence[tuple[Path, str, str]]) -> Iterator[FileDigest | BadSample]:
    """`local_digest` of each, in order."""
    threads = ThreadPoolExecutor(8)
    try:
        # Handing a thread one small picture costs more than hashing it.
        size = 1 + len(files) // 64
        groups = (files[start : start + size] for start in range(0, len(files), size))
        yield from itertools.chain.from_iterable(
            threads.map(lambda group: [local_digest(*file) for file in group], groups)
        )
    finally:
        threads.shutdown(cancel_futures=True)


def local_digest(path: Path, name: str, signature: str) -> FileDigest | BadSample:
    """`name` is for messages. `signature` is the plan's, and empty where the plan did not look."""
    # If a file that has only just appeared were read, no plan would notice it going again.
    if signature == "missing":
        return BadSample("missing", f"There is no file {name}.")
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            return BadSample("missing", f"{name} is not a file.", lasting=False)
        digest = hashlib.sha256()
        with path.open("rb", buffering=0) as stream:
            while chunk := stream.read(1 << 16):
                digest.update(chunk)
            return FileDigest(digest.hexdigest(), _doubt(os.fstat(stream.fileno()), signature) if signature else None)
    except ValueError:
        return BadSample("missing", f"{name!r} cannot be the name of a file.")
    except PermissionError:
        return BadSample("unreadable", f"The builder has no permission to read {name}.", lasting=False)
    except OSError as error:
        if error.errno not in _ABSENT:
            raise
        return BadSample("missing", f"There is no file {name}.", lasting=False)


def _doubt(read: os.stat_result, planned: str) -> Literal["changed", "unsure"] | None:
    signature = stat_signature(read)
    if signature != planned:
        # Some mounts give a file another inode on each machine.
        return "unsure" if signature.rpartition(":")[0] == planned.rpartition(":")[0] else "changed"
    # A clock that counts whole seconds would not show another edit made right now.
    is_racy = not read.st_ctime_ns % 10**9 and abs(time.time_ns() - read.st_ctime_ns) < _COARSEST_CLOCK_NS
    return "unsure" if is_racy else None
