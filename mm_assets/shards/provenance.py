"""`provenance.json`: when and how a version was built. Two equal builds differ in it, so the manifest leaves it out."""

from __future__ import annotations

import functools
import platform
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import metadata

from pydantic import TypeAdapter, ValidationError

from mm_assets.storage import Storage

PROVENANCE = "provenance.json"

_LIBRARIES = (
    "mm-assets av dagster decord diffusers ftfy numpy pillow pyarrow sentencepiece tokenizers torch transformers"
)


@dataclass(frozen=True)
class Provenance:
    built_at: str
    run_id: str | None
    """Of the Dagster run that published it."""
    libraries: dict[str, str]
    source: dict[str, str]
    """Digests."""
    hooks: dict[str, str]
    """The digest of the user's code, by the recipe key that names it."""
    inputs: str
    """Fingerprint of the source and the recipe, by which a rollback knows that they have changed."""
    warnings: list[str] = field(default_factory=list)
    """Those that hold for as long as the version is current."""
    erased_at: list[str] = field(default_factory=list)
    """When `forget` took rows out of it."""


_JSON = TypeAdapter(Provenance)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@functools.cache
def library_versions() -> dict[str, str]:
    """Those that shape a sample and are installed. None of them is imported, and a process looks them up once."""
    found = {"python": platform.python_version()}
    for name in _LIBRARIES.split():
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def read_provenance(storage: Storage, folder: str = "") -> Provenance | None:
    """None for a version of an earlier release, or one that has lost the file."""
    with suppress(FileNotFoundError, ValidationError):
        return _JSON.validate_json(storage.read(f"{folder}/{PROVENANCE}".lstrip("/")))
    return None


def write_provenance(storage: Storage, folder: str, provenance: Provenance) -> None:
    storage.write(f"{folder}/{PROVENANCE}", _JSON.dump_json(provenance, indent=1) + b"\n")
