"""What a column's code is given, and how it drops a row."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Item:
    """One row, without its key or path, so that a value depends on content alone."""

    frames: NDArray[np.uint8]
    """`[T, H, W, 3]`, upright and in sRGB. `T` is 1 for a picture, and 0 where nothing is decoded."""
    columns: dict[str, Any] = field(default_factory=dict)
    """The row's values of the column's `needs`."""


@dataclass(frozen=True)
class Reject:
    """In the place of a value: the row is left out as `filtered`, and `reason` is published with it."""

    reason: str = ""


@dataclass(frozen=True)
class Failure:
    """In the place of a value that cannot be had now, as in an outage: the step fails, and keeps its other values."""

    reason: str
