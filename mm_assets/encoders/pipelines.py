"""The diffusers pipeline that a recipe's `model` names, known from its model_index.json, and the keys that it sets."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mm_assets.encoders.families import COGVIDEOX_15, FAMILIES, Family
from mm_assets.encoders.repositories import INDEX, Repository, cached_index, open_repository
from mm_assets.errors import RecipeError
from mm_assets.recipe import Recipe
from mm_assets.recipe.model import Layout


@dataclass(frozen=True)
class NamedPipeline:
    class_name: str
    family: Family
    components: dict[str, str]
    """The class of each text encoder, tokenizer and vision part that it has, by folder."""
    options: dict[str, Any]
    """The arguments of its class that are not components."""
    index: dict[str, Any] = field(compare=False)
    """Its model_index.json. The text model's memo keeps it, for `planned_pipeline`."""

    @property
    def has_vision_tower(self) -> bool:
        """FLUX and SD3 may have one too, for adapters that their transformers do not need."""
        return bool(self.family.condition) and "image_encoder" in self.components

    @property
    def may_patch_frames(self) -> bool:
        return self.family.name == COGVIDEOX_15.name

    def frames_in_patch(self, repository: Repository) -> int:
        """What the transformer needs a clip's number of latent frames to be a multiple of."""
        if self.may_patch_frames and repository.has(file := "transformer/config.json"):
            return int(repository.read_json(file).get("patch_size_t") or 1)
        return 1

    def usual(self, recipe: Recipe) -> Family:
        """The family with the size, length and rate that suit this very model."""
        if self.may_patch_frames and recipe.model:
            repository = open_repository(recipe.model, recipe.revision, recipe.folder, None, "model")
            if self.frames_in_patch(repository) > 1:
                return COGVIDEOX_15
        return self.family

    def confirm(self, repository: Repository) -> None:
        """The assets are made before the plan, from a cached index that may be of another commit than the plan's."""
        if _described(repository.name, repository.read_json(INDEX)) != self:
            advice = "Reload Dagster's definitions."
            if commit := repository.memo.get("commit"):
                advice = f"The plan is at commit {commit}. Set `revision` to that, and reload Dagster's definitions."
            raise RecipeError(
                f"The {INDEX} of {repository.name} is not the one that the assets were made from. {advice}"
            )


def named_pipeline(recipe: Recipe) -> NamedPipeline | None:
    """Needs the network only until the hub's cache has the index."""
    if not (name := recipe.model):
        return None
    if (index := cached_index(name, recipe.revision, recipe.folder)) is None:
        repository = open_repository(name, recipe.revision, recipe.folder, None, "model")
        if not repository.has(INDEX):
            raise repository.lacks(
                INDEX,
                "`model` takes a pipeline in diffusers' layout, whose name on the hub often ends in -Diffusers. "
                "Name single models under text_encoder and video_encoder.",
            )
        index = repository.read_json(INDEX)
    return _described(name, index)


def planned_pipeline(models: Mapping[str, Mapping[str, Any]]) -> NamedPipeline | None:
    """The pipeline that a plan was made with, from its identities by role. It needs none of the model's files."""
    index = (text := models.get("text", {})).get("memo", {}).get("index")
    return _described(text["model"], index) if index else None


def _described(name: str, index: dict[str, Any]) -> NamedPipeline:
    kind = str(index.get("_class_name") or "pipeline that names no class")
    if kind not in FAMILIES:
        raise RecipeError(
            f"{name} is a {kind}, and mm-assets does not know what that trains on. "
            f"`model` takes these classes: {', '.join(FAMILIES)}."
        )
    family, components = FAMILIES[kind], {}
    for folder, entry in index.items():
        if folder.startswith(("text_encoder", "tokenizer", "image_")) and isinstance(entry, list) and all(entry):
            if len(entry) != 2 or entry[0] != "transformers":
                raise RecipeError(f"The {folder} of {name} is {entry}. Only classes of transformers are loaded.")
            components[folder] = str(entry[1])
    if lacking := [folder for folder in family.encoders if folder not in components]:
        raise RecipeError(f"{name} was saved without its {lacking[0]}. Name a pipeline that has all its text encoders.")
    options = {key: value for key, value in index.items() if not key.startswith("_") and not isinstance(value, list)}
    if family.condition and options.get("expand_timesteps"):
        # Wan 2.2's TI2V puts the first frame's latent in place of the noise, and adds no channels.
        family = replace(family, condition="first frame")
    return NamedPipeline(kind, family, components, options, index)


def settled(recipe: Recipe, pipeline: NamedPipeline) -> Recipe:
    """The recipe with the pipeline's value for each key that it leaves open."""
    family, text, video = pipeline.family, recipe.text_encoder, recipe.video_encoder
    own = {"model": recipe.model, "revision": recipe.revision}
    for key, value in (own | {"subfolder": None, "tokenizer": None}).items():
        if key in text.model_fields_set and getattr(text, key) != value:
            raise RecipeError(
                f"`model` sets the text encoders, so text_encoder.{key} cannot. Remove one of the two keys."
            )
    if family.name == "SDXL" and "max_tokens" in text.model_fields_set and text.max_tokens != family.max_tokens:
        raise RecipeError(f"SDXL always takes {family.max_tokens} tokens. Remove text_encoder.max_tokens.")
    defaults: dict[str, dict[str, Any]] = {
        "text_encoder": own | {"max_tokens": family.max_tokens},
        "video_encoder": {} if "model" in video.model_fields_set and video.model != recipe.model else own,
        "captions": {"clean": family.clean},
        "media": {"frames": 1} if family.frames == 1 and recipe.media.min_frames == 1 else {},
    }
    update: dict[str, Any] = {}
    for key, values in defaults.items():
        section = getattr(recipe, key)
        update[key] = section.model_copy(update={k: v for k, v in values.items() if k not in section.model_fields_set})
    return recipe.model_copy(update=update | {"layout": _layout(recipe, family)})


def _layout(recipe: Recipe, family: Family) -> Layout:
    if family.dtype == "float16":
        return recipe.layout
    if "layout" in recipe.model_fields_set and recipe.layout != "plain":
        raise RecipeError(
            f"The text states of {family.name} are bf16, which `layout: {recipe.layout}` cannot hold. "
            "Set `layout: plain`."
        )
    return "plain"


def require_bridge_reads(recipe: Recipe, pipeline: NamedPipeline | None) -> None:
    if recipe.stored_layout != "bridge":
        return
    if pipeline is None or pipeline.family.name not in ("Wan", "FLUX"):
        raise RecipeError(
            "Megatron-Bridge trains Wan and FLUX. Set `model` to one of their pipelines, or choose another `layout`."
        )
    if recipe.video_encoder.normalize is False:
        raise RecipeError("Megatron-Bridge takes scaled latents. Remove video_encoder.normalize.")
    if pipeline.family.name == "FLUX" and (recipe.media.most_frames, recipe.text_encoder.max_tokens) != (1, 512):
        raise RecipeError(
            "Megatron-Bridge's FLUX takes one frame and 512 tokens. Remove media.frames and text_encoder.max_tokens."
        )
