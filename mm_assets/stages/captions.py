"""`captions`: each row's captions as the text encoder and the trainer get them."""

from __future__ import annotations

import html
import re
import string
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice

import pyarrow as pa

from mm_assets.engine.checks import Table
from mm_assets.engine.documents import read_table, write_table
from mm_assets.engine.plan import Plan
from mm_assets.engine.receipts import Receipt
from mm_assets.engine.rows import Row
from mm_assets.engine.shard import Outcome, ShardRun
from mm_assets.engine.stage import DryRun, Preview, Stage
from mm_assets.errors import BadSample
from mm_assets.fingerprints import fingerprint
from mm_assets.recipe import Recipe, model
from mm_assets.report.excerpts import excerpt
from mm_assets.sources.columns import cast
from mm_assets.sources.filters import outside
from mm_assets.storage import Storage

_VERSION = 1
_SHOWN = 10
_SCHEMA = pa.schema([("key", pa.string()), ("captions", pa.list_(pa.string()))])
# What a terminal takes as an order: colours and cursor moves, links and titles, and the choice of a character set.
_ANSI = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[()][0-2AB])")
# Control characters that are not white space, and marks with no glyph. Joiners stay: emoji and Persian need them.
_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\u200b\ufeff]")


class Captions(Stage):
    name = "captions"
    description = "Each row's captions, cleaned and put into the recipe's template."

    def settings(self, plan: Plan) -> object:
        return _VERSION, self.recipe.captions.listed(*model.CAPTION_KEYS)

    def run(self, run: ShardRun) -> Outcome:
        records = [{"key": row.key, "captions": captions_of(row, self.recipe.captions)} for row in run.rows]
        file = write_table(run.storage, f"{run.new_stem()}.parquet", _SCHEMA, records)
        return Outcome(fingerprint(records), {"captions": file}, len(records), encoded=len(records))

    def hand_on(self, run: ShardRun, rows: list[Row]) -> list[Row]:
        table = read_table(run.storage, run.inputs[self.name].files["captions"])
        captions = {record["key"]: record["captions"] for record in table}
        return [replace(row, texts=captions.get(row.key, [])) for row in rows]

    def foresee(self, dry: DryRun, rows: list[Row]) -> list[Row]:
        return [replace(row, texts=captions_of(row, self.recipe.captions)) for row in rows]

    def preview(self, storage: Storage, receipt: Receipt) -> Preview:
        records = read_table(storage, receipt.files["captions"])
        return Preview(caption_table((record["key"], caption) for record in records for caption in record["captions"]))


def caption_table(captions: Iterable[tuple[str, str]]) -> dict[str, Table]:
    """For a preview, the first few of these keys and captions."""
    rows = [(excerpt(key), excerpt(caption)) for key, caption in islice(captions, _SHOWN)]
    return {"captions": Table(("key", "caption"), rows)}


def _safe(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", _ANSI.sub("", text))).split())


def _as_wan(text: str) -> str:
    import ftfy

    return " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split())


_CLEANERS: dict[str, Callable[[str], str]] = {"safe": _safe, "wan": _as_wan, "none": str}


def clean(text: str, settings: model.Captions) -> str:
    """Empty for a blank caption."""
    cleaned = _CLEANERS[settings.clean](text)
    return "" if cleaned.isspace() else cleaned


def compose(text: str, row: Row, settings: model.Captions) -> str:
    """A cleaned caption in the recipe's template, after its prefix."""
    if not settings.template and not settings.prefix:
        return text
    pieces = [settings.prefix]
    for literal, name, _, _ in string.Formatter().parse(settings.template or "{caption}"):
        value = text if name == "caption" else cast(row.columns.get(name), "str") if name else None
        pieces += [literal, "" if value is None else str(value)]
    return _CLEANERS[settings.clean]("".join(pieces))


def captions_of(row: Row, settings: model.Captions) -> list[str]:
    return [compose(cleaned, row, settings) for text in row.texts if (cleaned := clean(text, settings))]


def screen_captions(row: Row, recipe: Recipe) -> Row | BadSample:
    """The row with those of its captions that can be used, or why it has none."""
    if row.conversation is not None:
        return row
    usable, fault = [], None
    for text in row.texts:
        if length := len(clean(text, recipe.captions)):
            if beyond := outside("The caption's length", length, recipe.filters.caption_length, "caption_length"):
                fault = beyond
            else:
                usable.append(text)
    if not usable:
        return fault or BadSample("no_caption", "The caption is missing or blank.")
    return row if len(usable) == len(row.texts) else replace(row, texts=usable)
