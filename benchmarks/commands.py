"""`mm-assets` in a process of its own, as a user runs it: timed from start to exit, with its peak memory."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_WATCHED = """
import atexit, json, re, sys, time

def last_words():
    peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read()).group(1)) * 1024
    print(json.dumps({"peak": peak, "torch": "torch" in sys.modules, "cpu": time.process_time()}))

atexit.register(last_words)
"""
_COMMAND = "from mm_assets.cli import main; main()"
_DIRECT = """
from tests.driving import drive
print(json.dumps(drive(sys.argv[1]).to_json()))
"""


@dataclass(frozen=True)
class Run:
    result: dict[str, Any]
    seconds: float
    peak_bytes: int
    """Of the main process. The decoders' does not depend on the number of rows."""
    imported_torch: bool
    cpu_seconds: float
    """Of the main process."""


def _run(code: str, folder: Path, *arguments: str) -> Run:
    environment = os.environ | {"DAGSTER_HOME": str(folder / ".dagster")}
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", _WATCHED + code, *arguments], env=environment, capture_output=True, text=True
    )
    seconds = time.perf_counter() - start
    if done.returncode:
        raise SystemExit(f"{' '.join(arguments)} failed:\n{done.stderr}")
    result, watched = map(json.loads, done.stdout.splitlines())
    return Run(result, seconds, watched["peak"], watched["torch"], watched["cpu"])


def mm_assets(command: str, recipe: Path) -> Run:
    return _run(_COMMAND, recipe.parent, command, str(recipe), "--json")


def first_build(recipe: Path, dagster: bool = True) -> Run:
    """With no output and no Dagster instance yet."""
    for folder in ("out", ".dagster"):
        shutil.rmtree(recipe.parent / folder, ignore_errors=True)
    os.sync()
    return mm_assets("build", recipe) if dagster else _run(_DIRECT, recipe.parent, str(recipe))
