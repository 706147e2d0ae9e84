"""A pipeline's tensors, conditions and hints in the batches of the loader, Lightning and Energon."""

import numpy as np
import pytest
import torch
from einops import rearrange
from megatron.energon.errors import FatalSampleError
from torch.nn.functional import pad

from mm_assets.errors import UsageError
from mm_assets.training import diffusion_loader, open_dataset
from mm_assets.training.lightning import DataModule
from tests.published import Row, publish
from tests.training.energon_reader import one_pass, task_encoder
from tests.training.families import FAMILIES, SHAPES, Family, captions_of
from tests.training.test_lightning_tasks import Recorder, make_trainer

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("no_forced_collection")]

TEXT_SIZE = 6
MODES = {
    "bucketed": {},
    "bucketed and cropped": {"max_frames": 2},
    "padded": {"seq_length": 20, "patch_temporal": 2},
    "packed": {"max_seq_length": 24, "pad_to_multiple_of": 4, "max_frames": 2},
}
OPTIONS = {"caption_dropout": 0.3, "text_embedding_padding_size": TEXT_SIZE}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    out = tmp_path_factory.mktemp("families")
    return {name: each.publish(out / name, "plain" if each.decoder else "nemo") for name, each in FAMILIES.items()}


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_prompts(batch, prompts, length):
    """`prompts` has the stored tensors of each sample's caption, and `length` is that of the pipeline's states."""
    states = [prompt["text"].bfloat16() for prompt in prompts]
    same(batch["prompt_embeds"], torch.stack([pad(each, (0, 0, 0, length - len(each))) for each in states]))
    for name in prompts[0].keys() - {"text"}:
        expected = torch.stack([prompt[name] for prompt in prompts])
        same(batch[name], expected if name == "pooled_prompt_embeds" else expected[:, :length])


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


def assert_right(batches, family, options):
    for batch in batches:
        prompts = [family.prompt(caption) for caption in batch["captions"]]
        media = [family.media(key) for key in batch["keys"]]
        if family.pipeline:
            assert_prompts(batch, prompts, family.padded_to or max(len(prompt["text"]) for prompt in prompts))
        else:
            assert "prompt_embeds" not in batch
        for name in media[0]:
            tensors, latents = [each[name] for each in media], [each["latent"] for each in media]
            field = name if name != "latent" else "latents" if "latents" in batch else "video"
            if tensors[0].ndim == 4:
                assert_on_grid(batch, field, tensors, latents, options)
            else:
                same(batch[name], torch.stack(tensors))

        # Only a caption's own tokens are attended to, whether or not the padding has states.
        counts = [min(len(caption.split()) + 1, TEXT_SIZE) for caption in batch["captions"]]
        words = [prompt["text"][:count].bfloat16() for prompt, count in zip(prompts, counts, strict=True)]
        same(batch["t5_text_embeddings"][batch["t5_text_mask"].bool()], torch.cat(words))
        if "cu_seqlens_kv" in batch:
            assert batch["cu_seqlens_kv"].diff().tolist() == counts
            assert batch["text_segment_ids"].flatten().bincount()[1:].tolist() == counts

    seen = {(key, caption) for batch in batches for key, caption in zip(batch["keys"], batch["captions"], strict=True)}
    assert {key for key, _ in seen} == set(SHAPES)
    assert {["", *captions_of(key)].index(caption) for key, caption in seen} >= {0, 1, 2}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", FAMILIES)
def test_the_loader_gives_each_tensor_of_the_chosen_caption(paths, name, mode):
    loader = diffusion_loader(paths[name], 2, **OPTIONS, **MODES[mode])
    assert_right([batch for _ in range(3) for batch in loader], FAMILIES[name], MODES[mode])


@pytest.mark.parametrize(("name", "mode"), list(zip(FAMILIES, [*MODES, "packed"], strict=True)))
def test_energon_gives_them_when_it_is_told_the_dataset(paths, name, mode):
    encoder = task_encoder("ours", dataset=paths[name], **OPTIONS, **MODES[mode])
    loader = one_pass(paths[name], encoder, 2, packing_buffer_size=10 if mode == "packed" else None)
    assert_right([batch for _ in range(3) for batch in loader], FAMILIES[name], MODES[mode])


