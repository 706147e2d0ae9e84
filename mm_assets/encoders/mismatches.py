"""Warnings for a recipe that names a pipeline under `text_encoder` or `video_encoder`, and is set otherwise than it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from mm_assets.encoders.checkpoints import TESTED_PIPELINES
from mm_assets.encoders.families import FAMILIES
from mm_assets.encoders.identity import Identity
from mm_assets.encoders.repositories import open_repository
from mm_assets.errors import MMAssetsError
from mm_assets.recipe import Recipe
from mm_assets.recipe.model import EncoderSettings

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


def _pipeline_of(recipe: Recipe, settings: EncoderSettings, identity: Identity, component: str) -> str | None:
    """The class of the pipeline that an encoder is a part of. None if there is none, or the hub cannot say."""
    with suppress(MMAssetsError):
        if identity.model == settings.model and identity.memo:
            repository = open_repository(settings.model, settings.revision, recipe.folder, identity, "model")
            subfolder = settings.subfolder or (component if repository.has(f"{component}/config.json") else "")
            return (repository.pipeline_index(subfolder.strip("/")) or {}).get("_class_name")
    return None
