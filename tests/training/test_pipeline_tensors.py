"""A pipeline's tensors, conditions and hints in the batches of the loader, Lightning and Energon, on real builds."""

import numpy as np
import pytest
import torch
from einops import rearrange
from megatron.energon.errors import FatalSampleError
from torch.nn.functional import pad

from mm_assets.errors import UsageError
from mm_assets.training import diffusion_loader
from mm_assets.training.lightning import DataModule
from tests.pipelines import tiny_pipeline
from tests.published import Row, publish
from tests.training.energon_reader import one_pass, task_encoder
from tests.training.families import BRIDGE, BUILDS, KEYS, TOKENS, built, captions_of, same, stored
from tests.training.test_lightning_tasks import Recorder, make_trainer

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("no_forced_collection")]

TEXT_SIZE = 9  # cuts some captions, and keeps masked states of others
MODES = {
    "bucketed": {},
    "bucketed and cropped": {"max_frames": 2},
    "padded": {"seq_length": 20, "patch_temporal": 2},
    "packed": {"max_seq_length": 24, "pad_to_multiple_of": 4, "max_frames": 2},
}
OPTIONS = {"caption_dropout": 0.3, "text_embedding_padding_size": TEXT_SIZE}
FIELDS = {
    "wan_i2v": {"prompt_embeds", "condition", "image_embeds", "hint_latents"},
    "cogvideox_i2v": {"prompt_embeds", "condition"},
    "hunyuan_video": {"prompt_embeds", "pooled_prompt_embeds", "prompt_attention_mask"},
    "flux": {"prompt_embeds", "pooled_prompt_embeds"},
    "qwen_image": {"prompt_embeds", "prompt_embeds_mask"},
    "no model": {"hint_latents"},
}


def assert_prompts(batch, prompts, length):
    """`prompts` has the stored tensors of each sample's caption, and `length` is that of the pipeline's states."""
    states = [prompt["text"].bfloat16() for prompt in prompts]
    same(batch["prompt_embeds"], torch.stack([pad(each, (0, 0, 0, length - len(each))) for each in states]))
    for name in prompts[0].keys() - {"text"}:
        expected = torch.stack([prompt[name] for prompt in prompts])
        same(batch[name], expected.bfloat16() if name == "pooled_prompt_embeds" else expected[:, :length])


def assert_on_grid(batch, name, tensors, latents, options):
    """`tensors` has each sample's stored tensor, and `latents` its stored latent."""
    whole = [
        torch.cat([tensor, *[torch.zeros_like(tensor)] * (latent.shape[1] - tensor.shape[1])], 1)
        for tensor, latent in zip(tensors, latents, strict=True)
    ]
    cropped = [tensor[:, : options.get("max_frames")] for tensor in whole]
    if "latents" in batch:
        same(batch[name], torch.stack(cropped))
        return
    pt = options.get("patch_temporal", 1)
    even = [torch.cat([tensor, *[tensor[:, -1:]] * (-tensor.shape[1] % pt)], 1) for tensor in cropped]
    tokens = [rearrange(x, "c (t pt) (h ph) (w pw) -> (t h w) (ph pw pt c)", pt=pt, ph=2, pw=2) for x in even]
    real = batch["loss_mask"].bool()
    same(batch[name][real], torch.cat(tokens))
    assert not batch[name][~real].any()


def attended(prompt):
    """The states that `t5_text_mask` should mark: those under the pipeline's mask, or else all that are stored."""
    text, mask = prompt["text"][:TEXT_SIZE], prompt.get("prompt_attention_mask", prompt.get("prompt_embeds_mask"))
    return (text if mask is None else text[mask[: len(text)].bool()]).bfloat16()


