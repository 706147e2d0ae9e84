"""Threads and GPU memory of a build in this process."""

import pytest
import torch

from mm_assets.compute import allocation, on_ray, worker
from mm_assets.compute.driver import Driver
from mm_assets.compute.inline import InlineRunner
from mm_assets.encoders import devices
from mm_assets.encoders.models import CustomVideoModel
from mm_assets.engine.progress import Listener
from mm_assets.engine.running import StageCall
from mm_assets.planning.plan import make_plan
from mm_assets.recipe.model import Compute, VideoEncoderSettings
from tests.compute.watched import SETTINGS, Letters
from tests.encoders.samples import Pooling
from tests.projects import Project


class Moving(Pooling):
    def __init__(self):
        super().__init__()
        self.places, self.threads = [], set()

    def to(self, place):
        if isinstance(place, torch.device):
            self.places.append(str(place))
        return self

    def encode(self, pixels):
        self.threads.add(torch.get_num_threads())
        return super().encode(pixels)


@pytest.fixture
def network():
    return Moving()


@pytest.fixture
def models(network):
    return {"text": Letters(), "video": CustomVideoModel(network, "moving")}


def test_cpus_per_worker_sets_the_threads_here_too_and_gives_them_back(tmp_path, network, models):
    before = torch.get_num_threads()
    Project(tmp_path / "p", rows=4, compute={"cpus_per_worker": before + 1}, **SETTINGS).build(models)
    assert network.threads == {before + 1}
    assert torch.get_num_threads() == before


def test_a_model_leaves_its_device_with_its_step_unless_a_command_goes_on(tmp_path, network, models, monkeypatch):
    # To the encoders `cpu:0` is a device other than the host.
    monkeypatch.setattr(devices, "choose_device", lambda name: torch.device("cpu:0"))
    pipeline = Project(tmp_path / "p", rows=12, **SETTINGS).pipeline
    plan, runner = make_plan(pipeline, models).plan, InlineRunner(allocation.Allocation())
    shards = list(plan.by_name)
    with Driver(pipeline, plan, {}, Listener(), keeps_gpu=False) as driver:
        driver.start(runner)
        list(driver.step("raw_parquet", shards, None))
        list(driver.step("video_latents", shards[:2], models["video"]))
        assert network.places == ["cpu:0", "cpu"]
    network.places.clear()
    with Driver(pipeline, plan, {}, Listener()) as driver:
        driver.start(runner)
        for shard in shards[2:]:
            list(driver.step("video_latents", [shard], models["video"]))
        assert network.places == ["cpu:0"]
    assert network.places == ["cpu:0", "cpu"]


def test_a_worker_insists_on_a_gpu_that_was_asked_for(tmp_path, models):
    pipeline = Project(tmp_path / "p", rows=1, **SETTINGS).pipeline
    call = worker.pickled_call(StageCall(pipeline, make_plan(pipeline, models).plan, "video_latents", models["video"]))
    shares = [allocation.share_of_machine(Compute(devices=named), "cuda:1", 2) for named in (["cuda:0", "cuda:1"], [])]
    assert [worker._placed(one, call, Listener()).model.settings.device for one in shares] == ["cuda", "auto"]
    asked = [(1, 1), (None, 1), (None, 0)]
    assert [on_ray._device(Compute(gpus_per_worker=share), gpus) for share, gpus in asked] == ["cuda", None, "cpu"]


@pytest.mark.parametrize(("gpus", "device", "count"), [(["0"], "auto", 1), ([], "auto", 0), (["0"], "cpu", 0)])
def test_a_gpu_that_was_found_and_that_torch_cannot_use_gets_one_note(tmp_path, monkeypatch, gpus, device, count):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(allocation, "visible_gpus", lambda: gpus)
    video, listener, notes = CustomVideoModel(Pooling(), "mine", VideoEncoderSettings(device=device)), Listener(), []
    listener.note = notes.append
    Project(tmp_path / "p", rows=4, compute={"devices": []}, **SETTINGS).build(
        {"text": Letters(), "video": video}, listener=listener
    )
    assert sum("Encoding on the CPU" in note for note in notes) == count
