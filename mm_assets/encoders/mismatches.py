"""Warnings for a recipe that is set otherwise than the pipeline that it names, under `model` or under an encoder."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from mm_assets.encoders.architectures import ARCHITECTURES, Config, describe
from mm_assets.encoders.checkpoints import TESTED_PIPELINES
from mm_assets.encoders.families import FAMILIES, Family
from mm_assets.encoders.identity import Identity
from mm_assets.encoders.repositories import Repository, open_repository
from mm_assets.errors import MMAssetsError
from mm_assets.grid import Grid
from mm_assets.recipe import Recipe
from mm_assets.recipe.model import EncoderSettings
from mm_assets.words import counted

# The limits of the tested pipelines that are in no family and do not run Wan's text path.
_OTHER_LIMITS = {"AuraFlowPipeline": 256, "Kandinsky3Pipeline": 128, "Kandinsky3Img2ImgPipeline": 128}


def t5_mismatches(recipe: Recipe, identity: Identity) -> Iterator[str]:
    settings, clean = recipe.text_encoder, recipe.captions.clean
    if recipe.model:
        kind = identity.details.get("pipeline")
    elif (kind := _pipeline_of(recipe, settings, identity, "text_encoder")) not in TESTED_PIPELINES:
        return
    family = FAMILIES.get(kind or "")
    tokens = family.max_tokens if family else _OTHER_LIMITS.get(kind or "", 512)
    cleans = family.clean == "wan" if family else kind not in _OTHER_LIMITS
    whose = f"{settings.model} is a {kind}, which"
    if cleans != (clean == "wan"):
        yield (
            f"{whose} {'repairs' if cleans else 'does not repair'} a prompt's HTML entities and encoding, but "
            f"captions.clean is `{clean}`. Set it to `{'wan' if cleans else 'none'}`."
        )
    # Beside `model`, another limit can only be meant.
    if settings.max_tokens != tokens and not recipe.model:
        given = settings.max_tokens
        yield f"{whose} takes {tokens} tokens, but text_encoder.max_tokens is {given}. Set it to {tokens}."
    if family and family.condition and not recipe.model:
        yield (
            f"{whose} is also conditioned on a clip's first frame, and this recipe stores no condition. "
            "Name the pipeline under `model`, in place of text_encoder.model and video_encoder.model."
        )


def vae_mismatches(recipe: Recipe, identity: Identity) -> Iterator[str]:
    settings = recipe.video_encoder
    if identity.details.get("architecture") == "AutoencoderKLCosmos" and identity.details["normalized"]:
        kind = _pipeline_of(recipe, settings, identity, "vae")
        if kind in FAMILIES and FAMILIES[kind].uses_sigma_data:
            yield (
                f"{settings.model} is a {kind}, which multiplies latents by its scheduler's sigma_data, and this "
                "recipe stores them without that factor. Name the pipeline under `model` to store them with it."
            )


def model_mismatches(recipe: Recipe, family: Family, identity: Identity) -> Iterator[str]:
    """For a recipe with `model`. `identity` is that of its video model."""
    has_files = identity.kind in ("cosmos", "diffusers")
    if difference := identity.memo.get("unlike_own") if has_files else "is not the VAE of a pipeline":
        yield (
            f"video_encoder.model is {identity.model}, which {difference}. The transformer of {recipe.model} was "
            "trained on the latents of its own VAE. To store those, remove video_encoder.model."
        )
    if family.takes_hint and not recipe.source.hint:
        yield (
            f"{recipe.model} learns to edit a given picture, and source.hint names none, so the samples can teach it "
            "only text to image. Set source.hint to the column of the pictures before the edit."
        )
    if identity.grid and (patch := identity.memo.get("frames_in_patch", 1)) > 1:
        yield from _unfilled_patches(recipe, identity.grid, patch)


def _unfilled_patches(recipe: Recipe, grid: Grid, patch: int) -> Iterator[str]:
    media = recipe.media
    # One number is only the longest length.
    lengths = range(1, media.frames + 1, grid.temporal) if isinstance(media.frames, int) else media.frames
    counts = {length: grid.latent_shape(length, 0, 0)[1] for length in lengths if length >= media.min_frames}
    if length := max((length for length, count in counts.items() if count % patch), default=0):
        yield (
            f"The transformer of {recipe.model} takes a multiple of {patch} latent frames, and media.frames allows "
            f"clips of {counted(length, 'frame')}, which give {counts[length]}. Set it to a list such as [45, 77], "
            "or have the trainer fill such clips up."
        )


def vae_difference(identity: Identity, config: Config, pipeline: Repository) -> str | None:
    """How a VAE with this `config` differs from the pipeline's own, as the rest of a sentence about it."""
    own = pipeline.read_json("vae/config.json") if pipeline.has("vae/config.json") else {}
    if own.get("_class_name") not in ARCHITECTURES:
        return "cannot be compared with the pipeline's VAE"
    architecture, own_config = describe(own)
    # A Cosmos tokenizer in TorchScript names no class, and keeps its statistics in another file.
    kind, grid = identity.details.get("architecture", "AutoencoderKLCosmos"), architecture.grid(own_config)
    if kind != own["_class_name"]:
        return f"is an {kind}, and the pipeline's is an {own['_class_name']}"
    if identity.grid != grid:
        return f"has {_grid_text(identity.grid)}, and the pipeline's has {_grid_text(grid)}"
    table = architecture.statistics(own_config)
    if identity.kind == "diffusers" and architecture.statistics(describe(config)[1]) != table:
        return "is scaled by other statistics than the pipeline's"
    return None


def _grid_text(grid: Grid | None) -> str:
    if grid is None:
        return "a grid that only loading it tells"
    return f"the grid {grid.spatial}×{grid.spatial}×{grid.temporal} with {grid.channels} channels"


def _pipeline_of(recipe: Recipe, settings: EncoderSettings, identity: Identity, component: str) -> str | None:
    """The class of the pipeline that an encoder is a part of. None if there is none, or the hub cannot say."""
    with suppress(MMAssetsError):
        if identity.model == settings.model and identity.memo:
            repository = open_repository(settings.model, settings.revision, recipe.folder, identity, "model")
            subfolder = settings.subfolder or (component if repository.has(f"{component}/config.json") else "")
            return (repository.pipeline_index(subfolder.strip("/")) or {}).get("_class_name")
    return None
