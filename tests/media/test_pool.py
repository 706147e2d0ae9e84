import ctypes
import itertools
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest

from mm_assets.errors import BadSample, BuildError, UsageError
from mm_assets.grid import Grid
from mm_assets.media.decode import decode
from mm_assets.media.pool import DecodePool, shared_pool
from mm_assets.media.worker import seconds_queued
from mm_assets.recipe.model import Limits, Media
from tests.media.files import photo, saved
from tests.media.jobs import follow, megabytes

LONG = 60


@pytest.fixture(scope="module")
def pool():
    with DecodePool(2, budget=8 << 20, preload=()) as pool:
        yield pool


def give(value):
    return [("give", value)]


def eventually(condition):
    deadline = time.monotonic() + LONG
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_items_come_in_job_order(pool):
    jobs = [[("sleep", 0.2), ("give", "slow"), ("give", "second")], [], *(give(number) for number in range(2, 2000))]
    stream = pool.stream(follow, jobs, LONG)
    assert list(stream) == [(0, "slow"), (0, "second"), *((number, number) for number in range(2, 2000))]
    assert list(pool.stream(follow, [], LONG)) == []


def pids_of(pool):
    return [lane.worker.process.pid for lane in pool._lanes if lane.worker]


def test_arrays_larger_than_the_ring_and_the_budget_arrive_whole(pool):
    random = np.random.default_rng(0)
    arrays = [random.integers(0, 256, size, np.uint8) for size in (0, 1, 2**18, 2**20 - 7, 20_000_003, (50, 70, 3))]
    arrays.append(arrays[-1][::2, ::-1])
    for (_, received), sent in zip(pool.stream(follow, map(give, arrays), LONG), arrays, strict=True):
        assert np.array_equal(received, sent)


def test_work_goes_on_while_the_consumer_holds_the_gil(pool, tmp_path):
    gate, done = tmp_path / "gate", tmp_path / "done"
    steps = [("touch", gate), ("sleep", 0.1), *[("give", bytes(100_000))] * 8, ("touch", done)]
    stream = pool.stream(follow, [steps], LONG)
    eventually(gate.exists)
    assert ctypes.PyDLL(None).system(f"timeout {LONG} sh -c 'until [ -e {done} ]; do sleep 0.02; done'".encode()) == 0
    assert len(list(stream)) == 8


def test_a_slow_consumer_holds_the_workers_back_without_timing_them_out(pool, tmp_path):
    big = give(bytes(2**20))
    stream = pool.stream(follow, [big * 30 + [("touch", tmp_path / "done")]], seconds=1)
    next(stream)
    time.sleep(1.3)
    assert not (tmp_path / "done").exists()
    assert [len(item) for _, item in stream] == [2**20] * 29


def test_a_bad_sample_ends_only_its_job(pool):
    results = list(pool.stream(follow, [[("give", 1), ("bad",), ("give", 2)], give(3)], LONG))
    assert [(number, str(item)) for number, item in results] == [(0, "1"), (0, "too_small: It is small."), (1, "3")]
    assert not results[1][1].lasting


@pytest.mark.parametrize(
    ("step", "kind"),
    [(("raise", MemoryError()), MemoryError), (("raise", KeyError()), KeyError), (("awkward",), RuntimeError)],
)
def test_other_errors_are_raised_in_their_turn(pool, step, kind):
    stream = pool.stream(follow, [give(0), [step], give(2)], LONG)
    assert next(stream) == (0, 0)
    with pytest.raises(kind) as caught:
        next(stream)
    assert "in follow" in caught.value.__notes__[0]


def test_an_error_of_the_jobs_iterator_is_raised_in_its_turn(pool):
    stream = pool.stream(follow, (give(1 / number) for number in (1, 0)), LONG)
    assert next(stream) == (0, 1)
    with pytest.raises(ZeroDivisionError):
        next(stream)


def test_a_hang_costs_only_its_job(pool):
    results = list(pool.stream(follow, [[("pid",), ("hang",)], *map(give, range(1, 6))], seconds=1))
    assert results[2:] == [(number, number) for number in range(1, 6)]
    assert str(results[1][1]) == "unreadable: Decoding took longer than limits.decode_seconds (1)."
    eventually(partial(is_gone, results[0][1]))


def test_a_job_that_hangs_once_is_redone_without_repeats(pool, tmp_path):
    steps = [("give", "a"), ("hang once", tmp_path / "hung"), ("give", "b")]
    assert list(pool.stream(follow, [steps], seconds=0.5)) == [(0, "a"), (0, "b")]


@pytest.mark.parametrize(
    ("step", "lasting"),
    [
        (("hang",), False),
        (("spin",), True),
        (("signal", signal.SIGTERM), False),
        (("signal", signal.SIGSEGV), True),
    ],
)
def test_a_failure_lasts_only_if_the_decoder_was_busy_or_crashed_by_itself(pool, step, lasting):
    if seconds_queued(os.getpid()) is None:
        pytest.skip("needs Linux's scheduler statistics")
    ((_, fault),) = pool.stream(follow, [[step]], seconds=1 if step[0] != "signal" else LONG)
    assert (fault.reason, fault.lasting) == ("unreadable", lasting)


