"""A recipe's source as rows."""

from __future__ import annotations

import difflib
import hashlib
import posixpath
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mm_assets.errors import BadSample, RecipeError
from mm_assets.recipe.code import find_code
from mm_assets.recipe.hooks import hook_file
from mm_assets.recipe.model import Recipe, Source
from mm_assets.sources.cells import as_captions, as_key, as_media, as_span, plain
from mm_assets.sources.chunks import NAME_COLUMN, TABLE_COLUMN, Chunk, Request
from mm_assets.sources.columns import with_decimal_point
from mm_assets.sources.conversations import (
    MEDIA_COLUMNS,
    TURN_COLUMNS,
    is_part_of_conversation,
    names_turns,
    parse_conversation,
)
from mm_assets.sources.exploding import exploded
from mm_assets.sources.files import file_signature
from mm_assets.sources.formats import find_contents, read_chunks
from mm_assets.sources.local_files import is_absolute
from mm_assets.sources.lookups import fields_of, folded, parents_of
from mm_assets.sources.media_folder import FOLDER_COLUMN
from mm_assets.sources.notes import Notes
from mm_assets.sources.splits import BY_PATHS, split_named, split_of_paths
from mm_assets.sources.unused import unused_media
from mm_assets.urls import is_url, public_url, without_secrets


@dataclass(slots=True)
class SourceRow:
    """One row. With a `fault` it cannot be used, and the other fields are filled as far as they could be."""

    key: str | None  # the cell of source.key
    name: str | None  # what the format itself calls the row, such as a tar sample's name
    media: list[str | bytes]
    texts: list[str]
    columns: dict[str, Any]  # the cells that the recipe names, apart from the key, media and span
    span: tuple[float, float | None] | None = None
    conversation: dict[str, Any] | None = None
    fault: BadSample | None = None
    table: str = ""  # its file within the source, and its sheet
    split: str | None = None  # by source.split
    group: str | None = None  # the cell of source.group

    def split_by_paths(self) -> str | None:
        return split_of_paths(
            self.table, next((cell for cell in self.media[:1] if isinstance(cell, str)), self.name or "")
        )


def read_rows(recipe: Recipe, notes: Notes | None = None) -> Iterator[list[SourceRow]]:
    """The rows in order, a chunk at a time.

    JSON rows and tar samples each name their own columns, so for them a missing column is known only at the end.
    A source of one chunk is checked before its rows are given. So is one with a `limit`, whose reader stops early;
    its rows past that limit may be left out.
    """
    source, notes = recipe.source, notes or Notes()
    needed = _needed_columns(recipe)
    everything = bool(source.transform) or not recipe.has_captions
    # The captions' columns are read where they are there, also if the template has no place for them.
    optional = (*recipe.columns, *(source.caption_columns if recipe.has_captions else ()))
    reading = source.encoding, source.delimiter, source.header
    request = Request(tuple(needed), everything, *reading, optional, notes)
    transform = None
    if source.transform:
        start = time.perf_counter()
        from mm_assets.sources.transform import Transform

        code = find_code(source.transform, recipe.folder)
        transform, notes.digest = Transform(code), code.sha256
        notes.transform_seconds += time.perf_counter() - start
    after = ", after source.transform," if transform else ""
    seen: dict[str, None] = {}
    count, first_fault, before = 0, None, ""
    unchecked: list[SourceRow] = []
    for label, table, chunk in read_chunks(find_contents(recipe), request):
        first_fault = first_fault or next(iter(chunk.faults.values()), None)
        damaged = []
        if not transform and (not count or table != before):
            _warn_of_unused(chunk, recipe, request)
        before, sheet = table, chunk.sheet
        if transform:
            damaged = [SourceRow(None, None, [], [], {}, fault=fault) for fault in chunk.faults.values()]
            notes.given += chunk.size - len(damaged)
            start = time.perf_counter()
            chunk = transform(chunk)
            notes.transform_seconds += time.perf_counter() - start
            notes.returned += chunk.size
        if chunk.fixed:
            _check_columns(needed, chunk.header, label + after, notes, is_whole=False)
        chunk = exploded(chunk, source.explode) if source.explode else chunk
        seen |= dict.fromkeys(chunk.header)
        seen |= {name: None for name in _missing(needed, list(seen)) if any(c is not None for c in chunk.column(name))}
        if TABLE_COLUMN in f"{source.media} {source.hint}":
            chunk.columns[TABLE_COLUMN] = [posixpath.basename(table).partition(".")[0]] * chunk.size
        rows = _rows(chunk, recipe, label)
        if (subfolder := posixpath.dirname(table)) and source.root is None:
            _move_into(subfolder, rows)
        _fill_splits(rows, chunk, source, f"{sheet}/{table}" if sheet else table)
        rows += damaged
        count += len(rows)
        if not chunk.fixed and (count == len(rows) or (source.limit and _missing(needed, list(seen)))):
            if len(unchecked) < (source.limit or 1):
                unchecked += rows
        elif rows:
            yield from filter(None, (unchecked, rows))
            unchecked = []
    label = f"The source {public_url(source.path)}"
    if count == 0:
        raise RecipeError(f"{label}{after} has no rows. Check source.path.")
    if first_fault and not seen:
        raise RecipeError(f"{label} has no row that can be read. {first_fault.detail}")
    _check_columns(needed, list(seen), label + after, notes)
    if unchecked:
        yield unchecked


