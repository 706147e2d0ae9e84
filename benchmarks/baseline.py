"""The way of NeMo's preparation script: each row in turn, each caption alone and padded to 512 tokens.

    python -m benchmarks.baseline TABLE FOLDER SHORT_SIDE ROWS

Prints the seconds of its loop, so that a run over some rows can be scaled to all without scaling its start-up.
"""

from __future__ import annotations

import csv
import itertools
import sys
import time

import numpy as np
import torch
import webdataset
from PIL import Image
from transformers import AutoTokenizer, T5EncoderModel

from mm_assets.encoders.dct import DctEncoder

_MODEL = "google-t5/t5-small"


def read_frames(path: str) -> list[Image.Image]:
    if not path.endswith(".mp4"):
        return [Image.open(path).convert("RGB")]
    import decord

    reader = decord.VideoReader(path)
    return [Image.fromarray(reader[number].asnumpy()) for number in range(min(33, len(reader)))]


def resized(frame: Image.Image, short_side: int) -> np.ndarray:
    width, height = (round(side * short_side / min(frame.size)) for side in frame.size)
    left, top = width % 16 // 2, height % 16 // 2
    box = (left, top, left + width // 16 * 16, top + height // 16 * 16)
    return np.asarray(frame.resize((width, height), Image.Resampling.BICUBIC).crop(box))


@torch.inference_mode()
def main(table: str, folder: str, short_side: int, rows: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer, t5 = AutoTokenizer.from_pretrained(_MODEL), T5EncoderModel.from_pretrained(_MODEL).to(device).eval()
    encoder, start = DctEncoder(), time.perf_counter()
    with open(table, newline="") as stream, webdataset.ShardWriter(f"{folder}/%05d.tar", 1000, verbose=0) as writer:
        for number, row in enumerate(itertools.islice(csv.DictReader(stream), rows)):
            frames = np.stack([resized(frame, short_side) for frame in read_frames(row["media"])])
            (latent,) = encoder.encode([frames])
            tokens = tokenizer(
                row["caption"], padding="max_length", max_length=512, truncation=True, return_tensors="pt"
            ).to(device)
            states = t5(**tokens).last_hidden_state[0, : int(tokens.attention_mask.sum())]
            sample = {
                "__key__": f"{number:06d}",
                "pth": torch.from_numpy(latent.floats()).bfloat16(),
                "pickle": states.half().cpu().numpy(),
                "json": {"key": row["media"], "height": frames.shape[1], "width": frames.shape[2]},
            }
            writer.write(sample)
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
