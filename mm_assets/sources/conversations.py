"""Records of conversations, checked and brought to one form.

That form is JSON data without nulls:

    {"system": str, "turns": [{"role": "user" | "assistant" | "tool", "text": str, "label": str}], "media": [kind]}

`media` has an "image" or a "video" for each `<image>` or `<video>` in the turns, in order. A default key is a digest
of this form, so the further fields, which docs/conversation.md lists, are there only where a record needs them.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mm_assets.errors import BadSample
from mm_assets.sources.cells import as_media, plain
from mm_assets.sources.lookups import folded
from mm_assets.sources.suffixes import names_media
from mm_assets.sources.turns import (
    PLACEHOLDER,
    TURN_COLUMNS,
    MediaPart,
    as_list,
    as_turn_text,
    bad,
    find_entries,
    is_exchanges,
    is_filled,
    is_null,
    part_text,
    read_tools,
    read_turns,
)
from mm_assets.urls import is_url

__all__ = [
    "MEDIA_COLUMNS",
    "MEDIA_KINDS",
    "PLACEHOLDER",
    "TURN_COLUMNS",
    "holds_conversations",
    "is_part_of_conversation",
    "names_turns",
    "parse_conversation",
    "split_at_placeholders",
    "with_members",
]

MEDIA_KINDS = ("image", "video")
MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")
"""Folded. A row with audio is set aside."""

_PAIRS = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"), ("rejected_response",))
_FORMS = (*((name,) for name in TURN_COLUMNS), ("texts",), ("instruction", "output"), *_PAIRS)
_IMG_TAG = re.compile(r"""<img\s+src=(?:"([^"]+)"|'([^']+)')\s*/?>""")
_EITHER = re.compile(f"{PLACEHOLDER.pattern}|{_IMG_TAG.pattern}")

Parts = list[str | MediaPart]


def names_turns(columns: Collection[str]) -> bool:
    """Whether a table with these folded names can hold conversations."""
    return any(all(name in columns for name in form) for form in _FORMS)


def holds_conversations(sample: Mapping[str, Sequence[Any]]) -> bool:
    """Whether a table does hold conversations. `sample` has the first cells of each column that are not null."""
    columns = {folded(name): cells for name, cells in sample.items()}

    def is_said(name: str) -> bool:
        return any(map(_is_said, columns.get(name, ())))

    return (
        any(name in columns for name in TURN_COLUMNS)
        or any(map(is_exchanges, columns.get("texts", ())))
        or ("caption" not in columns and any(all(map(is_said, form)) for form in (("instruction", "output"), *_PAIRS)))
    )


def is_part_of_conversation(column: str, cell: Any) -> bool:
    """Whether `parse_conversation` takes this cell, of a column with this folded name, for media or for tools."""
    try:
        if column in MEDIA_COLUMNS:
            return bool(_cells({column: cell}, column))
        return column == "tools" and bool(read_tools(cell, called=False))
    except BadSample:
        return True


def with_members(record: dict[str, Any], pictures: Mapping[str, bytes], videos: Mapping[str, bytes]) -> dict[str, Any]:
    """A tar sample's JSON with the sample's members, which are given by suffix, in place of its paths."""
    if not (names_turns(record) and holds_conversations({name: [cell] for name, cell in record.items()})):
        return record
    for kind, members in zip(MEDIA_KINDS, (pictures, videos), strict=True):
        if members:
            column = f"{kind}s" if is_filled(record.get(f"{kind}s")) and not is_filled(record.get(kind)) else kind
            paths = [f".{path}".lower().replace("/", ".") for path in as_list(record.get(column)) or ()]
            named = [suffix for path in paths for suffix in members if path.endswith(f".{suffix}")]
            order = named if sorted(named) == sorted(members) else members
            record = record | {column: [members[suffix] for suffix in order]}
    return record


