"""For `mm-assets init`: where a table's media lie, if not beside it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from mm_assets.errors import RecipeError
from mm_assets.sources.chunks import TABLE_COLUMN
from mm_assets.sources.files import SourceFile
from mm_assets.sources.local_files import is_absolute
from mm_assets.sources.outputs import Outputs
from mm_assets.urls import is_url

_MOST_FOLDERS = 500
_MOST_ENTRIES = 2000
_OTHER_TABLES = 8
_PROBES = 12


class Place(NamedTuple):
    way: str
    roots: list[Path]
    """The folders that have the media of all tables. None are listed where each table's paths start at its own."""
    prefix: str = ""
    """The folder to put before each path."""


def locate(
    tables: Sequence[SourceFile], ways: Sequence[str], cells: Callable[[SourceFile, str], Sequence[Any]]
) -> Place | None:
    """Which of `ways`, each a column or a template, finds files on this disk, and where.

    `cells` gives a table's first cells. The first table chooses the way, and a few others have to agree with it.
    """
    first, *others = tables
    if not (best := _find_media(_home(first), {way: cells(first, way) for way in ways})):
        return None
    way, found = best[0], {first: best[1]}
    for table in others[:: -math.ceil(len(others) / _OTHER_TABLES)] if others else ():
        if its := _find_media(_home(table), {way: cells(table, way)}):
            found[table] = its[1]
    if all(roots == [_home(table)] for table, roots in found.items()):
        return Place(way, [])
    if len(found) == 1 and all(_home(table) == _home(first) for table in others):
        return Place(way, best[1])

    offsets = [{os.path.relpath(root, _home(table)) for root in roots} for table, roots in found.items()]
    named = (
        {offset.replace(stem, f"{{{TABLE_COLUMN}}}") for offset in its if stem in offset}
        for its, stem in zip(offsets, (Path(table.name).name.partition(".")[0] for table in found), strict=True)
    )
    if len(found) > 1 and len(shared := set.intersection(*named)) == 1:
        return Place(way, [], shared.pop())
    # What lies in one table's own folder is not another's.
    is_neutral = len({best[1][0].is_relative_to(_home(table)) for table in tables}) == 1
    if is_neutral and all(roots == best[1] for roots in found.values()):
        return Place(way, best[1])
    own = [its for its in offsets if not any(offset.startswith("..") for offset in its)]
    if own and len(shared := set.union(*own)) == 1 and (len(own) == len(found) or not is_neutral):
        return Place(way, [], shared.pop())
    raise scattered()


def scattered() -> RecipeError:
    return RecipeError(
        "The source's tables have their media in different folders, which one source.root cannot name. "
        "Give init one table at a time, or make each table's paths start at the folder that the table is in."
    )


def _home(table: SourceFile) -> Path:
    return Path(table.location).parent


def _probes(cells: Sequence[Any]) -> list[str]:
    paths = [cell for cell in cells if isinstance(cell, str) and not is_url(cell) and not is_absolute(cell)]
    return [path.strip().replace("\\", "/") for path in paths[:: max(1, len(paths) // _PROBES)]]


def _find_media(home: Path, cells: Mapping[str, Sequence[Any]]) -> tuple[str, list[Path]] | None:
    """The way to name the media that finds most files, and the folders in which it finds that many.

    The best way is first in `cells`. The search starts at `home`, the table's folder, and widens until something is
    found. Outside `home`, more than half of the files have to be there.
    """
    paths = {way: _probes(found) for way, found in cells.items()}
    rings = [[home], _below(home, 2), [home.parent, *_below(home.parent, 2)]]
    rings.append([home.parent.parent, *_below(home.parent.parent, 1)])
    for number, ring in enumerate(rings):
        shares = {
            (way, folder): sum(os.path.isfile(folder / path) for path in some) / len(some)
            for folder in ring
            for way, some in paths.items()
            if some
        }
        if (most := max(shares.values(), default=0)) > (0.5 if number > 1 else 0):
            best = [pair for pair, share in shares.items() if share == most]
            way = min((way for way, _ in best), key=list(paths).index)
            return way, [folder for its_way, folder in best if its_way == way]
    return None


def _below(top: Path, depth: int) -> list[Path]:
    def walk(folder: Path, depth: int) -> Iterator[Path]:
        try:
            entries = [entry for entry in islice(os.scandir(folder), _MOST_ENTRIES) if entry.is_dir()]
        except OSError:
            return
        found = sorted(Path(e.path) for e in entries if not e.name.startswith(".") and not Outputs().is_output(e.path))
        yield from found
        yield from (deeper for each in found if depth > 1 for deeper in walk(each, depth - 1))

    return list(islice(walk(top, depth), _MOST_FOLDERS))