def check_source(recipe: Recipe) -> None:
    """Refuse a source whose first rows cannot be read. A transform is not run, since it must see each row once."""
    if recipe.source.transform:
        hook_file(recipe.source.transform, recipe.folder)
        find_contents(recipe)
    else:
        next(read_rows(recipe))


def source_signature(recipe: Recipe) -> str:
    """Changes when a table, a caption file, the list of a folder's media or the transform's file does."""
    contents = find_contents(recipe)
    parts = [(file.name, file.stamp()) for file in contents.tables]
    parts += [(file.name, sidecar.stamp() if sidecar else "") for file, sidecar in contents.media]
    if recipe.source.transform:
        parts.append((recipe.source.transform, file_signature(hook_file(recipe.source.transform, recipe.folder))))
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _needed_columns(recipe: Recipe) -> dict[str, str]:
    """Each column that must be there, with the recipe key that names it. One that the recipe makes need not be."""
    source = recipe.source
    named: dict[str, Sequence[str | None]] = {"source.media": [source.media]}
    named |= {"source.caption": source.caption_columns if recipe.captions.uses_caption else ()}
    if not recipe.has_captions:
        named = {"task: conversation": TURN_COLUMNS[:1], "source.media": [_conversation_media(recipe)]}
    named |= {f"source.{key}": [getattr(source, key)] for key in ("key", "hint", "start", "end")}
    named |= {"source.split": [None if source.split == BY_PATHS else source.split], "source.explode": source.explode}
    named |= {"source.group": [None if source.groups_by_media else source.group]}
    named |= {"source.keep": source.keep, "filters.columns": list(recipe.filters.columns)}
    named |= {"captions.template": recipe.captions.template_columns}
    named |= {f"columns.{name}.needs": column.needs for name, column in recipe.columns.items()}
    needed: dict[str, str] = {}
    for key, names in named.items():
        fields = [name for name in names if name]
        if key in ("source.media", "source.hint"):
            fields = [field for name in fields for field in fields_of(name) if field != TABLE_COLUMN]
        needed |= {name: key for name in fields if name not in needed and name not in recipe.columns}
    return needed


def _conversation_media(recipe: Recipe) -> str | None:
    """A column that the recipe names in place of `image`."""
    return None if recipe.source.media in ("media", "image", "video", "videos") else recipe.source.media


def _missing(needed: dict[str, str], header: Sequence[str]) -> list[str]:
    found = set(map(folded, header))
    return [name for name in needed if not (names_turns(found) if name == TURN_COLUMNS[0] else folded(name) in found)]


def _check_columns(
    needed: dict[str, str], header: Sequence[str], label: str, notes: Notes, is_whole: bool = True
) -> None:
    """Unless the header `is_whole`, a later row may have what a dotted name leads to."""
    problems, found = [], set(map(folded, header))
    for name in _missing(needed, header):
        if not is_whole and found.intersection(map(folded, parents_of(name))):
            continue
        near = difflib.get_close_matches(name, header, n=1)
        problems.append(f"no column {name!r} for {needed[name]}" + (f" (did you mean {near[0]!r}?)" if near else ""))
    if problems:
        names = ", ".join(repr(without_secrets(name)[:60]) for name in header[:50]) or "none"
        fix = " If the table has no header, name its columns in source.header." if notes.unnamed_columns else ""
        if "source.split" in (needed[name] for name in _missing(needed, header)):
            fix += f" For splits that are folders or files, set source.split to `{BY_PATHS}`."
        raise RecipeError(f"{label} has {', and '.join(problems)}. Its columns are: {names}.{fix}")


def _warn_of_unused(chunk: Chunk, recipe: Recipe, request: Request) -> None:
    others = {*map(folded, recipe.source.ignore), *(() if recipe.has_captions else (*TURN_COLUMNS, *MEDIA_COLUMNS))}
    urls = not recipe.has_captions
    for name in unused_media(chunk.glimpse, lambda name: request.expects(name) or folded(name) in others, urls):
        request.notes.warn(
            f"unused {name}",
            f"The column {name[:60]!r} looks like media, and is not used. Name it in source.media or source.hint, "
            "or list it in source.ignore.",
        )


