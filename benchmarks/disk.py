"""The room that an output of one version takes, beside its tars and beside what `plan` expected. The media is local."""

from __future__ import annotations

import argparse
import shutil
from pathlib import Path

from benchmarks.commands import first_build, mm_assets
from benchmarks.inputs import caption, clips, photographs, write_project
from benchmarks.timing import WORK

_MOST_RATIO = 1.15


def measure(label: str, media: list[Path], task: str, side: int) -> float:
    folder = WORK / "disk"
    shutil.rmtree(folder, ignore_errors=True)
    table = [(path, caption(number, (5, 30))) for number, path in enumerate(media)]
    recipe = write_project(folder, table, task=task, media={"short_side": side})
    expected = mm_assets("plan", recipe).result["estimated_bytes"]
    first_build(recipe)
    # Blocks, as `du` counts them: a hard link takes none.
    used = sum({(stat := path.lstat()).st_ino: stat.st_blocks * 512 for path in (folder / "out").rglob("*")}.values())
    tars = sum(path.stat().st_size for path in folder.glob("out/versions/1/**/*.tar"))
    print(
        f"{len(media):,} {label}, {task} at {side}: {tars / 1e6:.1f} MB of tars, the output ×{used / tars:.3f}; "
        f"`plan` expected ×{expected / used:.2f} of the output",
        flush=True,
    )
    return used / tars


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photographs", type=int, default=2000)
    parser.add_argument("--clips", type=int, default=200)
    options = parser.parse_args()
    pictures = photographs(options.photographs, (1024, 768))
    ratios = [
        measure("photographs", pictures, "diffusion", 512),
        measure("clips", clips(options.clips), "diffusion", 256),
        measure("photographs", pictures, "clip", 256),
    ]
    if max(ratios) > _MOST_RATIO:
        raise SystemExit(f"An output took more than {_MOST_RATIO} times its tars.")


if __name__ == "__main__":
    main()
