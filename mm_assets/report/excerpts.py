"""A user's text as the report and the UI show it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from mm_assets.urls import without_secrets

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def excerpt(text: str, length: int = 240) -> str:
    """Cut short, and without the tokens of its URLs."""
    text = _CONTROLS.sub("\N{REPLACEMENT CHARACTER}", without_secrets(text))
    return text if len(text) <= length else f"{text[: length - 1]}…"


def told_turn(turn: Mapping[str, Any]) -> tuple[str, str]:
    """Who speaks in a conversation's turn, and the text with the tool calls after it."""
    calls = [f"{call['name']}({call['arguments']})" for call in turn.get("tool_calls", ())]
    return turn["role"] + " (weight 0)" * ("weight" in turn), " ".join(filter(None, [turn["text"], *calls]))