def parse_conversation(record: Mapping[str, Any], img_tags: bool) -> tuple[dict[str, Any], list[str | bytes]]:
    """A record's conversation, and its media in the order of the placeholders.

    With `img_tags`, an `<img src="...">` in a user's turn is a picture, as in SteerLM's files. Without, it is text,
    as in LLaVA's, where some conversations are about HTML.
    """
    if not isinstance(record, Mapping):
        raise bad("The row is not an object with a `conversations` list.")
    entries = find_entries(record)
    _refuse_other_data(record, entries)
    if not entries:
        raise bad("The row has no `conversations` or `messages` list, and no `texts` of {user, assistant}.")
    system, turns = read_turns(entries)
    if system is None:
        system = "" if is_null(record.get("system")) else as_turn_text(record["system"], "The system prompt")
    if PLACEHOLDER.search(" ".join([system, *(turn["label"] for turn in turns)])):
        raise bad("There is a media placeholder in the system prompt or a label; it belongs in a turn.")
    kinds, media = _place_media(record, turns, img_tags)
    conversation = {"system": system, "turns": turns, "media": kinds}
    offered = record.get("tools", record.get("functions"))
    if offered is not None and (tools := read_tools(offered, any("tool_calls" in turn for turn in turns))):
        conversation["tools"] = tools
    return conversation, media


def split_at_placeholders(text: str) -> list[dict[str, str]]:
    """The typed parts of a turn that has no `parts` of its own."""
    return _typed(_split(text, PLACEHOLDER))


def _refuse_other_data(record: Mapping[str, Any], entries: list[Any] | None) -> None:
    for names in _PAIRS:
        is_pair = names[0] in record and all(_is_said(record.get(name)) for name in names)
        # Some tables of pairs also have the better conversation, whole, in `messages`.
        if is_pair and not (entries and plain(as_list(record[names[0]])) == plain(entries)):
            raise bad(
                f"The row is a preference pair (`{names[-1]}`), which a conversation cannot hold. "
                "To learn the better answer, make it the last turn and drop the other in source.transform."
            )
    if record.get("kto_tag") is False:
        raise bad("The row is preference data, and its `kto_tag` marks the answer as one not to learn.")
    for name in ("audio", "audios"):
        if name in record and _cells(record, name):
            raise bad(f"The row has `{name}`. Only text, pictures and videos can be kept.")


def _is_said(cell: Any) -> bool:
    """Whether a cell holds words or turns, and not a flag or a picture."""
    first = (as_list(cell) or [cell])[0]
    if isinstance(first, Mapping):
        return "content" in first or "value" in first
    return isinstance(first, str) and bool(first.strip()) and not names_media(first) and not is_url(first)


def _place_media(
    record: Mapping[str, Any], turns: list[dict[str, Any]], img_tags: bool
) -> tuple[list[str], list[str | bytes]]:
    """The kinds and the files of the media, in order. Leaves each turn's `text` as text with placeholders."""
    cells = {kind: _row_media(record, kind) for kind in MEDIA_KINDS}
    typed = [turn["text"] for turn in turns if not isinstance(turn["text"], str)]
    # Typed text is only text, unless the row has media and no typed part for them.
    in_text = not _media_parts(typed) and (any(cells.values()) or set(record).isdisjoint(TURN_COLUMNS))
    contents: dict[int, Parts] = {}
    for number, turn in enumerate(turns):
        if not isinstance(text := turn["text"], str):
            splits = (_split(part, PLACEHOLDER) if in_text and isinstance(part, str) else [part] for part in text)
            contents[number] = [part for split in splits for part in split]
        elif "<" in text or not number:
            contents[number] = _split(text, _EITHER if img_tags and turn["role"] == "user" else PLACEHOLDER)

    found = _media_parts(list(contents.values()))
    added: Parts = []
    for kind in MEDIA_KINDS:
        added += [MediaPart(kind)] * _missing_placeholders(record, kind, cells[kind], found)
    found = _media_parts([added]) + found
    files = {kind: iter(_files(kind, cells[kind], found)) for kind in MEDIA_KINDS}

    for number, parts in contents.items():
        turn, first = turns[number], [] if number else added
        is_typed = bool(first) or not isinstance(turn["text"], str)
        # LLaVA's templates expect a line break after a picture, and a processor's template brings its own.
        turn["text"] = "".join(f"{part_text(part)}\n" for part in first) + "".join(map(part_text, parts))
        if is_typed and (exact := _typed(first + parts)) != split_at_placeholders(turn["text"]):
            turn["parts"] = exact
    return [part.kind for part in found], [next(files[part.kind]) for part in found]


