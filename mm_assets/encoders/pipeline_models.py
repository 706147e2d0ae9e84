"""Handles on the encoders of the pipeline that a recipe's `model` names.

These are known by the content of their files, so two pipelines that share a T5 or a VAE share their results too.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mm_assets.encoders.checkpoints import Part, find_component
from mm_assets.encoders.identity import Identity
from mm_assets.encoders.mismatches import vae_difference
from mm_assets.encoders.models import CODE_VERSIONS, Model, TextModel, VideoModel, check_unchanged, once
from mm_assets.encoders.pipelines import NamedPipeline, named_pipeline
from mm_assets.encoders.repositories import Repository, open_repository
from mm_assets.encoders.results import TextEncoder, VideoEncoder
from mm_assets.errors import RecipeError
from mm_assets.fingerprints import fingerprint
from mm_assets.recipe import Recipe
from mm_assets.recipe.hooks import is_hook
from mm_assets.recipe.model import EncoderSettings, TextEncoderSettings, VideoEncoderSettings

if TYPE_CHECKING:
    from mm_assets.encoders.vision import VisionEncoder

# Details that say where a model's files lie, and not what they hold.
_PLACE = ("commit", "digest", "subfolder", "tokenizer", "revision")


def text_model(recipe: Recipe, pipeline: NamedPipeline | None = None) -> Model[TextEncoder]:
    """Of a `settled` recipe."""
    if (pipeline := pipeline or named_pipeline(recipe)) is None:
        return TextModel(recipe.text_encoder, recipe.folder)
    kind = PromptModel if pipeline.family.returns else PipelineT5
    return kind(recipe.text_encoder, recipe.folder, pipeline)


def video_model(recipe: Recipe, pipeline: NamedPipeline | None = None) -> Model[VideoEncoder]:
    """Of a `settled` recipe."""
    name, pipeline = recipe.video_encoder.model, pipeline or named_pipeline(recipe)
    # Code has no files to be known by. Beside Cosmos it is refused by `PipelineVae`, for lack of the factor.
    has_files = name != "dct" and not is_hook(name)
    if pipeline is None or not (has_files or _takes_sigma_data(pipeline, recipe.video_encoder)):
        return VideoModel(recipe.video_encoder, recipe.folder)
    return PipelineVae(recipe.video_encoder, recipe.folder, pipeline, recipe.text_encoder)


def _takes_sigma_data(pipeline: NamedPipeline, settings: VideoEncoderSettings) -> bool:
    return pipeline.family.uses_sigma_data and settings.normalize is not False


@dataclass(frozen=True)
class PipelineT5:
    settings: TextEncoderSettings
    folder: Path
    pipeline: NamedPipeline

    def identify(self, previous: Identity | None = None) -> Identity:
        model = TextModel(self.settings, self.folder)
        found, parts = model.parts(previous)
        self.pipeline.confirm(parts[0].repository)
        facts = {"pipeline": self.pipeline.class_name, "padded_to": self.settings.max_tokens}
        found = replace(found, memo=found.memo | {"index": self.pipeline.index})
        return _by_content(found, parts, _with_content(previous, model, found), facts)

    def load(self, identity: Identity) -> TextEncoder:
        return TextModel(self.settings, self.folder).load(_by_place(identity))


@dataclass(frozen=True)
class PipelineVae:
    """The pipeline's own VAE, or one that the recipe names in its place."""

    settings: VideoEncoderSettings
    folder: Path
    pipeline: NamedPipeline
    place: EncoderSettings
    """Names the pipeline."""

    def identify(self, previous: Identity | None = None) -> Identity:
        @functools.cache
        def repository() -> Repository:
            opened = open_repository(self.place.model, self.place.revision, self.folder, previous, "pipeline")
            memo["pipeline"] = opened.memo
            return opened

        facts: dict[str, Any] = {}
        memo: dict[str, Any] = {}
        if _takes_sigma_data(self.pipeline, self.settings):
            scheduler = repository().read_json("scheduler/scheduler_config.json")
            facts["sigma_data"] = float(scheduler.get("sigma_data", 0.5))
        model = VideoModel(self.settings, self.folder, facts.get("sigma_data", 1.0))
        found, parts = model.parts(previous)
        config = parts[0].config if parts else {}
        # The warnings go by these two, since they read no files.
        if (self.settings.model, self.settings.subfolder or "vae") != (self.place.model, "vae"):
            memo["unlike_own"] = vae_difference(found, config, repository())
        if self.pipeline.may_patch_frames:
            memo["frames_in_patch"] = self.pipeline.frames_in_patch(repository())
        if self.pipeline.family.condition and config.get("invert_scale_latents") and found.details["normalized"]:
            # CogVideoX 1.5 divides the first frame's latent by the factor that the clip's is multiplied by.
            facts["condition_scale"] = config["scaling_factor"] ** -2
        return _by_content(replace(found, memo=found.memo | memo), parts, _with_content(previous, model, found), facts)

    def load(self, identity: Identity) -> VideoEncoder:
        return VideoModel(self.settings, self.folder, identity.details.get("sigma_data", 1.0)).load(_by_place(identity))


