"""One pass over the source: its rows go to a temporary file, and a few numbers for each stay in memory."""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import os
from array import array
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import numpy.typing as npt

from mm_assets.engine.lookup import ResultIndex
from mm_assets.engine.plan import Reading
from mm_assets.engine.rows import MediaRef, Row
from mm_assets.fingerprints import hash64
from mm_assets.planning.exclusions import Exclusions
from mm_assets.recipe import Recipe
from mm_assets.report.excerpts import excerpt
from mm_assets.sources.columns import ColumnTypes, StrayTexts
from mm_assets.sources.filters import column_fault, length_fault
from mm_assets.sources.keys import Hashes, group_links, linked, media_name, naming, repeated_key, validation_ranks
from mm_assets.sources.locator import Locator
from mm_assets.sources.notes import Notes
from mm_assets.sources.rows import read_rows
from mm_assets.sources.splits import SPLITS
from mm_assets.urls import is_url
from mm_assets.words import counted, some

EXAMPLES = 24
"""Rows from which sizes are estimated."""

_EXAMPLE_BYTES = 64 * 1024**2

_encode = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode


class Scan:
    """The source's rows, by their number in it."""

    ids: Hashes
    """Hash of each row's key."""
    splits: npt.NDArray[np.uint8]
    """Each row's position in `SPLITS`."""
    files: Hashes
    """Hash of each row's video, where rows cut clips from longer files; else empty."""
    contents: Hashes
    usable: npt.NDArray[np.bool_]

    def __init__(
        self, recipe: Recipe, spill: IO[bytes], keep_bytes: bool, stored: ResultIndex, out: Exclusions
    ) -> None:
        """The table's own media is spilled only with `keep_bytes`, and only if the last plan has not `stored` it."""
        self._recipe, self._spill, self.stored = recipe, spill, stored
        self.several_captions = len(recipe.source.caption_columns) > 1
        self.watches_files = False
        self.fetches = is_url(recipe.source.root or recipe.source.path)
        self.table_bytes = 0
        """What the usable rows take, with the media that the table itself holds."""
        self.examples: list[int] = []
        """The first rows that hold their own media. Their bytes are kept even without `keep_bytes`."""
        self._first_use: dict[int, int] = {}
        self._excluded: dict[int, str] = {}
        self._notes, self._strays, self._digest = Notes(), StrayTexts(), hashlib.sha256()
        groups = self._read(keep_bytes)
        named = self._named_like(out)
        self._repeated = np.zeros(len(self.ids), np.bool_)
        if recipe.source.key is None and recipe.has_captions:
            self._repeated[_repeats(self.ids)] = True
            for number in np.flatnonzero(self._repeated):
                self.ids[number] = hash64(self.row(int(number)).key)
        self._mark_duplicates()
        excluded = self._exclude(out, named)
        self._settle_splits(groups)
        self.reading, self.transform_seconds = self._reading(out, excluded), self._notes.transform_seconds

    def __len__(self) -> int:
        return len(self.ids)

    def row(self, number: int) -> Row:
        name, media, texts, columns, span, conversation, _ = self._record(number)
        refs = [MediaRef(*ref[:3]) for ref in media]
        if not name:
            name = f"(row {number})"
        elif self._repeated[number]:
            name = repeated_key(name, texts, span, [ref.name for ref in refs[1:]])
        return Row(name, refs, texts, columns, tuple(span) if span else None, conversation)

    def embedded(self, number: int) -> Iterator[tuple[str, bytes | None]]:
        """The digest and content of the row's media that the table itself holds. None is for what is `stored`."""
        position = self._offsets[number] + self._lengths[number]
        for _, _, digest, *size in self._record(number)[1]:
            if size and self.stored.first(digest):
                yield digest, None
            elif size:
                yield digest, os.pread(self._spill.fileno(), size[0], position)
                position += size[0]

    def rejects(self) -> Iterator[dict[str, Any]]:
        """The rows that get no shard, in order."""
        for number in map(int, np.flatnonzero(~self.usable)):
            if number in self._excluded:
                fault = ("excluded", self._excluded[number])
            elif number in self._first_use:
                fault = ("duplicate_key", f"Row {self._first_use[number]} has the same key.")
            else:
                fault = self._record(number)[-1]
            yield {"key": self.row(number).key, "row": number, "reason": fault[0], "detail": fault[1]}

    def _record(self, number: int) -> list[Any]:
        record: list[Any] = json.loads(os.pread(self._spill.fileno(), self._lengths[number], self._offsets[number]))
        return record

    def _read(self, keep_bytes: bool) -> Hashes:
        """Returns the hash of each row's group."""
        recipe, source = self._recipe, self._recipe.source
        locator, types, fillable, made = Locator(recipe), ColumnTypes(), ColumnTypes(), recipe.columns
        # A made column has its own type, and its own stage applies its filter.
        kept = sorted(set(source.keep).difference(made))
        needed = sorted({name for column in made.values() for name in column.needs}.difference(made))
        bounds = {name: bounds for name, bounds in recipe.filters.columns.items() if name not in made}
        ids, groups, files, contents, usable = array("Q"), array("Q"), array("Q"), array("Q"), array("B")
        self._offsets, self._lengths, position = array("Q"), array("I"), 0
        splits, links, groups_by_media = array("B"), array("Q"), source.groups_by_media
        for row in itertools.islice(itertools.chain.from_iterable(read_rows(recipe, self._notes)), source.limit):
            fault = row.fault or length_fault(row.texts, recipe.limits) or column_fault(row.columns, bounds)
            media = [self._reference(cell, locator, look=not fault and not source.immutable) for cell in row.media]
            names = [media_name(ref[0], ref[2]) for ref in media]
            named = naming(row, names, groups_by_media)
            if fault:
                texts, verdict = [text[:1000] for text in row.texts], (fault.reason, fault.detail)
            else:
                texts, verdict = row.texts, None
                self.several_captions |= len(texts) > 1
            if row.columns and not row.fault:
                types.observe(typed := {name: row.columns.get(name) for name in (*kept, *needed)})
                self._strays.observe(typed)
                fillable.observe({name: row.columns.get(name) for name in made})
            record = _encode([named.key, media, texts, row.columns, row.span, row.conversation, verdict]).encode()
            ids.append(hash64(named.key))
            groups.append(ids[-1] if named.group is named.key else hash64(named.group))
            if groups_by_media:
                links.extend(group_links(row, names))
            splits.append(SPLITS.index(row.split) if row.split else 0)
            if source.start or source.end:
                files.append(hash64("".join(names[:1])))
            contents.append(hash64(record))
            usable.append(not fault)
            self._digest.update(functools.reduce(lambda text, ref: text.replace(ref[1].encode(), b""), media, record))
            self._offsets.append(position)
            self._lengths.append(len(record))
            position += self._spill.write(record)
            if not fault:
                embedded = [cell for cell in row.media if isinstance(cell, bytes)]
                self.table_bytes += len(record) + sum(map(len, embedded))
                has_room = len(self.examples) < EXAMPLES and self.table_bytes < _EXAMPLE_BYTES
                if embedded and (has_room or not self.examples):
                    self.examples.append(len(ids) - 1)
                elif not keep_bytes:
                    continue
                held = ((cell, ref) for cell, ref in zip(row.media, media, strict=True) if isinstance(cell, bytes))
                position += sum(self._spill.write(cell) for cell, ref in held if not self.stored.first(ref[2]))
        self._spill.flush()
        self.ids, self.files, self.contents = (np.frombuffer(values, np.uint64) for values in (ids, files, contents))
        self.usable, self.splits = np.frombuffer(usable, np.bool_), np.frombuffer(splits, np.uint8)
        self.column_types = {name: types.types().get(name, "str") for name in kept}
        self.source_types = {name: types.types().get(name, "str") for name in needed} | fillable.types_to_fill()
        # Captions are text even where all are numbers.
        self.source_types |= {name: "str" for name in source.caption_columns if name in self.source_types}
        return linked(np.frombuffer(groups, np.uint64), links)

    def _settle_splits(self, groups: Hashes) -> None:
        """A group goes whole to the most held-out split that the source gives one of its rows, or else by its hash."""
        source = self._recipe.source
        if source.split and source.group:
            given = self.splits.copy()
            for split in range(1, len(SPLITS)):
                self.splits[np.isin(groups, groups[given == split])] = split
            if len(moved := np.flatnonzero((self.splits != given) & self.usable)):
                self._notes.warn(
                    "groups",
                    f"source.group moves {counted(len(moved), 'row')}, such as {excerpt(self.row(int(moved[0])).key)}, "
                    "out of the split that the source gives, to join rows of the same group in `val` or `test`. "
                    "Mend the source's splits, or remove source.group to keep them.",
                )
        self.splits[(self.splits == 0) & (validation_ranks(groups) < self._recipe.validation)] = SPLITS.index("val")

    def _reference(self, cell: str | bytes, locator: Locator, look: bool) -> list[Any]:
        if isinstance(cell, bytes):
            return ["", "", hashlib.sha256(cell).hexdigest(), len(cell)]
        signature = locator.signature(cell) if look else ""
        self.watches_files |= bool(signature)
        self.fetches = self.fetches or is_url(cell)
        return [cell, signature, ""]

    def _named_like(self, out: Exclusions) -> npt.NDArray[np.intp]:
        """The rows that may be excluded. Call it while a default key that repeats still has the hash of its file."""
        names = {name for key in out.keys for name in (key, key.rpartition("#")[0])}
        return np.flatnonzero(np.isin(self.ids, np.fromiter(map(hash64, names), np.uint64)))

    def _exclude(self, out: Exclusions, numbers: npt.NDArray[np.intp]) -> set[str]:
        """Returns the keys that were found. A row stays out when other rows begin or cease to share its file."""
        found, keys = set(), out.keys
        for number in map(int, numbers):
            row, name = self.row(number), self._record(number)[0]
            repeated = repeated_key(name, row.texts, row.span, [ref.name for ref in row.media[1:]])
            if matches := keys.intersection((row.key, name, repeated)):
                self._excluded[number], self.usable[number] = min(map(out.detail, matches)), False
                found |= matches
        return found

    def _reading(self, out: Exclusions, found: set[str]) -> Reading:
        warnings = list(self._notes.warnings.values())
        warnings += [
            f"The column `{name}` is text in every row, since among its numbers it has {excerpt(cell, 60)!r}. "
            "Mend or empty such cells."
            for name, cell in self._strays.found().items()
        ]
        matched = {out.lines[key] for key in found.intersection(out.lines)}
        unmatched = [excerpt(line) for line in dict.fromkeys(out.lines.values()) if line not in matched]
        if unmatched and not self._recipe.source.limit:
            warnings.append(
                f"No row has the key of {counted(len(unmatched), 'line')} of the exclude file: {some(unmatched)}. "
                "Correct or remove those lines."
            )
        digests = {"rows": self._digest.hexdigest(), "transform": self._notes.digest, "exclude": out.digest}
        state = hashlib.sha256(self.contents.tobytes() + out.digest.encode()).hexdigest()
        dropped = max(self._notes.given - self._notes.returned, 0)
        return Reading({name: digest for name, digest in digests.items() if digest}, state, dropped, warnings)

    def _mark_duplicates(self) -> None:
        """Equal hashes only point at the rows whose keys have to be compared."""
        first_use: dict[str, int] = {}
        previous = None
        for number in map(int, _repeats(self.ids)):
            if self.ids[number] != previous:
                first_use, previous = {}, self.ids[number]
            first = first_use.setdefault(self.row(number).key, number)
            if first != number:
                self._first_use[number] = first
                self.usable[number] = False


def _repeats(hashes: Hashes) -> npt.NDArray[np.intp]:
    """The positions of the hashes that occur more than once: equal ones together, each in its order."""
    order = np.argsort(hashes, kind="stable")
    ranked = hashes[order]
    same = ranked[1:] == ranked[:-1]
    repeated: npt.NDArray[np.intp] = order[np.append(same, False) | np.insert(same, 0, False)]
    return repeated
