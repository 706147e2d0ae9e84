"""Kills builds and `forget` with SIGKILL at random moments, and checks that nothing shows it.

After each kill every version must verify, and no process may be left. A killed command's successor is the next victim;
when a build gets to its end, all its versions' tars must equal those of an output that was never disturbed. Then the
source changes.

Each victim runs the command, in a fork of a process that has imported its libraries, so that the kills fall on the work
and not on the imports. Cleaning up and `forget` are short, so those are killed before a random one of their changes to
a folder.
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
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import WORK
from mm_assets.publishing.forgetting import forget
from mm_assets.recipe import Recipe
from mm_assets.shards.dataset import Dataset
from mm_assets.shards.verify import verify
from mm_assets.stages.graph import pipeline
from tests.driving import drive
from tests.projects import TASKS, Project, tars_of
from tests.stages.processes import kill_alone, killed_at_change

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


def check_versions(project: Project) -> None:
    """A version that is being removed loses its manifest first, and is then none."""
    current = [project.out / "current"] if (project.out / "current").is_symlink() else []
    for version in (*current, *(file.parent for file in project.out.glob("versions/*/manifest.json"))):
        if problems := verify(version).problems:
            sys.exit(f"{version} does not verify: {problems}")


def undisturbed(project: Project) -> Recipe:
    return project.recipe.model_copy(update={"output": "undisturbed"})


def check_finished(project: Project) -> None:
    check_versions(project)
    expected = drive(undisturbed(project))
    ours, theirs = (
        {version.name: tars_of(version) for version in project.folder.glob(f"{output}/versions/*")}
        for output in ("out", "undisturbed")
    )
    if ours != theirs:
        sys.exit(f"The versions of {project.out} differ from the undisturbed ones.")
    if os.readlink(project.out / "current") != f"versions/{expected.version}":
        sys.exit(f"{project.out}/current is not version {expected.version}.")


def kill_in_time(project: Project, draw: random.Random, seconds: float) -> Iterator[str]:
    kind = change(project, draw)
    # Three victims at most, since one that finds little left to do tests little.
    for _ in range(3):
        since = time.time()
        if attempt(project, draw.uniform(0, 0.9 * seconds)) is not None:
            return
        yield f"a {kind}, last written: {progress(project, since)}"


def kill_cleaning(project: Project, draw: random.Random, seconds: float) -> Iterator[str]:
    project.replace_file(draw.randrange(len(project.rows)))
    project.set(media={"short_side": 48 - project.settings["media"]["short_side"]})
    published = f"versions/{Dataset(project.out).manifest.version + 1}"
    if killed_at_change(draw.randrange(80), project.folder, "build", project.path, after=published):
        yield "cleaning up"


def kill_forgetting(project: Project, draw: random.Random, seconds: float) -> Iterator[str]:
    key = draw.choice(Dataset(project.out).index(["key"])["key"].to_pylist())
    for _ in range(2):
        if killed_at_change(draw.randrange(1, 150), project.folder, "forget", project.path, key):
            yield "forget"
    forget(pipeline(undisturbed(project)), [key])


def kill_commands(project: Project, kills: int, draw: random.Random, counts: Counter[str]) -> None:
    attempt(project, None)
    check_finished(project)
    project.set_text(0, "a bird")
    project.set(samples_per_shard=6)
    seconds = attempt(project, None)
    check_finished(project)
    while kills > 0:
        for victim in draw.choice([kill_in_time, kill_cleaning, kill_forgetting])(project, draw, seconds):
            kills -= 1
            counts.update(["kills", f"in {victim}"])
            check_versions(project)
        attempt(project, None)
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
    os.environ["DAGSTER_HOME"] = str(folder / "home")
    start = time.perf_counter()
    for number, task in enumerate(options.tasks):
        retention = {"versions": 2, "days": 0}
        project = Project(folder / task, task, options.rows, samples_per_shard=8, validation=0.2, retention=retention)
        kill_commands(project, len(range(number, options.kills, len(options.tasks))), draw, counts)
        print(f"{task}: done after {time.perf_counter() - start:.0f} s", file=sys.stderr)
    for what, count in sorted(counts.items()):
        print(f"{count:4}  {what}")
    print("Every version verified after every kill, and no process was left.")


if __name__ == "__main__":
    main()
