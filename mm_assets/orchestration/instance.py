"""The Dagster instance of the command line."""

from __future__ import annotations

import shutil
from importlib import resources
from pathlib import Path

import dagster as dg
import filelock

from mm_assets.home import dagster_home
from mm_assets.orchestration.internals import instance_at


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
            return home
        unfinished.touch()
        settings.write_text((resources.files(__package__) / "dagster.yaml").read_text())
        instance_at(home).dispose()
        unfinished.unlink()
    return home


def open_instance() -> dg.DagsterInstance:
    return instance_at(prepare_home())
