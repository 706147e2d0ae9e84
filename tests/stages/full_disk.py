"""Builds on a small file system that fills up. Run by a test, in a mount namespace of its own."""

import io
import shutil
import subprocess
import sys
from contextlib import redirect_stderr
from pathlib import Path
from unittest import mock

import typer

from mm_assets.cli.output import command
from mm_assets.shards.verify import verify
from mm_assets.storage.local import LocalStorage
from tests.projects import Project
from tests.stages.steps import assert_sound


def refusal(project):
    """What the command line would say, or None if the build is done."""
    with redirect_stderr(io.StringIO()) as errors:
        try:
            with command():
                project.build()
        except typer.Exit as end:
            return end.exit_code, errors.getvalue()
    return None


def main(folder):
    project = Project(folder / "p", "clip", output="../disk/out")
    disk, filler = folder / "disk", folder / "disk" / "filler"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], check=True)
    project.build()
    project.set(media={"short_side": 48})
    filler.write_bytes(bytes(shutil.disk_usage(disk).free - 16384))
    status, message = refusal(project)
    assert status == 1 and "Not enough disk space" in message, message

    # As if someone else filled the disk once the build had begun: with ever more room, it fails ever later.
    filler.write_bytes(bytes(filler.stat().st_size + shutil.disk_usage(disk).free))
    failures = 0
    with mock.patch.object(LocalStorage, "free_bytes", return_value=10**9):
        while failure := refusal(project):
            assert failure[0] == 1 and "The disk is full" in failure[1], failure
            found = verify(project.out)
            assert (found.problems, found.rejected) == ([], 0)
            failures += 1
            with filler.open("r+b") as stream:
                stream.truncate(filler.stat().st_size - 16384)
    assert 3 <= failures <= 20, "what a failed build left behind must not eat the room that is made for the next"
    assert_sound(project, project.build())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
