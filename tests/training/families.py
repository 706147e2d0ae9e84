"""Small datasets, really built from tiny pipelines, and what they store."""

import atexit
import json
import shutil
import tempfile
from functools import cache

import torch
from safetensors.torch import load_file

from mm_assets.shards.layouts import PROMPT_TENSORS
from mm_assets.training import open_dataset
from tests.pipelines import tiny_pipeline
from tests.projects import Project, clip, picture

SIZE, TOKENS = (72, 48), 24
CAPTIONS = [f"a{' cat' * number}" for number in range(1, 7)]
# The frames of each row's file. With `frames: [5, 9]` they give three shapes, of two samples each.
LENGTHS = (1, 1, 5, 8, 9, 14)
KEYS = [f"row-{number}" for number in range(len(LENGTHS))]
CLIPS = {"short_side": 32, "frames": [5, 9]}
HINT = {"source": {"hint": "hint"}}
# Megatron-Bridge's FLUX takes only the pipeline's own length.
BRIDGE = {"wan_i2v": {"layout": "bridge"}, "flux": {"layout": "bridge", "text_encoder": {"max_tokens": 512}}}
# The tiny pipeline and the recipe's other keys.
BUILDS = {
    "wan_i2v": ("wan_i2v", {"media": CLIPS, **HINT}),
    "cogvideox_i2v": ("cogvideox_i2v", {"media": CLIPS, "layout": "plain"}),
    "hunyuan_video": ("hunyuan_video", {"media": CLIPS}),
    "flux": ("flux", {}),
    "qwen_image": ("qwen_image", {}),
    "no model": (None, {"media": CLIPS, **HINT}),
}


def captions_of(key):
    """One to three: the row's own, and then the first captions of the next rows."""
    number = KEYS.index(key)
    return (CAPTIONS * 2)[number : number + 1 + number % 3]


def make_project(folder, pipeline, **settings):
    project = Project(folder, rows=len(KEYS), keyed=True, samples_per_shard=len(KEYS), media={"frames": None})
    for number, (row, frames) in enumerate(zip(project.rows, LENGTHS, strict=True)):
        row["text"] = captions_of(row["id"])
        for column, seed in (("file", number), ("hint", 100 + number)):
            row[column] = f"media/{column}-{number}.{'bmp' if frames == 1 else 'mp4'}"
            project.file(row, column).write_bytes(picture(seed, SIZE) if frames == 1 else clip(seed, frames, SIZE))
    project.save()
    if pipeline:
        model = str(tiny_pipeline(pipeline, real_t5=False))
        project.set(model=model, text_encoder={"model": None, "max_tokens": TOKENS})
    project.set(**settings)
    return project


def built(name, **settings):
    """The path of a version that all tests of this process share. `settings` change its recipe."""
    return _built(name, json.dumps(settings))


@cache
def _built(name, changes):
    folder = tempfile.mkdtemp(prefix="family-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    pipeline, settings = BUILDS[name]
    project = make_project(folder, pipeline, **settings)
    project.set(**json.loads(changes))
    return str(project.build().path)


@cache
def stored(path):
    """Each caption's tensors, and each key's others. A caption's come from the row that has it first."""
    empty = load_file(f"{path}/empty_prompt.safetensors")
    prompts, media = {"": {name: each if name == "text" else each[0] for name, each in empty.items()}}, {}
    for sample in open_dataset(path):
        tensors = {name: value for name, value in sample.items() if torch.is_tensor(value)}
        beside = {name: tensors.pop(name)[0] for name in PROMPT_TENSORS if name in tensors}
        prompts[sample["caption"]], media[sample["key"]] = {"text": tensors.pop("text"), **beside}, tensors
    return prompts, media


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
