"""Real `mm-assets build` processes, and ways to end them."""

import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


def fork(function, *arguments):
    """A process with this one's environment, forked from a server that has spent the seconds on its imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["preloaded", "torch", "s3fs", __name__])
    process = context.Process(target=_run_in, args=(dict(os.environ), function, arguments))
    process.start()
    return process


def _run_in(environment, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    function(*arguments)


class ForkedBuild:
    """`mm-assets build --json`, with the members of `Popen` that the tests use. It is killed on leaving."""

    def __init__(self, project, **variables):
        self._folder = tempfile.TemporaryDirectory()
        self._outputs = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        self._process = fork(_build, str(project.path), self._outputs, variables)
        self.pid, self.kill = self._process.pid, self._process.kill

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self.poll() is None:
            self.kill()
        self.wait()
        self._folder.cleanup()

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.returncode is not None, "the build has not ended"
        return self.returncode

    def communicate(self, timeout=None):
        self.wait(timeout)
        return [file.read_text() for file in self._outputs]


def _build(recipe, outputs, variables):
    from mm_assets.cli import main

    for descriptor, file in enumerate(outputs, 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.update(variables)
    sys.argv = ["mm-assets", "build", recipe, "--json"]
    main()


@contextmanager
def building(project):
    """A new Python in a process group of its own, as in a terminal."""
    command = [sys.executable, "-m", "mm_assets", "build", project.path, "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell ignores Ctrl-C for what it starts in the background, and the build would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        signal.signal(signal.SIGINT, before)
        try:
            yield process
        finally:
            process.kill()


def wait_for_file(process, folder, *patterns):
    """Until a file that matches appears, or is written again."""

    def seen():
        with suppress(FileNotFoundError):
            return {(file, file.lstat().st_mtime_ns) for pattern in patterns for file in folder.glob(pattern)}
        return set()

    before = seen()
    while not seen() - before:
        assert process.poll() is None, f"the build ended before it wrote {patterns}: {process.communicate()[1]}"
        time.sleep(0.01)


def killed_at_change(number, folder, *arguments, after=""):
    """Run a command that gets SIGKILL just before its so-manyth change to a folder. False if it made fewer."""
    process = fork(run_until, number, folder, list(map(str, arguments)), after)
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def run_until(number, folder, arguments, after):
    """Changes count once a file whose path ends in `after` has been put in place."""
    from mm_assets.cli.commands import app

    changes, counting = itertools.count(), [not after]

    def count(event, given):
        is_change = event in ("os.rename", "os.link", "os.remove", "os.rmdir")
        if is_change and counting[0] and next(changes) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        counting[0] |= event == "os.rename" and str(given[1]).endswith(after)

    os.chdir(folder)
    sys.addaudithook(count)
    app(arguments)


def descendants(pid):
    return psutil.Process(pid).children(recursive=True)


def kill_alone(pid):
    """`kill -9` of the main process only. Returns the descendants that outlive it by ten seconds."""
    process = psutil.Process(pid)
    process.suspend()
    others = descendants(pid)
    process.kill()
    return survivors(others)


def survivors(processes, seconds=10):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + seconds
    while (processes := list(filter(is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.01)
    return processes
