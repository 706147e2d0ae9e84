"""Two single-thread workers against one, on the same build. Run it on a machine with at least two idle cores.

One worker is held to one core with its decoder, and two to two, so that neither borrows a core from the other side.
Two builds of half the rows each, at once and sharing nothing, show what the machine itself allows.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.inputs import caption, photographs, write_project
from benchmarks.timing import WORK, alternate, print_ratio


def _timed(*builds: tuple[Path, set[int]]) -> float:
    """Seconds until all have ended: each a first build, on its cores."""
    for recipe, _ in builds:
        for folder in ("out", ".dagster"):
            shutil.rmtree(recipe.parent / folder, ignore_errors=True)
    os.sync()
    start = time.perf_counter()
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "mm_assets", "build", recipe, "--json"],
            env=os.environ | {"DAGSTER_HOME": str(recipe.parent / ".dagster"), "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            preexec_fn=lambda cores=cores: os.sched_setaffinity(0, cores),
        )
        for recipe, cores in builds
    ]
    for process in processes:
        output = process.communicate()[0]
        if process.returncode:
            raise SystemExit(f"A build failed: {output.decode()}")
    return time.perf_counter() - start


def _tars(recipe: Path) -> dict[str, str]:
    return {tar.name: hashlib.sha256(tar.read_bytes()).hexdigest() for tar in recipe.parent.glob("out/current/*.tar")}


def _encoding_seconds(recipe: Path) -> float:
    """What the busiest worker spent in the encoding stages, without loading its models."""
    spent: dict[str, float] = {}
    for stage in ("text_embeddings", "video_latents"):
        for file in recipe.parent.glob(f"out/work/{stage}/*/receipt.json"):
            receipt = json.loads(file.read_text())
            seconds = receipt["seconds"] - receipt["timings"].get("load", 0.0)
            spent[receipt["worker"]] = spent.get(receipt["worker"], 0.0) + seconds
    return max(spent.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=640)
    parser.add_argument("--shards", type=int, default=16)
    parser.add_argument("--words", type=int, nargs=2, default=(60, 180), help="of a caption: least and most")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if len(cores := sorted(os.sched_getaffinity(0))[:2]) < 2:
        raise SystemExit("This benchmark needs two cores.")

    files = photographs(arguments.rows, (1024, 768))
    rows = [(file, caption(number, tuple(arguments.words))) for number, file in enumerate(files)]

    def project(name: str, its_rows: list[tuple[Path, str]], devices: int) -> Path:
        compute = {"devices": ["cpu"] * devices, "cpus_per_worker": 1}
        size = max(arguments.rows // arguments.shards, 1)
        return write_project(WORK / "workers" / name, its_rows, samples_per_shard=size, compute=compute)

    one, two = project("one", rows, 1), project("two", rows, 2)
    halves = [(project(f"half-{n}", rows[n::2], 1), {core}) for n, core in enumerate(cores)]
    encoding: dict[str, list[float]] = {"one worker": [], "two workers": []}

    def side(name: str, recipe: Path, its_cores: list[int]) -> float:
        seconds = _timed((recipe, set(its_cores)))
        encoding[name].append(_encoding_seconds(recipe))
        return seconds

    seconds = alternate(
        {
            "one worker": lambda: side("one worker", one, cores[:1]),
            "two workers": lambda: side("two workers", two, cores),
            "two halves": lambda: _timed(*halves),
        },
        arguments.repeats,
    )
    if not _tars(one) or _tars(one) != _tars(two):
        raise SystemExit("One worker and two gave different tars.")
    print(f"{arguments.rows:,} rows; the {len(_tars(one))} tars are identical.")
    print_ratio("whole build, with start-up", seconds, "two workers", "one worker")
    print_ratio("encoding stages, without loading", encoding, "two workers", "one worker")
    print_ratio("the machine's limit: two separate builds of half the rows", seconds, "two halves", "one worker")
    for name, spent in encoding.items():
        rest = statistics.median(whole - part for whole, part in zip(seconds[name], spent, strict=True))
        print(f"{name}: {rest:.1f} s outside encoding (start-up, loading the models, planning, publishing)")


if __name__ == "__main__":
    main()
