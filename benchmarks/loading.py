"""Diffusion samples loaded a second: ours against NeMo's task encoder on Energon 5.2.0.

    python -m benchmarks.loading

Both sides read the same shards, one epoch a round, with the same batch size and workers. Workers' start-up is timed
and imports are not. The consumer reads every byte of each batch, as a copy to a GPU would. NeMo is run from its own
wheel: see tests/oracles.py.
"""

from __future__ import annotations

import argparse
import shutil
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from benchmarks.timing import WORK, alternate, print_ratio
from mm_assets.training import diffusion_loader
from tests.oracles import use_energon_5
from tests.published import Row, publish
from tests.training.energon_reader import one_pass, task_encoder

PICTURES = [(16, 1, 64, width) for width in (64, 84, 96, 112)]  # 1,024 to 1,792 tokens
CLIPS = [(16, frames, 32, 56) for frames in range(2, 10)]  # 448 tokens a frame
SEQ_LENGTH, MAX_SEQ_LENGTH = 4096, 8192


def make_dataset(samples: int, text_width: int) -> str:
    """70% pictures and 30% clips, with captions of 8 to 60 tokens."""
    rng = np.random.default_rng(0)
    kinds = [PICTURES if rng.random() < 0.7 else CLIPS for _ in range(samples)]
    rows = [Row(shape=shapes[rng.integers(len(shapes))], tokens=int(rng.integers(8, 61))) for shapes in kinds]
    shutil.rmtree(WORK / "loading", ignore_errors=True)
    return publish(WORK / "loading", rows, samples_per_shard=250, text_width=text_width)


def consume(batches: Iterable[dict[str, Any]]) -> tuple[Counter[int], int]:
    """The samples' lengths, and a checksum of the large fields that does not depend on the order."""
    lengths: Counter[int] = Counter()
    checksum = 0
    for batch in batches:
        lengths.update(batch["seq_len_q"].tolist())
        for name in ("video", "t5_text_embeddings", "pos_ids"):
            checksum += int(batch[name].reshape(-1).view(torch.int64).sum())
    return lengths, checksum % 2**64


def compare(path: str, label: str, batch_size: int, workers: int, repeats: int, **shape: int) -> None:
    packing = {"packing_buffer_size": 100} if "max_seq_length" in shape else {}
    ours = diffusion_loader(path, batch_size, num_workers=workers, **shape)
    peer = one_pass(path, task_encoder("nemo", **shape), batch_size, workers=workers, **packing)
    results = {}
    sides = {
        "ours": lambda: results.update(ours=consume(ours)),
        "peer": lambda: results.update(peer=consume(peer)),
    }
    seconds = alternate(sides, repeats)
    assert results["ours"] == results["peer"], "the two sides did not give the same samples"
    rates = [ours.samples_per_epoch / np.median(seconds[side]) for side in sides]
    print_ratio(f"{label}, {workers} workers: {rates[0]:,.0f} against {rates[1]:,.0f} samples a second", seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument("--text-width", type=int, default=1024, help="T5-11B, which NeMo's DiT uses, has 1024")
    parser.add_argument("--batch-size", type=int, default=4, help="when padded; NeMo takes one pack a batch")
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    use_energon_5()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    path = make_dataset(options.samples, options.text_width)
    for workers in options.workers:
        compare(path, "padded", options.batch_size, workers, options.repeats, seq_length=SEQ_LENGTH)
        compare(path, "packed", 1, workers, options.repeats, max_seq_length=MAX_SEQ_LENGTH)
    shutil.rmtree(WORK / "loading")


if __name__ == "__main__":
    main()
