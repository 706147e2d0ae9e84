import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.packing import picture_and_clip_mix
from mm_assets.training.order import Order
from mm_assets.training.packing import plan_packs


def loads(lengths, capacity, seed=0):
    order, bounds = plan_packs(np.array(lengths), capacity, np.random.default_rng(seed))
    assert sorted(order) == list(range(len(lengths)))
    assert (np.diff(bounds) > 0).all()
    return np.add.reduceat(np.array(lengths)[order], bounds[:-1])


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 400), st.integers(1, 300), st.integers(0, 900), st.integers(0, 99))
def test_every_sequence_is_in_one_pack_that_it_fits(count, longest, spare, seed):
    lengths = np.random.default_rng(seed).integers(1, longest + 1, count)
    assert loads(lengths, longest + spare, seed).max() <= longest + spare


def test_a_perfect_packing_that_first_fit_misses_is_found():
    assert loads([5, 4, 3, 3, 3, 2], 10).tolist() == [10, 10]


@pytest.mark.parametrize(
    "lengths", [picture_and_clip_mix(20_000), np.random.default_rng(0).integers(200, 5000, 20_000)], ids=["mix", "any"]
)
def test_packs_are_99_percent_full(lengths):
    assert loads(lengths, 8192).mean() / 8192 > 0.99


def test_packs_differ_between_epochs():
    order = Order([2000], lengths=picture_and_clip_mix(2000), capacity=8192)
    epochs = [order.epoch(number) for number in range(2)]
    first, second = ({frozenset(pack) for pack in np.split(each.samples, each.bounds[1:-1])} for each in epochs)
    assert len(first & second) < len(first) / 50
