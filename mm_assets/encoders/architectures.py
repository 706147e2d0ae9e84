"""The diffusers VAEs that mm-assets takes, in one table that needs only their config.json and no torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from mm_assets.encoders.identity import Identity
from mm_assets.encoders.normalization import IN_WEIGHTS, Table
from mm_assets.grid import Grid

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Architecture:
    """What sets one class of VAE apart. Its functions take the config, with `defaults` for what older files lack."""

    defaults: Config
    grid: Callable[[Config], Grid]
    statistics: Callable[[Config], Table | str | None]
    """What the family's pipelines scale the latent by: a table, `IN_WEIGHTS`, or None."""
    working_values: Callable[[Config, int, int], float]
    """About how many numbers are alive for each pixel of a frame, given a clip's frames and a frame's pixels."""
    takes: Literal["clips", "clips of one frame", "stills"] = "clips"
    posterior: bool = True
    tiles_in_time: bool = False
    tiles_in_space: bool = True
    """Not where group norms take their statistics from the whole frame, since tiles would give another latent."""
    attention_items: int = 0
    """How many items each cell of a latent frame adds to the batch of an attention over time."""
    may_take_bf16: bool = True
    """Whether `precision: auto` tries bf16. Not where diffusers loads the VAE in fp32 beside a bf16 transformer."""
    scales_by_default: Callable[[Config], bool] = lambda config: True


def _stated(config: Config) -> Table | None:
    mean, std = config.get("latents_mean"), config.get("latents_std")
    return {"mean": mean, "std": std} if mean and std else None


def _times_factor(config: Config, mean: list[float] | None = None, std: list[float] | None = None) -> Table:
    """The table for `(latent - mean) / std * scaling_factor`."""
    channels, factor = config["latent_channels"], config["scaling_factor"]
    return {"mean": mean or [0.0] * channels, "std": [deviation / factor for deviation in std or [1.0] * channels]}


def _shifted(config: Config) -> Table:
    mean = config.get("latents_mean") or [config.get("shift_factor") or 0.0] * config["latent_channels"]
    return _times_factor(config, mean, config.get("latents_std"))


def _halvings(widths: list[int]) -> int:
    """The compression of an encoder in which every level but the last halves each side."""
    return int(2 ** (len(widths) - 1))


def _stated_grid(config: Config) -> Grid:
    return Grid(config["spatial_compression_ratio"], config["temporal_compression_ratio"], config["latent_channels"])


def _ltx_grid(config: Config) -> Grid:
    # From 0.9.5 on, a level may halve only space or only time.
    is_095 = config["down_block_types"][-1] == "LTXVideo095DownBlock3D"
    kinds = config["downsample_type"] if is_095 else ["conv"] * len(config["spatio_temporal_scaling"])
    steps = [kind for kind, halves in zip(kinds, config["spatio_temporal_scaling"], strict=False) if halves]
    spatial = config["patch_size"] * 2 ** sum(kind != "temporal" for kind in steps)
    temporal = config["patch_size_t"] * 2 ** sum(kind != "spatial" for kind in steps)
    return Grid(spatial, temporal, config["latent_channels"], patch=1)


_WAN = {"base_dim": 96, "z_dim": 16, "dim_mult": [1, 2, 4, 4], "temperal_downsample": [False, True, True]}
_RATIOS = {"spatial_compression_ratio": 8, "temporal_compression_ratio": 4, "latent_channels": 16}

