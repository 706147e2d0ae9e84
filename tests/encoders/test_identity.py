import hashlib
import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest

from mm_assets.encoders.identity import Identity
from mm_assets.errors import BuildError, RecipeError
from mm_assets.grid import Grid
from tests import models
from tests.encoders.samples import COSMOS_JIT, loaded, panning, text_model, video_model


@pytest.fixture
def own(zoo, tmp_path):
    shutil.copytree(zoo / "t5", tmp_path / "t5")
    return tmp_path


def fingerprint(model, previous=None):
    return model.identify(previous).fingerprint


def test_identities_and_dct_need_no_torch_and_t5_needs_no_transformers(zoo, hub):
    hub.publish("org/wan", zoo / "pipeline")
    handles = [text_model(zoo, "org/wan"), *(video_model(zoo, name) for name in ("org/wan", COSMOS_JIT, "dct"))]
    script = """
import pickle, sys
handles = pickle.load(sys.stdin.buffer)
identities = [handle.identify(None) for handle in handles]
handles[-1].load(identities[-1])
assert not {"torch", "transformers", "diffusers"} & set(sys.modules)
assert len(list(handles[0].load(identities[0]).encode(["a cat"]))) == 1
assert not {"transformers", "diffusers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(handles), check=True)


def test_an_identity_survives_json_and_publishes_no_path(zoo):
    for model in (text_model(zoo, "t5"), video_model(zoo, "wan"), video_model(zoo, "dct")):
        identity = model.identify(None)
        assert Identity.from_json(json.loads(json.dumps(identity.to_json()))) == identity
        assert "memo" not in identity.public() and str(zoo) not in json.dumps(identity.public())


def test_a_folder_is_known_by_its_weights_and_not_by_its_place_or_readme(own):
    before = text_model(own, "t5").identify(None)
    (own / "t5").rename(own / "moved")
    (own / "moved" / "README.md").write_text("A model card.")
    assert fingerprint(text_model(own, "moved", device="cuda", batch_size=3), before) == before.fingerprint


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_file_changed_under_the_same_size_and_mtime_is_noticed(own, file):
    model, path = text_model(own, "t5"), own / "t5" / file
    before, stat = model.identify(None), path.stat()
    path.write_bytes(path.read_bytes().replace(b" ", b"\t", 1))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert fingerprint(model, before) != before.fingerprint
    with pytest.raises(BuildError, match="changed since this build was planned"):
        model.load(before)


def test_an_unchanged_folder_is_not_hashed_again(own, monkeypatch):
    before = text_model(own, "t5").identify(None)
    monkeypatch.delattr(hashlib, "file_digest")
    assert text_model(own, "t5").identify(before) == before


def test_settings_that_shape_the_result_change_the_fingerprint(zoo):
    texts = [text_model(zoo, "t5", **settings) for settings in ({}, {"max_tokens": 8}, {"precision": "bf16"})]
    videos = [video_model(zoo, "wan", **settings) for settings in ({}, {"normalize": False}, {"precision": "fp32"})]
    assert len({fingerprint(model) for model in texts + videos}) == 6
    assert fingerprint(video_model(zoo, "wan", normalize=True)) == fingerprint(videos[0])


def test_a_factory_is_known_by_its_file_and_revision_without_being_run(tmp_path):
    (tmp_path / "mine.py").write_text("raise SystemExit")
    found = [fingerprint(video_model(tmp_path, "mine:make", revision=revision)) for revision in (None, "2")]
    found.append(fingerprint(video_model(tmp_path, "mine:other")))
    (tmp_path / "mine.py").write_text("raise SystemExit(1)")
    assert len({*found, fingerprint(video_model(tmp_path, "mine:make"))}) == 4


def test_a_hub_model_stays_on_its_first_commit_without_the_network(own, hub):
    first = hub.publish("org/t5", own / "t5")
    model = text_model(own, "org/t5")
    pinned = model.identify(None)
    assert pinned.details["commit"] == first and pinned.width == 32
    assert "model.safetensors" not in hub.downloads

    (own / "t5" / "README.md").write_text("Edited.")
    second = hub.publish("org/t5", own / "t5")
    hub.requests.clear()
    shutil.rmtree(hub.cache)
    assert model.identify(pinned) == pinned and not hub.requests

    assert fingerprint(model, Identity.from_json(pinned.public())) == pinned.fingerprint
    assert text_model(own, "org/t5", revision="main").identify(pinned).details["commit"] == second
    assert fingerprint(text_model(own, "org/t5", revision=first), pinned) == pinned.fingerprint


def test_without_the_hub_its_local_cache_serves(zoo, hub):
    hub.publish("org/t5", zoo / "t5")
    hub.publish("org/listed", zoo / "t5")
    online = text_model(zoo, "org/t5").identify(None)
    loaded(text_model(zoo, "org/t5"))
    text_model(zoo, "org/listed").identify(None)
    hub.stop()
    assert fingerprint(text_model(zoo, "org/t5")) == online.fingerprint
    assert len(list(loaded(text_model(zoo, "org/t5", batch_size=1)).encode(["a cat"]))) == 1
    for name in ("org/other", "org/listed"):
        with pytest.raises(RecipeError, match=r"hub cannot be reached.*name a folder"):
            text_model(zoo, name).identify(None)


def test_each_encoder_downloads_only_its_own_part_of_a_pipeline(zoo, hub):
    hub.publish("org/wan", zoo / "pipeline")
    loaded(video_model(zoo, "org/wan"))
    assert sorted(hub.downloads) == ["model_index.json", "vae/config.json", "vae/diffusion_pytorch_model.safetensors"]
    hub.downloads.clear()
    loaded(text_model(zoo, "org/wan"))
    assert {file.split("/")[0] for file in hub.downloads} == {"text_encoder", "tokenizer"}


def test_neither_a_second_format_nor_a_decoder_is_downloaded_to_encode(own, zoo, hub):
    (own / "t5" / "pytorch_model.bin").write_bytes(b"the same weights again")
    hub.publish("org/t5", own / "t5")
    hub.publish(f"nvidia/{COSMOS_JIT}", zoo / COSMOS_JIT)
    loaded(text_model(own, "org/t5"))
    encoder = loaded(video_model(own, f"nvidia/{COSMOS_JIT}"))
    [latent] = encoder.encode([panning(1, 16, 16)])
    assert not {"pytorch_model.bin", "decoder.jit"} & set(hub.downloads)
    assert encoder.decode(latent).shape == (1, 16, 16, 3)


def test_a_tokenizer_from_elsewhere_is_pinned_too(tmp_path, hub):
    models.save_t5(tmp_path / "bare", tokenizer=False)
    with pytest.raises(RecipeError, match=r"Set text_encoder\.tokenizer"):
        text_model(tmp_path, "bare").identify(None)
    commit = hub.publish("org/words", models.save_tokenizer(tmp_path / "words"))
    model = text_model(tmp_path, "bare", tokenizer="org/words")
    identity = model.identify(None)
    hub.requests.clear()
    assert identity.details["tokenizer"] == {"commit": commit}
    assert model.identify(identity) == identity and not hub.requests


@pytest.mark.parametrize(
    ("name", "grid"),
    [
        ("Cosmos-0.1-Tokenizer-CV4x8x8", Grid(8, 4, 16)),
        ("Cosmos-1.0-Tokenizer-CV8x8x8", Grid(8, 8, 16)),
        ("Cosmos-Tokenize1-CV8x16x16-720p", Grid(16, 8, 16)),
        ("Cosmos-0.1-Tokenizer-CI8x8", Grid(8, 1, 16)),
        ("tokenizer", None),
    ],
)
def test_a_cosmos_grid_is_read_from_its_name(tmp_path, name, grid):
    (tmp_path / name).mkdir()
    (tmp_path / name / "encoder.jit").write_bytes(b"weights")
    assert video_model(tmp_path, name).identify(None).grid == grid


@pytest.mark.parametrize(
    ("handle", "name", "settings", "message"),
    [
        (text_model, "org/absent", {}, "no folder beside the recipe.*Check the name"),
        (text_model, "./absent", {}, "no folder .*absent"),
        (text_model, "t5/config.json", {}, "Name the folder"),
        (text_model, "org/t5", {"revision": "v9"}, "no revision v9"),
        (text_model, "org/gated", {}, "gated. Accept its terms"),
        (video_model, "org/gated-cosmos", {}, "gated. Accept its terms"),
        (video_model, "org/DV4x8x8", {}, "discrete tokens"),
        (text_model, "wan", {}, "AutoencoderKLWan. Set text_encoder.model to a T5"),
        (video_model, "t5", {}, "type t5. Set video_encoder.model"),
        (video_model, "wan", {"subfolder": "vae"}, "no vae/config.json"),
        (video_model, "absent:make", {}, "no module 'absent'"),
        (video_model, "dct", {"normalize": True}, "no latent statistics"),
        (video_model, COSMOS_JIT, {"normalize": True}, "no latent statistics"),
    ],
)
def test_a_wrong_model_is_refused_before_any_work(zoo, hub, handle, name, settings, message):
    hub.publish("org/t5", zoo / "t5")
    hub.publish("org/gated", zoo / "t5", gated=True)
    hub.publish("org/gated-cosmos", zoo / COSMOS_JIT, gated=True)
    hub.publish("org/DV4x8x8", zoo / COSMOS_JIT)
    with pytest.raises(RecipeError, match=message):
        handle(zoo, name, **settings).identify(None)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", None, "no model.safetensors or pytorch_model.bin"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors", b"cut short", "cannot be loaded"),
        ("config.json", b"{", "cannot be read as JSON"),
        ("tokenizer.json", b"{}", "cannot be loaded"),
    ],
)
def test_a_damaged_folder_gets_a_message(own, file, content, message):
    path = own / "t5" / file
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(RecipeError, match=message):
        loaded(text_model(own, "t5"))


def test_a_model_is_loaded_once_and_again_when_its_weights_change(own):
    model = text_model(own, "t5")
    encoder = loaded(model)
    assert loaded(pickle.loads(pickle.dumps(model))) is encoder
    models.save_t5(own / "t5", seed=1)
    assert loaded(model) is not encoder
