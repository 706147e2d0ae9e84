"""The encoders and the compute of a recipe, as resources. A field that is not set is as the recipe has it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import dagster as dg
from pydantic import Field, ValidationError

from mm_assets.compute.inline import InlineRunner
from mm_assets.compute.protocol import Runner
from mm_assets.encoders.models import Model, TextModel, VideoModel
from mm_assets.errors import UsageError
from mm_assets.orchestration.names import Names
from mm_assets.recipe import Recipe
from mm_assets.recipe.model import Section
from mm_assets.stages.plan import Models, recipe_models

S = TypeVar("S", bound=Section)


def _overridden(settings: S, resource: Any) -> S:
    own = {name: getattr(resource, name) for name in type(resource).model_fields if name in type(settings).model_fields}
    try:
        return settings.model_validate(settings.model_dump() | {k: v for k, v in own.items() if v is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        raise UsageError(f"{type(resource).__name__}: {problem['loc'][0]}: {problem['msg']}.") from None


class _EncoderResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    device: str | None = Field(
        default=None, description="auto, cpu, cuda, cuda:1 or mps. Changing it encodes nothing anew."
    )
    precision: str | None = Field(
        default=None, description="auto, fp32, bf16 or fp16. It is part of the model's identity."
    )
    batch_size: int | None = Field(default=None, description="Samples in a batch. Changing it encodes nothing anew.")


class TextEncoderResource(_EncoderResource):
    """The recipe's text encoder, loaded when a step first needs it. Override `model` to bring another."""

    def model(self, recipe: Recipe) -> Model[Any]:
        return TextModel(_overridden(recipe.text_encoder, self), recipe.folder)


class VideoEncoderResource(_EncoderResource):
    """The recipe's video encoder, loaded when a step first needs it. Override `model` to bring another."""

    def model(self, recipe: Recipe) -> Model[Any]:
        return VideoModel(_overridden(recipe.video_encoder, self), recipe.folder)


class ComputeResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """Where a shard's stage runs."""

    def runner(self, recipe: Recipe) -> Runner:
        return InlineRunner()


def recipe_resources(recipe: Recipe, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` may name a resource for this recipe, as `demo_compute`, or for every recipe, as `compute`."""
    encoders = {"text": TextEncoderResource, "video": VideoEncoderResource}
    defaults = {f"{role}_encoder": encoders[role]() for role in recipe_models(recipe)} | {"compute": ComputeResource()}
    names = Names(recipe)
    return {names.of(kind): given.get(names.of(kind), given.get(kind, default)) for kind, default in defaults.items()}


def encoder_keys(recipe: Recipe) -> set[str]:
    return {Names(recipe).of(f"{role}_encoder") for role in recipe_models(recipe)}


def as_model(recipe: Recipe, resource: Any) -> Model[Any]:
    """An encoder resource is a `Model` itself, or gives one for a recipe."""
    model: Model[Any] = resource if hasattr(resource, "identify") else resource.model(recipe)
    return model


def models_of(recipe: Recipe, resources: Any) -> Models:
    """From a step's or a sensor's `context.resources`."""
    names = Names(recipe)
    return {role: as_model(recipe, getattr(resources, names.of(f"{role}_encoder"))) for role in recipe_models(recipe)}
