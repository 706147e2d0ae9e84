"""Small datasets with made-up tensors, stored as a build with `model`, `source.hint` or `log_variance` stores them."""

import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from mm_assets.recipe import make_recipe
from mm_assets.shards.fields import add_texts
from mm_assets.shards.sample import StoredText
from mm_assets.shards.tensors import BFLOAT16, dtype_name, dump_tensors
from mm_assets.shards.version import EMPTY_PROMPT, write_version
from mm_assets.shards.writing import write_shard
from mm_assets.storage import open_storage
from tests.published import Row, make_sample

SHAPES = {f"row-{n}": shape for n, shape in enumerate([(4, 3, 4, 6)] * 3 + [(4, 1, 2, 4)] * 3)}
WIDTH, MASK_LENGTH = 8, 12


def made_up(name, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))).bfloat16()


def stored(tensor):
    return tensor.view(torch.int16).numpy().view(BFLOAT16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


@dataclass(frozen=True)
class Family:
    pipeline: str | None = None
    padded_to: int | None = None
    pooled: bool = False
    mask: str | None = None
    decoder: bool = False  # its states are bf16, and too large for fp16
    condition: str | None = None  # "whole" or "first frame"
    hint: bool = False
    log_variance: bool = False

    def prompt(self, caption):
        """`text`, and the other tensors of one caption. With a mask and a fixed length, the padding has states too."""
        words = len(caption.split()) + 1
        text = made_up(caption, self.padded_to if self.mask and self.padded_to else words, WIDTH)
        tensors = {"text": text * 2**20 if self.decoder else text.half()}
        if self.pooled:
            tensors["pooled_prompt_embeds"] = made_up(f"pooled {caption}", 20)
        if self.mask:
            tensors[self.mask] = (torch.arange(MASK_LENGTH) < words).to(torch.bool if self.pooled else torch.int64)
        return tensors

    def media(self, key):
        """A sample's tensors that do not depend on its caption."""
        _, frames, height, width = shape = SHAPES[key]
        tensors = {"latent": made_up(key, *shape), "dino": made_up(f"dino {key}", 3).float()}
        if self.condition == "whole":
            tensors["condition"] = made_up(f"condition {key}", 6, frames, height, width)
            tensors["image_embeds"] = made_up(f"image {key}", 5, 7)
        if self.condition == "first frame":
            tensors["condition"] = made_up(f"condition {key}", 4, 1, height, width)
        if self.hint:
            tensors["hint_latents"] = made_up(f"hint {key}", *shape)
        if self.log_variance:
            tensors["latent_log_variance"] = (made_up(f"variance {key}", *shape) - 2).half()
        return tensors

    def publish(self, out, layout="plain"):
        samples = [self._sample(key) for key in SHAPES]
        settings = {"name": "tiny", "source": {"path": "rows.csv"}, "output": "out"}
        recipe = make_recipe(settings, Path.cwd()).public()
        recipe["video_encoder"] = {"log_variance": self.log_variance}
        details = {"pipeline": self.pipeline, "padded_to": self.padded_to} if self.pipeline else {}
        empty = {name: stored(t if name == "text" else t[None]) for name, t in self.prompt("").items()}
        storage = open_storage(out)
        shard = write_shard(storage, "work/packed", "train-00000.tar", "train", samples, {}, layout)
        with storage.staging("versions/1") as folder:
            write_version(
                storage,
                folder,
                version=1,
                fingerprint=shard.tar.sha256,
                recipe=recipe,
                layout=layout,
                models={"text": {"details": details}},
                shards=[shard],
                rejects=(),
                rows=len(samples),
                tensors={name: dtype_name(a) for name, a in samples[0].tensors.items() if name != "more_texts"},
                files={EMPTY_PROMPT: dump_tensors(empty)},
            )
        storage.set_current(1)
        return storage.url("versions/1")

    def _sample(self, key):
        texts = []
        for caption in captions_of(key):
            beside = {name: stored(tensor) for name, tensor in self.prompt(caption).items()}
            texts.append(StoredText(caption, beside.pop("text"), False, [], beside))
        sample = make_sample(Row(key, latent=np.zeros(SHAPES[key])))
        add_texts(sample, texts, several_captions=True)
        sample.tensors |= {name: stored(tensor) for name, tensor in self.media(key).items()}
        return sample


def captions_of(key):
    """One to three, all of other lengths than those of the next key."""
    number = int(key[-1])
    return [f"{key}{' word' * (number + each)}" for each in range(1 + number % 3)]


FAMILIES = {
    "wan_i2v": Family("WanImageToVideoPipeline", 10, condition="whole", hint=True),
    "cogvideox_i2v": Family("CogVideoXImageToVideoPipeline", 11, condition="first frame"),
    "hunyuan_video": Family("HunyuanVideoPipeline", 12, pooled=True, mask="prompt_attention_mask", decoder=True),
    "qwen_image": Family("QwenImagePipeline", None, mask="prompt_embeds_mask", decoder=True),
    "no model": Family(hint=True),
}
