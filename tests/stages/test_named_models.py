"""What a recipe's `model` sets, refuses, downloads and reuses. tests/families has the tensors' values."""

import json
import runpy
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from mm_assets.encoders import devices
from mm_assets.errors import RecipeError
from mm_assets.home import RECIPES_VARIABLE, remember_recipe
from mm_assets.recipe import load_recipe
from mm_assets.shards.dataset import Dataset
from mm_assets.starters.init import write_recipe
from mm_assets.training import open_dataset
from tests import models
from tests.cli.running import run
from tests.pipelines import load_pipeline
from tests.projects import Project, clip, samples_of, tars_of
from tests.stages.test_conditions import model, work

NEW = {"condition": 4, "image_embeds": 4}


@pytest.fixture
def hub(tmp_path):
    with models.fake_hub(tmp_path / "cache") as hub:
        for name in ("wan", "wan_i2v"):
            hub.publish(f"lab/{name}", model(name))
        yield hub


def by_encoders(name):
    """The keys with which the first release named Wan."""
    return {
        "captions": {"clean": "wan"},
        "text_encoder": {"model": name, "max_tokens": 512},
        "video_encoder": {"model": name, "normalize": True},
    }


def by_model(name):
    return {"model": name} | dict.fromkeys(by_encoders(name))


def mismatches(result):
    """A VAE with random weights is always warned of."""
    return [warning for warning in result.warnings if "do not decode" not in warning]


def edited(name, folder, file="model_index.json", **changes):
    shutil.copytree(model(name), folder)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return str(folder)


def test_from_text_to_video_to_image_to_video_and_back_encodes_only_the_conditions(tmp_path, hub):
    project = Project(tmp_path / "p", rows=4, model="lab/wan")
    first = tars_of(project.build().path)
    hub.downloads.clear()
    project.set(model="lab/wan_i2v")
    assert project.status().to_compute == NEW
    assert work(project.build()) == NEW
    assert not [file for file in hub.downloads if file.startswith(("transformer/d", "text_encoder/model"))]
    project.set(model=model("wan"))
    result = project.build()
    assert work(result) == {}
    assert tars_of(result.path) == first


@pytest.mark.parametrize("has_work", [True, False])
@pytest.mark.parametrize(("name", "expected"), [("lab/wan", {}), ("lab/wan_i2v", NEW)])
def test_a_recipe_that_named_the_encoders_keeps_its_results_under_model(tmp_path, hub, name, expected, has_work):
    project = Project(tmp_path / "p", rows=4, **by_encoders("lab/wan"))
    assert mismatches(project.build()) == []
    if not has_work:
        shutil.rmtree(project.out / "work")
    project.set(**by_model(name))
    result = project.build()
    assert work(result) == expected
    assert Dataset(result.path).manifest.prompt.padded_to == 512
    assert project.status().up_to_date


def test_other_weights_in_the_same_place_are_encoded_again(tmp_path):
    folder = shutil.copytree(model("wan"), tmp_path / "model")
    project = Project(tmp_path / "p", rows=2, model=str(folder))
    project.build()
    models.save_wan_vae(folder / "vae", seed=5)
    assert project.status().reasons == ["video model changed"]
    assert work(project.build()) == {"media": 2}


def test_a_hub_pipeline_is_pinned_and_needs_no_network_once_it_is_cached(tmp_path, hub):
    hub.publish("lab/flux", model("flux"))
    project = Project(tmp_path / "p", rows=2, model="lab/flux")
    project.build()
    assert not [file for file in hub.downloads if file.startswith("transformer")]
    other = shutil.copytree(model("flux"), tmp_path / "other")
    models.save_t5(other / "text_encoder_2", seed=3, tokenizer=False)
    commit = hub.publish("lab/flux", other)
    assert work(project.build()) == {}
    project.set(revision=commit)
    assert work(project.build()) == {"texts": 2}
    hub.stop()
    project.set_text(0, "written on a train")
    assert work(project.build()) == {"texts": 1}


