"""Builds of the archive's fixed input, and the fingerprints that they store.

The tables hold the media's bytes, so no fingerprint has a file's times in it. None is made from an encoder's output.
"""

import json

import pyarrow.parquet as pq
import yaml

import mm_assets
from tests.models import fake_hub
from tests.release.stored import history, read_json

# `size` and `buckets` exclude each other, and `clips` is only for diffusion, so every key takes several recipes.
_MEDIA = {
    "short_side": 48,
    "image_short_side": 32,
    "upscale": False,
    "frames": 5,
    "min_frames": 2,
    "fps": 20,
    "decoder": "decord",
    "quality": 80,
}
_SIZE = {"size": [48, 32]}
_BUCKETS = {"buckets": {"pixels": 2048, "aspect_ratios": ["1:1", "3:2"]}}
_CHANGED = {
    "validation": 0.3,
    "captions": {"clean": "wan", "prefix": "small ", "template": "{caption}, {score}"},
    "filters": {
        "min_side": 16,
        "aspect_ratio": [0.5, 2],
        "duration": [0.1, 60],
        "caption_length": [2, 200],
        "columns": {"score": [0.25, None]},
    },
    "limits": {
        "pixels": 1_000_000,
        "download_bytes": 2_000_000,
        "download_seconds": 30,
        "caption_characters": 500,
        "decode_seconds": 300,
    },
}
RECIPES = {
    "diffusion-default": {},
    "diffusion-size": _CHANGED
    | {
        "layout": "plain",
        "media": _MEDIA | _SIZE | {"clips": 2},
        "source": {"caption": ["caption", "other"]},
        "text_encoder": {"max_tokens": 8, "precision": "fp32"},
        "video_encoder": {"normalize": False, "precision": "fp32"},
    },
    "diffusion-buckets": _CHANGED | {"media": _MEDIA | _BUCKETS | {"clips": True}},
    "clip-default": {},
    "clip-buckets": _CHANGED | {"media": _MEDIA | _BUCKETS},
    "control-default": {},
    "control-size": _CHANGED | {"media": _MEDIA | _SIZE},
    "conversation-default": {},
    "conversation-size": _CHANGED | {"media": _MEDIA | _SIZE},
}

# Planning reads a model's JSON and hashes its weights, so the weights need not be real.
_FACTORY = "def make():\n    raise NotImplementedError\n"
_WAN = {"_class_name": "AutoencoderKLWan", "z_dim": 2, "latents_mean": [0.5, -0.25], "latents_std": [2.0, 1.5]}
VIDEO_MODELS = {
    "thumbnail:make": {"thumbnail.py": _FACTORY},
    "Cosmos-CV4x8x8": {"Cosmos-CV4x8x8/encoder.jit": "weights"},
    "wan": {"wan/config.json": json.dumps(_WAN), "wan/diffusion_pytorch_model.safetensors": "weights"},
}


def task_of(name):
    return name.partition("-")[0]


def write_recipe(root, name, settings):
    """The path of a recipe on the fixed input of `root`, an unpacked archive. `name` starts with its task."""
    task, project = task_of(name), root / name
    source = {"path": f"../fixed/{task}.parquet"} | ({"hint": "hint"} if task == "control" else {})
    source |= {"key": "id", "keep": ["score"]} if "filters" in settings else {}
    recipe = {"name": "fixed", "task": task, "output": "out", **settings, "source": source | settings.get("source", {})}
    if task == "diffusion":
        recipe["text_encoder"] = {"model": "../t5"} | settings.get("text_encoder", {})
    project.mkdir()
    (project / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return project / "recipe.yaml"


def build_fixed(root, name):
    """The folder of one of `RECIPES`, built unless it is there."""
    if not (root / name).exists():
        mm_assets.build(write_recipe(root, name, RECIPES[name]), instance=history())
    return root / name


def stored_fingerprints(project):
    plan, manifest = read_json(project / "out/work/plan/plan.json"), read_json(project / "out/current/manifest.json")
    index = pq.read_table(project / "out/current/index.parquet").to_pylist()
    return {
        **{f"settings of {stage}": value for stage, value in plan["settings"].items()},
        **{f"shard {shard['name']}": shard["digest"] for shard in plan["shards"]},
        **{f"{role} model": model["fingerprint"] for role, model in manifest["models"].items()},
        **{f"media of {row['member']}": row["media_fingerprint"] for row in index},
    }


def video_model_fingerprint(root, model):
    """Of one of `VIDEO_MODELS`, or of "custom", an object in memory."""
    if model == "custom":
        from mm_assets.encoders.models import CustomVideoModel

        resources = {"video_encoder": CustomVideoModel(object(), name="thumbnail-1")}
        return _planned_models(write_recipe(root, "diffusion-custom", {}), resources)["video"]["fingerprint"]
    recipe = write_recipe(root, f"diffusion-{model.partition(':')[0]}", {"video_encoder": {"model": model}})
    for name, text in VIDEO_MODELS[model].items():
        (recipe.parent / name).parent.mkdir(exist_ok=True)
        (recipe.parent / name).write_text(text)
    return _planned_models(recipe)["video"]["fingerprint"]


def hub_model_fingerprint(root):
    """Of the tiny T5, as a commit on a hub."""
    with fake_hub(root / "hub-cache") as hub:
        hub.publish("tiny/t5", root / "t5")
        recipe = write_recipe(root, "diffusion-hub", {"text_encoder": {"model": "tiny/t5"}})
        return _planned_models(recipe)["text"]["fingerprint"]


def _planned_models(recipe, resources=None):
    import dagster as dg

    definitions = mm_assets.build_definitions([recipe], resources=resources)
    dg.materialize(definitions.assets, resources=definitions.resources, instance=history(), selection=["fixed/plan"])
    return read_json(recipe.parent / "out/work/plan/plan.json")["models"]
