"""Which model made a tensor, known without loading the model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from mm_assets.grid import Grid


@dataclass(frozen=True)
class Identity:
    """`fingerprint` covers all that shapes the result, and not the device, the batch size or a folder's place.

    `grid` is a video model's, or None where only loading it tells. `width` is a text model's.
    `details` is published in the manifest. `memo` is private: it spares the next look the network and the hashing.
    """

    kind: str
    model: str
    fingerprint: str
    grid: Grid | None = None
    width: int | None = None
    details: dict[str, Any] = field(default_factory=dict)
    memo: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        data = asdict(self)
        # Plans and manifests from before `patch` existed must keep their bytes.
        if self.grid and self.grid.patch == Grid.patch:
            del data["grid"]["patch"]
        return data

    def public(self) -> dict[str, Any]:
        """What a manifest says about the model."""
        return {name: value for name, value in self.to_json().items() if name != "memo"}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Identity:
        return cls(**{**data, "grid": Grid(**data["grid"]) if data.get("grid") else None})
