"""The encoders and the compute of a recipe, as resources. A field that is not set is as the recipe has it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import dagster as dg
from pydantic import Field, ValidationError

from mm_assets.compute.choice import runner_for
from mm_assets.compute.runner import Runner
from mm_assets.encoders.models import Model
from mm_assets.encoders.pipeline_models import text_model, video_model
from mm_assets.engine.pipeline import Models, Pipeline
from mm_assets.errors import UsageError
from mm_assets.orchestration.names import Names
from mm_assets.recipe import Recipe
from mm_assets.recipe.model import Compute
from mm_assets.recipe.values import Section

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
        return text_model(recipe.model_copy(update={"text_encoder": _overridden(recipe.text_encoder, self)}))


class VideoEncoderResource(_EncoderResource):
    """The recipe's video encoder, loaded when a step first needs it. Override `model` to bring another."""

    def model(self, recipe: Recipe) -> Model[Any]:
        return video_model(recipe.model_copy(update={"video_encoder": _overridden(recipe.video_encoder, self)}))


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
    """The settings that say how large the compute is."""
    given = {name: getattr(resource, name, None) for name in ("kind", "devices", "workers")}
    update = {name: value for name, value in given.items() if type(value) in (str, list, int)}
    return recipe.compute.model_copy(update=update if isinstance(resource, ComputeResource) else {})


_ENCODERS = {"text": TextEncoderResource, "video": VideoEncoderResource}
_RESOURCE_ROLES = {"text": "text", "video": "video", "image": "video"}
"""For a model's role, that of its resource. The vision tower takes only its device from the video encoder's."""


def encoder_keys(pipeline: Pipeline) -> dict[str, str]:
    """By role, the resource key of each model that has one."""
    names, roles = Names(pipeline.recipe), (stage.role for stage in pipeline if stage.role in _RESOURCE_ROLES)
    return {role: names.of(f"{_RESOURCE_ROLES[role]}_encoder") for role in roles}


def recipe_resources(pipeline: Pipeline, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` may name a resource for this recipe, as `demo_compute`, or for every recipe, as `compute`."""
    roles = (role for role in encoder_keys(pipeline) if role in _ENCODERS)
    defaults = {f"{role}_encoder": _ENCODERS[role]() for role in roles} | {"compute": ComputeResource()}
    names = Names(pipeline.recipe)
    return {names.of(kind): given.get(names.of(kind), given.get(kind, default)) for kind, default in defaults.items()}


def model_of(pipeline: Pipeline, stage: str, resource: Callable[[str], Any]) -> Model[Any] | None:
    """`resource` gives one by its key. An encoder resource is a `Model` itself, or gives one for a recipe."""
    role = pipeline.stages[stage].role
    if (key := encoder_keys(pipeline).get(role)) is None:
        return pipeline.stages[stage].model()
    found = resource(key)
    model: Model[Any] = found if hasattr(found, "identify") else found.model(pipeline.recipe)
    if role not in _ENCODERS:
        own: Any = pipeline.stages[stage].model()
        model = replace(own, settings=own.settings.model_copy(update={"device": model.settings.device}))
    return model


def models_of(pipeline: Pipeline, resource: Callable[[str], Any]) -> Models:
    return {stage.role: model for stage in pipeline if (model := model_of(pipeline, stage.name, resource))}
