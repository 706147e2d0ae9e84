"""How to read a source, for `mm-assets init`: which columns are its media, captions, keys and splits."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

from mm_assets.errors import BadSample, RecipeError
from mm_assets.recipe.loading import make_recipe
from mm_assets.recipe.model import Recipe, Task
from mm_assets.sources.cells import as_span, unpacked
from mm_assets.sources.chunks import NAME_COLUMN, Chunk, Request
from mm_assets.sources.conversations import holds_conversations
from mm_assets.sources.files import SourceFile, is_zipped, source_folder
from mm_assets.sources.formats import Contents, find_contents, read_chunks
from mm_assets.sources.local_files import is_absolute
from mm_assets.sources.lookups import folded
from mm_assets.sources.media_folder import FOLDER_COLUMN
from mm_assets.sources.rows import SourceRow, read_rows
from mm_assets.sources.scoring import (
    CAPTION_WORDS,
    FOLDER_WORDS,
    KEY_WORDS,
    SPLIT_WORDS,
    caption_score,
    is_accessory,
    is_aesthetic_score,
    media_score,
    name_score,
)
from mm_assets.sources.splits import split_named
from mm_assets.sources.suffixes import PICTURES, VIDEOS, names_media, suffix_of
from mm_assets.sources.survey import survey
from mm_assets.sources.text import NotText
from mm_assets.sources.whereabouts import Place, locate, scattered
from mm_assets.urls import is_url, public_url
from mm_assets.words import some

EXAMPLES = 20
_SAMPLE_ROWS = 200
_TIME = re.compile(r"(?:clip_)?(start|end)(?:_?time|_s|_secs?|_seconds)?")
_VIDEO_PAGE = re.compile(r"https?://([\w-]+\.)?(youtube\.com|youtu\.be)/")

Sample = dict[str, list[Any]]
"""The first cells of each column that are not null."""


@dataclass(frozen=True)
class Guess:
    task: Task
    source: dict[str, Any]
    """The keys of the recipe's `source` that were found. A relative `root` starts at the working directory."""
    columns: tuple[str, ...]
    rows: int
    examples: list[SourceRow]
    warnings: list[str]
    """The guesses that may well be wrong."""
    uncaptioned: Literal["pictures", "footage"] | None = None
    """What a folder without captions holds. It is footage if any file is a video."""


def guess_source(path: str) -> Guess:
    """Look at a source, whose relative path starts at the working directory. Reads it to its end."""
    contents = find_contents(_recipe(path, "diffusion", {}))
    # A table that is UTF-8 can be streamed. Caption files, in a folder or a tar, each have their own encoding.
    if contents.tables and not contents.tables[0].name.endswith((".tar", ".tgz", ".tar.gz")):
        try:
            return _guess(path, contents, "utf-8")
        except NotText:
            pass
    return _guess(path, contents, None)


def _guess(path: str, contents: Contents, encoding: str | None) -> Guess:
    first, chunk, header = _first_chunk(contents, path, encoding)
    recipe = _recipe(path, "diffusion", {})
    is_here = not (is_url(source_folder(recipe)) or is_zipped(recipe))
    tables = sorted(contents.tables, key=lambda table: table.name != first) if is_here else []
    sample, warnings = _sample(chunk, nested=False), list[str]()
    columns = tuple(sample)
    task: Task = "conversation" if (has_turns := holds_conversations(sample)) else "diffusion"
    source: dict[str, Any] = {"encoding": encoding, "header": header}
    if contents.media:
        source |= {"media": "media", "caption": _folder_caption(contents, warnings)}
    elif has_turns:
        source["root"] = _conversation_root(path, tables, source, warnings)
    else:
        sample = _sample(chunk, nested=True)

        def cells(table: SourceFile, way: str) -> Sequence[Any]:
            chunks = read_chunks(Contents([table], []), Request(encoding=encoding, header=header))
            found = chunk if table.name == first else next((each for _, _, each in chunks if each.size), None)
            return found.column(way) if found else ()

        source |= _media(path, tables, cells, sample, warnings)
        source["caption"] = _caption(path, sample, source["media"], not header, warnings)
        source |= _clips(sample, source["caption"], chunk.column(source["media"]))
    if header and {source.get("media"), source.get("caption")} <= set(header):
        names = {source[key]: key for key in ("media", "caption")}
        columns = tuple(names.get(name, name) for name in header)
        source |= {"header": columns, "media": "media", "caption": "caption"}
    keys = [name for name in columns if name_score(name, KEY_WORDS) and name not in source.values()]
    keys.sort(key=lambda name: -name_score(name, KEY_WORDS))
    found = survey(_recipe(path, task, source), keys, [name for name in columns if name_score(name, SPLIT_WORDS)])
    if found.ignored_splits:
        warnings.append(
            "Some paths have a name such as `val` or `test`, but too few rows have a split for the recipe to use them. "
            "If those are splits, set source.split to `paths`, which sets the other rows aside."
        )
    encodings = {name.removesuffix("-variants") for name in found.encodings}
    source |= {
        "key": found.key,
        "keep": tuple(name for name in columns if is_aesthetic_score(name, sample.get(name, [])))[:1],
        "split": found.split,
        "group": "media" if found.media_repeat else None,
        # Another guess would be trusted in silence once it stood in the recipe.
        "encoding": encodings.pop() if encodings in ({"utf-8"}, {"utf-16"}) else None,
    }
    source = {key: value for key, value in source.items() if value}
    examples = list(islice(chain.from_iterable(read_rows(_recipe(path, task, source))), EXAMPLES))
    is_bare = contents.media and source["caption"] != FOLDER_COLUMN and not any(text for _, text in contents.media)
    kind: Literal["pictures", "footage"] = "footage" if _has_videos(contents) else "pictures"
    return Guess(task, source, columns, found.rows, examples, warnings, kind if is_bare else None)


