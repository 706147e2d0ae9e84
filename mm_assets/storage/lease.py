"""A lock on object storage, where nothing notices a holder's death: it is a lease that a heartbeat renews."""

from __future__ import annotations

import contextlib
import json
import os
import random
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from mm_assets.errors import BuildError
from mm_assets.storage.conditional import Tagged, read_tagged, swap
from mm_assets.storage.connection import Connection, StorageError
from mm_assets.storage.protocol import LockHeld

LEASE_SECONDS = 60.0

# By process and root, since a stage may open one storage several times.
_held: dict[tuple[int, str], list[Lease]] = {}
_honours_conditions: set[str] = set()


class LeaseLost(BuildError):
    """Someone else took the lock while this process was stalled or cut off."""


class Lease:
    def __init__(self, connection: Connection, url: str) -> None:
        self._connection, self._url = connection, url
        self._token = secrets.token_hex(16)
        self._tag: str | None = None
        self._renewed = 0.0
        self._lost = self._released = False
        self._turn = threading.Lock()

    def try_acquire(self) -> bool:
        found = read_tagged(self._connection, self._url)
        if found is not None and not _is_free(found):
            return False
        self._tag = found.tag if found else None
        return self._write()

    def confirm(self, always: bool = False) -> None:
        """Raise `LeaseLost` unless it is still held. Unless `always`, a lease that is fresh costs no request."""
        # The wall clock, because the monotonic one stops while a machine is suspended.
        if always or self._lost or abs(time.time() - self._renewed) > LEASE_SECONDS / 2:
            with self._turn:
                if not self._released:
                    self._lost = self._lost or not self._write()
        if self._lost:
            raise LeaseLost(
                f"Another build took the lock {self._url} while this one was stalled or cut off from the storage. "
                "This one stops without publishing; run it again."
            )

    def beat(self, stop: threading.Event) -> None:
        while not stop.wait(LEASE_SECONDS / 4) and not self._lost:
            with contextlib.suppress(StorageError, LeaseLost):
                self.confirm(always=True)

    def release(self) -> None:
        """Marked free and not deleted, because few servers can delete on a condition."""
        with self._turn, contextlib.suppress(StorageError):
            self._released = True
            if not self._lost:
                self._write(held=False)

    def _write(self, held: bool = True) -> bool:
        now = time.time()
        holder = {"token": self._token, "host": _this_host(), "pid": os.getpid()}
        data = json.dumps({"held": held, **holder, "renewed": now, "seconds": LEASE_SECONDS}).encode()
        tag = swap(self._connection, self._url, data, self._tag)
        if tag is None:
            # A write of ours whose answer was lost looks like a conflict.
            found = read_tagged(self._connection, self._url)
            if found is None or _record(found).get("token") != self._token:
                return False
            tag = swap(self._connection, self._url, data, found.tag)
            if tag is None:
                return False
        self._tag, self._renewed = tag, now
        if self._connection.root not in _honours_conditions:
            if swap(self._connection, self._url, data, None) is not None:
                raise StorageError(
                    f"The server of {self._connection.root} ignores conditional writes (If-None-Match), so it cannot "
                    "keep two builds apart. Upgrade it, or build into a folder and copy the version there."
                )
            _honours_conditions.add(self._connection.root)
        return True


@contextlib.contextmanager
def leased(connection: Connection, name: str, wait: bool) -> Iterator[None]:
    lease = Lease(connection, f"{connection.root}/work/locks/{name}.lock")
    pause = 0.05
    while not lease.try_acquire():
        if not wait:
            raise LockHeld(name)
        time.sleep(pause * (1 + random.SystemRandom().random()))
        pause = min(2 * pause, 1.0)
    stop = threading.Event()
    threading.Thread(target=lease.beat, args=(stop,), name=f"lease {name}", daemon=True).start()
    leases = _held.setdefault((os.getpid(), connection.root), [])
    leases.append(lease)
    try:
        yield
    finally:
        leases.remove(lease)
        stop.set()
        lease.release()


def confirm_leases(connection: Connection, always: bool = False) -> None:
    """Raise `LeaseLost` if this process has lost a lock that it believes it holds on this storage."""
    for lease in tuple(_held.get((os.getpid(), connection.root), ())):
        lease.confirm(always)


def _record(found: Tagged) -> dict[str, Any]:
    try:
        return dict(json.loads(found.data))
    except (ValueError, TypeError):
        return {}


def _is_free(found: Tagged) -> bool:
    record = _record(found)
    if not record.get("held"):
        return True
    if record["host"] == _this_host() and _is_dead(record["pid"]):
        return True
    # The server's times are whole seconds.
    age = time.time() - record["renewed"] if found.age is None else found.age - 1
    return bool(age >= record["seconds"])


def _is_dead(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def _this_host() -> str:
    """Equal only where process numbers mean the same: containers can share a name and not their processes."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()
