"""The order of an epoch, and which rank gets which part of it.

An epoch is one sequence of samples cut into groups: single samples, packs, or buckets' batches. It depends on the
seed, the epoch's number and the datasets, never on ranks or workers, and every epoch is equally long. So one number,
`consumed_samples`, names a place in it for any number of ranks. `deal` shares out the groups after that place.
"""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np

from mm_assets.training.narrow import Ints, Ranking, counting, histogram, narrow, parts, running_totals
from mm_assets.training.packing import plan_packs

Remainder = Literal["drop", "repeat", "keep"]

_PASS, _BLEND, _GROUPS, _SAMPLE = range(4)


class Draw(NamedTuple):
    """One use of one sample: number `sample` of dataset number `source`."""

    source: int
    sample: int
    epoch: int  # in a blend, how often this sample's own dataset has been gone through
    seed: int

    def rng(self) -> np.random.Generator:
        """Random numbers for this use (a crop, a caption), the same on any rank and in any worker."""
        return np.random.default_rng([_SAMPLE, self.source, self.sample, self.epoch, self.seed])


@dataclass(frozen=True)
class Epoch:
    """Samples in order, numbered over the datasets end to end. Group `g` is `bounds[g]:bounds[g + 1]`."""

    samples: Ints
    passes: Ints  # for each of `samples`, how often its dataset has been gone through
    bounds: Ints | range
    firsts: Sequence[int]  # the number of each dataset's first sample
    seed: int

    def draws(self, start: int, stop: int) -> list[Draw]:
        pairs = zip(self.samples[start:stop].tolist(), self.passes[start:stop].tolist(), strict=True)
        return [
            Draw(source := bisect_right(self.firsts, sample) - 1, sample - self.firsts[source], epoch, self.seed)
            for sample, epoch in pairs
        ]


@dataclass(frozen=True)
class Order:
    """All that decides the epochs. `lengths` and `buckets` run over the datasets' samples, end to end."""

    sizes: Sequence[int]
    seed: int = 0
    shuffle: bool = True
    weights: Sequence[float] | None = None
    lengths: Ints | None = None  # with `capacity`: groups are packs
    capacity: int = 0
    buckets: Ints | None = None  # with `bucket_size`: groups are batches from one bucket
    bucket_size: int = 0
    training: bool = True

    def __len__(self) -> int:
        return sum(self.sizes)

    def quotas(self) -> list[int]:
        """How many samples of an epoch each dataset gives: its share by weight, and at least one if it has any."""
        if self.weights is None:
            return list(self.sizes)
        exact = np.array(self.weights) / sum(self.weights) * len(self)
        quotas = np.floor(exact).astype(np.int64)
        quotas[np.argsort(quotas - exact, kind="stable")[: len(self) - quotas.sum()]] += 1
        for starved in np.flatnonzero((quotas == 0) & (exact > 0)):
            quotas[quotas.argmax()] -= 1
            quotas[starved] = 1
        return [int(quota) for quota in quotas]

    def epoch(self, number: int) -> Epoch:
        # Every pass of an evaluation without shuffling is the same one, so that they can be compared.
        number = number if self.shuffle or self.training else 0
        firsts = [0, *accumulate(self.sizes)][:-1]
        samples, passes = self._drawn(number, firsts)
        if self.shuffle and len(firsts) > 1:
            for column in (samples, passes):
                np.random.default_rng([_BLEND, number, self.seed]).shuffle(column)

        rng = np.random.default_rng([_GROUPS, number, self.seed])
        if self.lengths is not None:
            order, bounds = plan_packs(self.lengths[samples], self.capacity, rng)
        elif self.buckets is not None:
            order, bounds = _fill_buckets(self.buckets[samples], self.bucket_size, rng if self.shuffle else None)
        else:
            return Epoch(samples, passes, range(len(self) + 1), firsts, self.seed)
        return Epoch(samples[order], passes[order], bounds, firsts, self.seed)

    def digest(self) -> str:
        """Equal for two orders in which `consumed_samples` means the same."""
        settings = (list(self.sizes), self.quotas(), self.seed, self.shuffle, self.capacity, self.bucket_size)
        digest = hashlib.sha256(repr(settings).encode())
        for array in (self.lengths, self.buckets):
            if array is not None:
                for part in parts(len(array)):
                    digest.update(array[part].astype("<i8").tobytes())
        return digest.hexdigest()[:16]

    def _drawn(self, number: int, firsts: Sequence[int]) -> tuple[Ints, Ints]:
        """An epoch's samples and their passes, dataset by dataset.

        Each dataset is an endless run of shuffled passes, so no sample comes twice before all have come once.
        """
        samples, passes, counts, filled = np.empty(len(self), np.min_scalar_type(len(self))), [], [], 0
        for source, (size, quota) in enumerate(zip(self.sizes, self.quotas(), strict=True)):
            start, stop = number * quota, (number + 1) * quota
            while start < stop:
                turn, skipped = divmod(start, size)
                run = np.arange(firsts[source], firsts[source] + size, dtype=samples.dtype)
                if self.shuffle:
                    np.random.default_rng([_PASS, source, turn, self.seed]).shuffle(run)
                count = min(size - skipped, stop - start)
                samples[filled : filled + count] = run[skipped : skipped + count]
                start, filled = start + count, filled + count
                passes.append(turn)
                counts.append(count)
        return samples, np.repeat(narrow(np.array(passes, np.int64)), np.array(counts, np.int64))


