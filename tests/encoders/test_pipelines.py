import inspect
import json
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import diffusers
import pytest
import torch
import transformers

from mm_assets.encoders.checkpoints import TESTED_PIPELINES
from mm_assets.encoders.repositories import Folder, HubCommit
from mm_assets.errors import RecipeError
from mm_assets.recipe.model import Captions
from mm_assets.stages.captions import clean
from tests import models
from tests.encoders.samples import loaded, relative_error, text_model, video_model
from tests.projects import Project

CAPTIONS = ["a red cat", "", "A photo of a Monarch, 1887.", " Cats &amp;amp; “dogs”\n", "the small green bird " * 140]
UNTESTED = "has not been tested.*under the recipe's `model:` key.*outside any pipeline"
MANUAL = (Path(__file__).parents[2] / "docs" / "encoders.md").read_text()


def save_pipeline(zoo, folder, name, t5="text_encoder", **settings):
    shutil.copytree(zoo / "pipeline", folder)
    index = json.loads((folder / "model_index.json").read_text())
    index[t5] = index.pop("text_encoder")
    (folder / "text_encoder").rename(folder / t5)
    (folder / "model_index.json").write_text(json.dumps({**index, "_class_name": name, **settings}))
    return folder


@contextmanager
def unchecked():
    """For making identities and outputs whose pipeline was never checked."""
    with (
        mock.patch.object(Folder, "pipeline_index", return_value=None),
        mock.patch.object(HubCommit, "pipeline_index", return_value=None),
    ):
        yield


@pytest.mark.parametrize("name", TESTED_PIPELINES)
def test_a_tested_pipeline_gets_what_its_encode_prompt_gives_with_the_settings_in_the_manual(zoo, tmp_path, name):
    if name.startswith("AnyFlow") and not hasattr(diffusers, name):
        pytest.skip("the oldest diffusers that is allowed lacks it")
    [row] = [line for line in MANUAL.splitlines() if line.startswith("|") and f"`{name}`" in line]
    tokens, cleaning = (cell.strip(" `") for cell in row.split("|")[3:5])
    kind, folder = getattr(diffusers, name), save_pipeline(zoo, tmp_path / "pipeline", name)
    parameters = inspect.signature(kind).parameters
    family = "UMT5" if "UMT5" in str(parameters["text_encoder"].annotation) else "T5"
    shutil.rmtree(folder / "text_encoder")
    models.save_t5(folder / "text_encoder", family=family, tokenizer=False)

    components = {key: None for key, parameter in parameters.items() if parameter.default is parameter.empty}
    components["tokenizer"] = transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")
    components["text_encoder"] = getattr(transformers, f"{family}EncoderModel").from_pretrained(folder / "text_encoder")
    if "safety_checker" in parameters:
        components["safety_checker"] = torch.nn.Identity()
    pipeline = kind(**components)
    # `encode_prompt` has defaults of its own, which `__call__` overrides.
    limit = inspect.signature(kind.__call__).parameters.get("max_sequence_length")
    options = {limit.name: limit.default} if limit else {}

    encoder = loaded(text_model(tmp_path, "pipeline", max_tokens=int(tokens)))
    for number, found in encoder.encode([clean(caption, Captions(clean=cleaning)) for caption in CAPTIONS]):
        with torch.no_grad():
            [expected], mask, *_ = pipeline.encode_prompt(CAPTIONS[number], device="cpu", **options)
        length = len(found.states)
        assert relative_error(found.states, expected[:length].numpy()) < 0.001
        # What is not stored is zero, or masked.
        assert not expected[length:].any() or mask[0].tolist() == [1] * length + [0] * (len(expected) - length)


