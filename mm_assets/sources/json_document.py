"""A JSON file: a list of records, streamed, or one of the other shapes in which tables are saved."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import Any, BinaryIO

from mm_assets.errors import BadSample, RecipeError
from mm_assets.sources.annotations import joined, may_be_joined
from mm_assets.sources.chunks import NAME_COLUMN, Chunk, Request, SizedRecord, record_chunks
from mm_assets.sources.conversations import TURN_COLUMNS
from mm_assets.sources.json_scanner import Scanner, TooLong
from mm_assets.sources.suffixes import names_media
from mm_assets.sources.text import text_blocks

# An object up to this length is looked at whole. A longer one is taken apart as it is read.
WHOLE_CHARACTERS = 8 * 1024**2
_NOT_A_RECORD = BadSample("unreadable", "The row is not a JSON object.")


def read_json(stream: BinaryIO, label: str, request: Request) -> Iterator[Chunk]:
    blocks = text_blocks(stream, label, request.encoding, request.notes)
    return record_chunks(json_records(blocks, label, request), request)


def json_records(blocks: Iterator[str], label: str, request: Request) -> Iterator[SizedRecord]:
    scanner = Scanner(blocks, label)
    if scanner.peek() == "{":
        try:
            first, size = scanner.value(WHOLE_CHARACTERS)
        except TooLong:
            yield from _long_object(scanner, label, request)
        else:
            yield from [(first, size)] if scanner.peek() else _unwrapped(first, label, request)
    # JSON Lines saved as .json, and lists joined with `cat`, go on after the first value.
    while scanner.peek():
        if scanner.take("["):
            yield from _checked(scanner.items(), label)
        elif scanner.peek() == "{":
            yield scanner.value()
        else:
            raise scanner.error("expecting a list of records")
        scanner.take(",")


def _checked(items: Iterator[tuple[Any, int]], label: str) -> Iterator[SizedRecord]:
    for number, (item, size) in enumerate(items):
        if number == 0 and not isinstance(item, dict | None):
            raise _no_table(label, "a list whose items have no column names")
        yield item if isinstance(item, dict) else _NOT_A_RECORD, size


def _long_object(scanner: Scanner, label: str, request: Request) -> Iterator[SizedRecord]:
    members: dict[str, Any] = {}
    streamed: list[str] = []
    scanner.expect("{")
    while not scanner.take("}"):
        name = str(scanner.value()[0])
        scanner.expect(":")
        if not scanner.take("["):
            members[name] = scanner.value()[0]
        elif scanner.peek() != "{":
            members[name] = [item for item, _ in scanner.items()]
        else:
            items = scanner.items()
            items = chain([first := next(items)], items)
            if may_be_joined(name, first[0]):
                members[name] = [item for item, _ in items]
            else:
                streamed.append(name)
                yield from _checked(items, label)
        is_list = name in streamed or _holds_records(members[name])
        if (
            is_list
            and streamed
            and len(lists := streamed + [held for held in members if _holds_records(members[held])]) > 1
        ):
            raise _no_table(label, f"several lists of records ({', '.join(lists)})")
        scanner.take(",")
    if not streamed:
        yield from [(members, WHOLE_CHARACTERS)] if scanner.peek() else _unwrapped(members, label, request)


def _unwrapped(document: dict[str, Any], label: str, request: Request) -> Iterator[SizedRecord]:
    rows = _rows(document, label, request)
    return ((row if isinstance(row, dict | BadSample) else _NOT_A_RECORD, 0) for row in rows)


def _rows(document: dict[str, Any], label: str, request: Request) -> list[Any]:
    """The rows of a file that is one object."""
    values = list(document.values())
    scalars = [name for name, value in document.items() if not isinstance(value, dict | list)]
    lists = [name for name, value in document.items() if _holds_records(value)]
    if not document or values == [[]]:
        return []
    turns = next((document[name] for name in TURN_COLUMNS if name in document), None)
    if isinstance(turns, list) and not any(isinstance(turn, dict) and "conversations" in turn for turn in turns):
        return [document]
    if rows := joined(document, label):
        return rows
    if all(map(names_media, document)):
        return [
            {"media": name, **(row if isinstance(row, dict) else {"caption": row})} for name, row in document.items()
        ]
    if len(lists) == 1 and (not request.expected or any(map(request.expects, document[lists[0]][0]))):
        return list(document[lists[0]])
    if any(map(request.expects, scalars)) or len(scalars) == len(values):
        return [document]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        names = [str(name) for name in document["columns"]]
        return [dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in document["data"]]
    if len(lists) > 1:
        raise _no_table(label, f"several lists of records ({', '.join(lists)})")
    if all(isinstance(value, list) and len(value) == len(values[0]) for value in values) and not (
        len(values) == len(lists) == 1
    ):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if lists:
        return list(document[lists[0]])
    if all(isinstance(value, dict) for value in values):
        if any(map(request.expects, document)) or all(name.isdigit() for name in values[0]):
            labels = dict.fromkeys(chain.from_iterable(values))
            return [{name: column.get(row) for name, column in document.items()} for row in labels]
        if len(values) == 1 and any(map(_holds_records, values[0].values())):
            return _rows(values[0], label, request)
        # pandas numbers its rows, and a position is no name: it changes when a row is added.
        numbered = list(document) == [str(number) for number in range(len(document))]
        return values if numbered else [{NAME_COLUMN: name, **row} for name, row in document.items()]
    raise _no_table(label, f"an object with the keys {', '.join(list(document)[:10])}")


def _holds_records(items: Any) -> bool:
    return isinstance(items, list) and bool(items) and isinstance(items[0], dict)


def _no_table(label: str, found: str) -> RecipeError:
    return RecipeError(
        f'{label} holds {found}. Save it as one list of records: [{{"media": "a.jpg", "caption": "..."}}, ...].'
    )
