"""`clip_loader` beside `webdataset` with the same transforms, on the same shards, cores and number of workers.

The peer is the usual pipeline: Pillow decodes, crops and resizes (as torchvision does for a PIL picture), torch
normalises, and the tokenizer is called once for each batch.
"""

from __future__ import annotations

import argparse
import io
import json
import zlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import webdataset
from PIL import Image
from skimage import data
from transformers import AutoTokenizer

from benchmarks.timing import WORK, alternate, print_ratio
from mm_assets.training import clip_loader
from mm_assets.training.pixels import OPENAI_MEAN, OPENAI_STD, random_box

SIDE, CONTEXT_LENGTH, SHARDS = 224, 77, 8
MEAN, STD = torch.tensor([OPENAI_MEAN, OPENAI_STD])[:, :, None, None]
WORDS = ("a", "photograph", "of", "the", "red", "small", "cat", "rocket", "beside", "coffee", "at", "night", "with")


def write_shards(count: int, short_side: int) -> Path:
    """Crops of real photographs at 4:3, in img2dataset's form."""
    folder = WORK / f"clip-loading-{count}-{short_side}"
    if (folder / "done").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    photos = [Image.fromarray(photo()) for photo in (data.astronaut, data.coffee, data.chelsea, data.rocket)]
    size, rng = (short_side, short_side * 4 // 3), np.random.default_rng(0)
    with webdataset.ShardWriter(str(folder / "%05d.tar"), maxcount=-(-count // SHARDS), verbose=0) as shards:
        for number in range(count):
            photo, jpeg = photos[number % len(photos)], io.BytesIO()
            box = random_box(*photo.size, size, (0.5, 1.0), rng)
            photo.resize(size[::-1], Image.Resampling.BICUBIC, box).save(jpeg, "JPEG", quality=95)
            caption = " ".join(rng.choice(WORDS, rng.integers(5, 31)))
            info = json.dumps({"caption": caption})
            shards.write({"__key__": f"{number:09}", "jpg": jpeg.getvalue(), "txt": caption, "json": info})
    (folder / "done").touch()
    return folder


def transform(sample: dict[str, Any], training: bool) -> tuple[str, torch.Tensor, str]:
    picture = sample["jpg"]
    if training:
        rng = np.random.default_rng(zlib.crc32(sample["__key__"].encode()))
        picture = picture.crop(random_box(*picture.size, (SIDE, SIDE), (0.9, 1.0), rng))
        picture = picture.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    else:
        width = picture.width * SIDE // picture.height
        left = (width - SIDE) // 2
        picture = picture.resize((width, SIDE), Image.Resampling.BICUBIC).crop((left, 0, left + SIDE, SIDE))
    pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1).contiguous().float()
    return sample["__key__"], pixels.div_(255).sub_(MEAN).div_(STD), sample["txt"]


def collate(samples: list[tuple[str, torch.Tensor, str]], tokenizer: Any) -> dict[str, Any]:
    keys, images, texts = zip(*samples, strict=True)
    tokens = tokenizer(list(texts), padding="max_length", truncation=True, max_length=CONTEXT_LENGTH)["input_ids"]
    return {"keys": list(keys), "images": torch.utils.data.default_collate(images), "captions": torch.tensor(tokens)}


def peer_loader(folder: Path, tokenizer: Any, batch_size: int, workers: int, training: bool) -> Iterable[Any]:
    tars = sorted(map(str, folder.glob("*.tar")))
    samples = webdataset.WebDataset(tars, shardshuffle=SHARDS if training else False, empty_check=False)
    samples = samples.shuffle(1000) if training else samples
    samples = samples.decode("pil").map(partial(transform, training=training))
    batches = samples.batched(batch_size, partial(collate, tokenizer=tokenizer))
    return webdataset.WebLoader(batches, batch_size=None, num_workers=workers)


def check_same(ours: Iterable[Any], peer: Iterable[Any], training: bool) -> None:
    """Equal keys and tokens. Pixels are equal in evaluation; in training the two draw other random crops."""

    def summary(loader: Iterable[Any]) -> dict[str, Any]:
        rows = (zip(batch["keys"], batch["captions"], batch["images"], strict=True) for batch in loader)
        return {key: (text.clone(), image[:, ::16, ::16].clone()) for row in rows for key, text, image in row}

    mine, theirs = summary(ours), summary(peer)
    assert mine.keys() == theirs.keys(), "the two loaders gave different samples"
    for key, (tokens, pixels) in mine.items():
        assert torch.equal(tokens, theirs[key][0]), f"the tokens of {key} differ"
        assert training or torch.allclose(pixels, theirs[key][1], atol=1e-5), f"the pixels of {key} differ"


def one_epoch(make_loader: Any) -> None:
    for _ in make_loader():
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument("--short-side", type=int, nargs="+", default=[256, 512])
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2])
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--evaluation", action="store_true", help="time the evaluation transform, not training's")
    args = parser.parse_args()
    tokenizer, training = AutoTokenizer.from_pretrained("google-t5/t5-small"), not args.evaluation
    for short_side in args.short_side:
        folder = write_shards(args.samples, short_side)
        for workers in args.workers:
            ours = partial(clip_loader, folder, args.batch_size, tokenizer=tokenizer, num_workers=workers)
            peer = partial(peer_loader, folder, tokenizer, args.batch_size, workers)
            if workers == args.workers[0]:
                for mode in (False, True):
                    check_same(ours(training=mode), peer(training=mode), mode)
            sides = {"ours": partial(ours, training=training), "peer": partial(peer, training=training)}
            seconds = alternate({name: partial(one_epoch, make) for name, make in sides.items()}, args.repeats)
            print_ratio(f"clip_loader, {args.samples} pictures of short side {short_side}, {workers} workers", seconds)


if __name__ == "__main__":
    main()
