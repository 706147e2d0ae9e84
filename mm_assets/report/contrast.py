"""An old and a new value as two short texts that show where they differ."""

from __future__ import annotations

import json
import re

from mm_assets.report.excerpts import excerpt
from mm_assets.urls import without_secrets

_DIGEST = re.compile(r"\b([0-9a-f]{12})(?:[0-9a-f]{20}|[0-9a-f]{52})\b")
_CONTEXT = 30


def contrasted(old: object, new: object, length: int = 240) -> tuple[str, str]:
    """Long texts begin shortly before their first difference, and digests are cut short."""
    texts = [without_secrets(_as_text(value)) for value in (old, new)]
    short = [_DIGEST.sub(r"\1…", text) for text in texts]
    texts = short if short[0] != short[1] else texts
    differing = (at for at, pair in enumerate(zip(*texts, strict=False)) if pair[0] != pair[1])
    start = next(differing, min(map(len, texts))) - _CONTEXT
    if start > 0 and max(map(len, texts)) > length:
        texts = [f"…{text[start:]}" for text in texts]
    return excerpt(texts[0], length), excerpt(texts[1], length)


def _as_text(value: object) -> str:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        value = value[0]
    if value is None:
        return "(none)"
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
