"""`manifest.json`: what a version holds. It is written last, so a version without one is not whole."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from mm_assets.errors import DatasetError
from mm_assets.recipe.model import Layout, Task
from mm_assets.shards.layouts import ENCODED, LOG_VARIANCE, PROMPT_TENSORS
from mm_assets.storage import Storage

FORMAT_VERSION = 1
MANIFEST = "manifest.json"

# A dataset may come from anyone, so the names in its manifest cannot lead out of its folder.
FileName = Annotated[str, Field(pattern=r"^(\.nv-meta/\.?)?[A-Za-z0-9_][A-Za-z0-9_.-]*$")]


class ShardEntry(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: FileName
    split: str
    samples: int
    size: int
    sha256: str


@dataclass(frozen=True)
class Prompt:
    """How the stored text of a sample becomes what a diffusers pipeline's `encode_prompt` gives."""

    pipeline: str
    """Its class."""
    padded_to: int | None
    """The states are padded with zeros to this many tokens. None means to the longest of a batch."""
    tensors: list[str]
    """Those of `PROMPT_TENSORS` that each sample has. A mask is cut to the length of the padded states."""


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    version: int
    fingerprint: str
    name: str
    task: Task
    layout: Layout
    recipe: dict[str, Any]
    models: dict[str, dict[str, Any]]
    tensors: dict[str, str]
    """The dtype of each tensor that every sample has. `text` stands for the embeddings of all its captions."""
    rows: int
    packed: int
    rejected: int
    samples: int
    rejected_by_reason: dict[str, int]
    truncated: int
    """Captions that were cut to `max_tokens`."""
    longest_sequence: int
    """Latent tokens at patches of 2×2×1; 0 for the other tasks."""
    shards: list[ShardEntry]
    files: dict[FileName, str]
    """SHA-256 of every other file but the report and the provenance."""
    extra: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _list_tensors(cls, data: Any) -> Any:
        """A manifest without `tensors` is of a dataset that has a latent and a text embedding, or no tensor."""
        if not isinstance(data, dict) or "tensors" in data:
            return data
        return data | {"tensors": {"text": "float16", "latent": "bfloat16"} if data.get("longest_sequence") else {}}

    @property
    def has_latents(self) -> bool:
        """Where there is no encoder, a column may be named `latent`; but no column is bf16."""
        return self.tensors.get("latent") == "bfloat16"

    @property
    def more_tensors(self) -> dict[str, str]:
        """The tensors in the member `MORE_TENSORS`."""
        return {name: dtype for name, dtype in self.tensors.items() if not (self.has_latents and name in ENCODED)}

    @property
    def prompt(self) -> Prompt | None:
        """None unless the recipe names a `model`."""
        details = self.models.get("text", {}).get("details", {})
        if not (self.has_latents and "pipeline" in details):
            return None
        return Prompt(details["pipeline"], details.get("padded_to"), [n for n in PROMPT_TENSORS if n in self.tensors])

    @property
    def has_log_variance(self) -> bool:
        settings = self.recipe.get("video_encoder")
        return LOG_VARIANCE in self.tensors and isinstance(settings, dict) and bool(settings.get("log_variance"))

    @property
    def has_hints(self) -> bool:
        source = self.recipe.get("source")
        return isinstance(source, dict) and bool(source.get("hint"))

    @property
    def has_shots(self) -> bool:
        """Whether the recipe has `media.scenes`."""
        return self.rejected_clips is not None

    @property
    def rejected_clips(self) -> dict[str, int] | None:
        """The clips that were left out, by reason. None unless the recipe has `media.scenes`."""
        return self.extra.get("rejected_clips")

    @property
    def labellers(self) -> dict[str, str]:
        """For each column of model-labelled captions, the model."""
        models = (
            (role, model) for role, model in self.models.items() if model.get("details", {}).get("use") == "caption"
        )
        return {role.removeprefix("column "): model_name(model) for role, model in models}

    @property
    def splits(self) -> dict[str, int]:
        """The number of samples in each split that has any."""
        counts: dict[str, int] = {}
        for shard in self.shards:
            counts[shard.split] = counts.get(shard.split, 0) + shard.samples
        return counts


def model_name(model: Mapping[str, Any]) -> str:
    """A name on the hub or on a server as it is; of a folder, only its own name."""
    name, details = str(model.get("model", "")), model.get("details", {})
    is_served = "use" in details and "digest" not in details and not name.startswith("/")
    return name if "commit" in details or is_served else name.rstrip("/").rpartition("/")[2]


def write_manifest(storage: Storage, folder: str, manifest: Manifest) -> None:
    storage.write(f"{folder}/{MANIFEST}", manifest.model_dump_json(indent=1).encode() + b"\n")


def read_manifest(storage: Storage, folder: str = "") -> Manifest:
    path = f"{folder}/{MANIFEST}" if folder else MANIFEST
    place = storage.url(path)
    try:
        data = json.loads(storage.read(path))
    except (FileNotFoundError, NotADirectoryError):
        raise DatasetError(
            f"{place} is missing, so this version is unfinished, removed or damaged. "
            "Open the dataset's `current`, or run `mm-assets build` again."
        ) from None
    except (OSError, ValueError, RecursionError) as error:
        raise DatasetError(f"{place} cannot be read: {error}") from None
    found = data.get("format_version") if isinstance(data, dict) else None
    if not isinstance(found, int):
        raise DatasetError(f"{place} has no format_version, so it is damaged or was not written by mm-assets.")
    if found > FORMAT_VERSION:
        raise DatasetError(
            f"{place} has format_version {found}, and this mm-assets reads up to {FORMAT_VERSION}. Upgrade mm-assets."
        )
    try:
        return Manifest.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        raise DatasetError(f"{place} is damaged: {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None
