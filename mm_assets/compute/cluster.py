"""Connecting to a Ray cluster that exists. Left to itself, Ray starts one wherever it finds none."""

from __future__ import annotations

import logging
import os
import signal
import socket
import threading
from typing import Any
from urllib.parse import urlsplit

from mm_assets.errors import BuildError, RecipeError, UsageError

_HOW = "Start one with `ray start --head`, and give its HOST:PORT in compute.address or RAY_ADDRESS."
_connecting = threading.Lock()


def connect(address: str) -> Any:
    """The `ray` module, connected. A process that is connected already stays with its cluster."""
    # Read as Ray is imported. Without it, any call after a disconnection starts a cluster.
    os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")
    try:
        import ray
    except ImportError:
        raise UsageError("`compute.kind: ray` needs Ray. Run: pip install ray") from None
    with _connecting:
        if not ray.is_initialized():
            _init(ray, (os.environ.get("RAY_ADDRESS") or address) if address == "auto" else address)
    return ray


def _init(ray: Any, address: str) -> None:
    if address != "auto":
        _require_listener(address)
    on_term = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ImportError) as error:
        raise BuildError(f"Cannot join a Ray cluster at {address}: {str(error).rstrip('.')}. {_HOW}") from None
    finally:
        # Ray takes this signal over, and Dagster and the command line stop in good order by it.
        if on_term is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_term)


def _require_listener(address: str) -> None:
    """Ray takes `local` as an order to start a cluster, and tries a closed port for many minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise RecipeError(f"{address!r} is not the address of a Ray cluster, and a build starts none. {_HOW}")
    try:
        socket.create_connection((host, port), timeout=10).close()
    except OSError as error:
        raise BuildError(f"No Ray cluster answers at {host}:{port} ({error.strerror or error}). {_HOW}") from None
