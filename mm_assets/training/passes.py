"""One rank's pass over an epoch, in the shapes that torch's DataLoader takes: a sampler and a dataset."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset, DistributedSampler, get_worker_info

from mm_assets.training.order import Deal, Draw, Epoch
from mm_assets.training.transport import Outbox, Parcel

Request = tuple[list[list[Draw]], int]  # the draws of each row of a batch, and `consumed_samples` after it


@dataclass(frozen=True)
class Pass:
    """One rank's batches from `position`, which lies in group `first`, to the end of an epoch."""

    epoch: Epoch
    before: int  # the samples of earlier epochs
    position: int
    first: int
    deal: Deal
    bucketed: bool

    @property
    def end(self) -> int:
        return self.before + int(self.epoch.bounds[-1])

    def requests(self) -> Iterator[Request]:
        bounds = self.epoch.bounds
        for groups, taken in self.deal:
            rows = []
            for number in range(self.first + groups.start, self.first + groups.stop):
                group = number % (len(bounds) - 1)
                begin = self.position if number == self.first else int(bounds[group])
                rows.append(self.epoch.draws(begin, int(bounds[group + 1])))
            if self.bucketed:
                rows = [[draw] for draw in rows[0]]
            yield rows, self.before + int(bounds[self.first + taken])


class Requests(DistributedSampler[Request]):
    """The sampler. It runs in the trainer's process, so workers, persistent or not, hold no position.

    It is a DistributedSampler so that Lightning does not put its own in its place. `set_epoch` has no effect.
    """

    current: Pass
    loader: weakref.ref[Sized]  # weak, so that a loader's workers end as soon as it is dropped

    def __init__(self, rank: int, world_size: int) -> None:
        super().__init__(range(0), world_size, rank)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Request]:
        return self.current.requests()

    def __len__(self) -> int:
        """This rank's batches, as `len(loader)`."""
        loader = self.loader()
        return 0 if loader is None else len(loader)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "loader"}


class Batches(Dataset[Any]):
    """The dataset: it answers a request with a whole batch."""

    collate: Callable[[list[list[Draw]]], dict[str, Any]]
    samples = 0

    def __init__(self) -> None:
        self._outbox = Outbox()  # empty here; each worker fills its own copy

    def __len__(self) -> int:
        """The samples of an epoch, on all ranks together. Trainers log it."""
        return self.samples

    def __getitem__(self, request: Request) -> dict[str, Any] | Parcel:
        def make_batch() -> dict[str, Any]:
            return self.collate(request[0]) | {"consumed_samples": request[1]}

        return make_batch() if get_worker_info() is None else self._outbox.parcel(make_batch)
