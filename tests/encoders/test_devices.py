import numpy as np
import pytest
import torch

from mm_assets.encoders import devices
from mm_assets.encoders.devices import CPU, Resident
from mm_assets.errors import BuildError, RecipeError
from tests.encoders.samples import Pooling, panning, relative_error, wrapped

CARD = torch.device("cuda:7")


@pytest.fixture
def card(monkeypatch):
    """Makes models for a pretended device of 1,000 bytes. `card.held` has those that are on it."""

    class Model(torch.nn.Module):
        held = set()  # noqa: RUF012

        def __init__(self, size):
            super().__init__()
            self.register_buffer("weights", torch.zeros(size, dtype=torch.uint8))

        def to(self, device):
            if device != CPU and len(self.weights) > devices.memory(device)[0]:
                raise torch.OutOfMemoryError
            self.held.discard(self) if device == CPU else self.held.add(self)
            return self

    monkeypatch.setattr(devices, "memory", lambda device: (1000 - sum(len(one.weights) for one in Model.held), 1000))
    monkeypatch.setattr(devices, "_residents", set())
    return Model


def test_two_models_share_a_device_only_if_both_fit_with_room_to_work(card):
    text, small, large = (Resident(card(size), CARD) for size in (400, 100, 300))
    text.on_device()
    small.on_device()
    assert card.held == {text.module, small.module}
    large.on_device()
    assert card.held == {large.module}
    text.on_device()
    assert card.held == {text.module}


def test_a_model_larger_than_its_device_gets_a_message(card):
    with pytest.raises(BuildError, match=r"do not fit on cuda:7.*bf16"):
        Resident(card(2000), CARD).on_device()


def test_out_of_memory_sends_the_other_model_away_before_it_shrinks_the_batch(card, monkeypatch):
    class Crowded(Pooling):
        def to(self, *args):
            return self

        def encode(self, pixels):
            if card.held:
                raise torch.OutOfMemoryError
            return super().encode(pixels)

    monkeypatch.setattr(devices, "choose_device", lambda name: torch.device("cpu:0"))
    Resident(card(100), torch.device("cpu:0")).on_device()
    assert len(wrapped(network := Crowded(), batch_size=4).encode([panning(1, 16, 16)] * 4)) == 4
    assert [shape[0] for shape, _ in network.seen] == [4]


def test_the_batch_size_follows_free_memory_in_powers_of_two(monkeypatch):
    encoder, sizes = wrapped(Pooling()), []
    for gigabytes in (1, 20, 21, 80):
        monkeypatch.setattr(devices, "memory", lambda device, free=gigabytes * 10**9: (free, 80 * 10**9))
        sizes.append(encoder.batch_size((33, 512, 512)))
    assert sizes == [1, 4, 4, 16]


def test_auto_is_cuda_when_it_is_there(monkeypatch):
    for count, expected in ((0, "cpu"), (2, "cuda:0")):
        monkeypatch.setattr(torch.cuda, "is_available", lambda count=count: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda count=count: count)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        assert devices.choose_device("auto") == torch.device(expected)
    with pytest.raises(RecipeError, match="no device cuda:2: torch sees 2 GPUs"):
        devices.choose_device("cuda:2")


@pytest.mark.parametrize(("cuda", "cause"), [(None, "built without CUDA"), ("12.8", "driver is new enough")])
def test_a_gpu_that_is_asked_for_and_cannot_be_used_is_an_error_with_its_cause(monkeypatch, cuda, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(bool(cuda)))
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(RecipeError, match=f"no device cuda.*{cause}.*compute.devices"):
        devices.choose_device("cuda")


@pytest.mark.gpu
def test_batches_sent_back_to_back_arrive_as_bytes_and_unmixed():
    sent = [devices.send([np.full((8, 512, 512, 3), level, np.uint8)], torch.device("cuda")) for level in range(32)]
    assert all(one.is_cuda and one.dtype == torch.uint8 and (one == level).all() for level, one in enumerate(sent))


@pytest.mark.gpu
def test_a_real_shortage_of_gpu_memory_halves_the_batch():
    class Hungry(Pooling):
        def encode(self, pixels):
            torch.empty(len(pixels) * (torch.cuda.mem_get_info()[1] // 5), dtype=torch.uint8, device=pixels.device)
            return super().encode(pixels)

    clips = [panning(1, 16, 16, start) for start in range(8)]
    encoder = wrapped(Hungry(), device="cuda", batch_size=8)
    for ours, theirs in zip(encoder.encode(clips), wrapped(Pooling()).encode(clips), strict=True):
        assert relative_error(ours.floats(), theirs.floats()) < 0.01
    assert encoder.batch_size((1, 16, 16)) <= 4


@pytest.mark.gpu
def test_queued_work_is_clocked_on_the_gpu_and_given_once():
    resident = Resident(torch.nn.Identity(), devices.choose_device("cuda"))
    with resident.clocked():
        torch.cuda._sleep(1_000_000_000)
    assert resident.take_gpu_seconds() == 0
    torch.cuda.synchronize()
    assert resident.take_gpu_seconds() > 0.1 and resident.take_gpu_seconds() == 0
