import gc
import hashlib
import json
import multiprocessing
import subprocess
import sys
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from mm_assets.errors import UsageError
from tests.training.counting import CAPACITY, length_of, number_loader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
seeded = settings(max_examples=80, derandomize=True, deadline=None, database=None)
modes = st.sampled_from(["single", "packed", "bucketed"])
sizes, batch_sizes, world_sizes = st.integers(1, 70), st.integers(1, 5), st.integers(1, 6)


def ranks(size, batch_size, world_size, **options):
    return [number_loader(str(size), batch_size, rank=r, world_size=world_size, **options) for r in range(world_size)]


def plain(batches):
    return [(batch["keys"], batch["consumed_samples"], batch["noise"].tolist()) for batch in batches]


def keys(*passes):
    return [key for batches in passes for batch in batches for key in batch["keys"]]


@seeded
@given(sizes, batch_sizes, world_sizes, modes, st.sampled_from(["drop", "repeat"]), st.booleans())
def test_an_epoch_gives_each_sample_to_one_rank_and_all_ranks_as_many_batches(
    size, batch_size, world_size, mode, remainder, full
):
    loaders = ranks(size, batch_size, world_size, mode=mode, remainder=remainder, full_batches=full)
    [alone] = ranks(size, batch_size if mode == "bucketed" else 1, 1, mode=mode)
    groups = [batch["keys"] for batch in alone]
    per_batch = 1 if mode == "bucketed" else batch_size
    if remainder == "drop" and len(groups) < world_size * (per_batch if full else 1):
        with pytest.raises(UsageError, match="too few"):
            len(loaders[0])
        return
    [promised] = {len(loader) for loader in loaders}
    passes = [list(loader) for loader in loaders]
    assert {len(batches) for batches in passes} == {promised}
    assert len({tuple(batch["consumed_samples"] for batch in batches) for batches in passes}) == 1
    assert passes[0][-1]["consumed_samples"] == size

    seen = Counter(keys(*passes))
    odd = sum(abs(seen[group[0]] - 1) for group in groups)
    assert max(seen.values()) == 1 if remainder == "drop" else len(seen) == size
    assert odd < world_size * (per_batch if full else 1)
    if not full and per_batch > 1 and len(groups) >= world_size:
        assert odd == 0
    for batch in (batch for batches in passes for batch in batches):
        assert len(batch["rows"]) == batch_size if full and mode != "bucketed" else 0 < len(batch["rows"]) <= batch_size
        assert all(sum(map(length_of, row)) <= CAPACITY for row in batch["rows"])
        assert mode != "bucketed" or len({sample % 3 for _, sample in batch["keys"]}) == 1


@seeded
@given(sizes, batch_sizes, world_sizes, modes, st.booleans(), st.data())
def test_consumed_samples_resumes_at_the_very_next_batch(size, batch_size, world_size, mode, full, data):
    options = {"mode": mode, "full_batches": full, "world_size": world_size, "seed": 3}
    options["remainder"] = data.draw(st.sampled_from(["drop", "repeat"]))
    options["rank"] = data.draw(st.integers(0, world_size - 1))
    loader = number_loader(str(size), batch_size, **options)
    try:
        run = plain(batch for _ in range(4) for batch in loader)
    except UsageError:
        assume(False)
    stop = data.draw(st.integers(0, len(run) - 2))
    resumed = number_loader(str(size), batch_size, consumed_samples=run[stop][1], **options)
    promised = len(resumed)
    rest = plain(resumed)
    assert len(rest) == promised
    assert rest[-1][1] % size == 0
    rest += plain(resumed)
    assert rest[: len(run) - stop - 1] == run[stop + 1 :][: len(rest)]