def test_the_encoders_keys_still_set_a_limit_and_another_vae(tmp_path):
    vae = str(models.save_kl_vae(tmp_path / "vae", latent_channels=8))
    project = Project(tmp_path / "p", rows=1, model=model("flux"), text_encoder={"max_tokens": 64})
    project.set(video_encoder={"model": vae})
    sample = open_dataset(project.build().path, split=None)[0]
    assert (len(sample["text"]), len(sample["latent"])) == (64, 8)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("wan", {"text_encoder": {"model": "google-t5/t5-small"}}, "`model` sets the text encoders"),
        ("sdxl", {"text_encoder": {"max_tokens": 200}}, "SDXL always takes 77 tokens"),
        ("sana", {"layout": "nemo"}, "bf16, which `layout: nemo` cannot hold"),
        ("sd3", {"layout": "bridge"}, "Megatron-Bridge trains Wan and FLUX"),
        ("wan", {"layout": "bridge", "video_encoder": {"normalize": False}}, "takes scaled latents"),
        ("flux", {"layout": "bridge"}, "takes one frame"),
        ("cosmos", {"video_encoder": {"model": "dct"}}, "multiplies its latents by 0.5"),
    ],
)
def test_keys_that_contradict_the_pipeline_are_refused(tmp_path, name, settings, message):
    with pytest.raises(RecipeError, match=message):
        Project(tmp_path / "p", rows=1, model=model(name), **settings).build()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"_class_name": "WanVACEPipeline"}, r"is a WanVACEPipeline.*these classes: WanPipeline, .*QwenImagePipeline"),
        ({"text_encoder": [None, None]}, "saved without its text_encoder"),
        ({"text_encoder": ["os", "system"]}, "Only classes of transformers"),
        ({"file": "transformer/config.json", "pos_embed_seq_len": 514}, "first and last frame"),
    ],
)
def test_a_pipeline_that_is_not_known_whole_is_refused(tmp_path, changes, message):
    with pytest.raises(RecipeError, match=message):
        Project(tmp_path / "p", rows=1, model=edited("wan_i2v", tmp_path / "model", **changes)).build()


def test_a_single_model_under_model_is_told_where_it_belongs(tmp_path):
    with pytest.raises(RecipeError, match="Name single models under text_encoder"):
        Project(tmp_path / "p", rows=1, model=f"{model('wan')}/vae").build()


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("wan", {"captions": {"clean": "none"}}, "captions.clean is `none`. Set it to `wan`"),
        ("wan", {"text_encoder": {"max_tokens": 226}}, "takes 512 tokens, but text_encoder.max_tokens is 226"),
        ("wan_i2v", {}, "this recipe stores no condition"),
        ("cosmos", {"captions": {"clean": "none"}}, "sigma_data"),
    ],
)
def test_settings_that_differ_from_those_of_an_encoders_pipeline_are_warned_of(tmp_path, name, changes, expected):
    project = Project(tmp_path / "p", rows=1, **by_encoders(model(name)))
    project.set(**changes)
    foreseen = project.status().warnings
    (warning,) = mismatches(project.build())
    assert expected in warning and warning in foreseen


@pytest.mark.parametrize(
    ("frames", "expected"), [(None, "only the first frame is stored"), (5, "each frame by itself")]
)
def test_a_model_of_pictures_says_what_it_does_with_a_video(tmp_path, frames, expected):
    result = Project(tmp_path / "p", rows=4, model=model("flux"), media={"frames": frames}).build()
    (warning,) = mismatches(result)
    assert expected in warning and "1 video" in warning
    assert open_dataset(result.path, split=None)["media/3.mp4"]["latent"].shape[1] == (frames or 1)


def test_each_of_a_rows_captions_has_its_own_pooled_vector(tmp_path):
    captions = ["a red boat", "a photo of a cat"]
    project = Project(tmp_path / "p", rows=1, model=model("flux"))
    project.set_text(0, captions)
    sample = open_dataset(project.build().path, split=None)[0]
    with torch.no_grad():
        _, pooled, _ = load_pipeline("flux", model("flux")).encode_prompt(captions)
    assert not torch.allclose(*pooled, atol=1e-2)
    torch.testing.assert_close(sample["pooled_prompt_embeds"].float(), pooled, atol=4e-3, rtol=2**-9)


