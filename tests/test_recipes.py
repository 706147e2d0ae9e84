"""The files in recipes/, unchanged, with a hub, data and models of their kinds and layouts on loopback."""

import io
import shutil
import subprocess
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from mm_assets.recipe import load_recipe
from mm_assets.shards.dataset import Dataset
from mm_assets.starters import demo
from mm_assets.starters.drawing import scenes
from mm_assets.training import open_dataset
from tests import models
from tests.driving import drive
from tests.encoders.samples import PHOTOGRAPHS
from tests.pipelines import save_pipeline
from tests.serving import serve, serve_hub

ROOT = Path(__file__).parent.parent
# 81 frames of 832×480 are 32 million pixels, so the VAE is thin, and takes its first halving as patches.
THIN_WAN = {"base_dim": 2, "dim_mult": [1, 1, 1], "num_res_blocks": 0, "temperal_downsample": [True, True]}
THIN_WAN |= {"patch_size": 2, "in_channels": 12, "out_channels": 12}


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(ROOT / "recipes", tmp_path / "recipes")
    return tmp_path


def resolved(recipe):
    data = recipe.model_dump()
    data["output"], data["source"]["path"] = recipe.resolve(recipe.output), recipe.resolve(recipe.source.path)
    return data


@pytest.mark.parametrize("task", ["diffusion", "clip", "control", "conversation"])
def test_a_tasks_recipe_is_that_of_its_demo(clone, task, monkeypatch):
    monkeypatch.setattr(demo, "scenes", lambda clips: scenes(clips)[1:2])
    name, folder = ("demo", "demo") if task == "diffusion" else (task, f"demo-{task}")
    written = load_recipe(demo.write_demo(clone / folder, task))
    assert resolved(load_recipe(clone / f"recipes/{name}.yaml")) == resolved(written)


def test_names_and_outputs_differ_and_git_ignores_the_outputs(clone):
    recipes = [load_recipe(path) for path in clone.glob("recipes/*.yaml")]
    outputs = {f"{recipe.resolve(recipe.output)}/versions" for recipe in recipes}
    assert len(outputs) == len({recipe.name for recipe in recipes}) == len(recipes) >= 6
    shutil.copy(ROOT / ".gitignore", clone)
    subprocess.run(["git", "init", "--quiet"], cwd=clone, check=True)
    assert set(subprocess.check_output(["git", "check-ignore", *outputs], cwd=clone, text=True).splitlines()) == outputs


def test_the_butterflies_recipe_builds(clone, monkeypatch):
    Image.open(PHOTOGRAPHS / "chelsea.png").resize((600, 400)).save(clone / "deliveryService", "JPEG")
    table = clone / "datasets/huggan/smithsonian_butterflies_subset/data/train-00000-of-00001.parquet"
    table.parent.mkdir(parents=True)
    with models.fake_hub(clone / "cache") as hub, serve_hub(clone) as tables, serve(clone) as pictures:
        hub.publish("google-t5/t5-11b", models.save_t5(clone / "t5", weights="bin", whole=True))
        hub.publish("nvidia/Cosmos-0.1-Tokenizer-CV4x8x8", models.save_cosmos_jit(clone / "cosmos"))
        # The real URLs too differ only in their query, and the names repeat.
        urls = [f"{pictures.url('deliveryService')}?id=ark:/65665/m{number}" for number in range(3)]
        names = ["Papilio glaucus", "Papilio glaucus", "Morpho helenor"]
        pq.write_table(pa.table({"image_url": [*urls, pictures.url("gone")], "name": [*names, "Lost"]}), table)
        monkeypatch.setenv("HF_ENDPOINT", tables.address)
        result = drive(clone / "recipes/butterflies.yaml")
        monkeypatch.undo()

    assert (result.packed, result.rejected_by_reason) == (3, {"download": 1})
    assert Path(result.path).is_relative_to(clone / "out/butterflies")
    samples = open_dataset(result.path, split=None)
    assert sorted(samples[number]["caption"] for number in range(3)) == sorted(names)
    assert {"pth", "pickle", "json"} == set(samples.files(0))
    assert samples[0]["latent"].shape == (16, 1, 64, 96) and samples[0]["latent"].float().std() > 0
    assert Dataset(result.path).manifest.models["video"]["kind"] == "cosmos"


