"""Pipelines on a hub, in the files that older releases of transformers wrote, as the published ones are."""

import json

import pytest
import torch
import transformers

from tests.families.builds import CAPTIONS, DENOISERS, OF_FIRST_FRAME, OF_TEXT, Family, assert_same
from tests.models import fake_hub
from tests.pipeline_parts import t5_small
from tests.pipelines import save_pipeline


def as_published(model):
    """Encoders become bf16 shards, and the tokenizers of CLIP and Qwen a vocabulary with its merges."""
    index = json.loads((model / "model_index.json").read_text())
    for folder in model.glob("*_encoder*"):
        encoder = getattr(transformers, index[folder.name][1]).from_pretrained(folder, dtype=torch.bfloat16)
        (folder / "model.safetensors").unlink()
        encoder.save_pretrained(folder, max_shard_size=sum(weight.nbytes for weight in encoder.parameters()) // 2)
    for folder in model.glob("tokenizer*"):
        if index[folder.name][1] in ("CLIPTokenizer", "Qwen2Tokenizer"):
            saved = json.loads((folder / "tokenizer.json").read_text())
            (folder / "tokenizer.json").unlink()
            (folder / "vocab.json").write_text(json.dumps(saved["model"]["vocab"]))
            (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *map(" ".join, saved["model"]["merges"])]))
            added = {token["content"]: token["id"] for token in saved["added_tokens"]}
            (folder / "added_tokens.json").write_text(json.dumps(added))
        elif index[folder.name][1] == "T5Tokenizer":
            use_sentencepiece(folder, model / "text_encoder")
    return model


def use_sentencepiece(tokenizer, encoder):
    """The pipelines that name T5's slow tokenizer have only its `spiece.model`."""
    for file in tokenizer.iterdir():
        file.unlink()
    (tokenizer / "spiece.model").write_bytes(t5_small("spiece.model").read_bytes())
    (tokenizer / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "T5Tokenizer"}))
    t5 = transformers.T5EncoderModel.from_pretrained(encoder)
    t5.resize_token_embeddings(32128, mean_resizing=False)
    t5.save_pretrained(encoder)


# Between them: each kind of tokenizer, a vision tower, two transformers, a UNet, and a scheduler that scales latents.
@pytest.mark.parametrize("name", ["wan_i2v", "wan22", "cosmos", "ltx", "hunyuan_video", "sdxl", "sana", "qwen_image"])
def test_a_hubs_pipeline_gives_its_own_tensors_and_its_transformer_is_never_downloaded(tmp_path, name):
    model = as_published(save_pipeline(name, tmp_path / "model", real_t5=False))
    family = Family(name, model)
    family.frames = {key: frames[:1] for key, frames in family.frames.items()}
    with fake_hub(tmp_path / "cache") as hub:
        hub.publish("org/model", model)
        family.build(tmp_path / "project", "org/model")
    [(batch, expected)] = family.batches
    assert sorted(batch["keys"]) == sorted(CAPTIONS)
    assert_same(batch, expected, ["latents", *OF_TEXT, *OF_FIRST_FRAME])
    weights = {file.partition("/")[0] for file in hub.downloads if file.endswith(".safetensors")}
    assert weights == {file.parent.name for file in model.glob("*/*.safetensors")}.difference(DENOISERS)
