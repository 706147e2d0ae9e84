"""A Lightning data module for any of the loaders. Needs the `lightning` extra."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from mm_assets.errors import UsageError
from mm_assets.shards.dataset import NotFound
from mm_assets.training.blend import Paths, read_blend, resumed_paths
from mm_assets.training.loader import Batch, Loader, whole_number

try:
    from lightning.pytorch import LightningDataModule
except ImportError as error:
    raise ImportError("The data module needs Lightning: pip install lightning") from error

logger = logging.getLogger(__name__)


class _Default(str):
    """Tells an argument that was left out from one of the same text."""


_TEST_OR_VAL = _Default("val")


class DataModule(LightningDataModule):  # type: ignore[misc]
    """Training, validation and test loaders made by `loader`, with the training position kept in checkpoints.

        DataModule(diffusion_loader, "out/current", micro_batch_size=2, global_batch_size=16, seq_length=2048)

    `global_batch_size` sets the Trainer's gradient accumulation, and makes `full_batches` the default. Validation
    reads `val_split` of the versions being trained on, or of `val_path`; testing likewise. Other options go to
    `loader`.
    """

    def __init__(
        self,
        loader: Callable[..., Loader],
        path: Paths,
        micro_batch_size: int = 1,
        global_batch_size: int | None = None,
        *,
        num_workers: int = 0,
        pin_memory: bool = False,
        persistent_workers: bool = False,
        split: str = "train",
        val_path: Paths | None = None,
        val_split: str = "val",
        test_path: Paths | None = None,
        test_split: str = _TEST_OR_VAL,
        **options: Any,
    ) -> None:
        super().__init__()
        if "batch_size" in options:
            raise UsageError("The data module takes micro_batch_size, for one rank, in place of batch_size.")
        self.micro_batch_size = whole_number("micro_batch_size", micro_batch_size, 1)
        self.global_batch_size = global_batch_size
        if global_batch_size is not None:
            whole_number("global_batch_size", global_batch_size, 1)
            options.setdefault("full_batches", True)
        # Validation repeats nothing, so a rank may have no batch.
        self.allow_zero_length_dataloader_with_multiple_devices = True
        self._make, self._path, self._split = loader, path, split
        self._held_out = {"val": (val_path, val_split), "test": (test_path, test_split)}
        self._start = {name: options.pop(name) for name in ("state", "consumed_samples") if name in options}
        self._weights = options.pop("weights", None)
        self._options = options | {
            "batch_size": self.micro_batch_size,
            "num_workers": num_workers,
            "pin_memory": pin_memory,
            "persistent_workers": persistent_workers,
        }
        self._stream: Stream | None = None

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.trainer is not None and self.global_batch_size is not None:
            steps = self._accumulation((self._options | self._ranks())["world_size"])
            if self.trainer.accumulate_grad_batches not in (1, steps):
                raise UsageError(
                    f"global_batch_size={self.global_batch_size} needs accumulate_grad_batches={steps}, but the "
                    f"Trainer has {self.trainer.accumulate_grad_batches}. Set only one of them."
                )
            self.trainer.accumulate_grad_batches = steps

    def teardown(self, stage: str) -> None:
        if self._stream is not None:
            self._stream.close()

    def train_dataloader(self) -> Stream:
        ranks = self._ranks()
        if self._stream is not None and any(getattr(self._stream.loader, name) != ranks[name] for name in ranks):
            # It was asked for before the Trainer's ranks were known, say for its length.
            self._start, self._stream = {"state": self._stream.state_dict()}, None
        if self._stream is None:
            options = self._options | ranks | self._start
            loader = self._make(self._path, split=self._split, training=True, weights=self._weights, **options)
            self._stream = Stream(loader, self._accumulation(loader.world_size))
        return self._stream

    def val_dataloader(self) -> Loader | list[Loader]:
        """Of the datasets that have the split. While fitting, an empty list tells Lightning that none has."""
        path, split = self._held_out["val"]
        if self.trainer is not None and self.trainer.state.fn == "fit":
            self.train_dataloader()  # fixes the versions; the sanity check asks for validation first
        try:
            loader = self._evaluation(path, split)
        except NotFound as error:
            if path is not None or not self._trained_on():
                raise
            logger.warning("%s", error)
            paths = [each for each in self._trained_on() if self._has_split(each, split)]
            return self._evaluation(paths, split) if paths else []
        return loader if loader.samples_per_epoch else []

    def test_dataloader(self) -> Loader:
        """By default of the `test` split, and of `val` where the datasets lack one."""
        path, split = self._held_out["test"]
        if split is _TEST_OR_VAL:
            with suppress(NotFound):
                return self._evaluation(path, "test")
        return self._evaluation(path, str(split))

    def state_dict(self) -> dict[str, Any]:
        return dict(self._start.get("state") or {}) if self._stream is None else self._stream.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not state_dict:
            return
        self._start = {"state": state_dict}
        if self._stream is not None:
            self._stream.load_state_dict(state_dict)

    def _trained_on(self) -> list[Any]:
        """The fixed paths of the training data, once it is open or a state names it."""
        if self._stream is not None:
            return [source.path for source in self._stream.loader.sources]
        given, saved = read_blend(self._path, self._weights)[0], self.state_dict().get("datasets", [])
        return resumed_paths(given, saved) if len(given) == len(saved) else []

    def _evaluation(self, path: Paths | None, split: str) -> Loader:
        path = path or self._trained_on() or self._path
        return self._make(path, split=split, training=False, **(self._options | self._ranks()))

    def _has_split(self, path: Any, split: str) -> bool:
        try:
            self._evaluation([path], split)
        except NotFound:
            return False
        return True

    def _ranks(self) -> dict[str, int]:
        """The Trainer's, unless the options give others, as under tensor or pipeline parallelism."""
        if self.trainer is None or self._options.get("world_size") is not None:
            return {}
        return {"rank": self.trainer.global_rank, "world_size": self.trainer.world_size}

    def _accumulation(self, world_size: int) -> int:
        if self.global_batch_size is None:
            return 1
        steps, rest = divmod(self.global_batch_size, self.micro_batch_size * world_size)
        if rest:
            raise UsageError(
                f"global_batch_size={self.global_batch_size} must be a multiple of micro_batch_size="
                f"{self.micro_batch_size} times {world_size} rank(s)."
            )
        return steps


class Stream:
    """A loader's epochs end to end, cut into pieces as long as the first, in whole optimizer steps.

    Lightning asks for the length once and counts batches against it, also across a resume, while the number of packs
    differs a little between epochs. Cut this way, no batch is lost or given twice wherever Lightning ends an epoch.
    """

    def __init__(self, loader: Loader, accumulation: int) -> None:
        self.loader = loader
        self._length = max(loader.batches_in_epoch(0) // accumulation, 1) * accumulation
        self._batches: Iterator[Batch] | None = None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        if self._batches is None:
            self._batches = _endless(self.loader)
        try:
            yield from islice(self._batches, self._length)
        except GeneratorExit:
            raise
        except BaseException:
            # A failed generator gives nothing more. The loader still knows its position.
            self.close()
            raise

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.close()
        self.loader.load_state_dict(state)

    def close(self) -> None:
        """End the running pass and its workers. The position stays."""
        self._batches = None
        self.loader.close()


def _endless(loader: Loader) -> Iterator[Batch]:
    while True:
        if not len(loader) and not loader.batches_in_epoch(loader.epoch + 1):
            raise UsageError(f"Rank {loader.rank} has no batch to train on. Use remainder='repeat'.")
        yield from loader
