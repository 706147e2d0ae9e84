"""JSON Lines. A damaged line costs its own row."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import Any, BinaryIO

from mm_assets.errors import BadSample
from mm_assets.sources.chunks import Chunk, Request, SizedRecord, record_chunks
from mm_assets.sources.json_document import json_records
from mm_assets.sources.json_scanner import decode
from mm_assets.sources.text import line_blocks, text_blocks


def read_json_lines(stream: BinaryIO, label: str, request: Request) -> Iterator[Chunk]:
    blocks = text_blocks(stream, label, request.encoding, request.notes)
    head = next(blocks, "")
    blocks = chain([head], blocks)
    # A list, or indented records, saved under this name.
    if head.lstrip().startswith(("[", "{\n", "{\r")):
        return record_chunks(json_records(blocks, label, request), request)
    return record_chunks(_records(blocks, label), request)


def _records(blocks: Iterator[str], label: str) -> Iterator[SizedRecord]:
    for number, line in enumerate(chain.from_iterable(line_blocks(blocks, label)), 1):
        if line.startswith(("#", "//", "```")):
            continue
        # Files joined with `cat` leave a byte order mark, or two records, on one line.
        while line := line.strip("\ufeff \t\r\n,\x1a"):
            record: Any
            try:
                record, end = decode(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                yield BadSample("unreadable", f"Line {number} of the table is not a whole JSON object."), 0
                break
            yield record, end
            line = line[end:]
