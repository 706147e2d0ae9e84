"""Three rows built with `model:`, and their batches beside what the pipeline itself makes of the same rows.

`python -m tests.families.builds FAMILY FOLDER` writes the rows, a pipeline that needs no download, and their recipe.
"""

import inspect
import json
import sys
from functools import cached_property
from pathlib import Path

import av
import diffusers
import numpy as np
import torch
import yaml
from PIL import Image

from mm_assets.training import diffusion_loader
from tests.driving import drive
from tests.families.oracle import Oracle
from tests.media.files import photo
from tests.pipelines import PIPELINES, save_pipeline

WIDTH, HEIGHT = 96, 32
CAPTIONS = {
    "short": "a red cat",
    "untidy": "  A SMALL Dog &amp;amp; a bird in the cafÃ©,\n\t“see”   <b>https://example.com/Dog.jpg</b> \n",
    "long": " ".join(f"the green bird {number}," for number in range(150)),
}
PHOTOS = {"short": "chelsea.png", "untidy": "coffee.png", "long": "astronaut.png"}
OF_TEXT = ("prompt_embeds", "pooled_prompt_embeds", "prompt_attention_mask", "prompt_embeds_mask")
OF_FIRST_FRAME = ("condition", "image_embeds")
DENOISERS = ("transformer", "transformer_2", "unet")


def sliding(name, length):
    pixels = np.asarray(photo(WIDTH, HEIGHT, name))
    return np.stack([np.roll(pixels, 3 * number, 1) for number in range(length)])


def save_losslessly(stem, frames):
    if len(frames) == 1:
        Image.fromarray(frames[0]).save(path := stem.with_suffix(".png"))
        return path
    with av.open(path := stem.with_suffix(".mov"), "w") as container:
        stream = container.add_stream("png", rate=16, width=WIDTH, height=HEIGHT, pix_fmt="rgb24")
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return path


def write_project(folder, model, frames, captions=CAPTIONS, **settings):
    """The path of a recipe of these `frames` by key, each with the caption of that key."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    rows = [
        {"id": key, "caption": captions[key], "media": save_losslessly(folder / key, pixels).name}
        for key, pixels in frames.items()
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe = {
        "name": "tiny",
        "model": str(model),
        "source": {"path": "rows.jsonl", "key": "id"},
        "output": "out",
        "media": {"size": [WIDTH, HEIGHT], "frames": max(map(len, frames.values()))},
        # Some CPUs and all GPUs would compute in bf16, which costs more than storing in it.
        "text_encoder": {"precision": "fp32"},
        "video_encoder": {"precision": "fp32"},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe | settings))
    return folder / "recipe.yaml"


def frames_for(name):
    """By key: two clips and a picture for a family that makes video, and three pictures for the others."""
    # At 17 frames, CogVideoX's and HunyuanVideo's VAEs work in pieces, as they do on real clips.
    # CogVideoX 1.5 takes the six latent frames of 21 as they are, while its picture needs filling.
    length = 9 if name.startswith(("wan", "cosmos2")) else {"mochi": 13, "cogvideox15_i2v": 21}.get(name, 17)
    moves = "num_frames" in inspect.signature(getattr(diffusers, PIPELINES[name][0]).__call__).parameters
    return {key: sliding(PHOTOS[key], length if moves and key != "long" else 1) for key in CAPTIONS}


def write_trial(name, folder):
    save_pipeline(name, Path(folder, "pipeline"), real_t5=False)
    return write_project(folder, "pipeline", frames_for(name))


def relative_error(ours, theirs):
    """Of the worst sample."""
    return max(
        float((a.float() - b).norm() / b.norm().clamp(min=1e-9)) for a, b in zip(ours, theirs.float(), strict=True)
    )


def assert_rounded(ours, theirs, name):
    """Each value is the nearest bf16, or next to it, give or take the sums' own noise."""
    assert (name, ours.dtype, ours.shape) == (name, torch.bfloat16, theirs.shape)
    assert relative_error(ours, theirs) < 0.003, name
    noise = 1e-3 * float(theirs.square().mean().sqrt())
    torch.testing.assert_close(ours.float(), theirs, rtol=2**-7, atol=noise, msg=lambda text: f"{name}: {text}")


def assert_same(batch, expected, names):
    assert batch.keys() & names == expected.keys() & names
    for name in expected.keys() & names:
        if name.endswith("_mask"):
            assert batch[name].tolist() == expected[name].tolist(), name
        else:
            assert_rounded(batch[name], expected[name], name)


class Family:
    def __init__(self, name, folder=None):
        self.oracle, self.frames = Oracle(name, folder), frames_for(name)

    def build(self, folder, model):
        self.result = drive(write_project(folder, model, self.frames))
        return self

    def load(self, **options):
        batches = diffusion_loader(self.result.path, batch_size=len(CAPTIONS), **options)
        return [
            batch | {"condition": self.oracle.filled(batch["condition"])} if "condition" in batch else batch
            for batch in batches
        ]

    @cached_property
    def batches(self):
        """Each batch, and the pipeline's tensors for its rows."""
        return [(batch, self.expected(batch["keys"], [*map(CAPTIONS.get, batch["keys"])])) for batch in self.load()]

    @cached_property
    def dropped(self):
        """The same, with every caption dropped."""
        batches = self.load(caption_dropout=1)
        return [(batch, self.expected(batch["keys"], [""] * len(batch["keys"]))) for batch in batches]

    def expected(self, keys, prompts):
        tensors = self.oracle.tensors(prompts, self.frames[keys[0]])
        return tensors | {
            name: torch.cat([self.of_media[key][name] for key in keys]) for name in self.of_media[keys[0]]
        }

    @cached_property
    def of_media(self):
        made = {}
        for key, frames in self.frames.items():
            tensors = self.oracle.tensors([""], frames)
            made[key] = {name: tensors[name] for name in OF_FIRST_FRAME if name in tensors}
            made[key]["latents"] = self.oracle.latents(frames)
        return made

    def errors(self):
        """The largest relative error of each tensor."""
        both = self.batches + self.dropped
        return {name: max(relative_error(ours[name], theirs[name]) for ours, theirs in both) for name in both[0][1]}


if __name__ == "__main__":
    print(write_trial(*sys.argv[1:]))
