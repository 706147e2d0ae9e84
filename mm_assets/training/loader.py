"""The DataLoader that every task shares: order, ranks, blending, resume and workers.

A task supplies only a `Feed`: how many samples each dataset has, and a function from draws to a batch.

    def clip_loader(path, batch_size, *, split="train", image_size=224, **options: Unpack[LoaderOptions]) -> Loader:
        def prepare(paths: list[Any], training: bool) -> Feed:
            datasets = [open_samples(path, split) for path in paths]
            sources = [Source.of(one) for one in datasets]
            return Feed(sources, ClipBatches(datasets, image_size, training))

        return Loader(path, prepare, batch_size, split, **options)
"""

from __future__ import annotations

import logging
import operator
import weakref
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict, get_args

import numpy as np
import torch
from torch.utils.data import DataLoader

from mm_assets.errors import DatasetError, UsageError
from mm_assets.training.blend import Paths, read_blend, resumed_paths
from mm_assets.training.more_tensors import require_same_tensors
from mm_assets.training.narrow import Ints, Numbering, joined, narrow, parts
from mm_assets.training.order import Draw, Epoch, Order, Remainder, deal
from mm_assets.training.passes import Batches, Pass, Requests
from mm_assets.training.samples import Samples
from mm_assets.training.transport import BUFFERS_PER_WORKER, Parcel

logger = logging.getLogger(__name__)

Batch = dict[str, Any]
Rows = list[list[Draw]]


@dataclass(frozen=True)
class Source:
    """One opened dataset. Its usable samples are numbered from 0 to `size`, and `Draw.sample` is such a number."""

    path: Any  # fixed and JSON-able: given to `prepare` again, it opens the same data
    version: int | str | None  # a resume refuses another
    size: int
    left_out: Mapping[str, int] = field(default_factory=dict)  # reason -> count, not part of `size`
    fingerprint: str | None = None  # of the content, where `version` is only a number; a resume refuses another
    tensors: Mapping[str, str] = field(default_factory=dict)  # name -> dtype, of those beside the task's own

    @classmethod
    def of(cls, samples: Samples) -> Source:
        """All of an opened split."""
        return cls(samples.path, samples.version, len(samples), {}, samples.fingerprint, samples.more_tensors)


@dataclass(frozen=True)
class Feed:
    """What a task gives the loader.

    `collate` is picklable and runs in the workers. It gets one list of draws for each row of the batch (a single
    draw, or a pack's) and returns a dict with a flat list of `keys`; the loader adds `consumed_samples`.
    """

    sources: Sequence[Source]
    collate: Callable[[Rows], Batch]
    lengths: Sequence[Ints] | None = None  # to pack: [size] for each source, 1 to `capacity`
    capacity: int = 0
    shapes: Sequence[Ints] | None = None  # to batch equal shapes: [size, k] for each source


class LoaderOptions(TypedDict, total=False):
    """The options that every loader takes. `Loader` describes them."""

    seed: int
    rank: int | None
    world_size: int | None
    num_workers: int
    consumed_samples: int
    state: Mapping[str, Any] | None
    weights: Sequence[float] | None
    training: bool | None
    shuffle: bool | None
    remainder: Remainder | None
    full_batches: bool
    pin_memory: bool
    persistent_workers: bool
    prefetch_factor: int | None
    multiprocessing_context: Any
    timeout: float


