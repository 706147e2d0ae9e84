"""Workers on this machine."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from mm_assets import ComputeResource, build
from mm_assets.compute.choice import runner_for, width_of
from mm_assets.compute.gpus import visible_gpus
from mm_assets.errors import BuildError, RecipeError, UsageError
from mm_assets.recipe.model import Compute, VideoEncoderSettings
from tests.compute.watched import SETTINGS, Overheated, Watched, as_resources, until, watched_models, workers_of
from tests.projects import Project, tars_of

TWO = {"devices": ["cpu", "cpu"], "cpus_per_worker": 1}


@pytest.fixture
def models(tmp_path):
    return watched_models(tmp_path / "orders")


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """An `nvidia-smi` that lists three."""
    program = tmp_path / "bin" / "nvidia-smi"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\n" + "".join(f"echo 'GPU {n}: A card (UUID: GPU-{n}a)'\n" for n in range(3)))
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_killed_worker_is_replaced_and_only_its_shard_is_redone(tmp_path, models):
    project, video = Project(tmp_path / "p", rows=15, **SETTINGS), models["video"]
    expected = tars_of(project.from_nothing(watched_models(tmp_path / "reference")))
    project.set(compute=TWO)
    video.order("hold")
    with ThreadPoolExecutor(1) as thread:
        building = thread.submit(project.build, models)
        until(lambda: len(video.held()) == 2 or building.done())
        victim, survivor = video.held()
        before = workers_of(project.out, "video_latents")
        os.kill(victim, signal.SIGKILL)
        until(lambda: has_ended(victim))
        video.release()
        result = building.result()

    assert tars_of(result.path) == expected
    after = workers_of(project.out, "video_latents")
    assert set(before.values()) == {victim, survivor} and before.items() <= after.items()
    assert len(set(after.values())) == 3
    assert video.repeated() == 1
    assert all(map(has_ended, after.values()))


def test_each_visible_gpu_gets_one_worker_for_all_steps_and_none_starts_idly(tmp_path, models, gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    project = Project(tmp_path / "p", rows=6, **SETTINGS)
    result = build(project.path, resources=as_resources(models))

    seen = {entry["pid"]: entry["gpus"] for entry in models["video"].log()}
    assert sorted(seen.values()) == ["0", "2"]
    assert set(workers_of(project.out, "text_embeddings").values()) == set(seen)
    assert (result.texts_encoded, result.media_encoded, result.shards_written) == (6, 6, 2)

    monkeypatch.setattr("mm_assets.compute.local.Worker", None)
    assert project.build(models).version == result.version


def test_an_error_in_a_worker_keeps_its_type_message_and_cause(tmp_path, models):
    project = Project(tmp_path / "p", rows=3, compute=TWO, **SETTINGS)
    models["video"].order("overheat")
    with pytest.raises(Overheated) as raised:
        project.build(models)
    assert str(raised.value) == "Card 3 is at 105 degrees."
    assert raised.value.__cause__.errno == 28
    assert "watched.py" in raised.value.__notes__[0]
    assert len(models["video"].log()) == 1


def test_a_shard_that_kills_its_worker_every_time_fails_the_build(tmp_path, models):
    project = Project(tmp_path / "p", rows=3, compute=TWO, **SETTINGS)
    models["video"].order("die")
    with pytest.raises(BuildError, match=r"3 times that it ran video_latents of train-00000 \(.*signal 9"):
        project.build(models)
    assert len({entry["pid"] for entry in models["video"].log()}) == 3
    assert not (project.out / "current").exists()


def test_workers_do_not_run_the_main_script_again_and_die_with_it(tmp_path, models):
    project, video = Project(tmp_path / "p", rows=12, compute=TWO, **SETTINGS), models["video"]
    script = tmp_path / "script.py"
    script.write_text(
        "from tests.driving import drive\n"
        "from tests.compute.watched import watched_models\n"
        f"open({str(tmp_path / 'starts')!r}, 'a').write('x')\n"
        f"drive({str(project.path)!r}, watched_models({str(video.folder)!r}))\n"
    )
    video.order("hold")
    with subprocess.Popen([sys.executable, script], env=os.environ | {"PYTHONPATH": str(Path.cwd())}) as parent:
        until(lambda: len(video.held()) == 2 or parent.poll() is not None)
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert set(video.held()) < {process.pid for process in family}
    until(lambda: all(has_ended(process.pid) for process in family), 30)
    assert (tmp_path / "starts").read_text() == "x"


def test_an_encoder_that_cannot_be_pickled_gets_advice(tmp_path, models):
    class Inner(type(models["text"])):
        pass

    with pytest.raises(UsageError, match=r"cannot be sent to a worker.*in a module"):
        Project(tmp_path / "p", rows=3, compute=TWO, **SETTINGS).build(models | {"text": Inner()})


@pytest.mark.parametrize(("devices", "own", "expected"), [(["cuda:1"], "auto", "cuda:1"), (["cuda:1"], "cpu", "cpu")])
def test_one_device_is_used_from_this_process(tmp_path, models, gpus, devices, own, expected):
    video = Watched(models["video"].folder, VideoEncoderSettings(device=own))
    Project(tmp_path / "p", rows=2, compute={"devices": devices}, **SETTINGS).build(models | {"video": video})
    assert {(entry["pid"], entry["device"]) for entry in video.log()} == {(os.getpid(), expected)}


@pytest.mark.parametrize(
    ("listed", "expected"),
    [(None, ["0", "1", "2"]), ("", []), ("-1", []), ("2, 1", ["2", "1"]), ("1,7,0", ["1"]), ("GPU-1a", ["GPU-1a"])],
)
def test_gpus_are_counted_as_cuda_counts_them(gpus, monkeypatch, listed, expected):
    if listed is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert visible_gpus() == expected
    assert width_of(Compute()) == max(len(expected), 1)


def test_finding_the_gpus_imports_neither_torch_nor_ray(gpus):
    code = (
        "import sys; from mm_assets.compute.choice import *; runner_for(Compute()); runner_for(Compute(kind='ray'));"
        "print(width_of(Compute()), 'torch' in sys.modules, 'ray' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "3 False False\n"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"devices": ["gpu0"]}, "Name devices as cpu, cuda:0"),
        ({"devices": ["cuda:0", "cuda:3"]}, "has cuda:3, and the visible GPUs number 3"),
        ({"kind": "ray", "devices": ["cuda:0"]}, "is for `kind: local`"),
        ({"kind": "ray", "gpus_per_worker": 1.5}, "a share of one GPU, or whole"),
    ],
)
def test_wrong_settings_are_named(gpus, settings, message):
    with pytest.raises(RecipeError, match=message):
        runner_for(Compute(**settings))


def test_the_resource_overrides_the_recipe_and_the_cores_are_shared_out(tmp_path, monkeypatch):
    monkeypatch.setattr("mm_assets.compute.allocation.usable_cores", lambda: 12)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    recipe = Project(tmp_path / "p", "clip", rows=1, compute={"devices": ["cpu"] * 2}).recipe

    def shares(**fields):
        return [(one.threads, one.decoders) for one in ComputeResource(**fields).runner(recipe).allocations]

    assert shares() == [(6, 6)] * 2
    assert shares(devices=["cpu"] * 3) == [(4, 4)] * 3
    assert shares(cpus_per_worker=5) == [(5, 5)] * 2
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert shares() == [(2, 6)] * 2
    with pytest.raises(UsageError, match="ComputeResource: kind"):
        shares(kind="spark")
