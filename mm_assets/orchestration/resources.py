"""The encoders and the compute of a recipe, as resources. A field that is not set is as the recipe has it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import dagster as dg
from pydantic import Field, ValidationError

from mm_assets.compute.choice import runner_for, width_of
from mm_assets.compute.protocol import Runner
from mm_assets.encoders.models import Model, TextModel, VideoModel
from mm_assets.errors import UsageError
from mm_assets.orchestration.names import Names
from mm_assets.recipe import Recipe
from mm_assets.recipe.model import Compute, Section
from mm_assets.stages.plan import Models, recipe_models

S = TypeVar("S", bound=Section)

_SHARDS_PER_RUN = 64
_SHARDS_PER_RAY_WORKER = 16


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
    """Where a shard's stage runs. Override `runner` to bring another place."""

    kind: str | None = Field(default=None, description="local or ray.")
    devices: list[str] | None = Field(default=None, description="local: one worker for each, such as cuda:0.")
    address: str | None = Field(default=None, description="ray: the HOST:PORT of a cluster that is running.")
    workers: int | None = Field(default=None, description="ray: workers for each stage.")
    gpus_per_worker: float | None = Field(default=None, description="ray: the GPU share of an encoding worker.")
    cpus_per_worker: int | None = Field(default=None, description="A worker's cores, for its threads and decoders.")

    def runner(self, recipe: Recipe) -> Runner:
        settings = _overridden(recipe.compute, self)
        # A recipe's devices are those of its author's machine.
        if self.kind == "ray" and self.devices is None:
            settings = settings.model_copy(update={"devices": ()})
        return runner_for(settings)


def compute_size(recipe: Recipe, resource: Any) -> Compute:
    """The settings that say how large the compute is. Outside a run, a resource's other fields may be unresolved."""
    given = {name: getattr(resource, name, None) for name in ("kind", "devices", "workers")}
    update = {name: value for name, value in given.items() if type(value) in (str, list, int)}
    return recipe.compute.model_copy(update=update if isinstance(resource, ComputeResource) else {})


def shards_per_run(recipe: Recipe, resource: Any = None) -> int:
    """One encoding step runs at a time, so a run must have enough shards to keep all of a cluster's workers busy."""
    settings = compute_size(recipe, resource)
    return max(_SHARDS_PER_RUN, _SHARDS_PER_RAY_WORKER * width_of(settings) if settings.kind == "ray" else 0)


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