def _missing_placeholders(
    record: Mapping[str, Any], kind: str, cells: list[str | bytes], found: list[MediaPart]
) -> int:
    own = [_file(part.source, kind) for part in found if part.kind == kind and part.source is not None]
    wanted = sum(part.kind == kind for part in found) - len(own)
    if wanted == len(cells) or (own == cells and not wanted):
        return 0
    # LLaVA's form always has its placeholders, so a row without one is damaged.
    is_llava = not is_null(record.get("conversations")) and not is_filled(record.get(f"{kind}s"))
    if wanted > len(cells) or own or is_llava:
        raise bad(f"The turns have {wanted} <{kind}> placeholder(s), but the row has {len(cells)} {kind}(s).")
    return len(cells) - wanted


def _files(kind: str, cells: list[str | bytes], found: list[MediaPart]) -> list[str | bytes]:
    parts = [part for part in found if part.kind == kind]
    indices = [part.index for part in parts if part.source is None]
    order = [place if index is None else index for place, index in enumerate(indices)]
    if any(place not in order for place in range(len(order))):
        raise bad(f"The `index` of the {kind} parts should count the row's {kind}s from 0, but is {str(indices)[:60]}.")
    listed = (cells[int(place)] for place in order)
    return [next(listed) if part.source is None else _file(part.source, kind) for part in parts]


def _media_parts(contents: Sequence[Parts]) -> list[MediaPart]:
    return [part for parts in contents for part in parts if not isinstance(part, str)]


def _split(text: str, pattern: re.Pattern[str]) -> Parts:
    parts: Parts = []
    start = 0
    for match in pattern.finditer(text):
        part = MediaPart(match[1]) if match[1] else MediaPart("image", _base_name(match[2] or match[3]))
        parts += [text[start : match.start()], part]
        start = match.end()
    return [*parts, text[start:]]


def _typed(parts: Parts) -> list[dict[str, str]]:
    return [{"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind} for part in parts if part]


def _row_media(record: Mapping[str, Any], kind: str) -> list[str | bytes]:
    """From `image` or `images`. A row may have both if they can be the same files, such as bytes and their paths."""
    one, many = _cells(record, kind), _cells(record, f"{kind}s")
    differ = len(one) != len(many) or any(type(a) is type(b) and a != b for a, b in zip(one, many, strict=True))
    if one and many and differ:
        raise bad(f"`{kind}` and `{kind}s` hold different files. Put them all in one of the two.")
    return one or many


def _cells(record: Mapping[str, Any], column: str) -> list[str | bytes]:
    cell = record.get(column)
    # A number under `images` or `audio` is a count or a flag.
    if cell is None or (column not in MEDIA_KINDS and isinstance(cell, int | float)):
        return []
    listed = as_list(cell)
    return [_file(item, column) for item in ([cell] if listed is None else listed) if not _is_empty(item)]


def _is_empty(item: Any) -> bool:
    if isinstance(item, Mapping):
        return not any(map(is_filled, item.values()))
    return is_null(item) or (isinstance(item, str) and not item.strip())


def _file(item: Any, column: str) -> str | bytes:
    if isinstance(item, Mapping):
        item = next((item[name] for name in ("bytes", "path", "url", "src") if item.get(name)), None)
    if isinstance(item, bytes):
        return item
    if not isinstance(item, str):
        raise bad(f"`{column}` should be a path or a list of paths, with one file for each picture or video.")
    return as_media(as_turn_text(item, f"A path in `{column}`"), column)


def _base_name(source: str) -> str:
    """SteerLM's files hold paths of the machine that made them."""
    return source if is_url(source) or source.startswith("data:") else re.split(r"[/\\]", source)[-1]