def write_pan(path, frames, rate):
    picture = np.asarray(Image.open(PHOTOGRAPHS / "astronaut.png"))
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", rate, width=128, height=72)
        for number in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture[number:][:72, 150:278].copy())))
        container.mux(stream.encode())
    path.write_bytes(file.getvalue())


def test_the_wan_recipe_builds(clone):
    from diffusers.pipelines.wan.pipeline_wan import prompt_clean
    from transformers import AutoTokenizer, UMT5EncoderModel

    (data := clone / "data/wan").mkdir(parents=True)
    caption = "a  cat &amp;amp; a “dog”\n"
    for name, frames in (("long", 121), ("short", 120)):
        write_pan(data / f"{name}.mp4", frames, rate=24)
        (data / f"{name}.txt").write_text(caption)
    pipeline = models.save_wan_pipeline(clone / "pipeline")
    models.save_wan_vae(pipeline / "vae", **THIN_WAN)
    with models.fake_hub(clone / "cache") as hub:
        hub.publish("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", pipeline)
        result = drive(clone / "recipes/wan.yaml")

    assert (result.packed, result.rejected_by_reason) == (1, {"filtered": 1})
    assert not any(file.startswith("transformer/") for file in hub.downloads)
    sample = open_dataset(result.path, split=None)["long.mp4"]
    assert sample["latent"].shape == (16, 21, 60, 104)
    assert [sample["json"][name] for name in ("width", "height", "num_frames")] == [832, 480, 81]
    assert sample["json"]["framerate"] == pytest.approx(16, abs=0.1)
    assert Dataset(result.path).manifest.models["video"]["details"]["normalized"]

    assert sample["caption"] == prompt_clean(caption) != caption
    tokens = AutoTokenizer.from_pretrained(pipeline / "tokenizer")(prompt_clean(caption), return_tensors="pt")
    with torch.no_grad():
        expected = UMT5EncoderModel.from_pretrained(pipeline / "text_encoder")(**tokens).last_hidden_state[0]
    torch.testing.assert_close(sample["text"].float(), expected, atol=1e-2, rtol=0)


def test_the_wan_image_to_video_recipe_builds(clone):
    (data := clone / "data/wan").mkdir(parents=True)
    write_pan(data / "pan.mp4", 60, rate=24)
    (data / "pan.txt").write_text("a slow pan")
    pipeline = save_pipeline("wan_i2v", clone / "pipeline", real_t5=False)
    models.save_wan_vae(pipeline / "vae", **THIN_WAN)
    with models.fake_hub(clone / "cache") as hub:
        hub.publish("Wan-AI/Wan2.1-I2V-14B-480P-Diffusers", pipeline)
        sample = open_dataset(drive(clone / "recipes/wan-i2v.yaml").path, split=None)["pan.mp4"]
    # 40 frames at 16 fps fill the length 33.
    assert (sample["latent"].shape, sample["condition"].shape) == ((16, 9, 60, 104), (20, 9, 60, 104))
    assert len(sample["image_embeds"]) == 257


def test_the_flux_recipe_builds(clone):
    (data := clone / "data/flux").mkdir(parents=True)
    shutil.copy(PHOTOGRAPHS / "astronaut.png", data)
    (data / "astronaut.txt").write_text("an astronaut")
    pipeline = save_pipeline("flux", clone / "pipeline", real_t5=False)
    models.save_kl_vae(pipeline / "vae", latent_channels=16, mid_block_add_attention=False)
    with models.fake_hub(clone / "cache") as hub:
        hub.publish("black-forest-labs/FLUX.1-dev", pipeline)
        sample = open_dataset(drive(clone / "recipes/flux.yaml").path, split=None)[0]
    assert (sample["latent"].shape, len(sample["text"])) == ((16, 1, 128, 128), 512)
    assert "pooled_prompt_embeds" in sample