def assert_right(batches, name, options, path=None):
    all_prompts, all_media = stored(path or built(name))
    for batch in batches:
        assert set(batch) & set().union(*FIELDS.values()) == FIELDS[name]
        prompts, media = [all_prompts[each] for each in batch["captions"]], [all_media[key] for key in batch["keys"]]
        assert batch["caption_dropped"].tolist() == [not caption for caption in batch["captions"]]
        if "prompt_embeds" in batch:
            longest = max(len(prompt["text"]) for prompt in prompts)
            assert_prompts(batch, prompts, TOKENS if name == "wan_i2v" else longest)
        for tensor in media[0]:
            tensors, latents = [each[tensor] for each in media], [each["latent"] for each in media]
            field = tensor if tensor != "latent" else "latents" if "latents" in batch else "video"
            if tensors[0].ndim == 4:
                assert_on_grid(batch, field, tensors, latents, options)
            else:
                same(batch[field], torch.stack(tensors))

        words = [attended(prompt) for prompt in prompts]
        same(batch["t5_text_embeddings"][batch["t5_text_mask"].bool()], torch.cat(words))
        if "cu_seqlens_kv" in batch:
            counts = [len(each) for each in words]
            assert batch["cu_seqlens_kv"].diff().tolist() == counts
            assert batch["text_segment_ids"].flatten().bincount()[1:].tolist() == counts

    seen = {(key, caption) for batch in batches for key, caption in zip(batch["keys"], batch["captions"], strict=True)}
    assert {key for key, _ in seen} == set(KEYS)
    assert {["", *captions_of(key)].index(caption) for key, caption in seen} >= {0, 1, 2}


def from_loader(path, mode, **options):
    loader = diffusion_loader(path, 2, **OPTIONS, **MODES[mode], **options)
    return [batch for _ in range(3) for batch in loader]


def from_energon(path, mode):
    encoder = task_encoder("ours", dataset=path, **OPTIONS, **MODES[mode])
    loader = one_pass(path, encoder, 2, packing_buffer_size=10 if mode == "packed" else None)
    return [batch for _ in range(3) for batch in loader]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", BUILDS)
def test_the_loader_gives_each_tensor_of_the_chosen_caption(name, mode):
    assert_right(from_loader(built(name), mode), name, MODES[mode])


@pytest.mark.parametrize(
    ("name", "mode"), list(zip(BUILDS, ["packed", "padded", "packed", *list(MODES)[:3]], strict=True))
)
def test_energon_gives_them_when_it_is_told_the_dataset(name, mode):
    assert_right(from_energon(built(name), mode), name, MODES[mode])


@pytest.mark.parametrize("read", [from_loader, from_energon])
@pytest.mark.parametrize("name", BRIDGE)
def test_the_bridge_layout_gives_the_tensors_of_the_plain_one(name, read):
    plain = built(name, **BRIDGE[name] | {"layout": "plain"})
    assert_right(read(built(name, **BRIDGE[name]), "bucketed"), name, {}, plain)


@pytest.mark.parametrize(("name", "mode"), [("wan_i2v", "packed"), ("hunyuan_video", "bucketed")])
def test_lightning_gives_them_from_a_worker(name, mode):
    batches = []

    class Keeper(Recorder):
        def training_step(self, batch):
            batches.append(batch)
            return self.weight**2

    data = DataModule(
        diffusion_loader, built(name), 2, num_workers=1, persistent_workers=True, **OPTIONS, **MODES[mode]
    )
    make_trainer(max_epochs=3).fit(Keeper(), data)
    assert_right(batches, name, MODES[mode])


def test_a_list_of_lengths_fills_the_batches_of_clips_that_all_differ_in_length():
    def sizes(path):
        return sorted((batch["num_frames"].max().item(), len(batch["keys"])) for batch in diffusion_loader(path, 3))

    assert sizes(built("no model", media={"frames": 17})) == [(1, 2), (5, 2), (9, 1), (13, 1)]
    assert sizes(built("no model")) == [(1, 2), (5, 2), (9, 2)]


@pytest.mark.parametrize(("workers", "pinned"), [(0, False), (1, False), (0, True)])
def test_states_of_one_length_are_one_tensor_under_both_names(monkeypatch, workers, pinned):
    path, blocks = built("wan_i2v"), []
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: pinned)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: blocks.append(tensor.clone()) or blocks[-1])
    options = {"num_workers": workers, "pin_memory": pinned, "text_embedding_padding_size": TOKENS, "seq_length": 20}
    [batch] = diffusion_loader(path, 6, **options)
    assert batch["prompt_embeds"] is batch["t5_text_embeddings"]
    assert_prompts(batch, [stored(path)[0][caption] for caption in batch["captions"]], TOKENS)
    assert {id(block) for block in blocks} == {id(each) for each in batch.values() if pinned and torch.is_tensor(each)}


@pytest.mark.parametrize(("name", "tokens"), [("wan_i2v", 2), ("cogvideox_i2v", TOKENS)])
def test_a_given_empty_prompt_replaces_the_stored_one(name, tokens):
    given = torch.ones(tokens, 64)
    [batch] = diffusion_loader(built(name), 6, seq_length=20, caption_dropout=1, empty_prompt=given)
    assert_prompts(batch, [{"text": given}] * 6, TOKENS)


