"""Kills builds with SIGKILL at random moments, and checks that nothing shows it.

After each kill `current` must verify, and no process may be left. A killed build's successor is the next victim; when
one gets to its end, its tars must equal those of an output whose builds were never disturbed. Then the source changes.

Each victim runs the `mm-assets build` command, in a fork of a process that has imported its libraries, so that the
kills fall on the work and not on the imports.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import random
import shutil
import sys
import time
from collections import Counter
from pathlib import Path

from benchmarks.timing import WORK
from mm_assets.shards.verify import verify
from tests.driving import drive
from tests.projects import TASKS, Project, tars_of
from tests.stages.processes import kill_alone

# Seconds after which a build that is left alone counts as stuck, on a lock or a pool slot for example.
PATIENCE = 120
LIBRARIES = ["mm_assets.cli.commands", "mm_assets.orchestration.building", "tests.projects", "webdataset"]


def build(folder: Path) -> None:
    from mm_assets.cli.commands import app

    os.environ["DAGSTER_HOME"] = str(folder / "home")
    with (folder / "log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    app(["build", str(folder / "recipe.yaml")])


def attempt(project: Project, kill_after: float | None) -> float | None:
    """The seconds that a build took, or None if it was killed."""
    process = multiprocessing.get_context("forkserver").Process(target=build, args=(project.folder,))
    process.start()
    start = time.perf_counter()
    process.join(PATIENCE if kill_after is None else kill_after)
    if process.exitcode is None:
        if orphans := kill_alone(process.pid):
            sys.exit(f"These outlived a killed build: {orphans}")
        process.join()
    if process.exitcode == 0:
        return time.perf_counter() - start
    if process.exitcode != -9 or kill_after is None:
        sys.exit(
            f"The build of {project.folder} ended with {process.exitcode}:\n{(project.folder / 'log').read_text()}"
        )
    return None


def change(project: Project, draw: random.Random) -> str:
    """Returns the kind of build that is due."""
    if draw.random() < 0.35:
        for name in ("out", "undisturbed", *(["home"] if draw.random() < 0.5 else [])):
            shutil.rmtree(project.folder / name)
        return "first build"
    project.set_text(draw.randrange(len(project.rows)), f"a bird {draw.randrange(10**6)}")
    project.replace_file(draw.randrange(len(project.rows)))
    project.rename_file(draw.randrange(len(project.rows)))
    project.remove_row(draw.randrange(len(project.rows)))
    project.add_rows(1, at=0)
    project.set(samples_per_shard=draw.choice([6, 8]))
    return "rebuild"


def progress(project: Project, since: float) -> str:
    """The last thing that a killed build had written."""
    marks = {"plan": "work/plan/plan.json", "stages": "work/*/*/receipt.json", "published": "current"}
    reached = [name for name, mark in marks.items() if any(f.lstat().st_mtime > since for f in project.out.glob(mark))]
    return reached[-1] if reached else "nothing"


def check_current(project: Project) -> None:
    if (project.out / "current").is_symlink() and (problems := verify(project.out / "current").problems):
        sys.exit(f"{project.out}/current does not verify: {problems}")


def check_finished(project: Project) -> None:
    check_current(project)
    expected = drive(project.recipe.model_copy(update={"output": "undisturbed"}))
    if tars_of(project.out / "current") != tars_of(expected.path):
        sys.exit(f"The tars of {project.out}/current differ from those of {expected.path}.")
    if os.readlink(project.out / "current") != f"versions/{expected.version}":
        sys.exit(f"{project.out}/current is not version {expected.version}.")


def kill_builds(project: Project, kills: int, draw: random.Random, counts: Counter[str]) -> None:
    seconds = attempt(project, None)
    check_finished(project)
    while kills:
        kind, since = change(project, draw), time.time()
        # Three victims at most, since one that finds little left to do tests little.
        for victim in range(4):
            # Killed builds leave their successors less to do, so the moments are drawn from a little less than one.
            taken = attempt(project, draw.uniform(0, 0.9 * seconds) if kills and victim < 3 else None)
            if taken is not None:
                seconds = taken if victim == 0 else seconds
                break
            kills -= 1
            counts.update(["kills", f"in a {kind}", f"last written: {progress(project, since)}"])
            since = time.time()
            check_current(project)
        check_finished(project)
        counts["finished builds, equal byte for byte"] += 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    multiprocessing.set_forkserver_preload(LIBRARIES + ["mm_assets.encoders.text"] * ("diffusion" in options.tasks))
    folder, draw, counts = WORK / "kills", random.Random(options.seed), Counter[str]()
    shutil.rmtree(folder, ignore_errors=True)
    start = time.perf_counter()
    for number, task in enumerate(options.tasks):
        retention = {"versions": 2, "days": 0}
        project = Project(folder / task, task, options.rows, samples_per_shard=8, validation=0.2, retention=retention)
        kill_builds(project, len(range(number, options.kills, len(options.tasks))), draw, counts)
        print(f"{task}: done after {time.perf_counter() - start:.0f} s", file=sys.stderr)
    for what, count in sorted(counts.items()):
        print(f"{count:4}  {what}")
    print("`current` verified after every kill, and no process was left.")


if __name__ == "__main__":
    main()
