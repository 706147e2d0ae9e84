"""Latents drawn from the stored posterior."""

import pytest
import torch

from mm_assets.training import diffusion_loader, unpatchify
from tests.training.energon_reader import one_pass, task_encoder
from tests.training.families import SHAPES, Family

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("no_forced_collection")]

FAMILY = Family(log_variance=True)
MEANS = {key: FAMILY.media(key)["latent"] for key in SHAPES}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return FAMILY.publish(tmp_path_factory.mktemp("posterior"))


def latents(batches):
    found = {}
    for batch in batches:
        assert "latent_log_variance" not in batch
        if "latents" in batch:
            found |= zip(batch["keys"], batch["latents"], strict=True)
            continue
        tokens = batch["video"][batch["loss_mask"].bool()].split(batch["seq_len_q"].tolist())
        found |= zip(batch["keys"], map(unpatchify, tokens, batch["latent_shape"]), strict=True)
    return found


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("reader", ["loader", "energon"])
def test_the_noise_is_standard_normal_and_new_for_each_sample_and_epoch(path, reader):
    loader = diffusion_loader(path, 3) if reader == "loader" else one_pass(path, task_encoder("ours", dataset=path), 3)
    clips, epochs = list(SHAPES)[:3], [latents(loader) for _ in range(8)]
    deviations = {key: FAMILY.media(key)["latent_log_variance"].double().exp().sqrt() for key in clips}
    noise = torch.stack([(epoch[key].double() - MEANS[key]) / deviations[key] for epoch in epochs for key in clips])
    # Each bound is over four standard errors of these 24 draws of 288 values.
    assert abs(noise.mean()) < 0.05 and abs(noise.std() - 1) < 0.04
    assert abs((noise.abs() < 1).double().mean() - 0.683) < 0.025
    assert (noise.flatten(1).corrcoef() - torch.eye(len(noise))).abs().max() < 0.27


def test_a_draw_depends_on_the_seed_and_not_on_workers_ranks_batching_or_a_resume(path):
    loader = diffusion_loader(path, seed=3)
    first, second = latents(loader), latents(loader)
    same(latents(diffusion_loader(path, 2, seed=3, num_workers=2, max_seq_length=40)), first)
    ranks = [diffusion_loader(path, seed=3, rank=rank, world_size=2, consumed_samples=6) for rank in (0, 1)]
    same(latents(ranks[0]) | latents(ranks[1]), second)
    same(latents(diffusion_loader(path, seed=3, max_frames=2)), {key: each[:, :2] for key, each in first.items()})

    stopped = diffusion_loader(path, seed=3)
    begun = latents([next(iter(stopped))])
    same(begun | latents(diffusion_loader(path, state=stopped.state_dict())), first)
    assert not any(torch.equal(each, first[key]) for key, each in latents(diffusion_loader(path, seed=4)).items())


@pytest.mark.parametrize("options", [{"training": False}, {"sample_latents": False}])
def test_evaluation_and_the_option_give_the_mean(path, options):
    same(latents(diffusion_loader(path, **options)), MEANS)
    same(latents(one_pass(path, task_encoder("ours", dataset=path, **options))), MEANS)


def test_the_captions_are_those_of_a_dataset_without_the_log_variance(path, tmp_path):
    loaders = [diffusion_loader(each, caption_dropout=0.3) for each in (path, Family().publish(tmp_path))]
    drawn, plain = ([batch["captions"] for _ in range(3) for batch in loader] for loader in loaders)
    assert drawn == plain


def test_a_blend_draws_only_where_the_log_variance_is_stored(path, tmp_path):
    for batch in diffusion_loader([path, Family().publish(tmp_path)], 4):
        for key, source, latent in zip(batch["keys"], batch["sources"], batch["latents"], strict=True):
            assert torch.equal(latent, MEANS[key]) == (source == 1)