ARCHITECTURES = {
    "AutoencoderKL": Architecture(
        {"block_out_channels": [64], "latent_channels": 4, "scaling_factor": 0.18215},
        grid=lambda c: Grid(_halvings(c["block_out_channels"]), 1, c["latent_channels"]),
        statistics=_shifted,
        working_values=lambda c, frames, pixels: 8 * c["block_out_channels"][0] + 8 * frames,
        takes="stills",
        tiles_in_time=True,
        tiles_in_space=False,
    ),
    "AutoencoderDC": Architecture(
        {"encoder_block_out_channels": [128, 256, 512, 512, 1024, 1024], "latent_channels": 32, "scaling_factor": 1.0},
        grid=lambda c: Grid(_halvings(c["encoder_block_out_channels"]), 1, c["latent_channels"], patch=1),
        statistics=_times_factor,
        working_values=lambda c, frames, pixels: 8 * c["encoder_block_out_channels"][0] + 8 * frames,
        takes="stills",
        posterior=False,
        tiles_in_time=True,
        # Its last levels attend to the whole frame.
        tiles_in_space=False,
    ),
    "AutoencoderKLCogVideoX": Architecture(
        {**_RATIOS, "block_out_channels": [128, 256, 256, 512], "scaling_factor": 1.15258426},
        grid=lambda c: Grid(_halvings(c["block_out_channels"]), c["temporal_compression_ratio"], c["latent_channels"]),
        # `invert_scale_latents` applies only to the image-to-video condition, and not to what is denoised.
        statistics=_times_factor,
        # It goes through a clip in runs of 8 to 13 frames, and each convolution keeps two of the past.
        working_values=lambda c, frames, pixels: c["block_out_channels"][0] * (6 * min(frames, 13) + 50) + 8 * frames,
        tiles_in_space=False,
    ),
    "AutoencoderKLCosmos": Architecture(
        {**_RATIOS, "temporal_compression_ratio": 8},
        grid=_stated_grid,
        statistics=_stated,
        # diffusers puts CV8x8x8's statistics in every Cosmos config, and trainers take the other tokenizers raw.
        scales_by_default=lambda c: c["temporal_compression_ratio"] == c["spatial_compression_ratio"] == 8,
        working_values=lambda c, frames, pixels: 48 * (frames + 7),
        posterior=False,
        tiles_in_time=True,
        attention_items=1,
    ),
    "AutoencoderKLHunyuanVideo": Architecture(
        {**_RATIOS, "block_out_channels": [128], "scaling_factor": 0.476986},
        grid=_stated_grid,
        statistics=_times_factor,
        # It goes through a clip in overlapping runs of 17 frames, with a mask between all the cells of a run.
        working_values=lambda c, frames, pixels: (
            6 * c["block_out_channels"][0] * (min(frames, 17) + 2)
            + 8 * frames
            + 4 * min((frames + 3) // 4, 5) ** 2 * pixels / c["spatial_compression_ratio"] ** 4
        ),
        tiles_in_space=False,
    ),
    "AutoencoderKLLTXVideo": Architecture(
        {
            "block_out_channels": [128],
            "down_block_types": ["LTXVideoDownBlock3D"],
            "spatio_temporal_scaling": [True, True, True, False],
            "downsample_type": ["conv"] * 4,
            "patch_size": 4,
            "patch_size_t": 1,
            "latent_channels": 128,
        },
        grid=_ltx_grid,
        statistics=lambda c: IN_WEIGHTS,
        working_values=lambda c, frames, pixels: (
            (8 * c["block_out_channels"][0] / c["patch_size"] ** 2 + 8) * (frames + 2)
        ),
        tiles_in_time=True,
    ),
    "AutoencoderKLMochi": Architecture(
        {
            "encoder_block_out_channels": [64],
            "spatial_expansions": [2, 2, 2],
            "temporal_expansions": [1, 2, 3],
            "latent_channels": 12,
            "scaling_factor": 1.0,
        },
        grid=lambda c: Grid(
            math.prod(c["spatial_expansions"]), math.prod(c["temporal_expansions"]), c["latent_channels"]
        ),
        statistics=lambda c: _times_factor(c, **(_stated(c) or {})),
        working_values=lambda c, frames, pixels: 8 * c["encoder_block_out_channels"][0] * (frames + 2),
        tiles_in_space=False,
        attention_items=16,
    ),
    "AutoencoderKLQwenImage": Architecture(
        _WAN,
        grid=lambda c: Grid(_halvings(c["dim_mult"]), 1, c["z_dim"]),
        statistics=_stated,
        working_values=lambda c, frames, pixels: 8 * c["base_dim"] + 8 * frames,
        takes="clips of one frame",
        tiles_in_time=True,
    ),
    "AutoencoderKLWan": Architecture(
        {**_WAN, "patch_size": 1},
        grid=lambda c: Grid(_halvings(c["dim_mult"]) * c["patch_size"], 2 ** sum(c["temperal_downsample"]), c["z_dim"]),
        statistics=_stated,
        # It goes through a clip four frames at a time, exactly, and each convolution keeps two of the past.
        working_values=lambda c, frames, pixels: c["base_dim"] * (8 if frames == 1 else 56) + 8 * frames,
        may_take_bf16=False,
    ),
}


def describe(config: Config) -> tuple[Architecture, Config]:
    """The architecture that a config.json names, and the config with that architecture's defaults."""
    architecture = ARCHITECTURES[config["_class_name"]]
    return architecture, {**architecture.defaults, **{key: value for key, value in config.items() if value is not None}}


def takes_only_pictures(identity: Identity) -> bool:
    """Whether the model knows nothing of time, so that each frame of a clip is encoded as a picture."""
    return identity.kind in ("cosmos", "diffusers") and identity.grid is not None and identity.grid.temporal == 1


def has_posterior(identity: Identity) -> bool:
    """Whether the model gives a variance beside each latent value."""
    return identity.kind == "diffusers" and ARCHITECTURES[identity.details["architecture"]].posterior
