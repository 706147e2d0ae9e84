"""The readers of Megatron-Bridge, NeMo Automodel and FastVideo: run from their own wheels, never copied.

Their packages' `__init__` import whole frameworks, so those are left empty, and what the readers import for GPUs and
process groups is stood in for.
"""

import importlib
import os
import sys
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from tests.oracles import ORACLES

WHEELS = ORACLES / "trainers"
_PACKAGES = ("megatron.bridge", "megatron.core", "nemo_automodel", "fastvideo", "torchdata")


def import_from_wheel(name, stand_ins, empty=()):
    """The module `name`. `stand_ins` maps modules to attributes, and `empty` lists further packages to leave empty."""
    if not (WHEELS / "fastvideo").is_dir():
        end = pytest.fail if os.environ.get("CI") else pytest.skip
        end("The trainers' wheels are not installed: see tests/trainer_oracles.txt")
    # NeMo's tests have stand-ins of their own for some of these.
    before = _take_modules()
    try:
        for package in (name.rpartition(".")[0], *empty):
            while package not in ("", "megatron"):
                sys.modules[package] = ModuleType(package)
                sys.modules[package].__path__ = [str(WHEELS.joinpath(*package.split(".")))]
                package = package.rpartition(".")[0]
        sys.modules.update({module: MagicMock(**attributes) for module, attributes in stand_ins.items()})
        return importlib.import_module(name)
    finally:
        _take_modules()
        sys.modules.update(before)


def _take_modules():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(_PACKAGES)}


def bridge_batches(path, model, split="train"):
    """One epoch from Energon, through Megatron-Bridge's task encoder for `wan`, which packs, or `flux`."""
    from megatron.energon import WorkerConfig, get_loader, get_train_dataset

    module = import_from_wheel(
        f"megatron.bridge.diffusion.data.{model}.{model}_taskencoder",
        {
            "megatron.core": {"parallel_state.get_context_parallel_world_size": lambda: 1},
            "megatron.bridge.training.utils.packed_seq_utils": {},
        },
        empty=[f"megatron.bridge.{name}" for name in ("data.energon", "diffusion.data.common", "diffusion.models.wan")],
    )
    packing = {"packing_buffer_size": 4 if model == "wan" else None}
    encoder = getattr(module, f"{model.title()}TaskEncoder")(seq_length=48, **packing)
    dataset = get_train_dataset(
        path,
        split_part=split,
        task_encoder=encoder,
        batch_size=1 if model == "wan" else 2,
        worker_config=WorkerConfig.default_worker_config(0),
        shuffle_buffer_size=100,
        max_samples_per_sequence=None,
        repeat=False,
        **packing,
    )
    return list(get_loader(dataset))


def bridge_patchify(latent):
    stand_ins = {"megatron.bridge.training.utils.packed_seq_utils": {}}
    return import_from_wheel("megatron.bridge.diffusion.models.wan.utils", stand_ins).patchify([latent], (1, 2, 2))[0]


def automodel_batches(folder, kind, batch_size):
    """One epoch, unshuffled, from Automodel's loader for `video` or `text_to_image`."""
    module = import_from_wheel(
        "nemo_automodel.components.datasets.diffusion.collate_fns",
        {"torchdata.stateful_dataloader": {"StatefulDataLoader": torch.utils.data.DataLoader}},
    )
    options = {"drop_last": False, "shuffle": False, "num_workers": 0, "pin_memory": False}
    build = getattr(module, f"build_{kind}_multiresolution_dataloader")
    loader, _ = build(cache_dir=str(folder), batch_size=batch_size, **options)
    return list(loader)


def fastvideo_schema(kind):
    return getattr(import_from_wheel("fastvideo.dataset.dataloader.schema", {}), f"pyarrow_schema_{kind}")


def fastvideo_batches(folder, kind, batch_size):
    """One epoch from the dataset that FastVideo's trainers use, for `t2v` or `i2v`."""
    one_rank = {"get_world_rank": lambda: 0, "get_world_size": lambda: 1, "get_sp_world_size": lambda: 1}
    unused = {name: {} for name in ("fastvideo.platforms", "fastvideo.logger", "torchdata.stateful_dataloader")}
    module = import_from_wheel(
        "fastvideo.dataset.parquet_dataset_map_style", {"fastvideo.distributed": one_rank, **unused}
    )
    dataset = module.LatentsParquetMapStyleDataset(str(folder), batch_size, fastvideo_schema(kind))
    return [dataset.__getitems__(indices) for indices in dataset.sampler]


def fastvideo_scaled(latents, vae):
    """What FastVideo's Wan trainer makes of a batch's `vae_latent`."""
    unused = {name: {} for name in ("fastvideo.logger", "fastvideo.training.checkpointing_utils")}
    return import_from_wheel("fastvideo.training.training_utils", unused).normalize_dit_input(
        "wan", latents, vae.config
    )


def fastvideo_conditions(batch):
    """The channels that FastVideo's image-to-video trainer puts beside the noisy latent, and its `image_embeds`."""

    class WithoutNoise:
        def _prepare_dit_inputs(self, inputs):
            inputs.noisy_model_input = inputs.latents
            return inputs

    unused = """
        api.sampling_param dataset.dataloader.schema fastvideo_args logger utils pipelines.pipeline_batch_info
        models.schedulers.scheduling_flow_unipc_multistep pipelines.basic.wan.wan_i2v_pipeline
    """
    stand_ins = {f"fastvideo.{name}": {} for name in unused.split()} | {
        "fastvideo.distributed": {"get_local_torch_device": lambda: "cpu"},
        "fastvideo.training.training_pipeline": {"TrainingPipeline": WithoutNoise},
    }
    trainer = import_from_wheel("fastvideo.training.wan_i2v_training_pipeline", stand_ins).WanI2VTrainingPipeline()
    _, channels, frames, *_ = batch["vae_latent"].shape
    trainer.training_args, trainer.train_loader_iter = SimpleNamespace(num_latent_t=frames), iter([batch])
    inputs = trainer._prepare_dit_inputs(trainer._get_next_batch(SimpleNamespace()))
    return inputs.noisy_model_input[:, channels:], inputs.image_embeds
