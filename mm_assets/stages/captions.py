"""`captions`: each row's captions as the text encoder and the trainer get them."""

from __future__ import annotations

import html
import re
import string
import unicodedata
from collections.abc import Callable

import pyarrow as pa

from mm_assets.fingerprints import fingerprint
from mm_assets.recipe.model import Captions
from mm_assets.sources.columns import cast
from mm_assets.stages.documents import read_table, write_table
from mm_assets.stages.rows import Row
from mm_assets.stages.stage import RAW, Outcome, ShardRun, Stage

_SCHEMA = pa.schema([("key", pa.string()), ("captions", pa.list_(pa.string()))])
# Control characters that are not white space, and marks with no glyph. Joiners stay: emoji and Persian need them.
_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\u200b\ufeff]")


def _safe(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).split())


def _as_wan(text: str) -> str:
    import ftfy

    return " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split())


_CLEANERS: dict[str, Callable[[str], str]] = {"safe": _safe, "wan": _as_wan, "none": str}


def clean(text: str, settings: Captions) -> str:
    """Empty for a blank caption."""
    cleaned = _CLEANERS[settings.clean](text)
    return "" if cleaned.isspace() else cleaned


def compose(text: str, row: Row, settings: Captions) -> str:
    """A cleaned caption in the recipe's template, after its prefix."""
    if not settings.template and not settings.prefix:
        return text
    pieces = [settings.prefix]
    for literal, name, _, _ in string.Formatter().parse(settings.template or "{caption}"):
        value = text if name == "caption" else cast(row.columns.get(name), "str") if name else None
        pieces += [literal, "" if value is None else str(value)]
    return _CLEANERS[settings.clean]("".join(pieces))


def captions_of(row: Row, settings: Captions) -> list[str]:
    return [compose(cleaned, row, settings) for text in row.texts if (cleaned := clean(text, settings))]


def load_captions(run: ShardRun) -> dict[str, list[str]]:
    """The captions of the run's shard, by key."""
    table = read_table(run.storage, run.inputs[CAPTIONS.name].files["captions"])
    return {record["key"]: record["captions"] for record in table}


def _run(run: ShardRun) -> Outcome:
    records = [{"key": row.key, "captions": captions_of(row, run.recipe.captions)} for row in run.rows()]
    file = write_table(run.storage, f"{run.new_stem()}.parquet", _SCHEMA, records)
    return Outcome(fingerprint(records), {"captions": file}, len(records), encoded=len(records))


CAPTIONS = Stage(
    name="captions",
    description="Each row's captions, cleaned and put into the recipe's template.",
    follows=(RAW,),
    settings=lambda recipe, plan: (1, recipe.captions.model_dump()),
    run=_run,
)
