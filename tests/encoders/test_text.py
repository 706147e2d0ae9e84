import os
import shutil
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch
import transformers
from filelock import FileLock
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from mm_assets.encoders import devices, t5, text
from mm_assets.errors import BuildError, RecipeError
from tests import models
from tests.encoders.samples import loaded, relative_error, text_model

CAPTIONS = [
    "a red cat",
    "",
    "A photo of a Monarch butterfly (Danaus plexippus), 1887.",
    "a blue dog",
    "  spaces\tand\nlines  ",
    "Café ﬁsh 猫 🦋",
    "the small green bird and the large dog in a video " * 16,
]


def in_order(encoder, captions):
    results = dict(encoder.encode(captions))
    return [results[index] for index in range(len(captions))]


def assert_as_transformers(encoder, source, family="T5", max_tokens=512):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    oracle = getattr(transformers, f"{family}EncoderModel").from_pretrained(source)
    for caption, found in zip(CAPTIONS, in_order(encoder, CAPTIONS), strict=True):
        tokens = tokenizer(caption, truncation=True, max_length=max_tokens, return_offsets_mapping=True)
        with torch.no_grad():
            expected = oracle(torch.tensor([tokens.input_ids])).last_hidden_state[0]
        assert found.states.dtype == np.float16
        np.testing.assert_allclose(found.states, expected, atol=1e-4, rtol=1e-3)
        assert found.offsets == tokens.offset_mapping
        assert found.truncated == (len(tokenizer(caption).input_ids) > max_tokens)


@pytest.fixture
def batches(monkeypatch):
    """The lengths of the texts in each batch that reached the model."""
    seen, forward = [], t5.T5Encoder.forward

    def noted(self, ids, lengths):
        assert len(ids) == sum(lengths)
        seen.append(lengths)
        return forward(self, ids, lengths)

    monkeypatch.setattr(t5.T5Encoder, "forward", noted)
    return seen