def _has_videos(contents: Contents) -> bool:
    return any(suffix_of(file.name) in VIDEOS for file, _ in contents.media)


def _recipe(path: str, task: Task, source: dict[str, Any]) -> Recipe:
    data = {"name": "guess", "task": task, "output": "out", "source": {"path": path, **source}}
    return make_recipe(data, Path.cwd())


def _first_chunk(contents: Contents, path: str, encoding: str | None) -> tuple[str, Chunk, tuple[str, ...]]:
    """Its table's name within the source; and names for its columns, if it has no header."""
    request = Request(encoding=encoding)
    first = next(((table, chunk) for _, table, chunk in read_chunks(contents, request) if chunk.size), None)
    if header := tuple(f"column_{number + 1}" for number in range(request.notes.unnamed_columns)):
        chunks = read_chunks(contents, Request(encoding=encoding, header=header))
        first = next(((table, chunk) for _, table, chunk in chunks if chunk.size), None)
    if first is None:
        raise RecipeError(f"The source {public_url(path)} has no rows.")
    return *first, header


def _sample(chunk: Chunk, nested: bool) -> Sample:
    """With `nested`, the fields of objects are columns too, and the name of a class stands for its number."""

    def cells(name: str) -> list[Any]:
        return [cell for cell in chunk.column(name) if cell is not None][:_SAMPLE_ROWS]

    def fields(name: str) -> Iterator[str]:
        items = (item for cell in map(unpacked, cells(name)) for item in (cell if isinstance(cell, list) else [cell]))
        objects = (item for item in items if isinstance(item, dict) and not {"bytes", "path"} <= item.keys())
        return (f"{name}.{field}" for field in dict.fromkeys(field for item in objects for field in item))

    names = [name for name in chunk.columns if name != NAME_COLUMN]
    if nested:
        names = [each for name in names if f"{name}.name" not in names for each in (name, *islice(fields(name), 50))]
    return {name: cells(name) for name in names}


def _folder_caption(contents: Contents, warnings: list[str]) -> str:
    """Pictures without captions may be sorted into a folder for each class."""
    if any(sidecar for _, sidecar in contents.media):
        return "caption"
    parents = {posixpath.dirname(file.name) for file, _ in contents.media}
    classes = sorted({posixpath.basename(parent) for parent in parents})
    if "" in classes or len(classes) < 2 or all(map(split_named, classes)):
        return "caption"
    if _has_videos(contents):
        warnings.append(f"If the folders are classes ({some(classes)}), `caption: folder` makes them the captions.")
        return "caption"
    warnings.append(
        f"There are no caption files, so each caption is the name of its file's folder: {some(classes)}. "
        "captions.template can add words, as in `a photo of a {caption}`."
    )
    return FOLDER_COLUMN