@pytest.mark.parametrize("source", ["folder", "hub"])
@pytest.mark.parametrize(
    ("name", "t5"),
    [
        ("FluxPipeline", "text_encoder_2"),
        ("StableDiffusion3Pipeline", "text_encoder_3"),
        ("CogVideoXPipeline", "text_encoder"),
        ("LTXPipeline", "text_encoder"),
        ("PixArtSigmaPipeline", "text_encoder"),
        (None, "text_encoder"),
    ],
)
def test_an_untested_pipeline_is_refused_for_text_and_allowed_for_video(zoo, tmp_path, hub, source, name, t5):
    folder = save_pipeline(zoo, tmp_path / "models" / "pipeline", name, t5)
    hub.publish("org/pipeline", folder)
    hub.publish("org/models", folder.parent)
    model, parent = ("org/pipeline", "org/models") if source == "hub" else ("models/pipeline", "models")
    for repository, subfolder in [(model, None), (model, t5), (model, f"./{t5}/"), (parent, f"pipeline/{t5}")]:
        with pytest.raises(RecipeError, match=f"{name or 'no class'}.*{UNTESTED}"):
            text_model(tmp_path, repository, subfolder=subfolder).identify(None)
    assert all(file.endswith(".json") for file in hub.downloads)
    assert video_model(tmp_path, model).identify(None).kind == "diffusers"


def test_the_folder_of_an_untested_pipelines_t5_is_refused_and_a_copy_is_allowed(zoo, tmp_path):
    folder = save_pipeline(zoo, tmp_path / "flux", "FluxPipeline", "text_encoder_2")
    (tmp_path / "link").symlink_to(folder / "text_encoder_2")
    for model in ("flux/text_encoder_2", "flux/text_encoder_2/", "link"):
        with pytest.raises(RecipeError, match=UNTESTED):
            text_model(tmp_path, model, tokenizer="flux/tokenizer").identify(None)
    for copy in ("copy", "flux/copy"):
        shutil.copytree(folder / "text_encoder_2", tmp_path / copy)
        assert text_model(tmp_path, copy, tokenizer="flux/tokenizer").identify(None).kind == "t5"


def test_a_mochi_that_zeroes_the_empty_prompt_is_refused(zoo, tmp_path):
    save_pipeline(zoo, tmp_path / "mochi", "MochiPipeline", force_zeros_for_empty_prompt=True)
    with pytest.raises(RecipeError, match="force_zeros_for_empty_prompt"):
        text_model(tmp_path, "mochi").identify(None)


@pytest.mark.parametrize("subfolder", [None, "text_encoder"])
@pytest.mark.parametrize("source", ["folder", "hub"])
def test_an_output_built_with_an_untested_pipeline_is_refused(zoo, tmp_path, hub, source, subfolder):
    folder = save_pipeline(zoo, tmp_path / "cog", "CogVideoXPipeline")
    hub.publish("org/cog", folder)
    settings = {"model": "org/cog" if source == "hub" else str(folder), "subfolder": subfolder}
    project = Project(tmp_path / "project", rows=2, text_encoder=settings)
    with unchecked():
        project.build()
    with pytest.raises(RecipeError, match=UNTESTED):
        project.build()


def test_a_memo_without_the_index_keeps_its_fingerprint_and_fetches_the_index_once(zoo, hub):
    hub.publish("org/wan", zoo / "pipeline")
    model = text_model(zoo, "org/wan", subfolder="text_encoder")
    with unchecked():
        pinned = model.identify(None)
    checked = model.identify(pinned)
    hub.requests.clear()
    shutil.rmtree(hub.cache)
    assert checked.public() == pinned.public() and model.identify(checked) == checked and not hub.requests


def test_offline_a_memo_without_the_index_identifies_its_model_and_encodes_nothing(zoo, hub):
    hub.publish("org/wan", zoo / "pipeline")
    model = text_model(zoo, "org/wan", subfolder="text_encoder")
    with unchecked():
        pinned = model.identify(None)
    hub.stop()
    assert model.identify(pinned) == pinned
    with pytest.raises(RecipeError, match=r"model_index\.json.*network"):
        model.load(pinned)


def test_a_cache_without_the_index_does_not_hide_a_pipeline(zoo, tmp_path, hub):
    folder = save_pipeline(zoo, tmp_path / "cog", "CogVideoXPipeline")
    hub.publish("org/cog", folder)
    model = text_model(tmp_path, "org/cog", subfolder="text_encoder")
    with unchecked():
        loaded(model)
        hub.stop()
        pinned = model.identify(None)
    with pytest.raises(RecipeError, match=r"hub cannot be reached.*no model_index\.json"):
        model.identify(None)
    assert model.identify(pinned) == pinned
    with models.fake_hub(hub.cache) as back:
        back.publish("org/cog", folder)
        with pytest.raises(RecipeError, match=UNTESTED):
            model.identify(pinned)
