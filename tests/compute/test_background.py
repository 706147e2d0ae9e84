"""Downloading and packing while the encoders work."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from mm_assets import build
from mm_assets.compute import spreading
from mm_assets.compute.allocation import Allocation
from mm_assets.compute.inline import InlineRunner
from mm_assets.engine.plan import read_plan
from mm_assets.engine.progress import Listener
from mm_assets.engine.rows import load_rows
from mm_assets.engine.running import output_of
from mm_assets.planning.plan import make_plan
from mm_assets.storage.local import LocalStorage
from tests.compute.watched import SETTINGS, as_resources, until, watched_models, workers_of
from tests.driving import drive
from tests.projects import Project, tars_of
from tests.serving import serve, stall


class InTurn(InlineRunner):
    def in_background(self, call, stop):
        return None


@pytest.fixture
def models(tmp_path):
    return watched_models(tmp_path / "orders")


@pytest.fixture
def server(tmp_path):
    with serve(tmp_path / "p") as server:
        yield server


def a_file_of(project, models, shard):
    """Its name on the server."""
    make_plan(project.pipeline, models)
    storage = output_of(project.recipe)
    row = load_rows(storage, read_plan(storage).by_name[shard].files["rows"])[0]
    return "/".join(row.media[0].typed.split("/")[-2:])


def test_the_first_shard_is_packed_while_the_last_downloads_and_no_byte_changes(tmp_path, server, models):
    project = Project(tmp_path / "p", rows=9, cells=server.address, **SETTINGS)
    in_turn = project.recipe.model_copy(update={"output": "in-turn"})
    expected = tars_of(drive(in_turn, watched_models(tmp_path / "reference"), InTurn(Allocation())).path)
    server.requests.clear()
    slow, packed_first, receipts = a_file_of(project, models, "train-00002"), [], []

    def after_the_first_shard(handler):
        packed_first.append(until(lambda: workers_of(project.out, "packed_shards"), 40))
        content = (project.folder / slow).read_bytes()
        handler.send_response(200)
        handler.send_header("Content-Length", str(len(content)))
        handler.end_headers()
        handler.wfile.write(content)

    class Collector(Listener):
        finished = staticmethod(receipts.append)

    server.script(slow, after_the_first_shard)
    result = build(project.path, resources=as_resources(models), listener=Collector())

    assert "train-00000" in packed_first[0]
    assert tars_of(result.path) == expected
    assert list(server.requests.values()) == [1] * 9
    assert len(receipts) == 3 * 5 and not any(receipt.skipped for receipt in receipts)
    assert (result.media_encoded, result.shards_written) == (9, 3) and result.time["download"] > 0


def test_a_shard_is_packed_while_the_next_is_encoded(tmp_path, models):
    project, video = Project(tmp_path / "p", rows=6, **SETTINGS), models["video"]
    video.order("hold")
    with ThreadPoolExecutor(1) as thread:
        building = thread.submit(project.build, models)
        try:
            assert list(until(lambda: workers_of(project.out, "packed_shards"), 40)) == ["train-00000"]
        finally:
            video.release()
        assert building.result().samples == 6


def test_an_error_in_a_thread_fails_the_build_and_leaves_no_thread(tmp_path, models, monkeypatch):
    project, writer = Project(tmp_path / "p", rows=9, **SETTINGS), LocalStorage.writer

    def full(storage, path):
        if path.startswith("work/captions/train-00001"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return writer(storage, path)

    with monkeypatch.context() as patched:
        patched.setattr(LocalStorage, "writer", full)
        with pytest.raises(OSError, match="No space"):
            project.build(models)
    assert not {"raw_parquet", "captions", "packed_shards"} & {thread.name for thread in threading.enumerate()}
    assert project.build(models).samples == 9


def test_two_shards_of_pictures_are_at_work_at_once_and_no_byte_changes(tmp_path, monkeypatch):
    project, writer = Project(tmp_path / "p", rows=8, task="clip", samples_per_shard=2), LocalStorage.writer
    drive(project.recipe, runner=InTurn(Allocation()))
    in_turn = tars_of(project.folder / "out" / "current")
    shutil.rmtree(project.folder / "out")

    def first_waits_for_second(storage, path):
        if path.startswith("work/pictures/train-00000"):
            until((project.folder / "out/work/pictures/train-00001/receipt.json").exists)
        return writer(storage, path)

    monkeypatch.setattr(LocalStorage, "writer", first_waits_for_second)
    assert drive(project.recipe).media_encoded == 8
    assert len(in_turn) == 4 and tars_of(project.folder / "out" / "current") == in_turn


def test_ctrl_c_does_not_wait_for_a_stalled_download(tmp_path, server, models):
    project = Project(tmp_path / "p", rows=9, cells=server.address, **SETTINGS)
    slow = a_file_of(project, models, "train-00002")
    server.always(slow, stall)
    code = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from tests.driving import drive; from tests.compute.watched import watched_models;"
        "drive(sys.argv[1], watched_models(sys.argv[2]))"
    )
    arguments = [sys.executable, "-c", code, project.path, models["video"].folder]
    with subprocess.Popen(arguments, env=os.environ | {"PYTHONPATH": str(Path.cwd())}) as process:
        until(lambda: server.requests[slow] and len(workers_of(project.out, "packed_shards")) == 2)
        process.send_signal(signal.SIGINT)
    assert process.returncode == -signal.SIGINT
    # Had it waited, the download would have timed out and been tried again.
    assert server.requests[slow] == 1
    assert len(workers_of(project.out, "raw_parquet")) == 2


@pytest.mark.parametrize("cores", [2, 4])
def test_on_many_cores_only_the_downloads_of_a_large_build_without_a_model_stay_in_its_process(
    tmp_path, server, monkeypatch, cores
):
    monkeypatch.setattr(spreading, "_LEAST_ROWS", 8)
    project = Project(tmp_path / "p", "clip", 9, cells=server.address, compute={"cpus_per_worker": cores})
    in_turn = project.recipe.model_copy(update={"output": "in-turn"})
    expected, receipts = tars_of(drive(in_turn, runner=InTurn(Allocation())).path), []

    class Collector(Listener):
        finished = staticmethod(receipts.append)

    assert tars_of(project.build(listener=Collector()).path) == expected
    processes = {(receipt.stage, int(receipt.worker.rpartition(":")[2])) for receipt in receipts}
    here = {stage for stage, process in processes if process == os.getpid()}
    assert here == ({"raw_parquet"} if cores == 4 else set(project.pipeline.stages))
    assert not [process for _, process in processes if process != os.getpid() and psutil.pid_exists(process)]
