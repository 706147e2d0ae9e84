"""Latents drawn from the posterior that a real build stores."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from mm_assets.training import diffusion_loader, unpatchify
from mm_assets.training.lightning import DataModule
from tests.training.energon_reader import one_pass, task_encoder
from tests.training.families import KEYS, built, same, stored
from tests.training.test_lightning import Recorder, trainer

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("no_forced_collection")]


@pytest.fixture(scope="module")
def path():
    return built("wan_i2v", video_encoder={"log_variance": True})


@pytest.fixture(scope="module")
def means(path):
    return {key: tensors["latent"] for key, tensors in stored(path)[1].items()}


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


@pytest.mark.parametrize("reader", ["loader", "energon"])
def test_the_noise_is_standard_normal_and_new_for_each_sample_and_epoch(path, means, reader):
    loader = diffusion_loader(path, 3) if reader == "loader" else one_pass(path, task_encoder("ours", dataset=path), 3)
    clips, epochs = KEYS[-2:], [latents(loader) for _ in range(6)]
    deviations = {key: stored(path)[1][key]["latent_log_variance"].double().exp().sqrt() for key in clips}
    noise = torch.stack([(epoch[key].double() - means[key]) / deviations[key] for epoch in epochs for key in clips])
    # Each bound is over four standard errors of these 12 draws of 1,152 values.
    assert abs(noise.mean()) < 0.045 and abs(noise.std() - 1) < 0.03
    assert abs((noise.abs() < 1).double().mean() - 0.683) < 0.02
    assert (noise.flatten(1).corrcoef() - torch.eye(len(noise))).abs().max() < 0.16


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


def test_lightning_draws_the_same_after_a_checkpoint_and_validates_on_the_mean(path, means, tmp_path):
    class Keeper(Recorder):
        def training_step(self, batch):
            self.trained.append(latents([batch]))
            return self.weight**2

        def validation_step(self, batch):
            self.validated.append(batch)

    def fit(checkpoint=None, **options):
        model, data = Keeper(), DataModule(diffusion_loader, path, 2, val_split="train")
        trainer(max_epochs=2, num_sanity_val_steps=0, **options).fit(model, datamodule=data, ckpt_path=checkpoint)
        return model

    whole = fit(callbacks=[ModelCheckpoint(tmp_path, filename="{step}", every_n_train_steps=2, save_top_k=-1)])
    assert not any(torch.equal(each, means[key]) for step in whole.trained for key, each in step.items())
    same(fit(tmp_path / "step=2.ckpt").trained, whole.trained[2:])
    same(latents(whole.validated), means)


@pytest.mark.parametrize("packed", [False, True])
def test_energon_draws_the_same_after_it_restores_its_state(path, means, packed):
    from megatron.energon import WorkerConfig, get_savable_loader, get_train_dataset

    def loader():
        encoder = task_encoder("ours", dataset=path, caption_dropout=0.3, max_seq_length=20 if packed else None)
        options = {"shuffle_buffer_size": 4, "max_samples_per_sequence": 2, "batch_size": 2, "task_encoder": encoder}
        options["packing_buffer_size"] = 5 if packed else None
        config = WorkerConfig(rank=0, world_size=1, num_workers=0)
        return get_savable_loader(get_train_dataset(path, worker_config=config, **options))

    def take(batches):
        return [(latents([batch]), batch["prompt_embeds"]) for _, batch in zip(range(5), batches, strict=False)]

    first, second = loader(), loader()
    take(batches := iter(first))
    state = first.save_state_rank()
    expected = take(batches)
    second.restore_state_rank(state)
    same(take(second), expected)
    assert not any(torch.equal(each, means[key]) for drawn, _ in expected for key, each in drawn.items())


@pytest.mark.parametrize("options", [{"training": False}, {"sample_latents": False}])
def test_evaluation_and_the_option_give_the_mean(path, means, options):
    same(latents(diffusion_loader(path, **options)), means)
    same(latents(one_pass(path, task_encoder("ours", dataset=path, **options))), means)


def test_all_else_is_as_in_a_dataset_without_the_log_variance(path):
    loaders = [diffusion_loader(each, caption_dropout=0.3) for each in (path, built("wan_i2v"))]
    names = ("prompt_embeds", "condition", "image_embeds", "hint_latents")
    same(*([batch[name] for _ in range(3) for batch in loader for name in names] for loader in loaders))


def test_a_blend_draws_only_where_the_log_variance_is_stored(path, means):
    for batch in diffusion_loader([path, built("wan_i2v")], 4):
        for key, source, latent in zip(batch["keys"], batch["sources"], batch["latents"], strict=True):
            assert torch.equal(latent, means[key]) == (source == 1)
