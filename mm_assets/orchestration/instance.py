"""The Dagster instance of the command line."""

from __future__ import annotations

import os
import shutil
import sqlite3
from contextlib import closing
from importlib import resources
from pathlib import Path

import dagster as dg
import filelock

from mm_assets.errors import BuildError
from mm_assets.home import dagster_home

# Capturing a step's output costs two processes a step, and would swallow the progress bar.
_NO_CAPTURE = {"module": "dagster._core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"}


def prepare_home() -> Path:
    """Make the instance, with our settings, unless the folder holds one."""
    home = dagster_home()
    home.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(home / ".mm-assets.lock"):
        settings, unfinished = home / "dagster.yaml", home / ".unfinished"
        # A process that is killed while it makes the databases leaves tables that the next one cannot open.
        if unfinished.exists():
            for folder in ("history", "schedules"):
                shutil.rmtree(home / folder, ignore_errors=True)
        elif settings.exists() or (home / "history").exists():
            _require_sound_databases(home)
            return home
        unfinished.touch()
        settings.write_text((resources.files(__package__) / "dagster.yaml").read_text())
        instance_at(home).dispose()
        unfinished.unlink()
    return home


def _require_sound_databases(home: Path) -> None:
    """Each run has a database of its own, so only those that have changed since the last check are read."""
    checked, checking = home / ".checked", home / ".checking"
    since = checked.stat().st_mtime_ns if checked.exists() else 0
    checking.touch()
    for file in (*home.glob("history/**/*.db"), *home.glob("schedules/*.db")):
        if damage := _damage_in(file, since):
            # The shared databases refer to one another's rows, so they go together.
            is_shared = file.parent.name != "runs" or file.name == "index.db"
            lost = home / file.relative_to(home).parts[0] if is_shared else file
            raise BuildError(
                f"Dagster's database {file} is damaged ({damage}). Stop any `mm-assets ui`, delete {lost} and run "
                "the command again. Only Dagster's records are lost: no dataset, and no finished work."
            )
    os.replace(checking, checked)


def _damage_in(file: Path, since: int) -> str | None:
    try:
        if file.stat().st_ctime_ns < since:
            return None
        with closing(sqlite3.connect(f"{file.as_uri()}?mode=rw", uri=True)) as connection:
            (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
    except FileNotFoundError:
        return None
    except sqlite3.DatabaseError as error:
        # A database that is only busy, or has just been removed, is not damaged.
        return None if isinstance(error, sqlite3.OperationalError) else str(error)
    return None if verdict == "ok" else str(verdict).splitlines()[-1]


def instance_at(home: Path) -> dg.DagsterInstance:
    """Given a folder, `local_temp` opens the lasting instance that is in it."""
    return dg.DagsterInstance.local_temp(str(home), {"compute_logs": _NO_CAPTURE, "telemetry": {"enabled": False}})


def open_instance() -> dg.DagsterInstance:
    return instance_at(prepare_home())
