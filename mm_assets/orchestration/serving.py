"""Dagster's UI and daemon on the command line's instance."""

from __future__ import annotations

import os
import signal
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from mm_assets.errors import UsageError
from mm_assets.home import RECIPES_VARIABLE, dagster_home, find_recipes
from mm_assets.orchestration.factory import build_definitions
from mm_assets.orchestration.instance import prepare_home


def serve(recipes: Sequence[Path], host: str, port: int) -> NoReturn:
    """Become `dagster dev`, once the recipes are known to load."""
    if recipes:
        os.environ[RECIPES_VARIABLE] = os.pathsep.join(str(path.absolute()) for path in recipes)
    found = find_recipes()
    if not found:
        raise UsageError("There is no recipe here. Name one, or make one with `mm-assets demo` or `mm-assets init`.")
    build_definitions(found)
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise UsageError(f"Cannot listen on {host}:{port} ({error.strerror}). Choose another with --port.") from None
    prepare_home()

    print(
        f"Dagster is starting at http://{host}:{port} with {', '.join(r.name for r in found)}.",
        file=sys.stderr,
        flush=True,
    )
    environment = os.environ | {"DAGSTER_HOME": str(dagster_home()), "DAGSTER_DISABLE_TELEMETRY": "1"}
    # A script's background job inherits an ignored SIGINT, and Dagster then ignores SIGTERM as well.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    arguments = ["-m", "dagster", "dev", "-m", "mm_assets.definitions", "--host", host, "--port", str(port)]
    os.execve(sys.executable, [sys.executable, *arguments], environment)
