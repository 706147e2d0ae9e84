"""Downloads that were let go, fetched again for a stage that needs them after all."""

from __future__ import annotations

import hashlib
from collections.abc import Generator, Sequence

from mm_assets.engine.rows import MediaRef
from mm_assets.errors import BadSample
from mm_assets.sources.locator import Locator

_FURTHEST = 16


class Originals:
    """A stage that asks for one original after another mostly wants all, so the downloads then run ahead of it."""

    def __init__(self, locator: Locator, cells: Sequence[str]) -> None:
        self._locator, self._cells = locator, list(dict.fromkeys(cells))
        self._positions = {cell: position for position, cell in enumerate(self._cells)}
        self._ahead: Generator[bytes | BadSample, None, None] | None = None
        self._next = 0

    def fetch(self, ref: MediaRef) -> bytes | BadSample:
        content = self._content(self._positions[ref.typed])
        if isinstance(content, BadSample):
            return BadSample(content.reason, f"{content.detail} Its original was let go.", lasting=False)
        if hashlib.sha256(content).hexdigest() != ref.digest:
            detail = f"{ref.name} has changed since it was let go. `mm-assets build --retry` takes it as it is now."
            return BadSample("download", detail, lasting=False)
        return content

    def _content(self, position: int) -> bytes | BadSample:
        if self._ahead is None and self._next and position == self._next:
            self._ahead = self._locator.fetch(self._cells[position:])
        if self._ahead and self._next <= position < self._next + _FURTHEST:
            for _ in range(self._next, position + 1):
                content = next(self._ahead)
        else:
            self.close()
            (content,) = self._locator.fetch([self._cells[position]])
        self._next = position + 1
        return content

    def close(self) -> None:
        if self._ahead:
            self._ahead.close()
        self._ahead = None