def _fill_splits(rows: list[SourceRow], chunk: Chunk, source: Source, table: str) -> None:
    for row in rows:
        row.table = table
    if source.group and not source.groups_by_media:
        for row, cell in zip(rows, chunk.column(source.group), strict=True):
            row.group = as_key(cell)
    for row, cell in zip(rows, chunk.column(source.split), strict=True) if source.split else ():
        text = as_key(cell) or ""
        row.split = row.split_by_paths() if source.split == BY_PATHS else split_named(text)
        if row.split is None and not row.fault:
            what = "The row's path has" if source.split == BY_PATHS else f"The row's split, {text[:40]!r}, is"
            row.fault = BadSample("unreadable", f"{what} none of train, restval, val, validation, dev and test.")
        elif source.split == BY_PATHS and source.caption == FOLDER_COLUMN and not table and not row.fault:
            folder = posixpath.dirname(str(row.media[0]))
            if split_of_paths("", f"{folder}/") and not split_of_paths("", f"{posixpath.dirname(folder)}/"):
                row.fault = BadSample("no_caption", "The file is in its split's own folder, and not in a class's.")


def _rows(chunk: Chunk, recipe: Recipe, label: str) -> list[SourceRow]:
    """Filled a column at a time, which keeps the work for each cell small."""
    source = recipe.source
    rows = [SourceRow(None, None, [], [], {}) for _ in range(chunk.size)]
    for number, fault in chunk.faults.items():
        rows[number].fault = fault

    def cells(name: str) -> Iterator[tuple[SourceRow, Any]]:
        return zip(rows, chunk.column(name), strict=True)

    if NAME_COLUMN in chunk.columns:
        for row, cell in cells(NAME_COLUMN):
            row.name = as_key(cell)
    if source.key:
        for row, cell in cells(source.key):
            row.key = as_key(cell)
            if row.key is None:
                row.fault = row.fault or BadSample("missing", f"The cell of the key column {source.key!r} is empty.")
    as_typed = (*recipe.captions.template_columns, *(source.caption_columns if recipe.made_captions else ()))
    needs = (name for column in recipe.columns.values() for name in column.needs)
    for name in dict.fromkeys((*source.keep, *recipe.filters.columns, *as_typed, *needs, *recipe.columns)):
        decimal_comma = chunk.decimal_comma and name not in as_typed
        for row, cell in cells(name):
            # A new made column that the source lacks must leave the rows as they were planned.
            if cell is not None or name not in recipe.columns:
                row.columns[name] = with_decimal_point(cell) if decimal_comma and isinstance(cell, str) else plain(cell)
    if not recipe.has_captions:
        _fill_conversations(rows, chunk, recipe, label.lower().removesuffix(".gz").endswith(".jsonl"))
        return rows
    for name in source.caption_columns:
        for row, cell in cells(name):
            try:
                row.texts += [cell] if type(cell) is str and "[" not in cell else as_captions(cell, name)
            except BadSample as fault:
                row.fault = row.fault or fault.with_traceback(None)
    if (template := recipe.captions.template) and not recipe.captions.uses_caption and not recipe.made_captions:
        for row in rows:
            # The template will take the place of whatever stands here.
            row.texts = row.texts if any(map(str.strip, row.texts)) else [template]
    for name in filter(None, (source.media, source.hint)):
        for row, cell in cells(name):
            try:
                row.media.append(as_media(cell, name))
            except BadSample as fault:
                row.fault = row.fault or fault.with_traceback(None)
    if source.start or source.end:
        starts, ends = (chunk.column(name) if name else [None] * chunk.size for name in (source.start, source.end))
        for row, start, end in zip(rows, starts, ends, strict=True):
            try:
                row.span = as_span(start, end)
            except BadSample as fault:
                row.fault = row.fault or fault.with_traceback(None)
    return rows


def _fill_conversations(rows: list[SourceRow], chunk: Chunk, recipe: Recipe, json_lines: bool) -> None:
    columns = {name: chunk.column(name) for name in map(folded, chunk.columns)}
    if name := _conversation_media(recipe):
        columns.pop("images", None)
        columns["images" if folded(name) == "images" else "image"] = chunk.column(name)
    for made in recipe.columns:
        # The source's cells would stand in for the column's values.
        if any(is_part_of_conversation(folded(made), cell) for cell in columns.get(folded(made), ())):
            raise RecipeError(
                f"The column `{made}` has the name of a column of the source that is part of the conversations. "
                "Give it another under `columns`."
            )
    for number, row in enumerate(rows):
        record = {name: cells[number] for name, cells in columns.items() if cells[number] is not None}
        try:
            row.conversation, row.media = parse_conversation(record, img_tags=json_lines or not _is_llava(record))
        except BadSample as fault:
            row.fault = row.fault or fault.with_traceback(None)


def _is_llava(record: dict[str, Any]) -> bool:
    """LLaVA's `human` asks about HTML now and then, so there an `<img>` tag is text. In SteerLM it is a picture."""
    turns = record.get("conversations")
    return isinstance(turns, list) and any(isinstance(turn, dict) and turn.get("from") == "human" for turn in turns[:2])


def _move_into(subfolder: str, rows: list[SourceRow]) -> None:
    """Each table's paths start at its own folder, and the whole source has one root."""
    for row in rows:
        row.media = [
            f"{subfolder}/{item}" if isinstance(item, str) and not (is_url(item) or is_absolute(item)) else item
            for item in row.media
        ]
