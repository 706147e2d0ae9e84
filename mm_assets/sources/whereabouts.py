"""For `mm-assets init`: where a table's media lie, if not beside it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from mm_assets.sources.outputs import Outputs

_MOST_FOLDERS = 500
_MOST_ENTRIES = 2000


def find_media(home: Path, paths: Mapping[str, Sequence[str]]) -> tuple[str, list[Path]] | None:
    """The way to name the media that finds most files, and the folders in which it finds that many.

    `paths` has a few relative paths for each way, best first. The search starts at `home`, the table's folder, and
    widens until something is found. Outside `home`, more than half of the files have to be there.
    """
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
