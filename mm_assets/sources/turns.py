"""The turns of a record, as LLaVA, ShareGPT, OpenAI, Hugging Face, The Cauldron and Alpaca write them."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from mm_assets.errors import BadSample
from mm_assets.sources.cells import plain

TURN_COLUMNS = ("conversations", "messages")
PLACEHOLDER = re.compile(r"<(image|video)>")

_SURROGATE = re.compile("[\ud800-\udfff]")
_ROLES = {
    **dict.fromkeys(("human", "user", "prompter"), "user"),
    **dict.fromkeys(("gpt", "assistant", "bot", "model", "chatgpt"), "assistant"),
}
_TOOL_ROLES = {"function_call": "assistant", **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool")}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MEDIA_PARTS = {"image": "image", "image_url": "image", "input_image": "image", "video": "video", "video_url": "video"}
_PART_SOURCES = ("image", "video", "image_url", "video_url", "url", "path", "bytes")
_NOT_KEPT_IN_A_PART = ("base64", "source", "file_id", "video_start", "video_end")
_NOT_KEPT_IN_A_TURN = ("audio", "image", "images", "video", "videos", "reasoning_content", "thinking")


class MediaPart(NamedTuple):
    """A picture or a video in a turn. Without a `source` it is one of the row's: number `index`, or else the next."""

    kind: str
    source: Any = None
    index: Any = None


