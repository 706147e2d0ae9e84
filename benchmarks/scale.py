"""How time and memory grow with the number of rows, and what Dagster adds.

    unchanged  a rebuild of 10,000 unchanged rows, beside `import dagster`
    memory     peak memory of a first build of 100,000 rows, beside 10,000
    dagster    a build of 100 shards of 1,000 rows, beside the driver alone
    million    the dry run and the rebuild after one edited caption at a million rows, beside a tenth of that
    ui         the UI's pages for those two

The pictures are tiny, which leaves the bookkeeping as much of the work as it can be. Those of `dagster` are 500×375,
in the `clip` task: the lightest real build, since it has no model.
"""

from __future__ import annotations

import argparse
import functools
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.browsing import page_seconds
from benchmarks.commands import Run, first_build, mm_assets
from benchmarks.inputs import caption, distinct_files, photographs, write_project
from benchmarks.timing import WORK, alternate

_TINY, _SMALL = (32, 32), (500, 375)


def _linked_files(count: int, size: tuple[int, int]) -> Iterator[Path]:
    """Hard links to a few pictures, which are encoded once a shard."""
    sources = photographs(50, size)
    for number in range(count):
        path = WORK / f"linked-{size[0]}" / str(number // 1000) / f"{number}.jpg"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            os.link(sources[number % len(sources)], path)
        yield path


def _project(name: str, rows: int, size: tuple[int, int], distinct: bool, **settings: object) -> Path:
    files = (distinct_files if distinct else _linked_files)(rows, size)
    table = ((path, caption(number, (5, 30))) for number, path in enumerate(files))
    return write_project(WORK / "scale" / f"{name}-{rows}", table, **settings)


def _spread(values: list[float], digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def unchanged(rows: int, repeats: int) -> None:
    table = ((path, caption(number % 50, (5, 30))) for number, path in enumerate(distinct_files(rows // 100, _TINY)))
    recipe = write_project(WORK / "scale" / "unchanged", table, media={"short_side": 32})
    mm_assets("build", recipe)

    def rebuild() -> float:
        run = mm_assets("build", recipe)
        assert run.result["shards_written"] == 0 and not run.imported_torch, run
        return run.seconds

    seconds = alternate(
        {"ours": rebuild, "import": lambda: subprocess.run([sys.executable, "-c", "import dagster"], check=True)},
        repeats,
    )
    shares = [ours / (3 * imported + 1) for ours, imported in zip(*seconds.values(), strict=True)]
    print(
        f"{rows // 100:,} unchanged rows: {_spread(seconds['ours'])} s with no torch; import dagster "
        f"{_spread(seconds['import'])} s; {_spread(shares)} of three imports and a second"
    )


def memory(rows: int, repeats: int) -> None:
    peaks = [first_build(_project("memory", n, _TINY, True, task="clip")).peak_bytes for n in (rows // 100, rows // 10)]
    print(
        f"Peak memory at {rows // 10:,} rows: {peaks[1] / 1e6:.0f} MB, "
        f"×{peaks[1] / peaks[0]:.2f} that at {rows // 100:,}"
    )


def dagster(rows: int, repeats: int) -> None:
    recipe = _project("dagster", rows // 10, _SMALL, True, task="clip", media={"short_side": 256})
    versions = set()

    def build(through_dagster: bool) -> float:
        run = first_build(recipe, through_dagster)
        versions.add((Path(run.result["path"]) / "manifest.json").read_text())
        return run.seconds

    seconds = alternate({"ours": lambda: build(True), "direct": lambda: build(False)}, repeats)
    assert len(versions) == 1, "The two sides built different datasets."
    shares = [100 * (1 - direct / ours) for ours, direct in zip(*seconds.values(), strict=True)]
    print(
        f"Dagster's share of a build of {rows // 10_000:,} shards: {_spread(shares, 1)} %; "
        f"{_spread(seconds['ours'], 1)} s with it, {_spread(seconds['direct'], 1)} s without"
    )
    shutil.rmtree(recipe.parent)


@functools.cache
def _million_and_a_tenth(rows: int) -> dict[int, Path]:
    # A new hard link changes its file's ctime, so the larger project's are all made first.
    recipes = {count: _project("million", count, _TINY, False, task="clip") for count in (rows, rows // 10)}
    for recipe in recipes.values():
        mm_assets("build", recipe)
    return recipes


def million(rows: int, repeats: int) -> None:
    recipes = _million_and_a_tenth(rows)
    runs: dict[tuple[str, int], list[Run]] = {}
    for _ in range(repeats):
        for count, recipe in recipes.items():
            table = recipe.with_name("rows.csv")
            header, first, rest = table.read_bytes().split(b"\r\n", 2)
            edited = first.partition(b",")[0] + f",edited at {time.time()}".encode()
            table.write_bytes(b"\r\n".join([header, edited, rest]))
            for command in ("plan", "build"):
                runs.setdefault((command, count), []).append(mm_assets(command, recipe))
            assert runs["build", count][-1].result["shards_written"] == 1
    for command in ("plan", "build"):
        pairs = list(zip(runs[command, rows], runs[command, rows // 10], strict=True))
        print(
            f"{command} after one edit, {rows:,} rows: {_spread([large.seconds for large, _ in pairs], 1)} s and "
            f"{pairs[0][0].peak_bytes / 1e6:.0f} MB; of a tenth, "
            f"time ×{_spread([a.seconds / b.seconds for a, b in pairs])} "
            f"and memory ×{_spread([a.peak_bytes / b.peak_bytes for a, b in pairs])}"
        )


def ui(rows: int, repeats: int) -> None:
    large, small = (page_seconds(path, count // 1000, repeats) for count, path in _million_and_a_tenth(rows).items())
    for name in large:
        print(f"UI, {name}: {_spread(large[name], 1)} s; with a tenth of the shards, {_spread(small[name], 1)} s")


def main() -> None:
    parts = {part.__name__: part for part in (unchanged, memory, dagster, million, ui)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the largest; the others scale with it")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for name in options.only:
        parts[name](options.rows, options.repeats)


if __name__ == "__main__":
    main()
