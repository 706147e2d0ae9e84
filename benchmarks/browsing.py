"""How long the pages of `mm-assets ui` take to show a built recipe, in Chromium."""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path

from benchmarks.timing import alternate
from tests.orchestration.servers import Server, browser_page


def page_seconds(recipe: Path, shards: int, repeats: int) -> dict[str, list[float]]:
    """From asking for each page until it shows the shards' state. Screenshots are left beside the recipe."""
    environment = os.environ | {"DAGSTER_HOME": str(recipe.parent / ".dagster")}
    pages = {
        "graph": ("locations/mm_assets.definitions/asset-groups/bench/lineage", f"{shards:,} partitions"),
        "partitions": ("assets/bench/packed_shards?view=partitions", "train-00000"),
        "one shard": ("assets/bench/packed_shards?view=partitions&partition=train-00007", "thumbnails"),
        "checks": ("assets/bench/packed_shards?view=checks&checkDetail=shard_readable", "samples read back"),
        "runs": ("runs", "bench_build"),
    }
    with Server([sys.executable, "-m", "mm_assets", "ui", recipe], recipe.parent, environment) as server:
        server.wait_until_up()
        with browser_page() as page:

            def visit(name: str) -> float:
                path, text = pages[name]
                page.goto("about:blank")
                start = time.perf_counter()
                page.goto(f"{server.url}/{path}")
                try:
                    page.get_by_text(text).first.wait_for()
                    return time.perf_counter() - start
                finally:
                    page.screenshot(path=recipe.with_name(f"{name}.png"))

            return alternate({name: lambda name=name: visit(name) for name in pages}, repeats)
