from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
import pytest
import torch

from mm_assets.training import diffusion_loader
from mm_assets.training.loader import Feed, Loader, Source
from mm_assets.training.transport import Outbox, zeros
from tests.published import Row, publish


@dataclass
class Nested:
    mask: torch.Tensor
    longest: int


def assorted(rows):
    grid = torch.arange(12).reshape(3, 4)
    return {"turned": grid.T.bfloat16(), "none": torch.zeros(0, 3), "one": grid[1, 1], "nested": [Nested(grid > 4, 7)]}


def in_place(rows):
    batch = zeros({"odd": ((3,), torch.bool), "wide": ((2, 5), torch.int64)})
    batch["wide"][1, 2] = 9
    return batch


def from_a_worker(collate, **options):
    [batch] = Loader("one", lambda *_: Feed([Source("one", 1, 1)], collate), 1, num_workers=1, **options)
    return batch


def test_any_batch_crosses_from_a_worker_unchanged_in_one_buffer():
    batch, expected = from_a_worker(assorted), assorted([])
    for name in ("turned", "none", "one"):
        torch.testing.assert_close(batch[name], expected[name], rtol=0, atol=0)
    [nested] = batch["nested"]
    assert nested.longest == 7
    assert torch.equal(nested.mask, expected["nested"][0].mask)
    addresses = [tensor.data_ptr() for tensor in (batch["turned"], batch["one"], nested.mask)]
    assert addresses == [addresses[0] + 64 * number for number in range(3)]


def test_a_batch_built_in_the_buffer_is_zero_where_nothing_was_written():
    batch = from_a_worker(in_place)
    assert batch["odd"].tolist() == [False] * 3
    assert batch["wide"].tolist() == [[0] * 5, [0, 0, 9, 0, 0]]


@pytest.mark.parametrize("length", [3, 10_000], ids=["fits behind", "needs a larger buffer"])
def test_tensors_from_elsewhere_join_a_batch_that_was_built_in_the_buffer(length):
    batch = from_a_worker(lambda rows: in_place(rows) | {"list": [torch.arange(length), torch.ones(0, 2)]})
    assert batch["wide"].tolist() == [[0] * 5, [0, 0, 9, 0, 0]] and not batch["odd"].any()
    assert batch["list"][0].tolist() == list(range(length)) and batch["list"][1].shape == (0, 2)


def marked(rows):
    [[draw]] = rows
    batch = zeros({"marks": ((40 + draw.sample % 7 * 30,), torch.int64)})
    batch["marks"][draw.sample] = 1
    return batch | {"keys": [draw.sample]}


def test_a_buffer_is_used_again_but_never_while_any_of_its_batch_is_held():
    feed = Feed([Source("forty", 1, 40)], marked)
    loader = Loader("forty", lambda *_: feed, 1, num_workers=1, persistent_workers=True)
    held, addresses = [], set()
    for number, batch in enumerate(chain(islice(loader, 3), loader, loader)):
        assert batch["marks"].nonzero().flatten().tolist() == batch["keys"]
        addresses.add(batch["marks"].data_ptr())
        if number % 8 == 0:
            held.append((batch["keys"], batch["marks"][:40].numpy()))
    assert all(marks.nonzero()[0].tolist() == keys for keys, marks in held)
    assert len(addresses) < 40


def test_a_batch_from_a_worker_can_be_saved(tmp_path):
    torch.save(from_a_worker(in_place), tmp_path / "batch.pt")
    assert torch.load(tmp_path / "batch.pt")["wide"].sum() == 9


def test_changing_one_field_does_not_spoil_the_gradient_through_another():
    batch, weight = from_a_worker(assorted), torch.ones((), requires_grad=True)
    loss = (batch["turned"] * weight).sum()
    batch["one"] += 1
    loss.backward()
    assert weight.grad == 66


def test_each_field_is_a_whole_pinned_block_and_the_buffer_is_free_again(monkeypatch):
    blocks = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: blocks.append(tensor.clone()) or blocks[-1])
    arrive, arguments = Outbox().parcel(lambda: in_place([])).__reduce__()
    parcel = arrive(*arguments).pin_memory()
    batch = parcel.unwrap()
    assert all(field is block for field, block in zip(batch.values(), blocks, strict=True))
    assert batch["wide"].sum() == 9 and parcel.buffer[0] == 0


@pytest.mark.gpu
def test_pinning_reaches_every_field():
    batch = from_a_worker(assorted, pin_memory=True)
    assert batch["turned"].is_pinned()
    assert batch["nested"][0].mask.is_pinned()


@pytest.mark.parametrize("pin", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("workers", [0, 1])
def test_pinning_reaches_stacks_and_lists(tmp_path, workers, pin):
    rows = [Row(tensors={"dino": np.full(3, n, np.float32), "boxes": np.full((n, 4), n, np.int16)}) for n in (1, 2)]
    [batch] = diffusion_loader(publish(tmp_path, rows), 2, num_workers=workers, pin_memory=pin, shuffle=False)
    assert batch["dino"].tolist() == [[1] * 3, [2] * 3] and [boxes.sum() for boxes in batch["boxes"]] == [4, 16]
    assert all(tensor.is_pinned() == pin for tensor in (batch["dino"], *batch["boxes"]))


@pytest.mark.gpu
def test_a_pinned_batch_is_not_refilled_while_its_copy_is_queued():
    def filled(rows):
        [[draw]] = rows
        return {name: torch.full((4096,), draw.sample) for name in ("first", "second")} | {"key": draw.sample}

    loader = Loader("many", lambda *_: Feed([Source("many", 1, 32)], filled), 1, num_workers=1, pin_memory=True)
    # Allocating on the GPU could wait for the queue.
    arrived, keys = torch.empty(32, 2, 4096, dtype=torch.int64, device="cuda"), []
    for batch, place in zip(loader, arrived.unbind(), strict=True):
        torch.cuda._sleep(50_000_000)
        place[0].copy_(batch["first"], non_blocking=True)
        place[1].copy_(batch["second"], non_blocking=True)
        keys.append(batch["key"])
    assert torch.equal(arrived.cpu(), torch.tensor(keys).view(32, 1, 1).expand(32, 2, 4096))
