"""The decoder of a published dataset's latents. The dataset may come from anyone, so it never chooses code to run."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path

from mm_assets.encoders.dct import DctEncoder
from mm_assets.encoders.identity import Identity
from mm_assets.encoders.models import VideoEncoder, VideoModel
from mm_assets.encoders.pipeline_models import video_model
from mm_assets.encoders.pipelines import named_pipeline, settled
from mm_assets.errors import DatasetError, UsageError
from mm_assets.recipe import Recipe
from mm_assets.recipe.model import VideoEncoderSettings
from mm_assets.shards.manifest import Manifest

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")


def load_decoder(manifest: Manifest, recipe: Recipe | None) -> VideoEncoder:
    """Without a recipe, only `dct` and a diffusers VAE at its commit on the hub: both are weights and no code."""
    try:
        built = Identity.from_json(manifest.models["video"])
        settings = VideoEncoderSettings.model_validate(manifest.recipe["video_encoder"])
        scale = float(built.details.get("sigma_data", 1.0))
    except (KeyError, TypeError, ValueError):
        raise DatasetError("The manifest does not say which video encoder made these latents.") from None
    if built.kind == "dct":
        return DctEncoder()
    if recipe:
        named = named_pipeline(recipe)
        model = video_model(settled(recipe, named) if named else recipe, named)
        return model.load(_same(model.identify(built), built))
    commit = str(built.details.get("commit"))
    if built.kind != "diffusers" or not _HUB_NAME.fullmatch(built.model) or not _COMMIT.fullmatch(commit):
        raise UsageError(
            f"These latents were made by {built.model}, which is loaded only from a recipe that you trust. "
            "Add --recipe RECIPE, naming one with that video_encoder."
        )
    # In an empty folder, the name cannot mean a local one.
    with tempfile.TemporaryDirectory() as empty:
        pinned = settings.model_copy(update={"model": built.model, "revision": commit, "device": "auto"})
        model = VideoModel(pinned, Path(empty), scale)
        found = model.identify(None)
        if found.kind != "diffusers":
            raise DatasetError(
                f"The manifest calls {built.model} a diffusers VAE, which it is not. Add --recipe RECIPE."
            )
        return model.load(_same(found, built))


def _same(found: Identity, built: Identity) -> Identity:
    # A pipeline's VAE is known by its content. Named by itself, the same VAE is known by its place.
    if found.fingerprint not in (built.fingerprint, built.details.get("by_place")):
        raise UsageError(
            f"The video encoder {found.model} is not the one that made these latents ({built.model}): its weights, "
            "code, precision or normalize differ. Give --recipe the recipe that this version was built with."
        )
    return found
