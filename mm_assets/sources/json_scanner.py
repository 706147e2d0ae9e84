"""JSON values, one at a time from a stream.

Built on the standard decoder because streaming parsers refuse the `NaN` that Python writes, stop at a lone
surrogate, and forget how a number was typed.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from mm_assets.errors import RecipeError
from mm_assets.sources.text import MAX_RECORD_CHARACTERS, well_formed

_SPACE = re.compile(r"[\s\ufeff]*")
_BEFORE_RECORD = re.compile(r",\s*(?=\{)")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
# A value or an error this near to the buffer's end may be a token that is cut in two.
_MARGIN = 32


class TypedNumber(float):
    """A number such as `1e5` or `1.50`, which as a caption or a key is its text."""

    text: str


class TooLong(RecipeError):
    """One value is longer than was allowed."""


def _number(text: str) -> float:
    value = float(text)
    if repr(value) == text:
        return value
    typed = TypedNumber(value)
    typed.text = text
    return typed


_DECODER = json.JSONDecoder(parse_float=_number, strict=False)


def decode(text: str, start: int = 0) -> tuple[Any, int]:
    """The value at `start`, and where it ends."""
    value, end = _DECODER.raw_decode(text, start)
    return _repaired(value) if _SURROGATE.search(text, start, end) else value, end


def _repaired(value: Any) -> Any:
    if isinstance(value, dict):
        return {well_formed(name): _repaired(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_repaired(item) for item in value]
    return well_formed(value) if isinstance(value, str) else value


class Scanner:
    def __init__(self, blocks: Iterator[str], label: str) -> None:
        self._blocks = blocks
        self._label = label
        self._text = ""
        self._at = 0
        self._line = 1

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._fill():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def expect(self, character: str) -> None:
        if not self.take(character):
            raise self.error(f"expecting {character!r}" if self.peek() else "the file ends too early")

    def value(self, most: int = MAX_RECORD_CHARACTERS) -> tuple[Any, int]:
        """The next value and its length. After `TooLong`, nothing has been consumed."""
        self.peek()
        while True:
            try:
                value, end = decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.pos > len(self._text) - _MARGIN or error.msg.startswith("Unterminated")
                if cut and len(self._text) - self._at > most:
                    raise TooLong(f"{self._label} has a value of over {most:,} characters; use JSON Lines.") from None
                offset = error.pos - self._at
                if cut and self._fill():
                    continue
                self._at += offset
                raise self.error(error.msg.removesuffix(" at").removesuffix(" starting").lower()) from None
            except (ValueError, RecursionError):
                raise self.error("a value nests too deeply, or a number has thousands of digits") from None
            size = end - self._at
            if end > len(self._text) - _MARGIN and self._fill():
                continue
            self._at += size
            return value, size

    def items(self) -> Iterator[tuple[Any, int]]:
        """The values of a list whose `[` has been taken."""
        while not self.take("]"):
            yield self.value()
            # Between records there is nearly always a comma and nothing to refill, which is worth a short cut.
            while comma := _BEFORE_RECORD.match(self._text, self._at):
                try:
                    record, end = decode(self._text, comma.end())
                except (ValueError, RecursionError):
                    break
                self._at = end
                yield record, end - comma.end()
            if not self.take(","):
                self.expect("]")
                return

    def error(self, problem: str) -> RecipeError:
        line = self._line + self._text.count("\n", 0, self._at)
        return RecipeError(f"{self._label}, line {line}, is not valid JSON: {problem}. Mend it, or write it again.")

    def _fill(self) -> bool:
        """At least double what is held, so that a long value is not parsed again for each block."""
        held = len(self._text) - self._at
        parts, size = [], 0
        for block in self._blocks:
            parts.append(block)
            size += len(block)
            if size > held:
                break
        if size:
            self._line += self._text.count("\n", 0, self._at)
            self._text, self._at = "".join([self._text[self._at :], *parts]), 0
        return size > 0
