"""What every benchmark shares: sides that take turns, ratios with their spread, and the peers' environments."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

WORK = Path(os.environ.get("MM_ASSETS_BENCHMARK_FOLDER") or Path(__file__).parent / ".work")


def alternate(sides: Mapping[str, Callable[[], object]], repeats: int = 3) -> dict[str, list[float]]:
    """Seconds of each side, run in turn so that a noisy minute hits all alike.

    A side that returns a float has timed itself, to leave its preparation out.
    """
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(repeats):
        for name, side in sides.items():
            start = time.perf_counter()
            result = side()
            seconds[name].append(result if isinstance(result, float) else time.perf_counter() - start)
    return seconds


def print_ratio(label: str, seconds: Mapping[str, Sequence[float]], ours: str = "ours", peer: str = "peer") -> float:
    """Print and return how many times as fast `ours` is: the median over the rounds, with their range."""
    ratios = [theirs / mine for mine, theirs in zip(seconds[ours], seconds[peer], strict=True)]
    ratio = statistics.median(ratios)
    times = ", ".join(f"{name} {statistics.median(seconds[name]):.2f} s" for name in (ours, peer))
    print(
        f"{label}: ×{ratio:.2f} (×{min(ratios):.2f} to ×{max(ratios):.2f} in {len(ratios)} rounds; {times})", flush=True
    )
    return ratio


def peer_python(name: str, requirements: Sequence[str]) -> Path:
    """The interpreter of an environment that holds only a peer, made on first use."""
    folder = WORK / "peers" / name
    python, stamp = folder / "bin" / "python", folder / "requirements.txt"
    wanted = "\n".join(requirements)
    if not stamp.exists() or stamp.read_text() != wanted:
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        stamp.write_text(wanted)
    return python


def peer_packages(name: str, requirements: Sequence[str]) -> Path:
    """A folder for `PYTHONPATH` with a peer that uses this environment's libraries, made on first use."""
    folder = WORK / "peers" / name
    stamp, wanted = folder / "requirements.txt", "\n".join(requirements)
    if not stamp.exists() or stamp.read_text() != wanted:
        options = ["--quiet", "--upgrade", "--no-deps", "--target", folder]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *requirements], check=True)
        stamp.write_text(wanted)
    return folder
