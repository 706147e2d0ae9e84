"""The steps of `benchmarks.gpu_check`. Each returns what it found, as one line, or raises.

python -m benchmarks.gpu_steps STEP real|small
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import resource
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks.inputs import clips, distinct_files
from benchmarks.timing import WORK
from mm_assets.encoders import devices

DEVICE = devices.choose_device("auto")
DTYPE = "bfloat16" if DEVICE.type == "cuda" and devices.has_native_bf16(DEVICE) else "float32"
MODELS = WORK / "models"

_TINY_T5 = {"vocab_size": 128, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 2, "num_layers": 2}
_UMT5_SMALL = {"vocab_size": 256384, "d_model": 512, "d_kv": 64, "d_ff": 1024, "num_heads": 6, "num_layers": 8}
_UMT5_XXL = _UMT5_SMALL | {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 24}
# UMT5-XXL's encoder takes 11 GB in bf16, and the VAE needs room beside it.
_LEAST_BYTES_FOR_XXL = 22e9
_SHORTAGE_BATCH = 4
# A timed build gets the rows that the bare model encodes in this time.
_BARE_SECONDS = 12
# Random weights make more of the two sides' scalers than trained ones, and bf16 adds to it.
_LATENT_TOLERANCE = 0.25
_M_MMAP_THRESHOLD = -3


@dataclass(frozen=True)
class Sizes:
    """`clips` and `pictures` are the most that a build gets."""

    is_real: bool
    clips: int
    frames: int
    clip_side: int
    pictures: int
    picture_side: int


SIZES = {"real": Sizes(True, 48, 33, 480, 2000, 512), "small": Sizes(False, 3, 5, 64, 4, 64)}


def _pictures(sizes: Sizes) -> list[Path]:
    return list(distinct_files(sizes.pictures, (1024, 768)))


def card(sizes: Sizes) -> str:
    cores = f"{len(os.sched_getaffinity(0))} cores, torch {torch.__version__}"
    if DEVICE.type != "cuda":
        return f"No GPU, so every row is of the CPU; {cores}"
    found = torch.cuda.get_device_properties(DEVICE)
    return f"{found.name}, {found.total_memory / 1e9:.0f} GB, CUDA {torch.version.cuda}; {cores}"


def models(sizes: Sizes) -> str:
    import transformers

    from benchmarks.models import vae
    from tests.models import save_cosmos_vae, save_tokenizer, save_wan_vae

    if sizes.is_real:
        vae("Wan"), vae("Cosmos")
        fits = DTYPE == "bfloat16" and devices.memory(DEVICE)[1] >= _LEAST_BYTES_FOR_XXL
        texts = {"large-t5": _UMT5_XXL if fits else _UMT5_SMALL, "small-t5": _UMT5_SMALL}
    else:
        save_wan_vae(MODELS / "Wan"), save_cosmos_vae(MODELS / "Cosmos")
        texts = dict.fromkeys(("large-t5", "small-t5"), _TINY_T5)
    counts = []
    for name, shape in texts.items():
        torch.manual_seed(0)
        with DEVICE:
            model = transformers.AutoModelForTextEncoding.from_config(transformers.UMT5Config(**shape), dtype=DTYPE)
        model.save_pretrained(save_tokenizer(MODELS / name))
        counts.append(f"{model.num_parameters():,}")
    clips(sizes.clips), _pictures(sizes)
    return (
        f"The VAEs of Wan 2.1 and Cosmos{'' if sizes.is_real else ', much narrowed'}; UMT5 encoders of {counts[0]} "
        f"weights for Wan's clips, and of {counts[1]} for the rest. All weights are random."
    )


def tests(sizes: Sizes) -> str:
    # Collecting every file would need all that the other tests do.
    files = [str(file) for file in sorted(Path("tests").rglob("test_*.py")) if "pytest.mark.gpu" in file.read_text()]
    options = ["-m", "gpu", "-q", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    done = subprocess.run([sys.executable, "-m", "pytest", *options, *files], stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    *lines, summary = done.stdout.strip().splitlines() or ["pytest did not start"]
    if done.returncode:
        failed = (line.split()[1] for line in lines if line.startswith(("FAILED ", "ERROR ")))
        raise SystemExit(f"{summary}: {', '.join(failed)}")
    return summary


@contextlib.contextmanager
def _leaving(free: int) -> Iterator[None]:
    """Takes all of the GPU's memory but `free` bytes. On a CPU it limits the address space."""
    gc.collect()
    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()
        ballast = torch.empty(max(devices.memory(DEVICE)[0] - free, 0), dtype=torch.uint8, device=DEVICE)
        yield
        del ballast
        return
    # glibc is to keep no freed memory, which would come on top of `free`.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)
    ctypes.CDLL(None).malloc_trim(0)
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + free, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def shortage(sizes: Sizes) -> str:
    """Leaves less and less memory, until the batch is halved, and then until one clip is encoded in tiles."""
    from mm_assets.encoders.models import VideoModel
    from mm_assets.recipe.model import VideoEncoderSettings

    precision, shape = ("bf16" if DTYPE == "bfloat16" else "fp32"), (9, 768, 768) if sizes.is_real else (1, 640, 640)
    settings = VideoEncoderSettings(model="Wan", precision=precision, batch_size=_SHORTAGE_BATCH, normalize=False)
    model = VideoModel(settings, MODELS)
    encoder = model.load(model.identify())
    if DEVICE.type != "cuda":
        # oneDNN cannot say that it lacks memory for its own code, and torch's plain convolutions can.
        torch.backends.mkldnn.enabled = False
    batch = list(np.random.default_rng(0).integers(0, 256, (_SHORTAGE_BATCH, *shape, 3), np.uint8))
    expected = encoder.encode(batch[:1])[0].floats()
    free, halved = devices.memory(DEVICE)[0] // 2 if DEVICE.type == "cuda" else 300 << 20, ""
    while True:
        with _leaving(free):
            latent = encoder.encode(batch[: 1 if halved else None])[0]
        error = np.linalg.norm(latent.floats() - expected) / np.linalg.norm(expected)
        if not latent.tiled and not error <= 0.02:
            raise SystemExit(f"With {free / 1e9:.2f} GB free, a latent differs by {error:.1%}.")
        if not halved and (size := encoder.batch_size(shape)) < _SHORTAGE_BATCH:
            halved = f"With {free / 1e9:.2f} GB free, a batch of {_SHORTAGE_BATCH} became {size} (error {error:.1%})."
        if latent.tiled:
            return f"{halved} With {free / 1e9:.2f} GB, one clip was encoded in tiles (error {error:.1%})."
        free = free * 2 // 3