def test_two_text_encoders_and_a_vae_take_turns_on_a_device_that_holds_one(tmp_path, monkeypatch):
    """`cpu:0` stands for a card. Each model fills it, and a call of one that is not on it fails."""
    card, held, seen, move = torch.device("cpu:0"), set(), set(), torch.nn.Module.to

    def to(module, *arguments, **options):
        if arguments == (card,):
            if held - {module}:
                raise torch.OutOfMemoryError
            held.add(module)
            seen.add(module)
        elif arguments == (devices.CPU,):
            held.discard(module)
        return move(module, *arguments, **options)

    def is_held(module, arguments, result):
        assert module in held or module not in seen

    monkeypatch.setattr(devices, "choose_device", lambda name: card)
    monkeypatch.setattr(devices, "_residents", set())
    monkeypatch.setattr(torch.nn.Module, "to", to)
    folder = shutil.copytree(model("flux"), tmp_path / "model")
    project = Project(tmp_path / "p", rows=4, samples_per_shard=2, model=str(folder), text_encoder={"batch_size": 1})
    with torch.nn.modules.module.register_module_forward_hook(is_held):
        assert work(project.build()) == {"texts": 4, "media": 4}
    assert {type(module).__name__ for module in seen} >= {"CLIPTextModel", "T5EncoderModel", "Autoencoder"}


@pytest.mark.parametrize(
    ("clips", "samples", "expected"), [(True, 3, "each frame is a sample"), (2, 2, "first 2 frames")]
)
def test_a_model_of_pictures_says_what_clips_makes_of_a_video(tmp_path, clips, samples, expected):
    project = Project(tmp_path / "p", rows=1, model=model("flux"), media={"frames": None, "clips": clips})
    project.replace_file(0, clip(1, frames=3))
    result = project.build()
    (warning,) = mismatches(result)
    assert expected in warning and result.samples == samples


@pytest.mark.parametrize(
    ("name", "vae", "expected"),
    [
        ("wan", "dct", "video_encoder.model is dct, which is not the VAE"),
        ("wan", "vae:make", "video_encoder.model is vae:make, which is not the VAE"),
        ("wan", "cogvideox", "is an AutoencoderKLCogVideoX, and"),
        ("wan", "wan22_ti2v", "has the grid 16×16×4 with 48 channels, and"),
        ("flux", "sd3", "is scaled by other statistics"),
        ("wan", "wan_i2v", None),
    ],
)
def test_a_vae_whose_latents_the_pipeline_was_not_trained_on_is_warned_of(tmp_path, name, vae, expected):
    settings = {"model": vae if vae in ("dct", "vae:make") else model(vae)}
    project = Project(tmp_path / "p", rows=1, model=model(name), video_encoder=settings)
    (project.folder / "vae.py").write_text("def make(): ...")
    warnings = project.status().warnings
    assert [expected in warning for warning in warnings] == ([True] if expected else [])
    if vae == "dct":
        assert project.build().warnings == warnings


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("flux_kontext", {}, "source.hint names none"),
        ("flux_kontext", {"source": {"hint": "hint"}}, None),
        ("cogvideox15_i2v", {"media": {"frames": 49}}, "clips of 49 frames, which give 13"),
        ("cogvideox15_i2v", {"media": {"frames": [45, 49, 77]}}, "clips of 49 frames, which give 13"),
        ("cogvideox15_i2v", {"media": {"frames": 45}}, "clips of 41 frames, which give 11"),
        ("cogvideox15_i2v", {"media": {"frames": 45, "min_frames": 45}}, None),
        ("cogvideox15_i2v", {"media": {"frames": [45, 77]}}, None),
        ("cogvideox_i2v", {"media": {"frames": 49}}, None),
    ],
)
def test_samples_that_the_transformer_could_not_take_are_warned_of(tmp_path, name, settings, expected):
    warnings = Project(tmp_path / "p", rows=1, model=model(name), **settings).status().warnings
    assert [expected in warning for warning in warnings] == ([True] if expected else [])


@pytest.mark.parametrize(("name", "frames"), [("cogvideox_i2v", 49), ("cogvideox15_i2v", (45, 77))])
def test_init_writes_lengths_that_each_cogvideox_takes(tmp_path, name, frames):
    table = Project(tmp_path / "p", rows=1, model=model(name)).folder / "rows.parquet"
    write_recipe(str(table), tmp_path / "recipe.yaml", model=model(name))
    assert load_recipe(tmp_path / "recipe.yaml").media.frames == frames


@pytest.mark.parametrize(
    ("file", "variant"),
    [
        ("text_encoder/model.safetensors", "text_encoder/model.fp16.safetensors"),
        ("vae/diffusion_pytorch_model.safetensors", "vae/diffusion_pytorch_model.bf16.safetensors"),
    ],
)
def test_weights_that_are_there_only_as_a_variant_are_refused_with_the_name_to_give_them(tmp_path, file, variant):
    folder = shutil.copytree(model("flux"), tmp_path / "model")
    (folder / file).rename(folder / variant)
    with pytest.raises(RecipeError, match=f"rename {variant} to {file}"):
        Project(tmp_path / "p", rows=1, model=str(folder)).build()


