"""How full the packs are, beside NeMo's, and how long an epoch takes to plan.

    python -m benchmarks.packing

NeMo is run from its own wheel: see tests/oracles.py.
"""

from __future__ import annotations

import argparse
import statistics

import numpy as np

from benchmarks.timing import alternate
from mm_assets.training.narrow import Ints
from mm_assets.training.order import Order
from tests.oracles import import_nemo


def picture_and_clip_mix(samples: int, seed: int = 0) -> Ints:
    """Sequence lengths: 70% pictures of four sizes, and 30% clips of 2 to 9 latent frames."""
    rng = np.random.default_rng(seed)
    pictures, clips = rng.choice([1024, 1344, 1536, 1792], samples), 448 * rng.integers(2, 10, samples)
    return np.where(rng.random(samples) < 0.7, pictures, clips)


def our_packs(lengths: Ints, capacity: int, epoch: int = 0) -> int:
    planned = Order([len(lengths)], lengths=lengths, capacity=capacity).epoch(epoch)
    assert np.array_equal(np.sort(planned.samples), np.arange(len(lengths)))
    assert np.add.reduceat(lengths[planned.samples], planned.bounds[:-1]).max() <= capacity
    return len(planned.bounds) - 1


def nemo_packs(lengths: Ints, capacity: int, buffer: int) -> int:
    """NeMo's task encoder runs this function on one buffer of samples at a time."""
    pack = import_nemo("nemo.utils.sequence_packing_utils").first_fit_decreasing
    buffers = (lengths[start : start + buffer].tolist() for start in range(0, len(lengths), buffer))
    packs = [each for held in buffers for each in pack(held, capacity)]
    assert sum(map(sum, packs)) == lengths.sum()
    return len(packs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=20_000, help="for the fill")
    parser.add_argument("--planned", type=int, default=1_000_000, help="samples in the epoch that is timed")
    parser.add_argument("--capacity", type=int, default=8192)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    lengths = picture_and_clip_mix(options.samples)
    fewest = lengths.sum() / options.capacity
    fills = [fewest / our_packs(lengths, options.capacity, epoch) for epoch in range(options.repeats)]
    print(f"fill, ours: {statistics.mean(fills):.2%} ({min(fills):.2%} to {max(fills):.2%} in {len(fills)} epochs)")
    for buffer in (100, 1000):
        print(f"fill, NeMo with a buffer of {buffer}: {fewest / nemo_packs(lengths, options.capacity, buffer):.2%}")

    count, capacity = options.planned, options.capacity
    mix, anything = picture_and_clip_mix(count), np.random.default_rng(0).integers(1, capacity + 1, count)
    orders = {
        "packs of the mix": Order([count], lengths=mix, capacity=capacity),
        "packs of every length": Order([count], lengths=anything, capacity=capacity),
        "buckets": Order([count], buckets=mix, bucket_size=8),
        "single samples": Order([count]),
    }
    sides = {name: lambda order=order: order.epoch(0) for name, order in orders.items()}
    for name, seconds in alternate(sides, options.repeats).items():
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"planning {count:,} samples, {name}: {statistics.median(seconds):.2f} s ({spread})")


if __name__ == "__main__":
    main()