def find_entries(record: Mapping[str, Any]) -> list[Any] | None:
    """The record's list of turns. Questions and answers that have columns of their own are put into one."""
    for name in TURN_COLUMNS:
        if not is_null(record.get(name)):
            return as_list(record[name])
    if is_exchanges(record.get("texts")):
        pairs = [(pair.get("user"), pair.get("assistant")) for pair in as_list(record["texts"]) or ()]
    elif "instruction" in record and "output" in record:
        asked = [
            as_turn_text(record[name], f"`{name}`") for name in ("instruction", "input") if is_filled(record.get(name))
        ]
        history = (as_list(record["history"]) or [None]) if _has_history(record) else []
        pairs = [*map(_exchange, history), ("\n".join(asked), record["output"])]
    else:
        return None
    return [
        {"role": role, "content": [{"type": "text", "text": text}]}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def is_exchanges(cell: Any) -> bool:
    """Whether a cell is a list of `{user, assistant}`."""
    items = as_list(cell) or [None]
    return all(isinstance(item, Mapping) for item in items) and "user" in items[0] and "assistant" in items[0]


def _has_history(record: Mapping[str, Any]) -> bool:
    return is_filled(record.get("history")) and as_list(record["history"]) != []


def _exchange(cell: Any) -> tuple[Any, Any]:
    pair = as_list(cell) or []
    if len(pair) != 2:
        raise bad("`history` should be a list of [question, answer] pairs.")
    return pair[0], pair[1]


def read_turns(entries: list[Any]) -> tuple[str | None, list[dict[str, Any]]]:
    """The system prompt, if a turn gives one, and the other turns. Typed content is a list of text and `MediaPart`s."""
    system: list[str] = []
    speakers: dict[str, str] = {}
    turns: list[dict[str, Any]] = []
    for number, entry in enumerate(entries, 1):
        if type(entry) is not dict and not isinstance(entry, Mapping):
            raise bad(f"Turn {number} is not an object with `from` and `value`, or with `role` and `content`.")
        speaker, text = entry.get("from"), entry.get("value")
        # This runs for millions of turns, and nearly all are plain text under LLaVA's names.
        if not (type(speaker) is str and speaker in _ROLES):
            speaker = as_turn_text(_first(entry, "from", "role"), f"The speaker of turn {number}").strip().lower()
        if not (type(text) is str and text.isascii()):
            text = _content(entry, number)
        if speaker == "system" or (speaker == "developer" and _has_a_user(entries)):
            if turns:
                raise bad(f"Turn {number} is a system prompt, which may only come first.")
            system.append(text if isinstance(text, str) else "".join(map(part_text, text)))
            continue
        last = turns[-1]["role"] if turns else None
        due = "assistant" if last in ("user", "tool") else "user"
        role = _ROLES.get(speaker) or speakers.get(speaker) or (_TOOL_ROLES.get(speaker) if turns else None)
        # Files name their roles as they like, so the first two unknown speakers are known by their place.
        if role is None and len(turns) < 2:
            role = speakers[speaker] = due
        if role != due and not (role == "tool" and last != "user"):
            raise bad(f"Turn {number} is from {speaker[:40]!r} where the {due} should speak.")
        turn: dict[str, Any] = {"role": role, "text": text, "label": _label(entry.get("label"), number)}
        if speaker == "function_call" and role == "assistant":
            turn |= {"text": "", "tool_calls": _calls(text, number)}
        if len(entry) > 2 or not text:
            turn |= _further_fields(entry, role, number)
        if role == "assistant" and "tool_calls" not in turn and _is_blank(text):
            raise bad(f"The answer in turn {number} is empty.")
        turns.append(turn)
    if len(turns) < 2:
        raise bad("The conversation has no answer.")
    if "weight" in turns[1] and all("weight" in turn for turn in turns if turn["role"] == "assistant"):
        raise bad("Every answer has `weight: 0`, so there is nothing to learn.")
    return "\n\n".join(system) if system else None, turns


def _has_a_user(entries: list[Any]) -> bool:
    """Without one, a `developer` is the person who asks."""
    speakers = (str(_first(entry, "from", "role")) for entry in entries if isinstance(entry, Mapping))
    return any(_ROLES.get(speaker.strip().lower()) == "user" for speaker in speakers)


def _is_blank(text: str | list[str | MediaPart]) -> bool:
    if not isinstance(text, str):
        text = "".join(part for part in text if isinstance(part, str))
    return not (PLACEHOLDER.sub("", text) if "<" in text else text).strip()


def part_text(part: str | MediaPart) -> str:
    return part if isinstance(part, str) else f"<{part.kind}>"


def _content(entry: Mapping[str, Any], number: int) -> str | list[str | MediaPart]:
    value = _first(entry, "value", "content")
    if value is None and (is_filled(entry.get("tool_calls")) or is_filled(entry.get("function_call"))):
        return ""
    parts = None if isinstance(value, str) else as_list(value)
    if parts is None:
        return as_turn_text(entry.get("refusal") if value is None else value, f"The text of turn {number}")
    return [_part(part, number) for part in parts]


def _part(part: Any, number: int) -> str | MediaPart:
    if not isinstance(part, Mapping):
        return as_turn_text(part, f"A part of turn {number}")
    # Qwen's files leave the type out.
    kind = str(part.get("type") or next((name for name in part if part[name] is not None), ""))
    if kind in _TEXT_PARTS:
        return as_turn_text(_first(part, "text", "refusal"), f"The text of turn {number}")
    if kind not in _MEDIA_PARTS:
        raise bad(f"Turn {number} has a part of type {kind[:40]!r}. Only text, pictures and videos can be kept.")
    _refuse(part, _NOT_KEPT_IN_A_PART, number, "Give the whole file as a path, a URL or a data URL.")
    source = next((part[name] for name in _PART_SOURCES if is_filled(part.get(name))), None)
    return MediaPart(_MEDIA_PARTS[kind], source, part.get("index"))


def _refuse(fields: Mapping[str, Any], names: tuple[str, ...], number: int, advice: str) -> None:
    for name in names:
        if name in fields and is_filled(fields[name]):
            raise bad(f"Turn {number} has `{name}`, which cannot be kept. {advice}")


def _further_fields(entry: Mapping[str, Any], role: str, number: int) -> dict[str, Any]:
    _refuse(entry, _NOT_KEPT_IN_A_TURN, number, "Move text, pictures and videos into its content, or remove the field.")
    if role == "tool":
        names = (name for name in ("tool_call_id", "name") if is_filled(entry.get(name)))
        return {name: as_turn_text(entry[name], f"The {name} of turn {number}") for name in names}
    fields: dict[str, Any] = {}
    if role == "assistant":
        weight = entry.get("weight")
        if not is_null(weight) and weight not in (0, 1):
            raise bad(f"Turn {number} has the weight {str(weight)[:40]!r}. It should be the number 0 or 1.")
        # ms-swift writes `loss`, and Axolotl `train`.
        if weight == 0 or entry.get("loss") is False or entry.get("train") is False:
            fields["weight"] = 0
        for name in ("function_call", "tool_calls"):
            if is_filled(entry.get(name)) and as_list(entry[name]) != []:
                fields["tool_calls"] = _calls(entry[name], number)
    return fields


def _calls(cell: Any, number: int) -> list[dict[str, str]]:
    """From OpenAI's `{id, function: {name, arguments}}` or LLaMA-Factory's `{name, arguments}`, one or a list."""
    what, calls = f"A tool call in turn {number}", []
    for call in as_list(cell) or [_from_json(cell)]:
        function = (call.get("function") or call) if isinstance(call, Mapping) else None
        arguments = _from_json(function.get("arguments") or {}) if isinstance(function, Mapping) else None
        if not (function and isinstance(arguments, Mapping) and function.get("name")):
            raise bad(f"{what} should have a `name`, and `arguments` that are a JSON object.")
        texts = {"id": call.get("id") or "", "name": function["name"], "arguments": _to_json(arguments)}
        calls.append({name: as_turn_text(text, what) for name, text in texts.items()})
    return calls


def read_tools(cell: Any, called: bool) -> str:
    """The tools on offer as JSON text, in OpenAI's form. Unless one is `called`, another kind of cell is not tools."""
    tools = as_list(cell)
    if tools is None and is_filled(cell):
        tools = [cell]
    tools = [_from_json(tool) for tool in tools or ()]
    if not all(isinstance(tool, Mapping) for tool in tools):
        if called:
            raise bad("`tools` should be a list of JSON objects, one for each tool.")
        return ""
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return as_turn_text(_to_json(tools), "`tools`") if tools else ""


def _label(value: Any, number: int) -> str:
    """SteerLM's attributes of a turn, such as `quality:4,humor:0`."""
    if value is None:
        return ""
    if isinstance(value, Mapping):
        value = ",".join(f"{name}:{score}" for name, score in value.items() if not is_null(score))
    return "" if is_null(value) else as_turn_text(value, f"The label of turn {number}")


def _first(entry: Mapping[str, Any], name: str, other: str) -> Any:
    value = entry.get(name)
    return entry.get(other) if value is None else value


def as_turn_text(value: Any, what: str) -> str:
    if isinstance(value, str) and value.isascii():
        return value
    # An answer such as 2 is often written without quotes.
    if isinstance(value, int | float) and not isinstance(value, bool) and not is_null(value):
        return str(value)
    if not isinstance(value, str):
        raise bad(f"{what} is missing or is not text.")
    if _SURROGATE.search(value):
        raise bad(f"{what} holds half of a surrogate pair, which is not valid Unicode.")
    return value


def as_list(cell: Any) -> list[Any] | None:
    """A list as JSON, Parquet (an array) or CSV (JSON text) holds it; None for anything else."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        cell = _from_json(cell)
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    return list(cell) if isinstance(cell, list | tuple) else None


def _from_json(cell: Any) -> Any:
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        return None


def _to_json(value: Any) -> str:
    return json.dumps(plain(value), ensure_ascii=False)


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_filled(value: Any) -> bool:
    return len(value) > 0 if hasattr(value, "__len__") else not is_null(value) and value is not False


def bad(detail: str) -> BadSample:
    return BadSample("bad_conversation", detail)
