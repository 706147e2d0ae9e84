"""LLaVA and SteerLM records, checked and brought to one form.

That form is JSON data with the same keys in every row and no nulls:

    {"system": str, "turns": [{"role": "user" | "assistant", "text": str, "label": str}], "media": ["image" | "video"]}

Turns alternate from the user on, and `media` has one entry for each `<image>` or `<video>` in them, in order.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from mm_assets.errors import BadSample
from mm_assets.urls import is_url

TURN_COLUMNS = ("conversations", "messages")
MEDIA_KINDS = ("image", "video")
PLACEHOLDER = re.compile(r"<(image|video)>")

_IMG_TAG = re.compile(r"""<img\s+src=(?:"([^"]+)"|'([^']+)')\s*/?>""")
_EITHER = re.compile(f"{PLACEHOLDER.pattern}|{_IMG_TAG.pattern}")
_SURROGATE = re.compile("[\ud800-\udfff]")
_ROLES = {
    **dict.fromkeys(("human", "user", "prompter"), "user"),
    **dict.fromkeys(("gpt", "assistant", "bot", "model", "chatgpt"), "assistant"),
}


def parse_conversation(record: Mapping[str, Any], img_tags: bool) -> tuple[dict[str, Any], list[str | bytes]]:
    """A record's conversation, and its media in the order of the placeholders.

    With `img_tags`, an `<img src="...">` in a user's turn is a picture, as in SteerLM's files. Without, it is text,
    as in LLaVA's, where some conversations are about HTML.
    """
    if not isinstance(record, Mapping):
        raise _bad("The row is not an object with a `conversations` list.")
    system, turns = _turns(record)
    unused = {kind: _media_cells(record.get(kind), kind) for kind in MEDIA_KINDS}
    marked = [turn for turn in turns if "<" in turn["text"]]
    for kind, cells in unused.items():
        found = sum(turn["text"].count(f"<{kind}>") for turn in marked)
        if found != len(cells):
            raise _bad(f"The turns have {found} <{kind}> placeholder(s), but the row has {len(cells)} {kind}(s).")

    kinds: list[str] = []
    media: list[str | bytes] = []

    def take(match: re.Match[str]) -> str:
        kind = match[1] or "image"
        kinds.append(kind)
        media.append(unused[kind].pop(0) if match[1] else _base_name(match[2] or match[3]))
        return f"<{kind}>"

    for turn in marked:
        turn["text"] = (_EITHER if img_tags and turn["role"] == "user" else PLACEHOLDER).sub(take, turn["text"])
    return {"system": system, "turns": turns, "media": kinds}, media


def _turns(record: Mapping[str, Any]) -> tuple[str, list[dict[str, str]]]:
    """The system prompt and the alternating turns."""
    entries = next((record[name] for name in TURN_COLUMNS if not _is_null(record.get(name))), None)
    entries = _as_list(entries)
    if not entries:
        raise _bad("The row has no `conversations` list, or it is empty.")
    system = "" if _is_null(record.get("system")) else _text(record["system"], "The system prompt")
    speakers: dict[str, str] = {}
    turns: list[dict[str, str]] = []
    for number, entry in enumerate(entries, 1):
        if type(entry) is not dict and not isinstance(entry, Mapping):
            raise _bad(f"Turn {number} is not an object with `from` and `value`.")
        speaker, text = entry.get("from"), entry.get("value")
        # This runs for millions of turns, and nearly all are plain text under LLaVA's names.
        if not (type(speaker) is str and speaker in _ROLES):
            speaker = _text(_first(entry, "from", "role"), f"The speaker of turn {number}").strip().lower()
        if not (type(text) is str and text.isascii()):
            text = _text(_first(entry, "value", "content"), f"The text of turn {number}")
        if speaker == "system":
            if number > 1:
                raise _bad(f"Turn {number} is a system prompt, which may only come first.")
            system = text
            continue
        due = "assistant" if len(turns) % 2 else "user"
        # Files name their roles as they like, so the first two unknown speakers are known by their place.
        if speaker not in _ROLES and len(turns) < 2:
            speakers.setdefault(speaker, due)
        role = _ROLES.get(speaker) or speakers.get(speaker)
        if role != due:
            raise _bad(f"Turn {number} is from {speaker[:40]!r} where the {due} should speak.")
        if role == "assistant" and not (PLACEHOLDER.sub("", text) if "<" in text else text).strip():
            raise _bad(f"The answer in turn {number} is empty.")
        turns.append({"role": role, "text": text, "label": _label(entry.get("label"), number)})
    if len(turns) < 2:
        raise _bad("The conversation has no answer.")
    if PLACEHOLDER.search(" ".join([system, *(turn["label"] for turn in turns)])):
        raise _bad("There is a media placeholder in the system prompt or a label; it belongs in a turn.")
    return system, turns


def _first(entry: Mapping[str, Any], name: str, other: str) -> Any:
    value = entry.get(name)
    return entry.get(other) if value is None else value


def _text(value: Any, what: str) -> str:
    if isinstance(value, str) and value.isascii():
        return value
    # An answer such as 2 is often written without quotes.
    if isinstance(value, int | float) and not isinstance(value, bool) and not _is_null(value):
        return str(value)
    if not isinstance(value, str):
        raise _bad(f"{what} is missing or is not text.")
    if _SURROGATE.search(value):
        raise _bad(f"{what} holds half of a surrogate pair, which is not valid Unicode.")
    return value


def _label(value: Any, number: int) -> str:
    """SteerLM's attributes of a turn, such as `quality:4,humor:0`."""
    if value is None:
        return ""
    if isinstance(value, Mapping):
        value = ",".join(f"{name}:{score}" for name, score in value.items() if not _is_null(score))
    return "" if _is_null(value) else _text(value, f"The label of turn {number}")


def _media_cells(cell: Any, kind: str) -> list[str | bytes]:
    listed = _as_list(cell)
    media: list[str | bytes] = []
    for item in [cell] if listed is None else listed:
        if isinstance(item, Mapping):
            item = item.get("bytes") or item.get("path")
        if _is_null(item) or (isinstance(item, str) and not item.strip()):
            continue
        if not isinstance(item, str | bytes) or (isinstance(item, str) and _SURROGATE.search(item)):
            raise _bad(f"`{kind}` should be a path or a list of paths.")
        media.append(item)
    return media


def _as_list(cell: Any) -> list[Any] | None:
    """A list as JSON, Parquet (an array) or CSV (JSON text) holds it; None for anything else."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            return None
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    return list(cell) if isinstance(cell, list | tuple) else None


def _base_name(source: str) -> str:
    """SteerLM's files hold paths of the machine that made them."""
    return source if is_url(source) else re.split(r"[/\\]", source)[-1]


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _bad(detail: str) -> BadSample:
    return BadSample("bad_conversation", detail)
