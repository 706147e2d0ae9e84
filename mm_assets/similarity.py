"""Which of many things are copies of a better one. The things are numbered from the best on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.intp]
Pairs = Iterator[tuple[Numbers, Numbers]]

_ONE_BY_ONE = 1024
_MOST_PAIRS = 1024**2
_BLOCK = 2048
_BITS = np.unpackbits(np.arange(2**16, dtype=np.uint16).view(np.uint8)).reshape(-1, 16).sum(axis=1, dtype=np.uint8)
# Of each frame's 256 bits, a smaller JPEG changes up to about 16, and unrelated photographs differ in about 100.
_MOST_BITS, _MOST_BITS_OF_64, _MOST_SHARE, _MOST_LEVELS = 26, 18, 0.3, 16


class Likeness(Protocol):
    def pairs(self, these: Numbers, those: Numbers) -> Pairs:
        """Each of `these` with each of `those` that it is a copy of, some at a time. A pair may repeat."""

    def distances(self, these: Numbers, those: Numbers) -> NDArray[Any]:
        """Between the two of each pair. Larger is less alike."""


def originals(likeness: Likeness, kinds: NDArray[np.uint64], may_stay: NDArray[np.bool_]) -> Numbers:
    """For each thing, the best one that stays and that it is a copy of; or itself.

    Only things of one kind are compared, and none is a copy of one that may not stay. A copy is near the very thing
    that stays, so a chain of small steps does not merge its ends.
    """
    found = np.arange(len(kinds))

    def pairs(these: Numbers, those: Numbers) -> Pairs:
        for copies, others in likeness.pairs(these, those[may_stay[those]]):
            wanted = (kinds[copies] == kinds[others]) & (others < copies)
            yield copies[wanted], others[wanted]

    def settle(things: Numbers) -> None:
        """`things` are no copies of any better one outside them."""
        if len(things) > _ONE_BY_ONE:
            better, worse = np.array_split(things, 2)
            settle(better)
            for copies, others in pairs(worse, better[found[better] == better]):
                np.minimum.at(found, copies, others)
            settle(worse[found[worse] == worse])
            return
        is_copy = np.zeros((len(things), len(things)), np.bool_)
        for copies, others in pairs(things, things):
            is_copy[np.searchsorted(things, copies), np.searchsorted(things, others)] = True
        for place in np.flatnonzero(is_copy.any(axis=1)):
            found[things[place]] = things[is_copy[place] & (found[things] == things)].min(initial=things[place])

    settle(found.copy())
    return found


def _equal(ours: NDArray[Any], theirs: NDArray[Any], these: Numbers, those: Numbers) -> Pairs:
    """The pairs whose values are equal, without looking at the others."""
    order = np.argsort(theirs, kind="stable")
    ranked, those = theirs[order], those[order]
    firsts = np.searchsorted(ranked, ours)
    counts = np.searchsorted(ranked, ours, "right") - firsts
    limits = np.flatnonzero(np.diff(np.cumsum(counts) // _MOST_PAIRS)) + 1
    for some, starts, sizes in zip(*(np.split(each, limits) for each in (these, firsts, counts)), strict=True):
        yield some.repeat(sizes), those[np.arange(sizes.sum()) + (starts - np.cumsum(sizes) + sizes).repeat(sizes)]


@dataclass(frozen=True)
class Equal:
    values: NDArray[np.uint64]

    def pairs(self, these: Numbers, those: Numbers) -> Pairs:
        return _equal(self.values[these], self.values[those], these, those)

    def distances(self, these: Numbers, those: Numbers) -> NDArray[Any]:
        return np.zeros(len(these))


class NearHashes:
    """Of `perceptual_hash`. Two are compared only if one of the middle frame's first eight 16-bit words agrees."""

    def __init__(self, hashes: NDArray[np.uint8]) -> None:
        self._words, self._colours, self._moves = hashes[:, :96].view(np.uint16), hashes[:, 96:144], hashes[:, 144]
        self._next_64 = np.ascontiguousarray(hashes[:, 16:24]).view(np.uint64)[:, 0]

    def pairs(self, these: Numbers, those: Numbers) -> Pairs:
        for number, word in enumerate(self._words.T[:8]):
            # All smooth pictures agree in their empty words.
            telling = those[word[those] > 0] if number else those
            for ours, theirs in _equal(word[these], word[telling], these, telling):
                bits = _BITS[(self._next_64[ours] ^ self._next_64[theirs]).view(np.uint16)]
                near = (bits[::4] + bits[1::4] + bits[2::4] + bits[3::4] <= _MOST_BITS_OF_64) & (ours != theirs)
                ours, theirs = ours[near], theirs[near]
                near = self._are_copies(ours, theirs)
                yield ours[near], theirs[near]

    def _are_copies(self, these: Numbers, those: Numbers) -> NDArray[np.bool_]:
        """A smooth picture sets few bits, so those that differ must also be few beside those that are set."""
        most = np.minimum(_MOST_BITS, _MOST_SHARE * _BITS[self._words[these] | self._words[those]].sum(axis=1) / 3)
        levels = np.abs(self._colours[these].astype(np.int16) - self._colours[those]).max(axis=1)
        is_near = (self.distances(these, those) <= most) & (levels <= _MOST_LEVELS)
        return np.asarray(is_near & (self._moves[these] == self._moves[those]))

    def distances(self, these: Numbers, those: Numbers) -> NDArray[Any]:
        """The bits that differ, in the mean of the three frames."""
        return np.asarray(_BITS[self._words[these] ^ self._words[those]].sum(axis=1) / 3)


@dataclass(frozen=True)
class NearVectors:
    vectors: NDArray[np.float32]
    """`[N, D]`, each of length 1."""
    cosine: float

    def pairs(self, these: Numbers, those: Numbers) -> Pairs:
        blocks = (np.split(each, range(_BLOCK, len(each), _BLOCK)) for each in (these, those))
        for ours, theirs in product(*blocks):
            # Rounding must not keep equal vectors below a cosine of 1.
            near = np.flatnonzero(self.vectors[ours] @ self.vectors[theirs].T >= self.cosine - 1e-6)
            yield ours[near // len(theirs)], theirs[near % len(theirs)]

    def distances(self, these: Numbers, those: Numbers) -> NDArray[Any]:
        return np.asarray(1 - np.einsum("ij,ij->i", self.vectors[these], self.vectors[those]))