@pytest.mark.parametrize(
    ("name", "tokens", "problem"),
    [
        ("wan_i2v", 25, "25 tokens, but WanImageToVideoPipeline takes 24"),
        ("cogvideox_i2v", 2, "2 tokens, but CogVideoXImageToVideoPipeline takes exactly 24"),
        ("hunyuan_video", 24, "also has pooled_prompt_embeds and prompt_attention_mask"),
    ],
)
def test_a_given_empty_prompt_that_the_pipeline_could_not_have_made_is_refused(name, tokens, problem):
    with pytest.raises(UsageError, match=problem):
        diffusion_loader(built(name), caption_dropout=0.1, empty_prompt=torch.ones(tokens, 64))


@pytest.mark.parametrize("mode", ["bucketed", "packed"])
def test_a_blend_of_one_pipeline_mixes_its_datasets_in_a_batch_and_resumes(mode, caplog):
    blend = [built("flux"), built("flux", layout="plain")]
    batches = from_loader(blend, mode)
    assert_right(batches, "flux", MODES[mode])
    assert any(set(batch["sources"]) == {0, 1} for batch in batches)
    resumed = from_loader(blend, mode, consumed_samples=batches[0]["consumed_samples"])
    for name in FIELDS["flux"]:
        same([batch[name] for batch in resumed[: len(batches) - 1]], [batch[name] for batch in batches[1:]])
    assert "differ in the files" not in caplog.text


@pytest.mark.parametrize(
    ("other", "settings", "problem"),
    [
        ("no model", {}, "without `model`"),
        ("qwen_image", {}, "for QwenImagePipeline at 24 tokens"),
        ("flux", {"text_encoder": {"max_tokens": 20}}, "for FluxPipeline at 20 tokens"),
        ("flux", {"video_encoder": {"normalize": False}}, "for FluxPipeline at 24 tokens with unscaled latents"),
    ],
)
def test_datasets_that_were_built_for_other_inputs_are_not_blended(other, settings, problem):
    blend = [built("flux"), built(other, **settings)]
    for read in (diffusion_loader, lambda paths: task_encoder("ours", dataset=paths)):
        with pytest.raises(UsageError, match=rf"for FluxPipeline at 24 tokens, but \S+ {problem}\. "):
            read(blend)


def test_a_blend_of_one_pipeline_class_with_another_vae_is_warned_of(caplog):
    diffusion_loader(
        [built("flux"), built("flux", video_encoder={"model": str(tiny_pipeline("wan_i2v", real_t5=False))})]
    )
    assert "differ in the files or the precision of their video encoder" in caplog.text


@pytest.mark.parametrize(
    ("name", "settings", "tensor"),
    [
        ("flux", {}, "pooled_prompt_embeds"),
        ("qwen_image", {}, "prompt_embeds_mask"),
        ("cogvideox_i2v", {}, "condition"),
        ("no model", {}, "hint_latents"),
        ("flux", {"video_encoder": {"log_variance": True}}, "latent_log_variance"),
    ],
)
def test_energon_stops_where_it_needs_the_dataset_and_was_not_told_it(name, settings, tensor):
    path = built(name, **settings)
    with pytest.raises(FatalSampleError, match=rf"`{tensor}`.*\(dataset=path\)"):
        list(one_pass(path, task_encoder("ours")))
    with pytest.raises(FatalSampleError, match="not of the task encoder's `dataset`"):
        list(one_pass(path, task_encoder("ours", dataset=built("wan_i2v"))))


def test_without_a_model_columns_may_have_these_names(tmp_path):
    names = "condition hint_latents image_embeds prompt_embeds pooled_prompt_embeds prompt_attention_mask"
    array = np.arange(256, dtype=np.float16).reshape(16, 1, 4, 4)
    tensors = dict.fromkeys(names.split(), array) | {"latent_log_variance": array[:2]}
    path, bare = publish(tmp_path / "with", [Row(tensors=tensors)] * 2), publish(tmp_path / "without", 2)
    for read in (
        lambda path: diffusion_loader(path, 2, seq_length=4),
        lambda path: one_pass(path, task_encoder("ours", seq_length=4), 2),
    ):
        [batch], [expected] = read(path), read(bare)
        expected = {name: value for name, value in expected.items() if torch.is_tensor(value)}
        expected |= {name: torch.from_numpy(np.stack([each] * 2)) for name, each in tensors.items()}
        same({name: value for name, value in batch.items() if torch.is_tensor(value)}, expected)
