"""Cheaper events in Dagster's SQLite files, through its private names.

For each statement Dagster makes a new engine, which compiles the SQL again, and a new connection, which syncs and
folds the whole log into the database as it closes. That is most of the cost of an event, and a shard has a dozen.
"""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

import dagster as dg
from dagster._core.storage.event_log.sqlite.sqlite_event_log import (
    INDEX_SHARD_NAME,
    SqliteEventLogStorage,
)
from dagster._core.storage.sqlite import SQLITE_BUSY_TIMEOUT_SECONDS
from sqlalchemy.engine import Connection, create_engine
from sqlalchemy.pool import NullPool

# The index, the run under way, and the file of the events that have no run.
_OPEN_FILES = 3


@contextmanager
def kept_open(instance: dg.DagsterInstance) -> Iterator[None]:
    """For an instance that nothing else in this process uses. Any other database than SQLite is left as it is.

    Each use still has a connection of its own, so transactions are as Dagster has them. A power cut may lose the last
    events, which the next build records again from the receipts.
    """
    events = instance.event_log_storage
    if type(events) is not SqliteEventLogStorage:
        yield
        return
    first_connect = events._connect
    files: dict[str, _OpenFile] = {}

    @contextmanager
    def connection_to(name: str) -> Iterator[Connection]:
        path = events.path_for_shard(name)
        if name not in events._initialized_dbs:
            with first_connect(name):
                pass
        with events._db_lock:
            files[name] = files.pop(name) if name in files else _OpenFile(path)
            if len(files) > _OPEN_FILES:
                files.pop(next(iter(files))).idle.close()
            with files[name].engine.begin() as connection:
                yield connection
        # The UI follows a run by watching this file, which a write to the log does not change.
        if name != INDEX_SHARD_NAME:
            os.utime(path)

    events._connect = connection_to  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        del events._connect
        for file in files.values():
            file.idle.close()


class _OpenFile:
    def __init__(self, path: str) -> None:
        def connect() -> sqlite3.Connection:
            connection = sqlite3.connect(path, SQLITE_BUSY_TIMEOUT_SECONDS, check_same_thread=False)
            connection.execute("PRAGMA synchronous=NORMAL")
            return connection

        self.engine = create_engine("sqlite://", creator=connect, poolclass=NullPool)
        # Only the last connection to close folds the log, so this one spares all the others.
        self.idle = connect()
        self.idle.execute("PRAGMA schema_version").close()
