"""The command line, in this process (quick) or in one of its own."""

import io
import json
import signal
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest import mock

from PIL import Image

from mm_assets.cli import main


@dataclass
class Ended:
    status: int
    stdout: str
    stderr: str

    def json(self):
        """All of standard output, which has to be one object."""
        data = json.loads(self.stdout)
        assert isinstance(data, dict)
        return data


def run(folder, *arguments):
    """An error that the command does not explain is raised, and so fails the test."""
    stdout, stderr, status = io.StringIO(), io.StringIO(), 0
    handler = signal.getsignal(signal.SIGTERM)
    argv = mock.patch.object(sys, "argv", ["mm-assets", *map(str, arguments)])
    with chdir(folder), argv, mock.patch.object(sys, "excepthook"), redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            main()
        except SystemExit as end:
            status = end.code or 0
        finally:
            signal.signal(signal.SIGTERM, handler)
    return Ended(status, stdout.getvalue(), stderr.getvalue())


def run_process(folder, *arguments, python=()):
    command = [sys.executable, *python, "-m", "mm_assets", *arguments]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200)
    return Ended(ended.returncode, ended.stdout, ended.stderr)


def write_pictures(folder, count=4):
    """`rows.csv` and the pictures that it names."""
    for number in range(count):
        Image.new("RGB", (64, 48), (number * 9 % 256, 80, 160)).save(folder / f"{number}.jpg")
    (folder / "rows.csv").write_text("media,caption\n" + "".join(f"{n}.jpg,picture {n}\n" for n in range(count)))
