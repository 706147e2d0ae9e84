"""Bytes to text, and text to lines."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator
from typing import BinaryIO

from mm_assets.errors import RecipeError
from mm_assets.sources.notes import Notes

BLOCK_BYTES = 1024**2
MAX_GUESSED_BYTES = 256 * 1024**2
MAX_RECORD_CHARACTERS = 256 * 1024**2

_NOT_ASCII = re.compile(r"[^\x00-\x7f][^\r\n]{0,30}")


class NotText(RecipeError):
    """The bytes are not text in their encoding."""


def text_blocks(stream: BinaryIO, label: str, encoding: str | None, notes: Notes) -> Iterator[str]:
    """The text, a block at a time. A guess needs the whole file, so one that is too large to hold has to be UTF-8."""
    if not encoding and len(data := stream.read(MAX_GUESSED_BYTES + 1)) > MAX_GUESSED_BYTES:
        encoding, data = "utf-8", b""
        stream.seek(0)
    try:
        if encoding:
            notes.encodings.add(encoding)
            blocks = codecs.iterdecode(iter(lambda: stream.read(BLOCK_BYTES), b""), encoding)
        else:
            text = _guessed(data, label, notes)
            blocks = (text[start : start + BLOCK_BYTES] for start in range(0, len(text), BLOCK_BYTES))
        first = next(blocks, "")
        if "\0" in first[:2]:
            raise UnicodeError
        yield first.lstrip("\ufeff")
        yield from blocks
    except UnicodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end] if isinstance(error, UnicodeDecodeError) else b""
        raise NotText(
            f"{label} is not text in {encoding or 'an encoding that can be told from the file'}"
            f"{f', at {near!r}' if near else ''}. Save it as UTF-8, "
            "or set source.encoding to the one that it has, such as cp1252, shift_jis or utf-16-le."
        ) from None


def _guessed(data: bytes, label: str, notes: Notes) -> str:
    import ftfy

    text, encoding = ftfy.guess_bytes(data)
    notes.encodings.add(encoding)
    if not encoding.startswith("utf") and (found := _NOT_ASCII.search(text)):
        example = text[max(found.start() - 20, 0) : found.start()].rpartition("\n")[2] + found[0]
        notes.warn(
            "encoding",
            f"{label} is not Unicode, and was read as {encoding.removeprefix('sloppy-')}: {example!r}. "
            "Set source.encoding: to that if the text is right, or else to the files' own, such as shift_jis or gbk. "
            "If the file should be UTF-8, `utf-8` there shows the bytes that are not.",
        )
    return well_formed(text) if encoding == "utf-8-variants" else text


def whole_text(data: bytes, label: str, encoding: str | None, notes: Notes) -> str:
    return "".join(text_blocks(io.BytesIO(data), label, encoding, notes))


def line_blocks(blocks: Iterator[str], label: str) -> Iterator[list[str]]:
    """Whole lines with their ends, split at CR, LF and CRLF and at nothing else."""
    rest = ""
    for block in blocks:
        rest += block
        if len(rest) > MAX_RECORD_CHARACTERS:
            raise RecipeError(f"{label} has a line of more than {MAX_RECORD_CHARACTERS:,} characters. Is it a table?")
        if "\n" in block or "\r" in block:
            lines = io.StringIO(rest, newline="").readlines()
            rest = "" if lines[-1].endswith("\n") else lines.pop()
            yield lines
    if rest:
        yield io.StringIO(rest, newline="").readlines()


def well_formed(text: str) -> str:
    """`text` with U+FFFD for each lone surrogate, which UTF-8 cannot hold."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
