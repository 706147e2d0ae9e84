"""A rank's peak memory, and its time to the first batch, on a dataset of ten million samples.

The dataset is one real shard under many names, with an index of distinct URLs as keys. Each loader runs in a process
of its own, as one of 8 ranks. The figures include Python and torch.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.timing import WORK
from mm_assets.shards.manifest import read_manifest, write_manifest
from mm_assets.shards.version import INDEX
from mm_assets.storage import open_storage
from tests.published import Row, publish

_SHARD, _SHARDS_IN_GROUP = 1000, 33
_LOADERS = {
    "padded": "diffusion_loader(diffusion, 8, seq_length=64, **rank)",
    "buckets": "diffusion_loader(diffusion, 8, **rank)",
    "packs": "diffusion_loader(diffusion, 1, max_seq_length=256, **rank)",
    "packs, some left out": "diffusion_loader(diffusion, 1, max_seq_length=256, seq_length=40, **rank)",
    "clip": "clip_loader(clip, 64, image_size=32, **rank)",
}
_RANK = """
import json, re, sys, time
from mm_assets.training import clip_loader, diffusion_loader

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read()).group(1)) * 1024

(diffusion, clip), rank, before, start = sys.argv[1:], dict(rank=3, world_size=8), peak(), time.process_time()
assert next(iter({}))["keys"]
print(json.dumps([peak(), before, time.process_time() - start]))
"""


def large_dataset(task: str, samples: int) -> Path:
    folder = WORK / "loader-memory" / f"{task}-{samples}"
    if (folder / "done").exists():
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    shapes = [(16, frames, height, width) for frames in (1, 2, 3) for height in (4, 6, 8) for width in (4, 6, 8)]
    rows = [Row(shape=shapes[number % len(shapes)], kept={"aesthetic_score": 5.0}) for number in range(_SHARD)]
    version = Path(publish(folder, rows, task=task, samples_per_shard=_SHARD))
    storage = open_storage(version)
    manifest, index = read_manifest(storage), pq.read_table(version / INDEX)
    names = [f"train-{number:05}.tar" for number in range(samples // _SHARD)]
    for name in names[1:]:
        os.link(version / names[0], version / name)

    def index_of(name: str) -> pa.Table:
        keys = pc.binary_join_element_wise(f"https://media.example.com/library/2026/{name}/", index["key"], ".jpg", "")
        table = index.set_column(index.column_names.index("key"), "key", keys)
        return table.set_column(index.column_names.index("shard"), "shard", pa.repeat(name, _SHARD))

    with pq.ParquetWriter(version / INDEX, index.schema, compression="zstd") as writer:
        for first in range(0, len(names), _SHARDS_IN_GROUP):
            writer.write_table(pa.concat_tables(map(index_of, names[first : first + _SHARDS_IN_GROUP])))
    shards = [manifest.shards[0].model_copy(update={"name": name}) for name in names]
    counts = dict.fromkeys(("rows", "packed", "samples"), samples)
    write_manifest(open_storage(folder), "versions/1", manifest.model_copy(update={"shards": shards, **counts}))
    (folder / "done").touch()
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    folders = [large_dataset(task, options.samples) for task in ("diffusion", "clip")]
    for name, call in _LOADERS.items():
        command = [sys.executable, "-c", _RANK.format(call), *folders]
        runs = (subprocess.run(command, check=True, stdout=subprocess.PIPE) for _ in range(options.repeats))
        peaks, imports, seconds = zip(*(json.loads(run.stdout) for run in runs), strict=True)
        print(
            f"{name}: {max(peaks) / 1e9:.2f} GB, of which imports {max(imports) / 1e9:.2f}; first batch after "
            f"{statistics.median(seconds):.1f} CPU seconds ({min(seconds):.1f} to {max(seconds):.1f})",
            flush=True,
        )


if __name__ == "__main__":
    main()