def scaled(zoo, folder, factors):
    shutil.copytree(zoo / "t5", folder / "t5")
    weights = load_file(zoo / "t5" / "model.safetensors")
    for name, factor in factors.items():
        weights[name] = weights[name] * factor
    save_file(weights, folder / "t5" / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_published_models_give_what_transformers_gives_one_caption_at_a_time(tmp_path, name):
    assert_as_transformers(loaded(text_model(tmp_path, name)), name)


@pytest.mark.parametrize(
    "options",
    [
        {"family": "UMT5", "weights": "sharded", "whole": True},
        {"family": "MT5"},
        {"weights": "bin", "whole": True},
        {
            "feed_forward_proj": "gated-silu",
            "relative_attention_num_buckets": 16,
            "relative_attention_max_distance": 40,
        },
    ],
    ids=["umt5", "mt5", "bin", "silu"],
)
def test_each_family_and_format_takes_the_lean_path(tmp_path, batches, options):
    folder = models.save_t5(tmp_path / "model", **options)
    assert_as_transformers(loaded(text_model(tmp_path, "model")), folder, options.get("family", "T5"))
    assert batches


def test_an_unusual_activation_goes_through_transformers_with_a_warning(tmp_path, batches, caplog):
    folder = models.save_t5(tmp_path / "model", feed_forward_proj="mish")
    assert_as_transformers(loaded(text_model(tmp_path, "model")), folder)
    assert not batches and "unusual activations or quantized weights, so transformers runs it" in caplog.text


def test_unusual_names_go_through_transformers_with_a_warning(zoo, tmp_path, batches, caplog):
    weights = {f"transformer.{name}": value for name, value in load_file(zoo / "t5" / "model.safetensors").items()}
    save_file(weights, scaled(zoo, tmp_path, {}) / "t5" / "model.safetensors", metadata={"format": "pt"})
    assert_as_transformers(loaded(text_model(tmp_path, "t5")), zoo / "t5")
    assert not batches and "unusual names for its tensors, so transformers runs it" in caplog.text


def test_a_tokenizer_with_only_a_sentencepiece_file_gives_the_same_tokens(tmp_path):
    (tmp_path / "words").mkdir()
    shutil.copy(hf_hub_download("google-t5/t5-small", "spiece.model"), tmp_path / "words")
    models.save_t5(tmp_path / "model", vocab_size=32128, tokenizer=False)
    converted, published = (
        in_order(loaded(text_model(tmp_path, "model", tokenizer=name)), CAPTIONS)
        for name in ("words", "google-t5/t5-small")
    )
    assert all(np.array_equal(a.states, b.states) for a, b in zip(converted, published, strict=True))


def test_a_tokenizer_too_large_for_its_model_is_refused(zoo):
    with pytest.raises(RecipeError, match="has 32100 tokens"):
        loaded(text_model(zoo, "t5", tokenizer="google-t5/t5-small"))


def test_a_long_caption_is_cut_with_its_end_token_kept(zoo):
    encoder = loaded(text_model(zoo, "t5", max_tokens=4))
    assert_as_transformers(encoder, zoo / "t5", max_tokens=4)
    exact, longer = in_order(encoder, ["a red cat", "a red cat on a dog"])
    assert (exact.truncated, longer.truncated) == (False, True)
    assert np.array_equal(exact.states, longer.states)
    assert longer.offsets == [(0, 1), (2, 5), (6, 9), (0, 0)]


def test_half_a_surrogate_pair_does_not_stop_a_batch(zoo):
    broken, plain = in_order(loaded(text_model(zoo, "t5")), ["a \ud83d cat", "a ? cat"])
    assert np.array_equal(broken.states, plain.states) and broken.offsets == plain.offsets


def test_batches_are_sorted_and_filled_to_a_budget_of_tokens(zoo, batches):
    captions = ["cat " * (number % 50) for number in range(200)]
    assert sorted(index for index, _ in loaded(text_model(zoo, "t5")).encode(captions)) == list(range(200))
    lengths = [length for batch in batches for length in batch]
    assert lengths == sorted(lengths, reverse=True)
    assert all(1024 - 50 < sum(batch) <= 1024 for batch in batches[:-1])


def test_a_batch_is_under_way_before_the_last_one_is_handed_over(zoo, batches):
    results = loaded(text_model(zoo, "t5", batch_size=1)).encode(["a", "a red cat", "a cat"])
    assert [(index, len(batches)) for index, _ in results] == [(1, 2), (2, 3), (0, 3)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("precision", "bound"), [("fp32", 0.001), ("bf16", 0.02)])
def test_the_rest_of_its_batch_changes_an_embedding_within_the_stated_bound(zoo, precision, bound, device):
    encoder = loaded(text_model(zoo, "t5", precision=precision, device=device))
    for caption, together in zip(CAPTIONS, in_order(encoder, CAPTIONS), strict=True):
        [alone] = in_order(encoder, [caption])
        assert relative_error(together.states.astype("f4"), alone.states.astype("f4")) <= bound


def test_a_batch_size_counts_captions(zoo, batches):
    in_order(loaded(text_model(zoo, "t5", batch_size=3)), CAPTIONS)
    assert [len(batch) for batch in batches] == [3, 3, 1]


def test_out_of_memory_halves_the_batch_for_one_call_and_fails_at_one_caption(zoo, tmp_path, monkeypatch):
    encoder = loaded(text_model(scaled(zoo, tmp_path, {}), "t5"))
    captions = ["a red cat"] * 16
    expected, asked, forward = in_order(encoder, captions), [], t5.T5Encoder.forward

    def scarce(self, ids, lengths):
        asked.append(len(ids))
        if len(ids) > 20:
            torch.empty(2**60, dtype=torch.uint8)
        return forward(self, ids, lengths)

    monkeypatch.setattr(t5.T5Encoder, "forward", scarce)
    for _ in range(2):
        np.testing.assert_allclose(in_order(encoder, captions)[-1].states, expected[-1].states, atol=2e-3)
    assert asked == [64, 32, 16, 16, 16, 16] * 2
    with pytest.raises(BuildError, match=r"Out of memory.*max_tokens.*can't allocate"):
        in_order(encoder, ["cat " * 30])


def test_an_embedding_that_overflows_fp16_is_set_aside_and_not_clipped(zoo, tmp_path):
    scaled(zoo, tmp_path, {"encoder.final_layer_norm.weight": 1e6})
    [result] = in_order(loaded(text_model(tmp_path, "t5")), ["a cat"])
    assert result.reason == "out_of_range" and "fp16" in result.detail


def test_a_nan_costs_only_its_own_caption(zoo, tmp_path):
    factor = torch.ones(128, 1)
    factor[4 + models.WORDS.index("dog")] = torch.nan
    scaled(zoo, tmp_path, {"shared.weight": factor})
    cat, dog, bird = in_order(loaded(text_model(tmp_path, "t5")), ["a cat", "a dog", "a bird"])
    assert dog.reason == "non_finite"
    assert np.isfinite(cat.states).all() and np.isfinite(bird.states).all()


def test_an_overflow_in_half_precision_is_retried_with_the_fp32_weights(zoo, tmp_path):
    dense = "encoder.block.0.layer.1.DenseReluDense"
    scaled(zoo, tmp_path, {f"{dense}.wi.weight": 1e6, f"{dense}.wo.weight": 1e-6})
    assert_as_transformers(loaded(text_model(tmp_path, "t5", precision="fp16")), tmp_path / "t5")


def test_in_fp16_the_last_product_of_a_block_is_in_fp32_and_needs_no_retry(zoo, tmp_path, batches):
    scaled(zoo, tmp_path, {"encoder.block.1.layer.1.DenseReluDense.wo.weight": 1e6})
    [found] = in_order(loaded(text_model(tmp_path, "t5", precision="fp16")), ["a red cat"])
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "t5")("a red cat", return_tensors="pt")
    with torch.no_grad():
        expected = transformers.T5EncoderModel.from_pretrained(tmp_path / "t5")(**tokens).last_hidden_state[0]
    assert len(batches) == 1 and relative_error(found.states.astype("f4"), expected) < 0.005


