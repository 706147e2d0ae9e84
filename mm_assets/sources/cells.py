"""One cell as a caption, a key, a media file, a time, or a value for JSON."""

from __future__ import annotations

import base64
import binascii
import json
import math
import re
from datetime import timedelta
from decimal import Decimal
from typing import Any

from mm_assets.errors import BadSample
from mm_assets.sources.json_scanner import TypedNumber
from mm_assets.urls import without_secrets

_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?(\d+(?:[.,]\d*)?(?:[eE][-+]?\d+)?|\.\d+)")
_DATA_URL = re.compile(r"data:[\w/+.-]*;base64,")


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


def as_captions(value: Any) -> list[str]:
    if isinstance(value, list | tuple):
        return [text for item in value for text in as_captions(item)]
    text = as_text(value)
    return [] if text is None else [text]


def as_media(value: Any, column: str) -> str | bytes:
    if isinstance(value, str) and value.strip() and not value.startswith("data:"):
        return value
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
