"""`mm-assets diff`: the rows that were added, removed and changed between two versions."""

from __future__ import annotations

import json
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Annotated, Any

import typer

from mm_assets.cli.output import command

_LISTED, _WIDTH = 20, 100


def diff(
    old: Annotated[str, typer.Argument(metavar="A", help="The earlier: an output, its current, or its versions/N.")],
    new: Annotated[str, typer.Argument(metavar="B", help="The later, of the same output or of another.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """The rows that were added, removed and changed between two versions."""
    # The JSON can name every row, so it waits in a file: a failure halfway must not leave half an object printed.
    with tempfile.TemporaryFile("w+") as spool:
        with command(as_json) as print_result:
            from mm_assets.report.listing import listing

            found = listing(old, new)
            if not as_json:
                text = "\n".join(line.replace("\n", "\\n") for line in _lines(found))
                print_result({}, text.encode(errors="backslashreplace").decode())
                return
            _write_json(found, spool)
            spool.seek(0)
        shutil.copyfileobj(spool, sys.stdout)
        print(flush=True)


def _write_json(value: object, stream: IO[str]) -> None:
    """An iterator is written as a list, an item at a time."""
    if isinstance(value, Iterator):
        stream.write("[")
        stream.writelines(f"{', ' if number else ''}{json.dumps(item)}" for number, item in enumerate(value))
        stream.write("]")
    elif isinstance(value, Mapping):
        stream.write("{")
        for number, (name, item) in enumerate(value.items()):
            stream.write(f"{', ' if number else ''}{json.dumps(name)}: ")
            _write_json(item, stream)
        stream.write("}")
    else:
        json.dump(value, stream)


def _lines(found: Mapping[str, Any]) -> Iterator[str]:
    from mm_assets.report.contrast import contrasted

    def arrow(old: object, new: object) -> str:
        return " → ".join(contrasted(old, new, _WIDTH))

    def of_row(row: Mapping[str, Any]) -> list[str]:
        changes = ((" ".join(filter(None, (c["what"], c["name"]))), arrow(c["old"], c["new"])) for c in row["changes"])
        return [row["key"], *(f"  {label}: {values}" for label, values in changes)]

    def why(reject: Mapping[str, Any]) -> str:
        return f"{reject['reason']}: {reject['detail']}"

    def counting(rows: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
        for row in rows:
            kinds.update({change["what"] for change in row["changes"]})
            yield row

    kinds, rejects = Counter[str](), found["rejects"]
    lines = [
        *_section("settings", found["settings"], lambda s: [f"{s['name']}: {arrow(s['old'], s['new'])}"]),
        *_section("added", found["added"], lambda key: [key]),
        *_section("of those, set aside before", found["came_back"], lambda key: [key]),
        *_section("removed", found["removed"], lambda key: [key]),
        *_section("of those, set aside now", found["set_aside"], lambda key: [key]),
    ]
    if changed := _section("changed", counting(found["changed"]), of_row):
        changed[0] += f" ({', '.join(f'{what} {count:,}' for what, count in sorted(kinds.items()))})"
    lines += [
        *changed,
        *_section("only moved", found["moved"], lambda move: [f"{move['key']}: {move['old']} → {move['new']}"]),
        *_section("new rejects", rejects["added"], lambda reject: [f"{reject['key']}: {why(reject)}"]),
        *_section("former rejects", rejects["removed"], lambda reject: [f"{reject['key']}: {why(reject)}"]),
        *_section(
            "rejects with another reason",
            rejects["changed"],
            lambda pair: [f"{pair['key']}: {arrow(why(pair['old']), why(pair['new']))}"],
        ),
        *_section(
            "rejects at another row of the source",
            rejects["renumbered"],
            lambda pair: [f"{pair['key']}: {pair['old']['row']:,} → {pair['new']['row']:,}"],
        ),
    ]
    if shards := ", ".join(f"{len(names):,} {how}" for how, names in found["shards"].items() if names):
        lines.append(f"shards: {shards}")
    yield f"{found['old']['path']} → {found['new']['path']}"
    yield from lines or ["No difference."]


def _section(title: str, items: Iterable[Any], lines_of: Callable[[Any], list[str]]) -> list[str]:
    """Nothing, or a title with the number of items and the lines of the first few."""
    count, lines = 0, []
    for count, item in enumerate(items, 1):
        lines += lines_of(item) if count <= _LISTED else []
    lines += [f"and {count - _LISTED:,} more; --json lists all"] if count > _LISTED else []
    return [f"{title}: {count:,}", *(f"  {line}" for line in lines)] if count else []
