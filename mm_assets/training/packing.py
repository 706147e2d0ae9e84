"""Planning packs of sequences over a whole epoch, from their lengths alone.

The work is done on the histogram of lengths. A pattern is the longest length left plus a subset-sum of others that
fills the rest, and one pattern makes many packs, so the cost grows with the distinct lengths and not the samples.
"""

from __future__ import annotations

import random
from bisect import bisect_left, bisect_right

import numpy as np

from mm_assets.training.narrow import Ints, Ranking, counting, histogram, narrow, parts, running_totals

# How many distinct lengths one subset-sum considers. With more to choose from, an exact fit comes well before this.
CANDIDATES = 40


def plan_packs(lengths: Ints, capacity: int, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """Put every sequence in one pack of at most `capacity` tokens, with the packs in random order.

    Returns `(order, bounds)`: pack `p` holds the sequences `order[bounds[p]:bounds[p + 1]]`, longest first.
    """
    if len(lengths) == 0:
        return np.zeros(0, np.int64), np.zeros(1, np.int64)
    if lengths.min() < 1 or lengths.max() > capacity:
        raise ValueError(f"lengths from {lengths.min()} to {lengths.max()} cannot be packed into {capacity} tokens")
    counts = histogram(lengths)
    distinct = np.flatnonzero(counts)
    unit = int(np.gcd.reduce(distinct))
    left = dict(zip((distinct // unit).tolist(), counts[distinct].tolist(), strict=True))
    patterns, repeats = _patterns(left, capacity // unit, random.Random(int(rng.integers(2**63))))

    sizes = np.array([len(pattern) for pattern in patterns])
    packs = np.repeat(counting(len(patterns)), repeats)
    rng.shuffle(packs)
    bounds = running_totals(narrow(sizes)[packs])

    # The k-th place that wants a length gets the k-th sequence of that length, in a random order.
    order, firsts = counting(len(lengths)), np.cumsum(counts) - counts
    rng.shuffle(order)
    by_length, rank = np.empty_like(order), Ranking(len(counts))
    for part in parts(len(order)):
        own = lengths[order[part]]
        by_length[firsts[own] + rank(own)] = order[part]
    listed = narrow(np.array([length * unit for pattern in patterns for length in pattern]))
    pattern_starts, rank = np.cumsum(sizes) - sizes, Ranking(len(counts))
    for part in parts(len(order)):
        places = np.arange(part.start, part.stop, dtype=bounds.dtype)
        pack = np.searchsorted(bounds, places, side="right") - 1
        wanted = listed[pattern_starts[packs[pack]] + (places - bounds[pack])]
        order[part] = by_length[firsts[wanted] + rank(wanted)]
    return order, bounds


def _patterns(left: dict[int, int], capacity: int, rng: random.Random) -> tuple[list[list[int]], list[int]]:
    """Patterns, and how many packs each makes, that use up `left` (length -> count) exactly."""
    live = sorted(left)
    patterns, repeats = [], []
    while live:
        longest = live[-1]
        left[longest] -= 1
        gap = capacity - longest
        uses = _quick_fill(gap, live, left, rng) or _fill(gap, _candidates(live, left, gap, rng), left)
        left[longest] += 1
        uses[longest] = uses.get(longest, 0) + 1

        times = min(left[length] // count for length, count in uses.items())
        if len(live) <= CANDIDATES:
            # With few lengths, small steps keep any one of them from running out while others still need it.
            times = -(-times // 16)
        for length, count in uses.items():
            left[length] -= count * times
            if not left[length]:
                del live[bisect_left(live, length)]
        patterns.append([length for length in sorted(uses, reverse=True) for _ in range(uses[length])])
        repeats.append(times)
    return patterns, repeats


def _quick_fill(gap: int, live: list[int], left: dict[int, int], rng: random.Random) -> dict[int, int]:
    """An exact fit found by look-up, or nothing. Among thousands of lengths it spares nearly every subset-sum."""
    if len(live) <= CANDIDATES:
        return {}
    uses: dict[int, int] = {}
    for _ in range(CANDIDATES):
        if left.get(gap, 0) > uses.get(gap, 0):
            return uses | {gap: uses.get(gap, 0) + 1}
        fitting = bisect_right(live, gap - live[0])
        if not fitting:
            break
        length = live[int(rng.random() * fitting)]
        rest = gap - length
        spare = left[length] - uses.get(length, 0)
        if spare and (rest > live[-1] or left.get(rest, 0) > uses.get(rest, 0) + (rest == length)):
            uses[length] = uses.get(length, 0) + 1
            gap = rest
    return {}


def _candidates(live: list[int], left: dict[int, int], gap: int, rng: random.Random) -> list[int]:
    """Lengths that fit in `gap`, in the order in which to try them: the plentiful and the long first."""
    fitting = bisect_right(live, gap)
    if fitting <= CANDIDATES:
        return sorted(live[:fitting], key=lambda length: -left[length] * length * rng.random())
    # Short sequences are what closes a gap, so they are kept for last.
    picks = {live[int(rng.random() * fitting)] for _ in range(CANDIDATES)}
    return sorted(picks | {live[fitting - 1]}, reverse=True)


def _fill(gap: int, candidates: list[int], left: dict[int, int]) -> dict[int, int]:
    """How many of each length come closest to `gap`. Bit `s` of `sums` says that a total of `s` can be made."""
    sums, mask = 1, (2 << gap) - 1
    steps = []
    for length in candidates:
        available, count = min(left[length], gap // length), 1
        while available:
            # Bundles of 1, 2, 4, ... make every count up to `available`.
            count = min(count, available)
            steps.append((sums, length, count))
            sums |= (sums << length * count) & mask
            available -= count
            count *= 2
        if sums >> gap:
            break
    total = sums.bit_length() - 1
    uses: dict[int, int] = {}
    for before, length, count in reversed(steps):
        if not (before >> total) & 1:
            uses[length] = uses.get(length, 0) + count
            total -= length * count
    return uses
