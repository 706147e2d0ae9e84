"""Handles on the encoders that a recipe names. They pickle, and know their identity without importing torch."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

from mm_assets.encoders import checkpoints
from mm_assets.encoders.architectures import describe, has_posterior
from mm_assets.encoders.checkpoints import Part
from mm_assets.encoders.dct import DctEncoder
from mm_assets.encoders.identity import Identity
from mm_assets.encoders.normalization import Statistics, should_normalize
from mm_assets.encoders.repositories import open_repository
from mm_assets.encoders.results import Embedding, Latent, TextEncoder, VideoEncoder
from mm_assets.errors import BuildError, RecipeError
from mm_assets.fingerprints import fingerprint
from mm_assets.grid import Grid
from mm_assets.recipe.code import Code, find_code
from mm_assets.recipe.hooks import is_hook
from mm_assets.recipe.imports import Imports, imports_of
from mm_assets.recipe.model import EncoderSettings, TextEncoderSettings, VideoEncoderSettings

__all__ = ["CustomVideoModel", "Embedding", "Latent", "Model", "TextEncoder", "TextModel", "VideoEncoder", "VideoModel"]

# Raise a kind's number when its code comes to give other tensors.
CODE_VERSIONS = {"t5": 1, "dct": 1, "cosmos": 1, "diffusers": 1, "factory": 1, "prompt": 2, "vision": 1}

E = TypeVar("E")
E_co = TypeVar("E_co", covariant=True)


class Model(Protocol[E_co]):
    @property
    def settings(self) -> EncoderSettings: ...

    def identify(self, previous: Identity | None) -> Identity:
        """Downloads no weights. Given the identity of the same hub model, it keeps that commit and needs no network."""

    def load(self, identity: Identity) -> E_co:
        """The encoder that `identity` stands for, loaded once in a process."""


@dataclass(frozen=True)
class TextModel:
    settings: TextEncoderSettings
    folder: Path

    def identify(self, previous: Identity | None = None) -> Identity:
        return self._find(previous)[0]

    def parts(self, previous: Identity | None = None) -> tuple[Identity, list[Part]]:
        """The identity, and the model and the tokenizer whose files shape the result."""
        identity, *parts = self._find(previous)
        return identity, parts

    def load(self, identity: Identity) -> TextEncoder:
        def load() -> TextEncoder:
            from mm_assets.encoders.text import load_text_encoder

            found, model, tokenizer = self._find(identity)
            check_unchanged(identity, found)
            return load_text_encoder(model, tokenizer, self.settings)

        return once("text", (self, identity.fingerprint), load)

    def _find(self, previous: Identity | None) -> tuple[Identity, Part, Part]:
        settings = self.settings
        repository = open_repository(settings.model, settings.revision, self.folder, previous, "model")
        model = checkpoints.find_t5(repository, settings.subfolder)
        memo = {"model": repository.memo}
        if settings.tokenizer and settings.tokenizer != settings.model:
            repository = open_repository(settings.tokenizer, None, self.folder, previous, "tokenizer")
            memo["tokenizer"] = repository.memo
        tokenizer = checkpoints.find_tokenizer(repository, model.subfolder)
        inputs = {**model.version(), "tokenizer": tokenizer.version(), "max_tokens": settings.max_tokens}
        identity = _identity("t5", settings, inputs, architecture=model.config["model_type"])
        return replace(identity, width=model.config.get("d_model", 512), memo=memo), model, tokenizer


@dataclass(frozen=True)
class VideoModel:
    settings: VideoEncoderSettings
    folder: Path
    scale: float = 1.0
    """A further factor on a VAE's scaled latent, such as a scheduler's `sigma_data`. `normalize: false` omits it."""

    def identify(self, previous: Identity | None = None) -> Identity:
        return self.parts(previous)[0]

    def parts(self, previous: Identity | None = None) -> tuple[Identity, list[Part]]:
        """The identity, and the model whose files shape the result. `dct` and a factory have none."""
        identity, part = self._find(previous)
        _check_posterior(self.settings, identity)
        if part is None and self._scale():
            raise RecipeError(
                f"The pipeline multiplies its latents by {self.scale:g}, which {identity.model} does not do. "
                "Use the pipeline's own VAE, or set video_encoder.normalize to false."
            )
        return identity, [part] if part else []

    def load(self, identity: Identity) -> VideoEncoder:
        def load() -> VideoEncoder:
            if is_hook(self.settings.model):
                from mm_assets.encoders.factory import load_factory

                factory, imports = self.import_factory(identity)
                return load_factory(factory, self.settings, imports.active)
            found, part = self._find(identity)
            check_unchanged(identity, found)
            if found.kind == "dct":
                return DctEncoder(self.settings.batch_size)
            assert part
            if found.kind == "cosmos":
                from mm_assets.encoders.cosmos import load_cosmos

                return load_cosmos(part, found, self.settings)
            from mm_assets.encoders.autoencoders import load_autoencoder

            return load_autoencoder(part, found, self.settings)

        return once("video", (self, identity.fingerprint), load)

    def import_factory(self, identity: Identity) -> tuple[Callable[[], Any], Imports]:
        """The factory that `identity` stands for, not yet called."""
        code = find_code(self.settings.model, self.folder)
        check_unchanged(identity, _code_identity(self.settings, code, identity))
        imports = once("factory", (self, code), lambda: imports_of(code, self.settings.revision))
        return imports.load(code.reference), imports

    def _find(self, previous: Identity | None) -> tuple[Identity, Part | None]:
        settings, name = self.settings, self.settings.model
        if name == "dct":
            inputs: dict[str, Any] = {"normalized": should_normalize(settings.normalize, name, available=False)}
            return replace(_identity("dct", settings, inputs), grid=Grid()), None
        if is_hook(name):
            return _code_identity(settings, find_code(name, self.folder), previous), None

        repository = open_repository(name, settings.revision, self.folder, previous, "model")
        if cosmos := checkpoints.find_cosmos(repository, settings.subfolder):
            part, grid = cosmos
            identity, part = self._cosmos(part, checkpoints.cosmos_statistics(part, grid))
        else:
            part = checkpoints.find_autoencoder(repository, settings.subfolder)
            architecture, config = describe(part.config)
            grid, table = architecture.grid(config), architecture.statistics(config)
            customary = architecture.scales_by_default(config)
            normalized = should_normalize(settings.normalize, name, available=bool(table), customary=customary)
            inputs = {**part.version(), "normalized": normalized, "statistics": table if normalized else None}
            if normalized and isinstance(table, dict):
                Statistics.of(table["mean"], table["std"], grid.channels)
            identity = _identity("diffusers", settings, inputs | self._scale(), architecture=config["_class_name"])
        return replace(identity, grid=grid, memo={"model": repository.memo}), part

    def _cosmos(self, encoder: Part, statistics: dict[str, str]) -> tuple[Identity, Part]:
        normalized = should_normalize(self.settings.normalize, self.settings.model, available=bool(statistics))
        files = statistics if normalized else {}
        part = replace(encoder, files=(*map(encoder.file, files.values()), *encoder.files))
        inputs = {**part.version(), "normalized": normalized, "statistics": None, **files, **self._scale()}
        identity = _identity("cosmos", self.settings, inputs)
        if "still_statistics" in files:
            # The statistics of stills do not shape a clip, so clips keep the fingerprint that they have without them.
            of_clips, _ = self._cosmos(encoder, {"statistics": files["statistics"]})
            identity = replace(identity, details=identity.details | {"fingerprint_of_clips": of_clips.fingerprint})
        return identity, part

    def _scale(self) -> dict[str, float]:
        """What `scale` adds to the identity."""
        return {} if self.scale == 1 or self.settings.normalize is False else {"scale": self.scale}


@dataclass(frozen=True, eq=False)
class CustomVideoModel:
    """An object in memory that follows the factory protocol. `name` is its identity: change it with the weights."""

    network: Any
    name: str
    settings: VideoEncoderSettings = field(default_factory=VideoEncoderSettings)

    def identify(self, previous: Identity | None = None) -> Identity:
        grid = getattr(self.network, "grid", None)
        identity = _factory_identity(self._named(), {"name": self.name})
        _check_posterior(self.settings, identity)
        return replace(identity, grid=grid if isinstance(grid, Grid) else None)

    def load(self, identity: Identity) -> VideoEncoder:
        from mm_assets.encoders.factory import load_factory

        # Casting a module rounds its weights in place, and the retry in fp32 needs them whole.
        half = self.settings.precision in ("bf16", "fp16")
        make = (lambda: copy.deepcopy(self.network)) if half else (lambda: self.network)
        return once("video", (self, identity.fingerprint), lambda: load_factory(make, self._named()))

    def _named(self) -> VideoEncoderSettings:
        return self.settings.model_copy(update={"model": self.name})


def _identity(kind: str, settings: EncoderSettings, inputs: dict[str, Any], **facts: str) -> Identity:
    inputs = {**inputs, "precision": settings.precision}
    details = {**facts, **inputs, **({"revision": settings.revision} if settings.revision else {})}
    return Identity(kind, settings.model, fingerprint(kind, CODE_VERSIONS[kind], inputs), details=details)


def _factory_identity(settings: VideoEncoderSettings, inputs: dict[str, Any]) -> Identity:
    normalized = should_normalize(settings.normalize, settings.model, available=False)
    return _identity("factory", settings, {**inputs, "revision": settings.revision, "normalized": normalized})


def _code_identity(settings: VideoEncoderSettings, code: Code, previous: Identity | None) -> Identity:
    inputs = {"digest": code.file_digests[0], "function": code.reference.partition(":")[2]}
    alone, memo = _factory_identity(settings, inputs), {"code": code.sha256}
    # The first release knew a factory by its own file alone. Its latents stand until one of the other files is edited.
    inherited = previous and previous.fingerprint == alone.fingerprint and previous.memo in ({}, memo)
    if inherited or not any(list(code.contents.values())[1:]):
        return replace(alone, memo=memo)
    return replace(_factory_identity(settings, inputs | {"with_imports": code.sha256}), memo=memo)


def _check_posterior(settings: VideoEncoderSettings, identity: Identity) -> None:
    if settings.log_variance and not has_posterior(identity):
        kind = f" ({identity.details['architecture']})" if "architecture" in identity.details else ""
        raise RecipeError(
            f"{identity.model}{kind} gives one latent for each sample, and no variance to store. "
            "Set video_encoder.log_variance to false."
        )


def check_unchanged(planned: Identity, found: Identity) -> None:
    if found.fingerprint != planned.fingerprint:
        raise BuildError(f"The model {found.model} has changed since this build was planned. Build again.")


_loaded: dict[str, tuple[object, object]] = {}
_loading = {slot: threading.Lock() for slot in ("text", "video", "image", "factory")}


def once(slot: str, key: object, load: Callable[[], E]) -> E:
    """A process keeps only its latest encoder of each slot, so a long-lived one does not fill up."""
    with _loading[slot]:
        if slot not in _loaded or _loaded[slot][0] != key:
            _loaded.pop(slot, None)
            _loaded[slot] = key, load()
        return cast(E, _loaded[slot][1])