@seeded
@given(st.integers(20, 70), batch_sizes, world_sizes, world_sizes, modes, st.integers(0, 2), st.integers(1, 3))
def test_a_resume_on_other_ranks_gives_just_what_was_left(size, batch_size, before, after, mode, epoch, steps):
    options = {"mode": mode, "remainder": "repeat", "consumed_samples": epoch * size}
    first = [list(islice(loader, steps)) for loader in ranks(size, batch_size, before, **options)]
    options["consumed_samples"] = first[0][-1]["consumed_samples"]
    assume(options["consumed_samples"] % size)
    assert options["consumed_samples"] == epoch * size + len(keys(*first))
    rest = [list(loader) for loader in ranks(size, batch_size, after, **options | {"remainder": "keep"})]
    assert sorted(keys(*first, *rest)) == [(0, sample) for sample in range(size)]


@seeded
@given(st.integers(0, 40), batch_sizes, world_sizes, modes)
def test_validation_neither_drops_nor_repeats(size, batch_size, world_size, mode):
    loaders = ranks(size, batch_size, world_size, mode=mode, split="val", remainder="repeat", full_batches=True)
    promised = [len(loader) for loader in loaders]
    passes = [list(loader) for loader in loaders]
    assert sorted(keys(*passes)) == [(0, sample) for sample in range(size)]
    assert [len(batches) for batches in passes] == promised
    assert max(promised) - min(promised) <= 1
    assert keys(*loaders) == keys(*passes)


@settings(seeded, max_examples=6)
@given(st.integers(1, 3), st.booleans(), modes, st.integers(0, 60), st.integers(0, 1))
def test_workers_change_nothing(workers, persistent, mode, consumed, rank):
    def run(**options):
        loader = number_loader("41", 2, mode=mode, consumed_samples=consumed, rank=rank, world_size=2, **options)
        broken_off = plain(islice(loader, 1))
        assert loader.state_dict()["consumed_samples"] == broken_off[0][1]
        return broken_off + plain(loader) + plain(loader)

    assert run(num_workers=workers, persistent_workers=persistent) == run()


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_end_by_themselves_when_a_loader_dies_in_a_reference_cycle(persistent):
    before = set(multiprocessing.active_children())
    cycle = [iter(number_loader("40", 2, num_workers=1, persistent_workers=persistent))]
    cycle.append(cycle)
    next(cycle[0])
    [worker] = set(multiprocessing.active_children()) - before
    killed = []
    worker.terminate = lambda: killed.append(worker)
    del cycle
    gc.collect()
    assert (worker.is_alive(), killed) == (False, [])


def test_each_epoch_and_seed_has_its_own_order():
    loader = number_loader("50", 5)
    orders = [keys(loader), keys(loader), keys(number_loader("50", 5, seed=1))]
    assert len({tuple(order) for order in orders}) == 3
    assert loader.epoch == 2


def test_a_samples_randomness_follows_the_epoch_and_not_the_ranks():
    def noise(*loaders):
        batches = [batch for loader in loaders for batch in loader]
        return {key: value for batch in batches for key, value in zip(batch["keys"], batch["noise"], strict=True)}

    alone = number_loader("30", 4)
    first, second = noise(alone), noise(alone)
    assert noise(*ranks(30, 2, 3, mode="packed", remainder="repeat")) == first
    assert all(first[key] != second[key] for key in first)


def test_a_broken_off_pass_goes_on_in_training_and_starts_again_in_validation():
    training, validation = number_loader("9", 2), number_loader("9", 2, split="val")
    assert keys(islice(training, 2), training) == keys(number_loader("9", 2))
    next(iter(validation))
    assert keys(validation) == [(0, sample) for sample in range(9)]


def test_the_length_holds_still_during_a_pass():
    loader = number_loader("9", 2)
    assert [len(loader) for _ in loader] == [5] * 5


def test_a_pass_leaves_torchs_random_numbers_alone():
    before = torch.get_rng_state()
    list(number_loader("9", 2))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("mode", ["single", "packed", "bucketed"])
