"""`export`: one split of a version, in a folder that appears whole or not at all."""

from __future__ import annotations

import dataclasses
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import pyarrow.compute as pc

from mm_assets.errors import BuildError, UsageError
from mm_assets.exporting.automodel import Automodel
from mm_assets.exporting.fastvideo import FastVideo
from mm_assets.exporting.samples import Split
from mm_assets.shards.dataset import Dataset
from mm_assets.storage import LockHeld, Storage, open_storage
from mm_assets.urls import is_url, public_url
from mm_assets.words import counted, some


class Trainer(Protocol):
    """Making one refuses a split that the trainer would train wrongly on."""

    name: str
    latents: str
    """`scaled` or `raw`."""

    @property
    def tensors(self) -> Collection[str]:
        """Those that it is given beside the latent and the text, where a dataset has them."""

    def warnings(self) -> Iterator[str]: ...

    def write(self, storage: Storage, folder: Path) -> None:
        """Fill `storage`, which will then be moved to `folder`."""


TRAINERS: dict[str, Callable[[Split], Trainer]] = {"automodel": Automodel, "fastvideo": FastVideo}


@dataclass(frozen=True)
class ExportResult:
    path: str
    trainer: str
    latents: str
    """`scaled` or `raw`."""
    dataset: str
    """The version's fixed path."""
    version: int
    split: str
    samples: int
    other_splits: dict[str, int]
    """The samples that were not written, by split."""
    warnings: list[str]


def export(
    dataset: str | os.PathLike[str], folder: str | os.PathLike[str], trainer: str, *, split: str = "train"
) -> ExportResult:
    """Write one split as `trainer` reads it, into a new or empty `folder`. No model is loaded.

    A folder holds only one split, because FastVideo trains on every file below the folder that it is given.
    """
    if trainer not in TRAINERS:
        raise UsageError(f"There is no export for {trainer!r}. Choose from: {', '.join(TRAINERS)}.")
    version = Dataset(dataset)
    target = _free_folder(os.fspath(folder), version)
    samples = Split(version, split)
    writer, others = TRAINERS[trainer](samples), version.manifest.splits
    result = ExportResult(
        path=str(target),
        trainer=trainer,
        latents=writer.latents,
        dataset=version.path,
        version=version.manifest.version,
        split=split,
        samples=others.pop(split),
        other_splits=others,
        warnings=[*_left_out(samples, writer), *writer.warnings()],
    )
    try:
        with _staging(target) as storage:
            writer.write(storage, target)
            storage.write("export.json", json.dumps(dataclasses.asdict(result), indent=1).encode() + b"\n")
    except LockHeld:
        raise BuildError(f"Another export is writing {target}. Wait for it, or name another folder.") from None
    except OSError as error:
        raise BuildError(f"Nothing was exported to {target}: {error}. Mend that, or name another folder.") from None
    return result


def _free_folder(typed: str, version: Dataset) -> Path:
    if is_url(typed):
        raise UsageError(f"These trainers read local files, and {public_url(typed)} is a URL. Name a folder.")
    target = Path(os.path.realpath(os.path.expanduser(typed)))
    if target.is_relative_to(version.path):
        raise UsageError(f"{target} is inside the version, which a later build may remove. Name another folder.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{target} is there already, and an export replaces nothing. Name a new or empty folder.")
    if os.path.ismount(target) or target == Path.cwd():
        raise UsageError(f"An export is moved into place, which {target} does not allow. Name a new folder inside it.")
    return target


@contextmanager
def _staging(target: Path) -> Iterator[Storage]:
    """A hidden folder beside `target`, and on the same file system. What a killed export left there is removed."""
    beside = open_storage(target.with_name(f".{target.name}.mm-assets-export"))
    with beside.lock("export", wait=False):
        try:
            beside.remove("unfinished")
            yield open_storage(beside.url("unfinished"))
            # This replaces an empty folder, and fails on one that has been given a file meanwhile.
            os.rename(beside.url("unfinished"), target)
        finally:
            shutil.rmtree(beside.url(), ignore_errors=True)


def _left_out(split: Split, trainer: Trainer) -> Iterator[str]:
    if names := [f"`{name}`" for name in split.manifest.more_tensors if name not in trainer.tensors]:
        yield f"{trainer.name} has no place for these tensors, so they are left out: {some(names)}."
    captions = pc.list_value_length(split.dataset.index(["caption_tokens"], split.name)["caption_tokens"])
    if several := pc.sum(pc.greater(captions, 1)).as_py():
        yield f"{trainer.name} takes one caption, so only the first is written for {counted(several, 'sample')}."