@dataclass(frozen=True)
class PromptModel:
    """All the pipeline's text encoders, run by its own `encode_prompt`."""

    settings: TextEncoderSettings
    folder: Path
    pipeline: NamedPipeline

    def identify(self, previous: Identity | None = None) -> Identity:
        return self._find(previous)[0]

    def load(self, identity: Identity) -> TextEncoder:
        def load() -> TextEncoder:
            from mm_assets.encoders.prompts import PromptEncoder

            found, parts = self._find(identity)
            check_unchanged(identity, found)
            return PromptEncoder(self.pipeline, parts, self.settings)

        return once("text", (self, identity.fingerprint), load)

    def _find(self, previous: Identity | None) -> tuple[Identity, dict[str, Part]]:
        pipeline, family = self.pipeline, self.pipeline.family
        if not all(map(importlib.util.find_spec, ("diffusers", *family.needs))):
            raise RecipeError(
                f"{family.name} needs more packages. Run: pip install diffusers accelerate beautifulsoup4"
            )
        inputs = {
            "family": family.name,
            "max_tokens": self.settings.max_tokens,
            "zeros_for_empty": family.name == "Mochi" and bool(pipeline.options.get("force_zeros_for_empty_prompt")),
        }
        found, parts = _components("prompt", self, ("text_encoder", "tokenizer"), inputs, previous)
        configs = [parts[name].config.get("text_config", parts[name].config) for name in family.encoders]
        width = sum(config.get("d_model") or config.get("hidden_size") or 0 for config in configs)
        facts = {"pipeline": pipeline.class_name}
        found = replace(found, width=width, memo=found.memo | {"index": pipeline.index})
        return _by_content(found, parts.values(), previous, facts), parts


@dataclass(frozen=True)
class VisionModel:
    """The tower that gives an image-to-video pipeline its `image_embeds`."""

    settings: EncoderSettings
    folder: Path
    pipeline: NamedPipeline

    def identify(self, previous: Identity | None = None) -> Identity:
        return self._find(previous)[0]

    def load(self, identity: Identity) -> VisionEncoder:
        def load() -> VisionEncoder:
            from mm_assets.encoders.vision import VisionEncoder

            found, parts = self._find(identity)
            check_unchanged(identity, found)
            return VisionEncoder(self.pipeline, parts, self.settings)

        return once("image", (self, identity.fingerprint), load)

    def _find(self, previous: Identity | None) -> tuple[Identity, dict[str, Part]]:
        found, parts = _components("vision", self, ("image_",), {}, previous)
        if "image_processor" not in parts:
            raise RecipeError(f"{self.settings.model} has an image_encoder and no image_processor. Get it again.")
        repository, file = parts["image_encoder"].repository, "transformer/config.json"
        if repository.has(file) and repository.read_json(file).get("pos_embed_seq_len"):
            raise RecipeError(
                f"{self.settings.model} is conditioned on a clip's first and last frame, and mm-assets stores only "
                "the first. Name an image-to-video pipeline."
            )
        config = parts["image_encoder"].config
        tokens = 1 + (config.get("image_size", 224) // config.get("patch_size", 32)) ** 2
        found = replace(found, width=config.get("hidden_size", 768))
        return _by_content(found, parts.values(), previous, {"tokens": tokens}), parts


def _components(
    kind: str,
    model: PromptModel | VisionModel,
    prefixes: tuple[str, ...],
    inputs: dict[str, Any],
    previous: Identity | None,
) -> tuple[Identity, dict[str, Part]]:
    """The components whose folders start so, and their identity by place."""
    settings = model.settings
    repository = open_repository(settings.model, settings.revision, model.folder, previous, "model")
    model.pipeline.confirm(repository)
    names = sorted(name for name in model.pipeline.components if name.startswith(prefixes))
    parts = {name: find_component(repository, name) for name in names}
    place = repository.version([file for part in parts.values() for file in part.files])
    details = place | inputs | {"precision": settings.precision}
    by_place = fingerprint(kind, CODE_VERSIONS[kind], details, [part.version() for part in parts.values()])
    details |= {"revision": settings.revision} if settings.revision else {}
    return Identity(kind, settings.model, by_place, details=details, memo={"model": repository.memo}), parts


def _by_content(found: Identity, parts: Iterable[Part], previous: Identity | None, facts: dict[str, Any]) -> Identity:
    """`found` is the identity by place, such as a commit. `facts` are published, and shape no stored result.

    A model that was known by its place, under `text_encoder` or `video_encoder`, keeps that fingerprint for as long
    as its content stays, so that nothing is encoded again.
    """
    known = previous.details if previous else {}
    content = known["content"] if known.get("by_place") == found.fingerprint else _content(found, parts)
    is_same = previous and (previous.fingerprint == found.fingerprint or known.get("content") == content)
    details = found.details | facts | {"content": content, "by_place": found.fingerprint}
    return replace(found, fingerprint=previous.fingerprint if previous and is_same else content, details=details)


def _by_place(identity: Identity) -> Identity:
    return replace(identity, fingerprint=identity.details["by_place"])


def _with_content(previous: Identity | None, model: TextModel | VideoModel, found: Identity) -> Identity | None:
    """The identity of a model that was known by its place, with the content that it has there, if it is still there."""
    if previous and previous.kind == found.kind and previous.model != found.model and "content" not in previous.details:
        place = {"model": previous.model, "revision": previous.details.get("revision")}
        settings: Any = model.settings.model_copy(update=place)
        with suppress(RecipeError):
            again, parts = replace(model, settings=settings).parts(previous)
            if again.fingerprint == previous.fingerprint:
                return replace(previous, details=previous.details | {"content": _content(again, parts)})
    return previous


def _content(found: Identity, parts: Iterable[Part]) -> str:
    settings = {key: value for key, value in found.details.items() if key not in _PLACE}
    files = [[_file_content(part.repository, file) for file in part.files] for part in parts]
    return fingerprint(found.kind, CODE_VERSIONS[found.kind], settings, files)


def _file_content(repository: Repository, file: str) -> object:
    if not file.endswith("config.json"):
        return repository.digest(file)
    # A configuration also records which program saved it, and from where.
    stamps = ("_name_or_path", "name_or_path", "_diffusers_version", "transformers_version", "is_local")
    return {key: value for key, value in repository.read_json(file).items() if key not in stamps}
