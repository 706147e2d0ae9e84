"""What a recipe may write for a column beside its name: a path into its cells, or a template of several columns."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from mm_assets.sources.cells import as_key, unpacked

_FIELD = re.compile(r"\{([^{}]+)\}")


@lru_cache(maxsize=4096)
def folded(name: str) -> str:
    """The form in which ` Image URL ` and `image_url` are the same column."""
    plain = unicodedata.normalize("NFKC", name).replace("\ufeff", "").replace("\u200b", "")
    return re.sub(r"[\s_-]+", "_", plain.strip().casefold())


def fields_of(name: str) -> list[str]:
    """The names in a template such as `{folder}/{file}`; else the name itself."""
    return _FIELD.findall(name) or [name]


def parents_of(name: str) -> list[str]:
    """The columns that a dotted name may lead into, longest first: `a.b` and `a` for `a.b.c`."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(len(parts) - 1, 0, -1)]


def inside(cell: Any, path: str) -> Any:
    """What a dotted path leads to. A number picks from a list, and a name is looked up in each of its items."""
    if not path:
        return cell
    cell, (step, _, rest) = unpacked(cell), path.partition(".")
    if isinstance(cell, dict):
        return inside(cell.get(step, next((v for k, v in cell.items() if folded(str(k)) == folded(step)), None)), rest)
    if not isinstance(cell, list | tuple):
        return None
    if step.isdecimal():
        return inside(cell[int(step)], rest) if int(step) < len(cell) else None
    return [found for item in cell if (found := inside(item, path)) is not None] or None


def filled(template: str, column: Callable[[str], Sequence[Any]]) -> list[str | None]:
    """For each row, the template with its cells; null where one of them is empty."""
    pieces, texts = _FIELD.split(template), list[str | None]()
    for cells in zip(*map(column, pieces[1::2]), strict=True):
        pieces[1::2] = values = [as_key(cell) or "" for cell in cells]
        texts.append("".join(pieces) if all(values) else None)
    return texts
