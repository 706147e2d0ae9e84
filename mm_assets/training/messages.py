"""A stored conversation as the typed messages that Hugging Face's chat templates take."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

from mm_assets.media.opening import open_picture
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


def message_fields(info: Mapping[str, Any], files: Mapping[str, bytes]) -> dict[str, Any]:
    """A sample's `messages` and `tools`. A picture is upright sRGB, as the loader gives it; a video is its file."""
    conversation = info["conversation"]
    members = zip(conversation["media"], info["files"], strict=True)
    media = [open_picture(files[name]) if kind == "image" else files[name] for kind, name in members]
    tools = {"tools": json.loads(conversation["tools"])} if "tools" in conversation else {}
    return {"messages": as_messages(conversation, media), **tools}


def with_calls_as_text(conversation: Mapping[str, Any]) -> dict[str, Any]:
    """For a template that knows no tools: the tools and the calls as text, in the tags that Hermes and Qwen use."""
    system = conversation["system"]
    if "tools" in conversation:
        system = f"{system}\n\n" * bool(system) + f"<tools>\n{conversation['tools']}\n</tools>"
    turns = []
    for turn in conversation["turns"]:
        if "tool_calls" in turn:
            parts = list(parts_of(turn))
            for call in turn["tool_calls"]:
                function = json.dumps(_function(call), ensure_ascii=False)
                parts.append(_text("\n" * bool(parts) + f"<tool_call>\n{function}\n</tool_call>"))
            turn = {name: turn[name] for name in ("role", "label", "weight") if name in turn}
            turn["parts"] = _joined(parts)
        turns.append(turn)
    return {"system": system, "turns": turns, "media": conversation["media"]}


def with_results_as_questions(conversation: Mapping[str, Any]) -> dict[str, Any]:
    """For a template with two roles: the results of an answer's calls as one turn of the user's."""
    turns: list[dict[str, Any]] = []
    for turn in conversation["turns"]:
        if turn["role"] == "tool":
            before = [*turns.pop()["parts"], _text("\n")] if turns[-1]["role"] == "user" else []
            parts = [*before, _text("<tool_response>\n"), *parts_of(turn), _text("\n</tool_response>")]
            turn = {"role": "user", "label": "", "parts": _joined(parts)}
        turns.append(turn)
    return {**conversation, "turns": turns}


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
