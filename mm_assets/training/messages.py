"""A stored conversation as the typed messages that Hugging Face's chat templates take."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

from mm_assets.sources.conversations import split_at_placeholders

Message = dict[str, Any]


def parts_of(turn: Mapping[str, Any]) -> list[dict[str, str]]:
    parts: list[dict[str, str]] = turn.get("parts") or split_at_placeholders(turn["text"])
    return parts or ([] if "tool_calls" in turn else [_text("")])


def as_messages(conversation: Mapping[str, Any], media: Iterable[Any]) -> list[Message]:
    """`media` has what stands for each picture and video, in order. It goes under a part's `image` or `video`."""
    media = iter(media)
    messages = [{"role": "system", "content": [_text(conversation["system"])]}] if conversation["system"] else []
    for turn in conversation["turns"]:
        parts = [part | ({} if part["type"] == "text" else {part["type"]: next(media)}) for part in parts_of(turn)]
        message = {"role": turn["role"], "content": parts}
        message |= {name: turn[name] for name in ("weight", "tool_call_id", "name") if name in turn}
        if "tool_calls" in turn:
            message["tool_calls"] = [
                ({"id": call["id"]} if call["id"] else {}) | {"type": "function", "function": _function(call)}
                for call in turn["tool_calls"]
            ]
        messages.append(message)
    return messages


def with_tools_as_text(conversation: Mapping[str, Any]) -> dict[str, Any]:
    """For a template that knows no tools: the tools, calls and results as text in Hermes' tags, and only two roles."""
    system = conversation["system"]
    if "tools" in conversation:
        system = f"{system}\n\n" * bool(system) + f"<tools>\n{conversation['tools']}\n</tools>"
    turns: list[dict[str, Any]] = []
    for turn in conversation["turns"]:
        if turn["role"] == "tool":
            before = [*turns.pop()["parts"], _text("\n")] if turns[-1]["role"] == "user" else []
            parts = [*before, _text("<tool_response>\n"), *parts_of(turn), _text("\n</tool_response>")]
            turn = {"role": "user", "label": "", "parts": _joined(parts)}
        elif "tool_calls" in turn:
            parts = list(parts_of(turn))
            for call in turn["tool_calls"]:
                function = json.dumps(_function(call), ensure_ascii=False)
                parts.append(_text("\n" * bool(parts) + f"<tool_call>\n{function}\n</tool_call>"))
            turn = {name: turn[name] for name in ("role", "label", "weight") if name in turn}
            turn["parts"] = _joined(parts)
        turns.append(turn)
    return {"system": system, "turns": turns, "media": conversation["media"]}


def _joined(parts: list[dict[str, str]]) -> list[dict[str, str]]:
    joined: list[dict[str, str]] = []
    for part in parts:
        if joined and part["type"] == joined[-1]["type"] == "text":
            part = _text(joined.pop()["text"] + part["text"])
        joined.append(part)
    return joined


def _function(call: Mapping[str, str]) -> dict[str, Any]:
    return {"name": call["name"], "arguments": json.loads(call["arguments"])}


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