def _media(
    path: str,
    tables: list[SourceFile],
    cells: Callable[[SourceFile, str], Sequence[Any]],
    sample: Sample,
    warnings: list[str],
) -> dict[str, Any]:
    """The column or template of the media, and their root. Bytes come first, then files that are here, then URLs.

    `tables` is empty unless the source is on this disk.
    """
    scores = {name: score for name, found in sample.items() if found and (score := media_score(name, found))}
    ranked = sorted(scores, key=lambda name: -scores[name])
    if ranked and any(isinstance(cell, bytes | dict) for cell in sample[ranked[0]]):
        return {"media": ranked[0]}
    is_pages = bool(ranked) and all(_VIDEO_PAGE.match(str(cell)) for cell in sample[ranked[0]])
    folders = [name for name in sample if name_score(name, FOLDER_WORDS)]
    files = [
        name for name in ranked if not is_accessory(name) and any(names_media(str(cell)) for cell in sample[name])
    ][:3]
    # A column of folders goes first, since the first rows may all be in one of them.
    ways = [*(f"{{{folder}}}/{{{name}}}" for folder in folders for name in files if name != folder), *ranked[:1]]
    if not files and (is_pages or not ranked):
        ids = [name for name in sample if name_score(name, KEY_WORDS)]
        ways += [f"{{{name}}}.{suffix}" for name in ids for suffix in ("mp4", "jpg")]
    ways += files
    if tables and (place := locate(tables, ways, cells)):
        way = place.way
        if place.prefix:
            way = f"{place.prefix}/{way if '{' in way else f'{{{way}}}'}"
        return {"media": way, "root": _root(path, place, warnings)}
    best = _best(sample, media_score, "pictures or videos (paths, URLs or bytes)", path, sample)
    if is_pages:
        warnings.append(
            f"The column {best!r} links to YouTube's pages, which are not files. Download the videos beside the "
            "table, each named by its id, and run init again."
        )
    is_lost = tables and not any(is_url(str(cell)) or is_absolute(str(cell)) for cell in sample[best])
    if urls := next((name for name in files if is_lost and all(is_url(str(cell)) for cell in sample[name])), None):
        warnings.append(f"The files that {best!r} names are not here, so a build will download those of {urls!r}.")
    return {"media": urls or best}


def _root(path: str, place: Place | None, warnings: list[str]) -> str | None:
    if not (place and place.roots):
        return None
    names = [os.path.relpath(root) for root in place.roots]
    if len(names) > 1:
        warnings.append(f"Several folders have files of the media's names: {some(names)}. Set source.root to one.")
        return None
    warnings.append(
        f"The media are not beside the table. Files of their names are in {names[0]}, which is source.root."
    )
    return str(place.roots[0]) if os.path.isabs(path) else names[0]


def _conversation_root(path: str, tables: list[SourceFile], source: dict[str, Any], warnings: list[str]) -> str | None:
    def cells(table: SourceFile, _: str) -> list[Any]:
        with suppress(RecipeError):
            rows = next(read_rows(_recipe(table.location, "conversation", source)))
            return [cell for row in rows for cell in row.media]
        return []

    if (place := locate(tables, ["media"], cells) if tables else None) and place.prefix:
        raise scattered()
    return _root(path, place, warnings)


def _caption(path: str, sample: Sample, media: str, is_named: bool, warnings: list[str]) -> str:
    others = {name: cells for name, cells in sample.items() if name != media}
    caption = _best(others, caption_score, "captions", path, sample)
    if is_named and not name_score(caption, CAPTION_WORDS):
        warnings.append(
            f"No column is named like a caption. source.caption is {caption!r}, which has the most words, such as "
            f"{str(sample[caption][0])[:60]!r}."
        )
    return caption


def _clips(sample: Sample, caption: str, media: Sequence[Any]) -> dict[str, Any]:
    """The columns that cut clips from longer videos: two of times, or one that lists a pair for each caption."""
    if all(isinstance(cell, str) and suffix_of(cell) in PICTURES for cell in media):
        return {}
    times = {match[1]: name for name in sample if (match := _TIME.fullmatch(folded(name)))}
    if len(times) == 2 and all(_is_span([cell, None]) for name in times.values() for cell in sample[name]):
        return times
    lists = {name: [unpacked(cell) for cell in cells] for name, cells in sample.items()}
    lengths = {name: [len(c) if isinstance(c, list) else None for c in cells] for name, cells in lists.items()}
    for name, cells in lists.items():
        if cells and name_score(name, ("timestamp", "timestamps", "time", "times", "span", "spans", "segment")):
            if all(map(_is_span, cells)):
                return {"start": f"{name}.0", "end": f"{name}.1"}
            if all(isinstance(cell, list) and all(map(_is_span, cell)) for cell in cells) and any(lengths[caption]):
                others = (other for other in lists if lengths[other] == lengths[name] and "." not in other)
                explode = tuple(dict.fromkeys((name, caption.partition(".")[0], *others)))
                return {"explode": explode, "start": f"{name}.0", "end": f"{name}.1"}
    return {}


def _is_span(cell: Any) -> bool:
    try:
        return isinstance(cell, list) and len(cell) == 2 and {as_span(time, None) for time in cell} != {None}
    except BadSample:
        return False


def _best(among: Sample, score: Callable[[str, list[Any]], float], what: str, path: str, sample: Sample) -> str:
    scores = {name: score(name, cells) for name, cells in among.items() if cells}
    if not any(scores.values()):
        raise RecipeError(
            f"No column of {public_url(path)} looks like {what}. Its columns are: {', '.join(map(repr, sample))}. "
            "Name the columns `media` and `caption`, or write a recipe that sets source.media and source.caption."
        )
    return max(scores, key=scores.__getitem__)
