"""What the first release left behind: its outputs, its fingerprints and its interface. `record.py` wrote all three.

`outputs.tar.xz` holds a tiny T5, the input of `fingerprints.py`, and a folder for each of `PROJECTS`. A project has its
source, `recipe.yaml`, `out/` with two versions, of which the first is pinned, and `expected.json`.
"""

import functools
import hashlib
import json
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from mm_assets import training

HERE = Path(__file__).parent
ARCHIVE = HERE / "outputs.tar.xz"
PROJECTS = {
    "nemo": "diffusion",
    "plain": "diffusion",
    "clip": "clip",
    "control": "control",
    "conversation": "conversation",
}


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


@functools.cache
def history():
    """A Dagster instance in memory, on which a small build takes half as long."""
    import dagster as dg

    return dg.DagsterInstance.ephemeral()


def read_json(path):
    return json.loads(path.read_text())


def taken_away(released, today):
    """The entries of `released` that `today` lacks or has with another value. `today` may have more."""
    found = {name: today.get(name, "(gone)") for name in released}
    return {name: {"released": value, "today": found[name]} for name, value in released.items() if found[name] != value}


def replace_text(project, old, new):
    """Edit the one caption, or answer, of the project's table that is `old`."""
    (table,) = project.glob("rows.*")
    if table.suffix == ".parquet":
        rows = pq.read_table(table).to_pylist()
        (row,) = (row for row in rows if row["caption"] == old)
        row["caption"] = new
        pq.write_table(pa.Table.from_pylist(rows), table)
    else:
        before, after = table.read_text().split(old)
        table.write_text(before + new + after)


def open_loader(task, project, **options):
    """The task's loader on `out/current` of a folder that lies beside the tiny T5."""
    if task == "diffusion":
        options = {"seq_length": 4096, "text_embedding_padding_size": 32} | options
    else:
        options = {"image_size": 32} | options
    if task == "conversation":
        from transformers import AutoTokenizer

        options["tokenizer"] = AutoTokenizer.from_pretrained(project.parent / "t5")
    return getattr(training, f"{task}_loader")(str(project / "out/current"), 2, **options)


def passes(loader, count):
    """For each of the next `count` passes, what tells its batches apart."""
    return [[_batch(batch) for batch in loader] for _ in range(count)]


def _batch(batch):
    texts = batch.get("txt", batch.get("captions"))
    return {"keys": list(batch["keys"]), "consumed_samples": batch["consumed_samples"], "captions": texts}


def contents(version):
    """Every sample of each split as `open_dataset` gives it, in terms that no picture decoder changes."""
    return {
        split: [{name: _plain(value) for name, value in sample.items()} for sample in samples]
        for split in ("train", "val")
        for samples in [training.open_dataset(version, split=split)]
    }


def _plain(value):
    import torch
    from PIL import Image

    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {list(value.shape)} {_plain(value.float().numpy().tobytes())}"
    if isinstance(value, Image.Image):
        return f"{value.mode} {value.width}×{value.height}"
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()[:16]
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value
