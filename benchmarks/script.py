"""The script that a good engineer writes in an hour. It keeps no cache, checks nothing and cannot resume.

The rows are sorted by the length of their captions. A DataLoader's workers decode them, T5 takes batches that are
padded to the longest caption, and the samples go into one tar. Nothing here imports mm_assets.

    python -m benchmarks.script JOB.json
"""

from __future__ import annotations

import csv
import gc
import io
import itertools
import json
import pickle
import sys
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from PIL import Image
from torch.nn import functional as F


@dataclass(frozen=True)
class Job:
    table: str
    output: str
    text_model: str
    video_model: str
    """A folder with `encoder.jit`, or one of diffusers."""
    short_side: int
    frames: int
    device: str = "cpu"
    text_dtype: str = "float32"
    video_dtype: str = "float32"
    workers: int = 2
    threads: int = 1
    text_batch: int = 32
    media_batch: int = 1

    @classmethod
    def from_arguments(cls) -> Job:
        return cls(**json.loads(Path(sys.argv[1]).read_text()))


def _resized(size: tuple[int, int], short_side: int) -> tuple[int, int]:
    return round(size[0] * short_side / min(size)), round(size[1] * short_side / min(size))


def read_media(path: str, job: Job) -> torch.Tensor:
    """uint8 `[T, H, W, 3]`, with sides that are multiples of 16."""
    if path.endswith(".mp4"):
        with av.open(path) as container:
            stream, scale, convert = container.streams.video[0], VideoReformatter(), VideoReformatter()
            width, height = _resized((stream.width, stream.height), job.short_side)
            decoded = itertools.islice(container.decode(stream), job.frames)
            # Scaling the planes and then converting them is quicker than one step.
            scaled = (scale.reformat(each, width, height, interpolation="BICUBIC", threads=1) for each in decoded)
            frames = [convert.reformat(each, format="rgb24", threads=1).to_ndarray() for each in scaled]
            pixels = torch.from_numpy(np.stack(frames))
    else:
        image = Image.open(path)
        width, height = _resized(image.size, job.short_side)
        image.draft("RGB", (width, height))
        whole = torch.from_numpy(np.array(image if image.mode == "RGB" else image.convert("RGB")))
        # With its channels last, torch resizes uint8 with AVX2.
        pixels = F.interpolate(whole[None].permute(0, 3, 1, 2), (height, width), mode="bicubic", antialias=True)
        pixels = pixels.permute(0, 2, 3, 1)
    top, left = height % 16 // 2, width % 16 // 2
    return pixels[:, top : top + height // 16 * 16, left : left + width // 16 * 16]


class Texts:
    def __init__(self, job: Job) -> None:
        import transformers

        config = transformers.AutoConfig.from_pretrained(job.text_model)
        architecture = getattr(transformers, f"{config.model_type.upper()}EncoderModel")
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(job.text_model)
        self._model = architecture.from_pretrained(job.text_model, dtype=job.text_dtype).to(job.device).eval()

    @torch.inference_mode()
    def encode(self, captions: Sequence[str]) -> list[bytes]:
        tokens = self._tokenizer(list(captions), padding=True, truncation=True, max_length=512, return_tensors="pt")
        lengths = tokens.attention_mask.sum(dim=1).tolist()
        states = self._model(**tokens.to(self._model.device)).last_hidden_state.half().cpu().numpy()
        return [pickle.dumps(own[:length]) for own, length in zip(states, lengths, strict=True)]


class Latents:
    def __init__(self, job: Job) -> None:
        self._job, self._dtype, folder = job, getattr(torch, job.video_dtype), Path(job.video_model)
        if (folder / "encoder.jit").exists():
            self._encode = torch.jit.load(folder / "encoder.jit", map_location=job.device).to(self._dtype)
        else:
            import diffusers

            architecture = getattr(diffusers, json.loads((folder / "config.json").read_text())["_class_name"])
            vae = architecture.from_pretrained(folder, torch_dtype=self._dtype).to(job.device)
            self._encode = lambda pixels: vae.encode(pixels).latent_dist.mode()

    @torch.inference_mode()
    def encode(self, clips: torch.Tensor) -> Iterator[bytes]:
        """`clips` is uint8 `[B, T, H, W, 3]`."""
        for batch in clips.split(self._job.media_batch):
            pixels = batch.to(self._job.device, non_blocking=True).permute(0, 4, 1, 2, 3).contiguous()
            for latent in self._encode(pixels.float().div_(127.5).sub_(1).to(self._dtype)).bfloat16().cpu():
                torch.save(latent.clone(), file := io.BytesIO())
                yield file.getvalue()


def write_tar(folder: str, samples: Iterable[tuple[str, bytes, bytes]]) -> None:
    """Each sample is its key, its latent and its text embedding."""
    with tarfile.open(f"{folder}/00000.tar", "w", format=tarfile.USTAR_FORMAT, copybufsize=1 << 20) as tar:
        for number, (key, latent, text) in enumerate(samples):
            for suffix, content in {"pth": latent, "pickle": text, "json": json.dumps({"key": key}).encode()}.items():
                member = tarfile.TarInfo(f"{number:06d}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))


def main(job: Job) -> None:
    with open(job.table, newline="") as stream:
        rows = sorted(csv.DictReader(stream), key=lambda row: len(row["caption"]))
    torch.set_num_threads(job.threads)
    loader = torch.utils.data.DataLoader(
        [row["media"] for row in rows],
        batch_size=job.text_batch,
        num_workers=job.workers,
        collate_fn=lambda paths: torch.utils.data.default_collate([read_media(path, job) for path in paths]),
        pin_memory=job.device != "cpu",
    )
    # The workers decode while the models load.
    batches, texts, latents = iter(loader), Texts(job), Latents(job)
    gc.freeze()

    def samples() -> Iterator[tuple[str, bytes, bytes]]:
        for start, clips in zip(range(0, len(rows), job.text_batch), batches, strict=True):
            own = rows[start : start + job.text_batch]
            embedded = texts.encode([row["caption"] for row in own])
            yield from zip((row["media"] for row in own), latents.encode(clips), embedded, strict=True)

    write_tar(job.output, samples())


if __name__ == "__main__":
    main(Job.from_arguments())
