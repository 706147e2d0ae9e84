"""A build that is launched from `mm-assets ui`, beside the same build from the command line.

The UI's side is timed from the request that its button sends until the run that publishes has ended. The server and
the daemon run throughout, so both sides share the cores with them. No browser is open.
"""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import dagster as dg

from benchmarks.commands import mm_assets
from benchmarks.inputs import caption, photographs, write_project
from benchmarks.timing import WORK, alternate, print_ratio
from mm_assets.orchestration.instance import instance_at
from mm_assets.orchestration.internals import assets_in_backfills
from tests.orchestration.servers import Server

_ASSETS = ("plan", "raw_parquet", "captions", "text_embeddings", "video_latents", "packed_shards", "dataset")
_KEYS = [["bench", name] for name in _ASSETS]
_BACKFILL = "mutation ($all: LaunchBackfillParams!) { launchPartitionBackfill(backfillParams: $all) { __typename } }"


def _backfill(server: Server) -> None:
    answer = server.ask(_BACKFILL, all={"assetSelection": [{"path": key} for key in _KEYS], "allPartitions": True})
    assert answer["launchPartitionBackfill"]["__typename"] == "LaunchBackfillSuccess", answer


_WAYS: dict[str, Callable[[Server], object]] = {
    "the job": partial(Server.launch, job="bench_build"),
    "Materialize all, one shard chosen": partial(Server.launch, assets=_KEYS, shard="train-00000"),
    "plan alone": partial(Server.launch, assets=_KEYS[:1]),
    "Materialize all, all shards chosen": _backfill,
}


def from_the_ui(server: Server, instance: dg.DagsterInstance, recipe: Path, way: str) -> float:
    current, start = recipe.parent / "out" / "current", time.time()
    before = current.resolve()
    _WAYS[way](server)
    while not current.exists() or current.resolve() == before:
        time.sleep(0.5)
    while not (last := instance.get_run_records(limit=1)[0]).end_time:
        time.sleep(0.5)
    assert last.dagster_run.is_success
    while assets_in_backfills(instance):
        time.sleep(0.5)
    return last.end_time - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photographs", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=3)
    options, folder = parser.parse_args(), WORK / "launching"
    shutil.rmtree(folder, ignore_errors=True)
    rows = [(path, caption(n, (5, 30))) for n, path in enumerate(photographs(options.photographs, (1024, 768)))]
    write = partial(write_project, folder, rows, media={"short_side": 512})
    recipe, home = write(), folder / ".dagster"

    def remove_the_output() -> None:
        shutil.rmtree(folder / "out", ignore_errors=True)
        os.sync()

    def edit_a_caption() -> None:
        rows[0] = rows[0][0], f"edited at {time.time()}"
        write()

    with Server([sys.executable, "-m", "mm_assets", "ui"], folder, os.environ | {"DAGSTER_HOME": str(home)}) as server:
        server.wait_until_up()
        with instance_at(home) as instance:

            def timed(prepare: Callable[[], None], texts: int, way: str) -> float:
                # The sensor looks at the output once after each run.
                time.sleep(6)
                prepare()
                took = (
                    from_the_ui(server, instance, recipe, way) if way in _WAYS else mm_assets("build", recipe).seconds
                )
                shown = instance.get_latest_materialization_event(dg.AssetKey(["bench", "dataset"]))
                assert shown.asset_materialization.metadata["texts_encoded"].value == texts
                return took

            for label, prepare, texts in (
                (f"{len(rows):,} photographs", remove_the_output, len(rows)),
                ("one edited caption", edit_a_caption, 1),
            ):
                sides = {way: partial(timed, prepare, texts, way) for way in ("command line", *_WAYS)}
                seconds = alternate(sides, options.repeats)
                for way in _WAYS:
                    print_ratio(f"{label}, {way}, times as long", seconds, ours="command line", peer=way)


if __name__ == "__main__":
    main()
