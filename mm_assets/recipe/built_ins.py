"""The built-in columns: where each one's code is, and the options that it takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import model_validator

from mm_assets.recipe.values import Count, Device, Natural, Positive, Section, Text, matching

HASH = "perceptual_hash"
_FOR_ENDPOINTS = ("endpoint", "key_variable", "concurrency", "retries", "timeout")


class Options(Section):
    def arguments(self) -> dict[str, Any]:
        """Of the column's class or function. With `device` among them, `model` is a folder or on the hub."""
        return self.model_dump()

    def shaping(self) -> dict[str, Any]:
        """Those that shape a value, apart from the files of a model."""
        return {}


class EmbeddingOptions(Options):
    model: Text = "facebook/dinov2-small"
    device: Device = "auto"


class CaptionOptions(Options):
    model: Text = "HuggingFaceTB/SmolVLM-256M-Instruct"
    prompt: Text | None = None
    max_tokens: Count = 128
    device: Device = "auto"
    endpoint: (
        Annotated[
            str, matching(r"https?://[^\s/@]+(/\S*)?", "a URL with no password, such as http://localhost:8000/v1")
        ]
        | None
    ) = None
    key_variable: Annotated[str, matching(r"[A-Z_][A-Z0-9_]*", "the name of an environment variable")] = (
        "OPENAI_API_KEY"
    )
    concurrency: Count = 8
    retries: Natural = 4
    timeout: Positive = 120

    @model_validator(mode="after")
    def _local_or_served(self) -> Self:
        if self.endpoint and "model" not in self.model_fields_set:
            raise ValueError("with `endpoint`, set `model` to the name that the server knows its model by")
        if unused := self.model_fields_set.difference(self.arguments(), ["endpoint"]):
            raise ValueError(f"`{min(unused)}` has no use {'with' if self.endpoint else 'without'} `endpoint`")
        return self

    def arguments(self) -> dict[str, Any]:
        return self.model_dump(exclude={"device"} if self.endpoint else set(_FOR_ENDPOINTS))

    def shaping(self) -> dict[str, Any]:
        return self.listed("prompt", "max_tokens") | ({"served": self.model} if self.endpoint else {})


@dataclass(frozen=True)
class BuiltIn:
    code: str
    """`module:name` in `mm_assets.columns`."""
    options: type[Options] = Options
    version: int = 1
    """Raise it when the code comes to give other values. The code's text is not hashed, so an upgrade computes none."""
    frames: int = 8
    short_side: int = 256
    needs_module: str | None = None
    """Of the extra `footage`."""


BUILT_INS = {
    "caption": BuiltIn("captions:LocalCaption", CaptionOptions, frames=4, short_side=384),
    "motion": BuiltIn("scores:motion", needs_module="cv2"),
    "sharpness": BuiltIn("scores:sharpness"),
    "brightness": BuiltIn("scores:brightness"),
    "borders": BuiltIn("scores:borders"),
    "embedding": BuiltIn("embedding:Embedding", EmbeddingOptions),
    HASH: BuiltIn("hashing:perceptual_hash"),
}
SERVED_CAPTION = "endpoint:EndpointCaption"