def test_bf16_keeps_every_token_of_a_long_caption_near_fp32(tmp_path):
    rough, fine = (
        in_order(loaded(text_model(tmp_path, "google-t5/t5-small", precision=name)), [text._TRIAL_CAPTION])[0].states
        for name in ("bf16", "auto")
    )
    assert not np.array_equal(rough, fine)
    np.testing.assert_allclose(rough, fine, atol=1e-2)


@pytest.mark.parametrize(("least", "dtype"), [(0.9, torch.bfloat16), (1.0, torch.float32)])
def test_on_an_accelerator_auto_takes_bf16_only_if_a_trial_is_accurate(zoo, tmp_path, monkeypatch, least, dtype):
    # "cpu:0" works as a CPU and compares unequal to one.
    monkeypatch.setattr(devices, "choose_device", lambda name: torch.device("cpu:0"))
    monkeypatch.setattr(devices, "has_native_bf16", lambda device: True)
    monkeypatch.setattr(text, "_LEAST_COSINE", least)
    assert loaded(text_model(scaled(zoo, tmp_path, {}), "t5")).dtype == dtype


def in_the_old_format(folder):
    """As t5-11b is published: one file with the decoder in it, which cannot be mapped."""
    file = models.save_t5(folder, weights="bin", whole=True) / "pytorch_model.bin"
    torch.save(torch.load(file), file, _use_new_zipfile_serialization=False)


def test_a_file_in_the_old_format_is_read_once_for_a_trial_and_then_let_go(tmp_path, monkeypatch):
    in_the_old_format(tmp_path / "model")
    monkeypatch.setattr(devices, "choose_device", lambda name: torch.device("cpu:0"))
    monkeypatch.setattr(devices, "has_native_bf16", lambda device: True)
    monkeypatch.setattr(text, "_LEAST_COSINE", 0.9)
    readings, load = [], torch.load

    def noted(*given, **options):
        state = load(*given, **options)
        readings.append([weakref.ref(tensor) for name, tensor in state.items() if "SelfAttention.q" in name])
        return state

    monkeypatch.setattr(torch, "load", noted)
    encoder = loaded(text_model(tmp_path, "model"))
    assert encoder.dtype == torch.bfloat16 and in_order(encoder, ["a cat"])[0].states.shape == (3, 32)
    [queries] = readings
    assert [tensor() for tensor in queries] == [None] * 4


def test_a_file_in_the_old_format_waits_while_another_process_reads_one(tmp_path, monkeypatch):
    in_the_old_format(tmp_path / "model")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    loaded(text_model(tmp_path, "model", batch_size=1))
    [lock] = tmp_path.glob("*.lock")
    with ThreadPoolExecutor() as pool:
        with FileLock(lock):
            loading = pool.submit(loaded, text_model(tmp_path, "model"))
            assert not wait([loading], timeout=0.5).done
        assert_as_transformers(loading.result(), tmp_path / "model")


def test_weights_that_hold_code_are_not_run(tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = models.save_t5(tmp_path / "model", weights="bin")
    torch.save({"shared.weight": Code()}, folder / "pytorch_model.bin")
    with pytest.raises(RecipeError, match="more than tensors"):
        loaded(text_model(tmp_path, "model"))
    assert not (tmp_path / "ran").exists()


def test_missing_tensors_are_an_error_and_never_random(zoo, tmp_path, monkeypatch):
    monkeypatch.delattr(t5, "TransformersEncoder")
    weights = load_file(zoo / "t5" / "model.safetensors")
    del weights["encoder.block.1.layer.0.SelfAttention.q.weight"]
    save_file(weights, scaled(zoo, tmp_path, {}) / "t5" / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(RecipeError, match=r"lack encoder\.block\.1"):
        loaded(text_model(tmp_path, "t5"))


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "least"), [("fp32", 0.99999), ("auto", 0.99)])
def test_a_gpu_gives_what_a_cpu_gives(zoo, precision, least):
    expected = in_order(loaded(text_model(zoo, "t5")), CAPTIONS)
    found = in_order(loaded(text_model(zoo, "t5", device="auto", precision=precision)), CAPTIONS)
    assert torch.cuda.memory_allocated() > 0
    for ours, theirs in zip(found, expected, strict=True):
        assert torch.cosine_similarity(*(torch.tensor(one.states).float() for one in (ours, theirs))).min() > least
