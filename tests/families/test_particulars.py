"""What only some families do."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from mm_assets.training import diffusion_loader
from tests.driving import drive
from tests.families.builds import (
    CAPTIONS,
    OF_TEXT,
    Family,
    assert_rounded,
    assert_same,
    relative_error,
    sliding,
    write_project,
)
from tests.families.oracle import Oracle
from tests.pipelines import save_pipeline, tiny_pipeline

PICTURE = sliding("coffee.png", 1)


def built(folder, model, captions, frames=PICTURE, **settings):
    """The build's result, and its one batch."""
    result = drive(write_project(folder, model, dict.fromkeys(captions, frames), captions, **settings))
    [batch] = diffusion_loader(result.path, batch_size=len(captions))
    return result, batch


def test_the_comparison_catches_fluxs_t5_under_a_mask():
    oracle = Oracle("flux")
    expected = oracle.tensors([CAPTIONS["short"]], PICTURE)["prompt_embeds"]
    tokens = oracle.pipeline.tokenizer_2([CAPTIONS["short"]], padding="max_length", return_tensors="pt")
    with torch.no_grad():
        unmasked, masked = (
            oracle.pipeline.text_encoder_2(tokens.input_ids, mask)[0] for mask in (None, tokens.attention_mask)
        )
    assert_rounded(unmasked.bfloat16(), expected, "unmasked")
    with pytest.raises(AssertionError, match="under a mask"):
        assert_rounded(masked.bfloat16(), expected, "under a mask")


def test_a_caption_that_pixart_cannot_parse_is_set_aside_and_the_rest_of_its_batch_is_not(tmp_path):
    model = tiny_pipeline("pixart_sigma", real_t5=False)
    captions = {"good": "a red cat", "broken": "a <![ cat"}
    result, batch = built(tmp_path, model, captions, max_rejected=1.0)
    [reject] = pq.read_table(Path(result.path, "rejects.parquet")).to_pylist()
    assert (reject["key"], reject["reason"], batch["keys"]) == ("broken", "no_caption", ["good"])
    assert_same(batch, Oracle("pixart_sigma", model).tensors([captions["good"]], PICTURE), OF_TEXT)


def test_a_caption_that_just_fills_qwens_limit_is_not_counted_as_cut(tmp_path):
    oracle, captions = Oracle("qwen_image"), {"fills": "a red cat", "over": "a red cat cat"}
    fills, over = (oracle.tensors([text], PICTURE)["prompt_embeds"].shape[1] for text in captions.values())
    assert over == fills + 1
    settings = {"max_tokens": fills, "precision": "fp32"}
    result, batch = built(tmp_path, tiny_pipeline("qwen_image"), captions, text_encoder=settings)
    assert result.truncated == 1
    assert_same(batch, oracle.tensors(batch["captions"], PICTURE, max_sequence_length=fills), OF_TEXT)


def test_mochis_zeros_for_the_empty_prompt_reach_no_other_caption(tmp_path):
    model = save_pipeline("mochi", tmp_path / "model", real_t5=False)
    index = json.loads((model / "model_index.json").read_text()) | {"force_zeros_for_empty_prompt": True}
    (model / "model_index.json").write_text(json.dumps(index))
    family = Family("mochi", model)
    family.frames = {"short": PICTURE}
    family.build(tmp_path / "project", model)
    [kept], [dropped] = family.batches, family.dropped
    assert kept[0]["prompt_attention_mask"].any() and not dropped[0]["prompt_attention_mask"].any()
    assert_same(*kept, OF_TEXT)
    assert_same(*dropped, OF_TEXT)


@pytest.mark.parametrize("name", ["sdxl", "sana"])
def test_the_empty_prompt_is_not_what_these_two_guide_away_from(name):
    """For that branch SDXL takes zeros, and Sana leaves out its instruction."""
    unconditional, empty = Oracle(name).tensors([""], PICTURE, guidance_scale=5.0)["prompt_embeds"].split(1)
    assert relative_error(unconditional, empty) > 0.1


def test_a_hint_is_what_flux_kontext_appends_to_its_noise(tmp_path):
    model, hint = tiny_pipeline("flux_kontext", real_t5=False), Image.fromarray(sliding("chelsea.png", 1)[0])
    hint.save(tmp_path / "hint.png")
    source = {"path": "rows.jsonl", "key": "id", "hint": "hint"}
    recipe = write_project(tmp_path, model, {"short": PICTURE}, source=source)
    rows = tmp_path / "rows.jsonl"
    rows.write_text(json.dumps(json.loads(rows.read_text()) | {"hint": "hint.png"}))
    [batch] = diffusion_loader(drive(recipe).path, batch_size=1)
    oracle = Oracle("flux_kontext", model)
    _, appended = oracle.call([""], PICTURE, image=hint, _auto_resize=False)["hidden_states"].chunk(2, 1)
    assert_rounded(oracle.laid_out(batch["hint_latents"]), appended, "hint_latents")


@pytest.mark.parametrize("name", ["cosmos_video", "cosmos2_video"])
def test_cosmos_needs_no_condition_because_it_conditions_on_the_first_frame_of_the_latents(tmp_path, name):
    model, frames = tiny_pipeline(name, real_t5=False), sliding("coffee.png", 9)
    _, batch = built(tmp_path, model, {"short": "a red cat"}, frames)
    oracle = Oracle(name, model)
    prepare, returned = oracle.pipeline.prepare_latents, []
    oracle.pipeline.prepare_latents = lambda *arguments: returned.extend(prepare(*arguments)) or returned
    oracle.call([""], frames)
    assert_rounded(batch["latents"][:, :, :1], returned[1][:, :, :1], "the first latent frame")