def test_weights_in_the_caches_shared_store_are_still_known_by_their_sha256(tmp_path, hub):
    """huggingface_hub may make a blob a link to a file that is named by its Xet hash."""
    project = Project(tmp_path / "p", rows=1, model="lab/wan")
    project.build()
    for number, weights in enumerate(hub.cache.glob("*/snapshots/*/*/*.safetensors")):
        blob = weights.resolve()
        blob.symlink_to(blob.rename(hub.cache / f"{number:064x}"))
    project.set(output="other")
    cached = Dataset(project.build().path).manifest.models
    assert cached == Dataset(str(project.folder / "out")).manifest.models


def test_a_new_output_reuses_one_whose_recipe_named_the_encoders(tmp_path, hub):
    project = Project(tmp_path / "p", rows=1, **by_encoders("lab/wan"))
    project.build()
    project.set(**by_model("lab/wan"), output="new", reuse=["out"])
    assert work(project.build()) == {}


@pytest.mark.parametrize("name", ["wan", "cosmos"])
def test_show_decodes_a_pipelines_latent_with_its_recipe_or_from_the_hub(tmp_path, hub, name):
    hub.publish("lab/model", model(name))
    project = Project(tmp_path / "p", rows=1, keyed=True, model="lab/model", video_encoder={"precision": "fp32"})
    project.build()
    # The oracle for the scaling is the same picture stored without any.
    project.set(output="raw", video_encoder={"normalize": False})
    project.build()
    project.set(output="out", video_encoder={"normalize": None})
    pictures = []
    for arguments in (["raw"], ["out"], ["out", "--recipe", "recipe.yaml"]):
        ended = run(project.folder, "show", *arguments, "row-0", "--save", "row.png")
        assert ended.status == 0, ended.stderr
        pictures.append(np.asarray(Image.open(project.folder / "row.png"), np.float32))
    assert max(np.abs(picture - pictures[0]).mean() for picture in pictures) < 2


@pytest.mark.parametrize("has_work", [True, False])
def test_forget_needs_no_model(tmp_path, has_work):
    folder = shutil.copytree(model("wan_i2v"), tmp_path / "model")
    project = Project(tmp_path / "p", rows=2, keyed=True, samples_per_shard=1, model=str(folder))
    project.build()
    if not has_work:
        shutil.rmtree(project.out / "work")
    folder.rename(tmp_path / "away")
    ended = run(project.folder, "forget", "recipe.yaml", "row-0")
    assert ended.status == 0, ended.stderr
    assert len(samples_of(str(project.out))) == 1
    assert len(list(project.out.glob("work/condition/*/receipt.json"))) == has_work
    (tmp_path / "away").rename(folder)
    assert work(project.build()) == {}


def test_a_recipe_whose_model_cannot_be_had_is_left_out_of_the_definitions(tmp_path, hub, monkeypatch, caplog):
    hub.publish("lab/gated", model("wan"), gated=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path))
    for name in ("gated", "missing", "wan"):
        recipe = f"name: {name}\nmodel: lab/{name}\nsource: {{path: rows.csv}}\noutput: {name}"
        (tmp_path / f"{name}.yaml").write_text(recipe)
    (tmp_path / "rival.yaml").write_text("name: gated\nsource: {path: rows.csv}\noutput: gated")
    remember_recipe(tmp_path / "gated.yaml")
    monkeypatch.setenv(RECIPES_VARIABLE, "")
    definitions = runpy.run_module("mm_assets.definitions")["defs"]
    assert {key.path[0] for asset in definitions.assets for key in asset.keys} == {"wan"}
    assert "gated.yaml: lab/gated is gated" in caplog.text and "missing.yaml: lab/missing " in caplog.text


def test_a_cached_index_of_another_commit_is_refused_with_the_commit_to_pin(tmp_path, hub):
    project, commit = Project(tmp_path / "p", rows=1, model="lab/wan"), hub.refs["lab/wan", "main"]
    project.build()
    later = hub.publish("lab/wan", model("wan_i2v"))
    assert "condition" in Project(tmp_path / "other", rows=1, model="lab/wan", revision=later).pipeline.stages
    with pytest.raises(RecipeError, match=f"The plan is at commit {commit}"):
        project.build()
    project.set(revision=commit)
    assert work(project.build()) == {}
