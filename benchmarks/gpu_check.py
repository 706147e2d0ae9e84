"""Checks the CUDA path on the first GPU in under 8 minutes, with no download, and writes one Markdown table.

Each step runs in a process of its own, under a time limit. A step that fails gets its row, and the next one starts.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
# The function in `gpu_steps`, the row's title, and the most seconds that the step may take.
STEPS = (
    ("card", "The card", 40),
    ("models", "Making the models and the media", 120),
    ("tests", "The tests marked `gpu`", 150),
    ("shortage", "A real shortage of memory", 90),
    ("wan_pictures", "Pictures through Wan", 120),
    ("cosmos_clips", "Clips through Cosmos", 120),
    ("wan_clips", "Clips through Wan and UMT5", 240),
)


def run_step(name: str, small: bool, seconds: float, folder: Path, log: Path) -> tuple[bool, str]:
    """Whether the step passed, and its last line of output."""
    command = [sys.executable, "-m", "benchmarks.gpu_steps", name, "small" if small else "real"]
    quiet = {"HF_HUB_OFFLINE": "1", "DAGSTER_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
    environment = os.environ | quiet | {"MM_ASSETS_BENCHMARK_FOLDER": str(folder)}
    with log.open("w") as stream:
        step = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=stream, stderr=stream, process_group=0)
        try:
            status = step.wait(seconds)
        except subprocess.TimeoutExpired:
            return False, f"Stopped after {seconds:.0f} s."
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(step.pid, signal.SIGKILL)
            step.wait()
    last = log.read_text(errors="replace").strip().rpartition("\n")[2]
    return status == 0, last if status >= 0 else f"Ended by {signal.strsignal(-status)}."


def main() -> None:
    names = [name for name, _, _ in STEPS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--small", action="store_true", help="tiny models and a few rows, on the CPU if there is no GPU"
    )
    parser.add_argument("--output", type=Path, default=Path("gpu-check"), help="a folder for table.md and the logs")
    parser.add_argument("--seconds", type=float, default=470, help="for all steps together")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the last four need `models`")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    deadline, table = time.monotonic() + options.seconds, options.output / "table.md"
    lines, all_passed = ["| check | result | seconds | what was found |", "| --- | --- | --- | --- |"], True
    print(*lines, sep="\n", flush=True)
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        for name, title, limit in (step for step in STEPS if step[0] in options.only):
            start, log = time.monotonic(), options.output / f"{name}.log"
            passed, found = False, "Not run: the time was up."
            if start < deadline:
                passed, found = run_step(name, options.small, min(limit, deadline - start), Path(folder), log)
            cells = title, "ok" if passed else "**failed**", f"{time.monotonic() - start:.0f}", found[:500]
            lines.append(f"| {' | '.join(cell.replace('|', '&#124;') for cell in cells)} |")
            all_passed &= passed
            print(lines[-1], flush=True)
            table.write_text("\n".join(lines) + "\n")
    print(f"The table is in {table}, and each step's log is beside it.", file=sys.stderr)
    sys.exit(not all_passed)


if __name__ == "__main__":
    main()
