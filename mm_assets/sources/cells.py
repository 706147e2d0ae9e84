"""One cell as a caption, a key, a media file, a time, or a value for JSON."""

from __future__ import annotations

import ast
import base64
import binascii
import json
import math
import re
import warnings
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from typing import Any

from mm_assets.errors import BadSample
from mm_assets.sources.json_scanner import TypedNumber, decode
from mm_assets.sources.text import well_formed
from mm_assets.urls import without_secrets

_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?(\d+(?:[.,]\d*)?(?:[eE][-+]?\d+)?|\.\d+)")
_DATA_URL = re.compile(r"data:[\w/+.-]*;base64,")
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_STRINGS = re.compile(rf"\[\s*(?:(?:{_STRING.pattern})[\s,]*+)*+\]")
_LONGEST_LITERAL = 1024**2


def plain(value: Any) -> Any:
    """`value` as JSON can hold it. NaN and infinity are null."""
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, (float, Decimal)):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, dict):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value.hex()
    if isinstance(value, timedelta):
        return value.total_seconds()
    return plain(value.tolist()) if hasattr(value, "tolist") else str(value)


def as_text(value: Any) -> str | None:
    if isinstance(value, str):
        return value
    if isinstance(value, TypedNumber):
        return value.text
    value = str(value) if isinstance(value, Decimal) else plain(value)
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_key(value: Any) -> str | None:
    """None for an empty cell. A column of integers turns to floats when one is null, so `7.0` is `7`."""
    if type(value) is int:
        return str(value)
    text = as_text(value)
    if text and isinstance(value, float):
        return text.removesuffix(".0")
    return text if text and not text.isspace() else None


def unpacked(value: Any) -> Any:
    """The list or object that a cell spells out as JSON, Python or numpy writes it. Any other cell stays as it is."""
    if not isinstance(value, str) or (text := value.strip())[:1] + text[-1:] not in ("[]", "{}"):
        return value
    with suppress(ValueError, RecursionError):
        found, end = decode(text)
        return found if end == len(text) else value
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # numpy puts no commas between strings, and Python would join those into one.
        if _STRINGS.fullmatch(text):
            return [well_formed(ast.literal_eval(string)) for string in _STRING.findall(text)]
        return ast.literal_eval(text) if len(text) < _LONGEST_LITERAL else value
    return value


def _texts_in(value: Any) -> Any:
    """A cell that spells out a list of texts, as that list. `[1]` and `[laughs]` are text."""
    found = unpacked(value) if isinstance(value, str) and value.lstrip()[:1] == "[" else value
    return found if isinstance(found, list) and all(isinstance(item, str | dict) for item in found) else value


def as_captions(value: Any, column: str = "") -> list[str]:
    value = _texts_in(value)
    if isinstance(value, list | tuple):
        return [text for item in value for text in ([item] if isinstance(item, str) else as_captions(item, column))]
    if isinstance(value, dict):
        fields = [str(name)[:40] for name in value][:10] or ["text"]
        raise BadSample(
            "no_caption",
            f"The cell of {column!r} holds an object with the fields {', '.join(fields)}. "
            f"Name the one that has the text in source.caption, as in `{column}.{fields[0]}`.",
        )
    text = as_text(value)
    return [] if text is None else [text]


def as_media(value: Any, column: str) -> str | bytes:
    if isinstance(value, str) and value.strip() and not value.startswith(("data:", "[")):
        return value
    value = _texts_in(value)
    if isinstance(value, list | tuple):
        if len(value) > 1:
            raise BadSample("unreadable", f"The cell of {column!r} lists {len(value)} files. Give each its own row.")
        value = value[0] if value else None
    if isinstance(value, dict):
        value = next((value[name] for name in ("bytes", "path", "url", "src") if value.get(name)), None)
    if isinstance(value, bytes | bytearray | memoryview):
        if not value:
            raise BadSample("unreadable", f"The cell of {column!r} holds an empty file.")
        return bytes(value)
    text = as_key(value)
    if text is None:
        raise BadSample("missing", f"The cell of {column!r} is empty.")
    if match := _DATA_URL.match(text):
        try:
            return base64.b64decode(text[match.end() :])
        except (binascii.Error, ValueError):
            raise BadSample("unreadable", f"The cell of {column!r} holds a damaged data URL.") from None
    return text


def as_span(start: Any, end: Any) -> tuple[float, float | None] | None:
    first, last = _seconds(start, "start"), _seconds(end, "end")
    if first is None and last is None:
        return None
    first = first or 0.0
    if last is not None and last <= first:
        raise BadSample("too_short", f"The clip ends at {last:g} s, which is not after its start at {first:g} s.")
    return first, last


def _seconds(value: Any, what: str) -> float | None:
    text = (as_text(value) or "").strip()
    if not text:
        return None
    if match := _TIME.fullmatch(text):
        hours, minutes, seconds = (float((part or "0").replace(",", ".")) for part in match.groups())
        if math.isfinite(total := 3600 * hours + 60 * minutes + seconds):
            return total
    shown = without_secrets(text)[:40]
    raise BadSample("unreadable", f"The clip's {what}, {shown!r}, is neither seconds from 0 nor HH:MM:SS.mmm.")
