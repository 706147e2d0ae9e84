"""Threads and GPU memory of a build in this process."""

import pytest
import torch

from mm_assets.compute import on_ray, seat, worker
from mm_assets.compute.direct import stage_calls
from mm_assets.compute.inline import InlineRunner
from mm_assets.compute.session import one_command
from mm_assets.encoders import devices
from mm_assets.encoders.models import CustomVideoModel
from mm_assets.recipe.model import Compute, VideoEncoderSettings
from mm_assets.stages.planning import make_plan
from mm_assets.stages.progress import Listener, listening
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
    recipe = Project(tmp_path / "p", rows=12, **SETTINGS).recipe
    shards = list(make_plan(recipe, models).plan.by_name)
    calls, runner = stage_calls(recipe, models), InlineRunner()
    list(runner.run(calls["raw_parquet"], shards))

    list(runner.run(calls["video_latents"], shards[:2]))
    assert network.places == ["cpu:0", "cpu"]
    network.places.clear()
    with one_command():
        for shard in shards[2:]:
            list(runner.run(calls["video_latents"], [shard]))
        assert network.places == ["cpu:0"]
    assert network.places == ["cpu:0", "cpu"]


def test_a_worker_insists_on_a_gpu_that_was_asked_for(tmp_path, models):
    recipe = Project(tmp_path / "p", rows=1, **SETTINGS).recipe
    make_plan(recipe, models)
    call = worker.pickled_call(stage_calls(recipe, models)["video_latents"])
    seats = [seat.shared_seat(Compute(devices=named), "cuda:1", 2) for named in (["cuda:0", "cuda:1"], [])]
    assert [worker._placed(one, call).model.settings.device for one in seats] == ["cuda", "auto"]
    asked = [(1, 1), (None, 1), (None, 0)]
    assert [on_ray._device(Compute(gpus_per_worker=share), gpus) for share, gpus in asked] == ["cuda", None, "cpu"]


@pytest.mark.parametrize(("gpus", "device", "count"), [(["0"], "auto", 1), ([], "auto", 0), (["0"], "cpu", 0)])
def test_a_gpu_that_was_found_and_that_torch_cannot_use_gets_one_note(tmp_path, monkeypatch, gpus, device, count):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(seat, "visible_gpus", lambda: gpus)
    video, listener, notes = CustomVideoModel(Pooling(), "mine", VideoEncoderSettings(device=device)), Listener(), []
    listener.note = notes.append
    with listening(listener):
        Project(tmp_path / "p", rows=4, compute={"devices": []}, **SETTINGS).build({"text": Letters(), "video": video})
    assert sum("Encoding on the CPU" in note for note in notes) == count
