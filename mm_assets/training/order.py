"""The order of an epoch, and which rank gets which part of it.

An epoch is one sequence of samples cut into groups: single samples, packs, or buckets' batches. It depends on the
seed, the epoch's number and the datasets, never on ranks or workers, and every epoch is equally long. So one number,
`consumed_samples`, names a place in it for any number of ranks. `deal` shares out the groups after that place.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from mm_assets.training.packing import Ints, plan_packs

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
    """Samples in order, as parallel arrays. Group `g` is `bounds[g]:bounds[g + 1]`."""

    sources: Ints
    samples: Ints
    passes: Ints
    bounds: Ints
    seed: int

    def draws(self, start: int, stop: int) -> list[Draw]:
        columns = (column[start:stop].tolist() for column in (self.sources, self.samples, self.passes))
        return [Draw(source, sample, epoch, self.seed) for source, sample, epoch in zip(*columns, strict=True)]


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
        quotas = self.quotas()
        parts = [self._take(source, number * quota, quota) for source, quota in enumerate(quotas)]
        sources = np.repeat(np.arange(len(quotas)), quotas)
        samples, passes = (np.concatenate(column) for column in zip(*parts, strict=True))
        order = np.arange(len(self))
        if self.shuffle and len(quotas) > 1:
            order = np.random.default_rng([_BLEND, number, self.seed]).permutation(order)
        flat = ((np.cumsum(self.sizes) - self.sizes)[sources] + samples)[order]

        rng = np.random.default_rng([_GROUPS, number, self.seed])
        bounds = np.arange(len(self) + 1)
        if self.lengths is not None:
            grouped, bounds = plan_packs(self.lengths[flat], self.capacity, rng)
            order = order[grouped]
        elif self.buckets is not None:
            grouped, bounds = _fill_buckets(self.buckets[flat], self.bucket_size, rng if self.shuffle else None)
            order = order[grouped]
        return Epoch(sources[order], samples[order], passes[order], bounds, self.seed)

    def digest(self) -> str:
        """Equal for two orders in which `consumed_samples` means the same."""
        settings = (list(self.sizes), self.quotas(), self.seed, self.shuffle, self.capacity, self.bucket_size)
        digest = hashlib.sha256(repr(settings).encode())
        for array in (self.lengths, self.buckets):
            if array is not None:
                digest.update(array.astype("<i8").tobytes())
        return digest.hexdigest()[:16]

    def _take(self, source: int, start: int, count: int) -> tuple[Ints, Ints]:
        """Part of a dataset's endless run of shuffled passes, so no sample comes twice before all have come once."""
        if count == 0:
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        size = self.sizes[source]
        passes = np.arange(start, start + count) // size
        runs = [
            np.random.default_rng([_PASS, source, number, self.seed]).permutation(size)
            if self.shuffle
            else np.arange(size)
            for number in range(passes[0], passes[-1] + 1)
        ]
        return np.concatenate(runs)[start % size :][:count], passes


def _fill_buckets(buckets: Ints, size: int, rng: np.random.Generator | None) -> tuple[Ints, Ints]:
    """Batches of at most `size` samples of one bucket each, as `(order, bounds)`."""
    order = np.argsort(buckets, kind="stable")
    within = np.arange(len(order)) - np.searchsorted(buckets[order], buckets[order])
    batches = np.cumsum(within % size == 0) - 1
    if rng is not None and len(order):
        batches = rng.permutation(batches[-1] + 1)[batches]
    return order[np.argsort(batches, kind="stable")], np.concatenate([[0], np.cumsum(np.bincount(batches))])


@dataclass(frozen=True)
class Deal:
    """One rank's batches. Batch `b` is the groups `starts[b]:stops[b]`; a number past the last group wraps round."""

    starts: Ints
    stops: Ints
    taken: Ints  # how many groups all ranks together have passed after each batch

    def __len__(self) -> int:
        return len(self.starts)


def deal(groups: int, batch_size: int, rank: int, world_size: int, remainder: Remainder, full_batches: bool) -> Deal:
    """Share out `groups` groups in steps of one batch a rank. Dealing again after any step gives the same rest.

    The last batches are made short so that no group need be dropped or repeated. `remainder` decides what that
    cannot mend, and with `full_batches` it decides the whole last step. "keep" leaves some ranks a batch short.
    """
    step = batch_size * world_size
    whole, rest = divmod(groups, step)
    sizes = np.full(whole + (rest > 0), step, np.int64)
    if rest:
        if remainder == "keep" or (rest >= world_size and not full_batches):
            sizes[-1] = rest
        elif whole and batch_size > 1 and not full_batches:
            sizes[-2:] = step + rest - world_size, world_size
        elif remainder == "repeat":
            sizes[-1] = step if full_batches else world_size
        else:
            sizes = sizes[:-1]
    taken = np.cumsum(sizes)
    each, extra = np.divmod(sizes, world_size)
    starts = taken - sizes + rank * each + np.minimum(rank, extra)
    stops = starts + each + (rank < extra)
    # The last step ends the epoch, whether it dropped groups or repeated some.
    taken[-1:] = groups
    mine = stops > starts
    return Deal(starts[mine], stops[mine], taken[mine])