def _fill_buckets(buckets: Ints, size: int, rng: np.random.Generator | None) -> tuple[Ints, Ints]:
    """Batches of at most `size` samples of one bucket each, as `(order, bounds)`."""
    counts = histogram(buckets)
    batches = -(-counts // size)
    ends = np.cumsum(batches)
    # Numbered bucket by bucket, batch `b` comes in place `places[b]`.
    places = counting(int(ends[-1]))
    if rng is not None:
        rng.shuffle(places)
    sizes = np.full(len(places), size, np.min_scalar_type(size))
    sizes[places[ends[counts > 0] - 1]] = (counts[counts > 0] - 1) % size + 1
    bounds, order, rank = running_totals(sizes), counting(len(buckets)), Ranking(len(counts))
    for part in parts(len(buckets)):
        batch, within = np.divmod(rank(buckets[part]), size)
        order[bounds[places[(ends - batches)[buckets[part]] + batch]] + within] = np.arange(part.start, part.stop)
    return order, bounds


@dataclass(frozen=True)
class Deal:
    """One rank's share of `groups` groups: `whole` steps of one batch a rank, then the steps of `last` groups."""

    groups: int
    batch_size: int
    rank: int
    world_size: int
    whole: int
    last: Sequence[int]

    def __len__(self) -> int:
        return self.whole + sum(size > self.rank for size in self.last)

    def __iter__(self) -> Iterator[tuple[range, int]]:
        """Each batch's groups, and how many all ranks together have passed after it.

        A number past the last group wraps round.
        """
        taken, steps = 0, self.whole + len(self.last)
        for step in range(steps):
            size = self.batch_size * self.world_size if step < self.whole else self.last[step - self.whole]
            each, extra = divmod(size, self.world_size)
            start, taken = taken + self.rank * each + min(self.rank, extra), taken + size
            if size > self.rank:
                # The last step ends the epoch, whether it dropped groups or repeated some.
                yield range(start, start + each + (self.rank < extra)), taken if step < steps - 1 else self.groups


def deal(groups: int, batch_size: int, rank: int, world_size: int, remainder: Remainder, full_batches: bool) -> Deal:
    """Share out `groups` groups in steps of one batch a rank. Dealing again after any step gives the same rest.

    The last batches are made short so that no group need be dropped or repeated. `remainder` decides what that
    cannot mend, and with `full_batches` it decides the whole last step. "keep" leaves some ranks a batch short.
    """
    step = batch_size * world_size
    whole, rest = divmod(groups, step)
    last = []
    if rest:
        if remainder == "keep" or (rest >= world_size and not full_batches):
            last = [rest]
        elif whole and batch_size > 1 and not full_batches:
            whole, last = whole - 1, [step + rest - world_size, world_size]
        elif remainder == "repeat":
            last = [step if full_batches else world_size]
    return Deal(groups, batch_size, rank, world_size, whole, last)
