"""Bytes to text, in whichever encoding a spreadsheet or an editor saved them."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator
from typing import BinaryIO

from mm_assets.errors import RecipeError

BLOCK_BYTES = 1024**2
MAX_RECORD_CHARACTERS = 256 * 1024**2

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# Western words have an accent here and there. Whole words of high bytes are Cyrillic, Greek or East Asian.
_OTHER_SCRIPT = re.compile(rb"[\xc0-\xff][\x80-\xff]{2}[\xc0-\xff]")
_STRAY_BYTES = "mm_assets.stray_bytes"


def _stray_bytes(error: UnicodeError) -> tuple[str, int]:
    """A Windows-1252 row pasted into a UTF-8 file."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_STRAY_BYTES, _stray_bytes)


def text_blocks(stream: BinaryIO, label: str, encoding: str | None = None) -> Iterator[str]:
    """The text, a block at a time. The encoding is settled at the first block that is not ASCII, however late."""
    decoder = None
    first = True
    try:
        while block := stream.read(BLOCK_BYTES):
            if first and (declared := encoding or _marked(block)):
                decoder = _decoder(declared)
            if decoder is None and not block.isascii():
                block += stream.read(BLOCK_BYTES // 16)
                decoder = _detect(block)
            text = decoder.decode(block) if decoder else block.decode("ascii")
            yield text.lstrip("\ufeff") if first else text
            first = False
        if decoder:
            yield decoder.decode(b"", final=True)
    except UnicodeError:
        tried = encoding or "UTF-8, UTF-16 or Windows-1252"
        raise RecipeError(
            f"{label} is not text in {tried}. Save it as UTF-8, or set source.encoding (such as cp1251 or shift_jis)."
        ) from None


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


def whole_text(data: bytes, encoding: str | None = None) -> str | None:
    """A small file's text, or None if its encoding is unknown."""
    try:
        return "".join(text_blocks(io.BytesIO(data), "", encoding))
    except RecipeError:
        return None


def well_formed(text: str) -> str:
    """`text` with U+FFFD for each lone surrogate, which UTF-8 cannot hold."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _marked(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[0:400:2].count(0), head[1:400:2].count(0)
    if max(even, odd) > min(len(head), 400) // 5:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        "".encode(encoding)
    except LookupError:
        raise RecipeError(f"source.encoding {encoding!r} is no encoding; use a name such as utf-8 or cp1252.") from None
    return codecs.getincrementaldecoder(encoding)()


def _detect(block: bytes) -> codecs.IncrementalDecoder:
    trial = codecs.getincrementaldecoder("utf-8")("replace").decode(block)
    invalid = trial.count("\ufffd") - block.count("\ufffd".encode())
    valid = len(trial) - len(trial.encode("ascii", "ignore")) - invalid
    if valid >= invalid:
        return codecs.getincrementaldecoder("utf-8")(_STRAY_BYTES)
    if _OTHER_SCRIPT.search(block):
        raise UnicodeError
    return codecs.getincrementaldecoder("cp1252")()