def test_a_worker_gives_way_to_other_processes_and_that_is_no_hang(monkeypatch):
    if seconds_queued(os.getpid()) is None:
        pytest.skip("needs Linux's scheduler statistics")
    # With `tests/hurried` on its path, a worker would keep its priority.
    monkeypatch.delenv("PYTHONPATH")
    with DecodePool(1, preload=()) as pool:
        ((_, worker),) = pool.stream(follow, [[("pid",)]], LONG)
        assert psutil.Process(worker).nice() == min(os.nice(0) + 10, 19)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
            try:
                for pid in (worker, rival.pid):
                    os.sched_setaffinity(pid, {min(os.sched_getaffinity(0))})
                assert list(pool.stream(follow, [[("compute", 0.3), *give("done")]], seconds=1.5)) == [(0, "done")]
            finally:
                rival.kill()


def test_a_job_that_crashes_twice_is_set_aside(pool):
    results = list(pool.stream(follow, [[("give", 0), ("crash",)], *map(give, range(1, 6))], LONG))
    number, crash = results.pop(1)
    assert (number, type(crash), crash.reason) == (0, BadSample, "unreadable")
    assert results == [(number, number) for number in range(6)]


def test_a_job_that_crashes_once_is_redone_without_repeats(pool, tmp_path):
    steps = [("give", "a"), ("crash once", tmp_path / "crashed"), ("give", "b")]
    assert list(pool.stream(follow, [steps, give("c")], LONG)) == [(0, "a"), (0, "b"), (1, "c")]
    assert (tmp_path / "crashed").exists()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_signal_from_outside_changes_no_result(pool, number):
    stream = pool.stream(megabytes, [20, 20], LONG)
    first = next(stream)
    pids = pids_of(pool)
    for pid in pids:
        os.kill(pid, number)
    results = [(job, item[0], len(item)) for job, item in itertools.chain([first], stream)]
    assert results == [(job, item, 2**20) for job in range(2) for item in range(20)]
    assert (pids_of(pool) == pids) == (number == signal.SIGINT)


@pytest.mark.parametrize("closed", [True, False])
def test_the_pool_serves_again_after_a_stream_is_abandoned(pool, closed):
    stream = pool.stream(follow, itertools.repeat([("give", 0), ("hang",)]), 600)
    next(stream)
    if closed:
        stream.close()
    else:
        del stream
    assert list(pool.stream(follow, map(give, range(4)), LONG)) == [(number, number) for number in range(4)]


def test_streams_can_be_read_in_any_order_and_from_threads(pool):
    streams = [pool.stream(megabytes, [3] * 8, LONG) for _ in range(4)]
    expected = [job for job in range(8) for _ in range(3)]
    assert [job for job, _ in streams.pop()] == expected
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda stream: [job for job, _ in stream], streams)) == [expected] * 3


def test_closing_ends_the_workers_and_the_streams():
    with DecodePool(1, preload=()) as pool:
        stream = pool.stream(follow, [[("pid",), ("hang",)]], 600)
        _, pid = next(stream)
    assert not psutil.pid_exists(pid)
    with pytest.raises(BuildError, match="closed"):
        next(stream)
    with pytest.raises(UsageError, match="closed"):
        pool.stream(follow, [], LONG)


def test_workers_that_cannot_start_are_an_error_and_no_bad_sample():
    with DecodePool(1, preload=["no_such_module"]) as pool, pytest.raises(BuildError, match="die as they start"):
        next(pool.stream(follow, [give(0)], LONG))


def test_the_shared_pool_decodes_as_this_process_does():
    function = partial(decode, settings=Media(short_side=32), grid=Grid(), limits=Limits())
    data = saved(photo(96, 64), "JPEG")
    assert shared_pool(1) is shared_pool()
    (_, (_, result)), (_, (_, bad)) = shared_pool().stream(function, [data, b""], LONG)
    assert np.array_equal(result.frames, next(function(data))[1].frames)
    assert bad.reason == "unreadable"


def run_script(tmp_path, text):
    """The script is not guarded by `__name__`, and finds the jobs only by a path that it adds itself."""
    folder = os.path.dirname(__file__)
    header = (
        f"import sys; sys.path += {[folder, *sys.path]}\nfrom jobs import follow\nfrom mm_assets.media.pool import *\n"
    )
    (tmp_path / "script.py").write_text(header + text)
    return subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, stdout=subprocess.PIPE, text=True)


def test_a_stuck_worker_dies_with_a_parent_that_is_killed(tmp_path):
    text = (
        "stream = DecodePool(1, preload=()).stream(follow, [[('pid',), ('hang',)]], 600)\n"
        "print(next(stream)[1], flush=True)\nnext(stream)"
    )
    with run_script(tmp_path, text) as script:
        pid = int(script.stdout.readline())
        assert not is_gone(pid)
        script.kill()
    eventually(partial(is_gone, pid))


def test_an_unguarded_script_and_a_daemonic_process_can_use_a_pool(tmp_path):
    text = (
        "import multiprocessing\n"
        "def work(name): print(*DecodePool(1, preload=()).stream(follow, [[('give', name)]], 60), flush=True)\n"
        "child = multiprocessing.get_context('fork').Process(target=work, args=['daemon'], daemon=True)\n"
        "child.start(); child.join(); work('main')"
    )
    with run_script(tmp_path, text) as script:
        assert script.stdout.read() == "(0, 'daemon')\n(0, 'main')\n"
    assert script.returncode == 0