@pytest.mark.parametrize(("name", "mode"), [("wan_i2v", "packed"), ("hunyuan_video", "bucketed")])
def test_lightning_gives_them_from_a_worker(paths, name, mode):
    batches = []

    class Keeper(Recorder):
        def training_step(self, batch):
            batches.append(batch)
            return self.weight**2

    data = DataModule(
        diffusion_loader, paths[name], 2, num_workers=1, persistent_workers=True, **OPTIONS, **MODES[mode]
    )
    make_trainer(max_epochs=3).fit(Keeper(), data)
    assert_right(batches, FAMILIES[name], MODES[mode])


@pytest.mark.parametrize("name", ["wan_i2v", "hunyuan_video"])
def test_a_sample_has_the_stored_tensors(paths, name):
    family, sample = FAMILIES[name], open_dataset(paths[name])["row-2"]
    prompts = [family.prompt(caption) for caption in captions_of("row-2")]
    same(sample["texts"], [prompt.pop("text") for prompt in prompts])
    expected = family.media("row-2") | {field: torch.stack([each[field] for each in prompts]) for field in prompts[0]}
    same({field: sample[field] for field in expected}, expected)


@pytest.mark.parametrize(("workers", "pinned"), [(0, False), (1, False), (0, True)])
def test_states_of_one_length_are_one_tensor_under_both_names(paths, monkeypatch, workers, pinned):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: pinned)
    blocks = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: blocks.append(tensor.clone()) or blocks[-1])
    options = {"num_workers": workers, "pin_memory": pinned, "text_embedding_padding_size": 10, "seq_length": 20}
    [batch] = diffusion_loader(paths["wan_i2v"], 6, **options)
    assert batch["prompt_embeds"] is batch["t5_text_embeddings"]
    assert_prompts(batch, [FAMILIES["wan_i2v"].prompt(caption) for caption in batch["captions"]], 10)
    assert {id(block) for block in blocks} == {id(each) for each in batch.values() if pinned and torch.is_tensor(each)}


def test_a_given_empty_prompt_is_used_only_where_it_is_a_whole_prompt(paths):
    options = {"seq_length": 20, "caption_dropout": 1}
    [batch] = diffusion_loader(paths["wan_i2v"], 6, empty_prompt=torch.ones(2, 8), **options)
    assert_prompts(batch, [{"text": torch.ones(2, 8)}] * 6, 10)
    with pytest.raises(UsageError, match="11 tokens, but WanImageToVideoPipeline takes 10"):
        diffusion_loader(paths["wan_i2v"], empty_prompt=torch.ones(11, 8), **options)
    with pytest.raises(UsageError, match="also has pooled_prompt_embeds and prompt_attention_mask"):
        diffusion_loader(paths["hunyuan_video"], empty_prompt=torch.ones(2, 8), **options)


@pytest.mark.parametrize(
    ("other", "problem"),
    [
        (Family(), "for WanPipeline at 10 tokens, but .* without `model`"),
        (Family("CogVideoXPipeline", 10), "for WanPipeline at 10 tokens, but .* for CogVideoXPipeline"),
        (Family("WanPipeline", 11), "for WanPipeline at 10 tokens, but .* at 11 tokens"),
    ],
)
def test_datasets_of_other_pipelines_are_not_blended(tmp_path, other, problem):
    blend = [Family("WanPipeline", 10).publish(tmp_path / "wan"), other.publish(tmp_path / "other")]
    with pytest.raises(UsageError, match=problem):
        diffusion_loader(blend)
    with pytest.raises(UsageError, match=problem):
        task_encoder("ours", dataset=blend)


@pytest.mark.parametrize(
    ("family", "tensor"),
    [
        (Family("FluxPipeline", 10, pooled=True), "pooled_prompt_embeds"),
        (Family("PixArtSigmaPipeline", 12, mask="prompt_attention_mask"), "prompt_attention_mask"),
        (FAMILIES["cogvideox_i2v"], "condition"),
        (Family(hint=True), "hint_latents"),
        (Family(log_variance=True), "latent_log_variance"),
    ],
)
def test_energon_stops_where_it_needs_the_dataset_and_was_not_told_it(tmp_path, paths, family, tensor):
    path = family.publish(tmp_path)
    with pytest.raises(FatalSampleError, match=rf"`{tensor}`.*\(dataset=path\)"):
        list(one_pass(path, task_encoder("ours")))
    with pytest.raises(FatalSampleError, match="not of the task encoder's `dataset`"):
        list(one_pass(path, task_encoder("ours", dataset=paths["wan_i2v"])))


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