class Loader(DataLoader[Batch]):
    """One pass is the rest of an epoch, and the next pass is the next epoch.

    - `prepare(paths, training)` opens the datasets. It is called again if a saved state names other versions.
    - `rank` and `world_size` come from torch.distributed unless given.
    - `consumed_samples`, from any batch of any rank, resumes after that batch. `state`, from `state_dict`, does
      too, on the same versions of the datasets at `path`, and refuses other data.
    - `training` is true for the split "train". Without it there is no shuffling, weighting, dropping or repeating,
      and a pass that was broken off starts again.
    - `remainder` ("drop" or "repeat") says how ranks get equal numbers of batches where short last batches cannot
      do it; with `full_batches` there are no short ones.
    """

    def __init__(
        self,
        path: Paths,
        prepare: Callable[[list[Any], bool], Feed],
        batch_size: int,
        split: str = "train",
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        num_workers: int = 0,
        consumed_samples: int = 0,
        state: Mapping[str, Any] | None = None,
        weights: Sequence[float] | None = None,
        training: bool | None = None,
        shuffle: bool | None = None,
        remainder: Remainder | None = None,
        full_batches: bool = False,
        pin_memory: bool = False,
        persistent_workers: bool = False,
        prefetch_factor: int | None = None,
        multiprocessing_context: Any = None,
        timeout: float = 0,
    ) -> None:
        self.split = split
        self.training = split == "train" if training is None else training
        self.shuffle = self.training if shuffle is None else shuffle
        self.seed = whole_number("seed", seed, 0)
        self.rank, self.world_size = _place(rank, world_size)
        if remainder is not None and remainder not in get_args(Remainder):
            raise UsageError(f"remainder must be 'drop', 'repeat' or 'keep', not {remainder!r}.")
        self.remainder: Remainder = (remainder or "drop") if self.training else "keep"
        self.full_batches = full_batches
        self.rows = whole_number("batch_size", batch_size, 1)
        self._prepare = prepare
        self._batches, self._requests = Batches(), Requests(self.rank, self.world_size)
        self._requests.loader = weakref.ref(self)
        self._running: Pass | None = None
        self._anchored: weakref.finalize[..., Loader] | None = None
        self.consumed_samples: int = 0
        self._given, self._weights = read_blend(path, weights)

        workers = whole_number("num_workers", num_workers, 0) > 0
        super().__init__(
            self._batches,
            batch_size=None,
            sampler=self._requests,
            collate_fn=Parcel.around if pin_memory and not workers else _unchanged,
            num_workers=num_workers,
            pin_memory=pin_memory,
            persistent_workers=persistent_workers and workers,
            prefetch_factor=prefetch_factor if workers else None,
            multiprocessing_context=multiprocessing_context if workers else None,
            timeout=timeout if workers else 0,
            # Otherwise each pass draws from torch's global generator, and a resumed run's noise would differ.
            generator=torch.Generator().manual_seed(self.seed),
        )
        # The batches are made here and not by DataLoader, but trainers read this attribute.
        object.__setattr__(self, "batch_size", self.rows)

        self._sources: Sequence[Source] = []
        if state is not None:
            if consumed_samples:
                raise UsageError("Both `state` and `consumed_samples` were given. The state holds the position.")
            self.load_state_dict(state)
        else:
            self._open(prepare(self._given, self.training))
            self._seek(consumed_samples)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._requests.loader = weakref.ref(self)

    @property
    def sources(self) -> Sequence[Source]:
        return self._sources

    @property
    def samples_per_epoch(self) -> int:
        return len(self._order)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self.consumed_samples // max(len(self._order), 1)

    @property
    def left_out(self) -> dict[str, int]:
        """How many samples no epoch holds, by reason."""
        return dict(sum((Counter(source.left_out) for source in self._sources), Counter[str]()))

    def batches_in_epoch(self, number: int) -> int:
        """This rank's batches in a whole epoch. Only packs, and buckets of a blend, make it vary."""
        return len(self._pass(number, 0).deal)

    def __len__(self) -> int:
        """This rank's batches in the pass that is running, or else in the next one."""
        return len((self._running or self._next_pass()).deal)

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        current = self._running = self._requests.current = self._next_pass()
        # While a worker's buffer is held here, torch finds it mapped when it comes again.
        mapped: deque[torch.Tensor] = deque(maxlen=BUFFERS_PER_WORKER * self.num_workers)
        batches = super().__iter__()
        self._anchor(batches)
        try:
            for batch in batches:
                if isinstance(batch, Parcel):
                    mapped.append(batch.buffer)
                    batch = batch.unwrap()
                # The position follows what was handed out, not what the workers have fetched ahead.
                self.consumed_samples = batch["consumed_samples"]
                if self.training:
                    self._start = self.consumed_samples
                yield batch
                if self._running is not current:
                    raise UsageError("This pass was ended by a newer pass, a loaded state or `close`.")
            self._start = self.consumed_samples = current.end
        finally:
            if self._running is current:
                self._running = None
                self._anchor(self._iterator)

    def close(self) -> None:
        """Let persistent workers go. The position stays, and another pass starts new ones."""
        self._iterator = self._running = None
        self._anchor(None)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, as plain data. In training it is equal on all ranks."""
        return {
            "consumed_samples": self.consumed_samples,
            "datasets": [
                {"path": source.path, "version": source.version, "fingerprint": source.fingerprint}
                for source in self._sources
            ],
            "split": self.split,
            "seed": self.seed,
            "order": self._digest,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position, with its seed, in the versions that it names of this loader's datasets."""
        if missing := {"consumed_samples", "datasets", "split", "seed", "order"} - set(state):
            raise UsageError(f"This is not a loader's state: it lacks {', '.join(sorted(missing))}.")
        if (len(state["datasets"]), state["split"]) != (len(self._given), self.split):
            raise UsageError(
                f"The state is of the split {state['split']!r} of {len(state['datasets'])} dataset(s), and this "
                f"loader reads the split {self.split!r} of {len(self._given)}."
            )
        opened = [source.path for source in self._sources]
        paths, feed = resumed_paths(opened or self._given, state["datasets"]), None
        if paths != opened or state["seed"] != self.seed:
            try:
                feed = self._prepare(paths, self.training)
            except (DatasetError, UsageError) as error:
                raise type(error)(
                    f"The saved state needs {', '.join(map(str, paths))}, which cannot be opened: {error} "
                    "`mm-assets pin` keeps a version for as long as a run needs it."
                ) from error
        for source, saved in zip(feed.sources if feed else self._sources, state["datasets"], strict=True):
            if (source.version, source.fingerprint) != (saved["version"], saved.get("fingerprint")):
                problem = "has changed since the state was saved"
                if source.path != saved["path"]:
                    problem = f"holds other data than {saved['path']}, on which the state was saved"
                raise DatasetError(
                    f"{source.path} {problem}, so it cannot be resumed. Give the data that the run was trained on, "
                    "or go on with this data by passing only `consumed_samples`."
                )
        if feed is not None:
            self.seed = state["seed"]
            self._open(feed)
        if state["order"] != self._digest:
            raise UsageError(
                "The state was saved with another order of samples: the data, or an option that filters, weighs, "
                "packs or buckets them, differs. Use the same options, or pass only `consumed_samples`."
            )
        self._seek(state["consumed_samples"])

    def _anchor(self, batches: object) -> None:
        """Keep torch's iterator out of any reference cycle that the loader dies in, such as a Trainer's.

        The collector would close its queues first, and it would then wait five seconds for each worker.
        """
        if self._anchored is not None:
            self._anchored.detach()
        self._anchored = (
            weakref.finalize(self, _unchanged, batches) if batches is not None and self.num_workers else None
        )

    def _open(self, feed: Feed) -> None:
        require_same_tensors([(source.path, source.tensors) for source in feed.sources])
        weights = self._weights if self.training else None
        for source, weight in zip(feed.sources, weights or [0.0] * len(feed.sources), strict=True):
            reasons = ", ".join(f"{count} {reason}" for reason, count in source.left_out.items() if count)
            if not source.size and (weight or (self.training and not any(each.size for each in feed.sources))):
                raise UsageError(
                    f"The split {self.split!r} of {source.path} has no sample to train on"
                    + (f": all are left out ({reasons}). Loosen the options that do so." if reasons else ".")
                )
            if reasons and self.rank == 0:
                logger.warning("%s: using %d samples and leaving out %s", source.path, source.size, reasons)
        self._order = Order(
            [source.size for source in feed.sources],
            self.seed,
            self.shuffle,
            weights,
            lengths=None if feed.lengths is None else narrow(np.concatenate(feed.lengths)),
            capacity=feed.capacity,
            buckets=None if feed.shapes is None else _number_rows(feed.shapes),
            bucket_size=0 if feed.shapes is None else self.rows,
            training=self.training,
        )
        self._batches.samples = len(self._order)
        self._digest = self._order.digest()
        self._sources, self._batches.collate = feed.sources, feed.collate
        self._planned: tuple[int, Epoch] | None = None
        self.close()  # persistent workers hold the datasets that were open before

    def _seek(self, consumed_samples: int) -> None:
        self._start = self.consumed_samples = whole_number("consumed_samples", consumed_samples, 0)
        self._running = None

    def _next_pass(self) -> Pass:
        size = len(self._order)
        number, position = divmod(self._start, max(size, 1))
        current = self._pass(number, position)
        if self.remainder == "drop" and not len(current.deal):
            # What is left of this epoch is the part to drop.
            current = self._pass(number + 1, 0)
            if not len(current.deal):
                raise UsageError(
                    f"{size} samples are too few to give {self.world_size} rank(s) a batch each. "
                    "Use remainder='repeat', or fewer ranks or a smaller batch."
                )
        return current

    def _pass(self, number: int, position: int) -> Pass:
        if self._planned is None or self._planned[0] != number:
            self._planned = None  # so that its memory is free for the next
            self._planned = number, self._order.epoch(number)
        epoch = self._planned[1]
        first = bisect_right(epoch.bounds, position) - 1
        bucketed = self._order.buckets is not None
        groups, per_batch = len(epoch.bounds) - 1 - first, 1 if bucketed else self.rows
        mine = deal(groups, per_batch, self.rank, self.world_size, self.remainder, self.full_batches)
        return Pass(epoch, number * len(self._order), position, first, mine, bucketed)


def whole_number(name: str, value: Any, least: int) -> int:
    """`value` as an int, or an error that names the option."""
    try:
        number = operator.index(value)
    except TypeError:
        number = least - 1
    if number < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return number


def _place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if world_size is None:
        world_size = torch.distributed.get_world_size() if distributed else 1
    world_size = whole_number("world_size", world_size, 1)
    if rank is None:
        if world_size > 1 and not distributed:
            raise UsageError("world_size was given without rank, and torch.distributed is not running. Give both.")
        rank = torch.distributed.get_rank() if world_size > 1 else 0
    if whole_number("rank", rank, 0) >= world_size:
        raise UsageError(f"rank must be below world_size ({world_size}), not {rank}.")
    return rank, world_size


def _number_rows(shapes: Sequence[Ints]) -> Ints:
    """Each row's place among the sorted distinct rows."""
    number = Numbering()
    found = joined((number(each[part]) for each in shapes for part in parts(len(each))), sum(map(len, shapes)))
    rows = number.rows
    places: Ints = narrow(np.argsort(sorted(range(len(rows)), key=rows.__getitem__)))[found]
    return places


def _unchanged(batch: Any) -> Any:
    return batch