def test_a_blend_follows_its_weights_and_goes_through_each_dataset_evenly(mode):
    loader = number_loader({"10": 3, "30": 1}, 4, mode=mode)
    epochs = [keys(loader) for _ in range(3)]
    assert all(Counter(source for source, _ in epoch) == {0: 30, 1: 10} for epoch in epochs)
    seen = Counter(key for epoch in epochs for key in epoch)
    assert seen == {(0, n): 9 for n in range(10)} | {(1, n): 1 for n in range(30)}
    assert keys(number_loader(["10", "30"], 4, mode=mode, weights=[3, 1], consumed_samples=80)) == epochs[2]
    assert len(set(keys(number_loader([("10", 3), ("30", 1)], 4, mode=mode, split="val")))) == 40


def test_a_state_survives_json_and_refuses_another_order():
    loader = number_loader("30", 2, mode="packed", seed=5)
    next(iter(loader))
    state = json.loads(json.dumps(loader.state_dict()))
    assert plain(number_loader("30", 2, mode="packed", state=state)) == plain(loader)
    with pytest.raises(UsageError, match="another order"):
        number_loader("30", 2, state=state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"world_size": 2}, "without rank"),
        ({"consumed_samples": -1}, "consumed_samples must be"),
        ({"remainder": "pad"}, "remainder must be"),
        ({"weights": [1, 2]}, "one weight for each"),
        ({"weights": [0]}, "not all zero"),
        ({"state": {"step": 3}}, "not a loader's state"),
        ({"path": "0"}, "no sample to train on"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        number_loader(**{"path": "9", "batch_size": 2} | options)


RANK = """
import json, sys, torch.distributed as distributed
from tests.training.counting import number_loader

distributed.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=2)
steps = []
for batch in number_loader("37", 2, mode="packed", num_workers=1):
    steps.append([None, None])  # a rank with a batch more than the other would fail here
    distributed.all_gather_object(steps[-1], (batch["keys"], batch["consumed_samples"]))
distributed.destroy_process_group()
print(json.dumps(steps))
"""


def test_two_real_ranks_share_an_epoch_in_step(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    commands = [[sys.executable, "-c", RANK, str(rank), tmp_path / "store"] for rank in range(2)]
    processes = [subprocess.Popen(line, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE) for line in commands]
    try:
        first, second = (json.loads(process.communicate(timeout=120)[0]) for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert first == second
    assert all(one[1] == other[1] for one, other in first)
    assert sorted(sample for step in first for held, _ in step for _, sample in held) == list(range(37))


def test_training_without_shuffling_still_goes_from_epoch_to_epoch():
    loader = number_loader({"2": 1, "6": 1}, 8, shuffle=False)
    [first], [second] = list(loader), list(loader)
    assert [first["keys"][4:], second["keys"][4:]] == [[(1, n) for n in part] for part in ((0, 1, 2, 3), (4, 5, 0, 1))]
    assert not set(first["noise"].tolist()) & set(second["noise"].tolist())
    validation = number_loader("6", 2, split="val")
    assert [batch["noise"].tolist() for batch in validation] == [batch["noise"].tolist() for batch in validation]


def test_the_dataset_counts_an_epochs_samples_and_the_sampler_this_ranks_batches():
    loader = number_loader("20", 2, rank=1, world_size=2)
    assert (len(loader.dataset), len(loader.sampler)) == (20, 5)
    next(iter(loader))
    assert (len(loader.dataset), len(loader.sampler)) == (20, 4)


# Recorded with the first release, whose saved states name places in these orders.
RELEASED_ORDERS = {
    "single": "6f1d748be7c13cb8",
    "packed": "98a6b3eaaa097b99",
    "bucketed": "8d3c769cc78092bc",
}


@pytest.mark.parametrize("mode", RELEASED_ORDERS)
def test_the_order_of_a_large_blend_is_the_released_one(mode):
    options = {"weights": [1, 2], "rank": 5, "world_size": 64, "seed": 3, "consumed_samples": 140_041}
    loader = number_loader(["140000", "41"], 7, mode=mode, **options)
    seen = plain(loader), loader.state_dict()["order"]
    assert hashlib.sha256(repr(seen).encode()).hexdigest()[:16] == RELEASED_ORDERS[mode]
