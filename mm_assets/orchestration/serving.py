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
from mm_assets.home import RECIPES_VARIABLE, SHOWN_VARIABLE, as_variable, dagster_home, recipe_files, remember_recipe
from mm_assets.orchestration.factory import build_definitions
from mm_assets.orchestration.finishing import offer_first_shard
from mm_assets.orchestration.instance import open_instance
from mm_assets.planning.refusals import require_links


def serve(recipes: Sequence[Path], host: str, port: int) -> NoReturn:
    """Become `dagster dev`, once the recipes are known to load."""
    if recipes:
        os.environ[RECIPES_VARIABLE] = as_variable(recipes)
    found = recipe_files()
    if not found:
        raise UsageError("There is no recipe here. Name one, or make one with `mm-assets demo` or `mm-assets init`.")
    build_definitions(found.values())
    for recipe in found.values():
        require_links(recipe)
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise UsageError(f"Cannot listen on {host}:{port} ({error.strerror}). Choose another with --port.") from None
    with open_instance() as instance:
        for recipe in found.values():
            offer_first_shard(instance, recipe)
    for path in recipes:
        remember_recipe(path)

    shown = "".join(f"\n  {recipe.name}: {path}" for path, recipe in found.items())
    print(f"Dagster is starting at http://{host}:{port} with these recipes:{shown}", file=sys.stderr, flush=True)
    os.environ[SHOWN_VARIABLE] = as_variable(found)
    environment = os.environ | {"DAGSTER_HOME": str(dagster_home()), "DAGSTER_DISABLE_TELEMETRY": "1"}
    # A script's background job inherits an ignored SIGINT, and Dagster then ignores SIGTERM as well.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # The notice recommends `dg`, which is not installed; and at `info`, each sensor's every tick is two lines.
    python = [sys.executable, "-W", "ignore:Function `dev_command` is superseded"]
    arguments = ["-m", "mm_assets.definitions", "--host", host, "--port", str(port), "--log-level", "warning"]
    os.execve(sys.executable, [*python, "-m", "dagster", "dev", *arguments], environment)