def _timed_build(vae: str, t5: str, media: list[Path], words: tuple[int, int], side: int, frames: int) -> str:
    from benchmarks.bare import Bare
    from benchmarks.peers import Work
    from mm_assets.recipe import load_recipe

    named = {"text_model": str(MODELS / t5), "video_model": str(MODELS / vae), "device": str(DEVICE)}
    shaping = {"short_side": side, "frames": frames, "text_dtype": DTYPE, "video_dtype": DTYPE}
    work = Work.of(WORK / "build", media, words, **named, **shaping)
    largest = 16 if frames == 1 else 2
    bare = Bare(load_recipe(work.folder / "recipe.yaml"), media[: 2 * largest], DEVICE)
    best = bare.best_batch_size(largest)
    each = bare.seconds(best) / len(bare.ready)
    media = media[: max(round(_BARE_SECONDS / each), len(bare.ready))]
    work, bare_seconds = Work.of(WORK / "build", media, words, **named, **shaping), each * len(media)
    del bare
    torch.cuda.empty_cache()

    # Each of a DataLoader's workers holds up to three batches in shared memory, which a container may lack.
    room = shutil.disk_usage("/dev/shm").free // (3 * 2 * largest * frames * 2 * side**2 * 3)
    ours, workers = work.build(), min(8, len(os.sched_getaffinity(0)), room)
    work = replace(work, job=replace(work.job, workers=workers, text_batch=2 * largest, media_batch=best))
    script, loaded = work.run_peer("script", {}), ours.result["seconds"] - ours.result["time"]["load"]
    found = (
        f"{len(media)} of {frames} × short side {side}, {DTYPE}: {ours.seconds:.1f} s, ×{script / ours.seconds:.2f} "
        f"the tuned script ({script:.1f} s, {workers} workers). Without loading, {bare_seconds / loaded:.0%} of the "
        f"bare model's rate ({bare_seconds:.1f} s, scaled from its first batches)."
    )
    try:
        return f"{found} Beside the script, {work.difference('script', _LATENT_TOLERANCE)}."
    except SystemExit as difference:
        raise SystemExit(f"{difference} {found}") from None


def wan_clips(sizes: Sizes) -> str:
    return _timed_build("Wan", "large-t5", clips(sizes.clips), (20, 60), sizes.clip_side, sizes.frames)


def wan_pictures(sizes: Sizes) -> str:
    return _timed_build("Wan", "small-t5", _pictures(sizes), (5, 30), sizes.picture_side, 1)


def cosmos_clips(sizes: Sizes) -> str:
    frames = max(sizes.frames, 9)
    return _timed_build("Cosmos", "small-t5", clips(sizes.clips), (20, 60), sizes.clip_side, frames)


if __name__ == "__main__":
    step, size = sys.argv[1:]
    if SIZES[size].is_real and DEVICE.type != "cuda":
        raise SystemExit(f"torch {torch.__version__} sees no GPU. `--small` runs the same steps on the CPU.")
    print(globals()[step](SIZES[size]))
