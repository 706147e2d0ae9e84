"""Real `mm-assets build` processes, and ways to end them."""

import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def building(project):
    """In a process group of its own, as in a terminal."""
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
        assert process.poll() is None, f"the build ended before it wrote {patterns}: {process.stderr.read()}"
        time.sleep(0.002)


def killed_at_change(number, folder, *arguments, after=""):
    """Run a command that gets SIGKILL just before its so-manyth change to a folder. False if it made fewer."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["mm_assets.cli.commands", "mm_assets.orchestration.building", "tests.stages.processes"]
    )
    process = context.Process(
        target=run_until, args=(number, folder, list(map(str, arguments)), after, dict(os.environ))
    )
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def run_until(number, folder, arguments, after, environment):
    """Changes count once a file whose path ends in `after` has been put in place."""
    from mm_assets.cli.commands import app

    changes, counting = itertools.count(), [not after]

    def count(event, given):
        is_change = event in ("os.rename", "os.link", "os.remove", "os.rmdir")
        if is_change and counting[0] and next(changes) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        counting[0] |= event == "os.rename" and str(given[1]).endswith(after)

    os.chdir(folder)
    os.environ.update(environment)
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
