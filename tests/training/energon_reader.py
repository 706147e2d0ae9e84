"""Reading a dataset through whichever Energon this process has, with NeMo's task encoder or with ours.

As a script it runs the jobs saved in one file and saves their batches in another.
"""

import sys

import torch

from tests.oracles import import_nemo


def task_encoder(whose, **options):
    if whose == "nemo":
        module = import_nemo("nemo.collections.diffusion.data.diffusion_taskencoder")
        return module.BasicDiffusionTaskEncoder(**options)
    from mm_assets.training.energon import DiffusionTaskEncoder

    return DiffusionTaskEncoder(**options)


def one_pass(path, encoder, batch_size=1, split="train", workers=0, **options):
    """Energon's loader for one pass over a split."""
    from megatron.energon import WorkerConfig, get_loader, get_val_dataset

    config = WorkerConfig(rank=0, world_size=1, num_workers=workers)
    arguments = {"split_part": split, "worker_config": config, "batch_size": batch_size, "task_encoder": encoder}
    return get_loader(get_val_dataset(str(path), **arguments, **options))


def run(job):
    encoder = task_encoder(job["whose"], **job["encoder"])
    return list(one_pass(job["path"], encoder, **job.get("energon", {})))


if __name__ == "__main__":
    torch.save({name: run(job) for name, job in torch.load(sys.argv[1]).items()}, sys.argv[2])
