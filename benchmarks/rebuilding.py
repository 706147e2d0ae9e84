"""What a rebuild costs.

replaced  1% of 10,000 photographs and their captions replaced, beside the first build; the models of `peers`
requests  the requests of a build with nothing to do, with 200 shards on an S3 server on loopback
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import uuid
from pathlib import Path

from benchmarks import models
from benchmarks.commands import first_build, mm_assets
from benchmarks.inputs import caption, distinct_files, write_project
from benchmarks.timing import WORK


def replaced(options: argparse.Namespace) -> None:
    rows, changed = options.rows, options.rows // 100
    files = list(distinct_files(rows + changed * options.repeats, (1024, 768)))
    settings = {
        "media": {"short_side": options.side},
        "text_encoder": {"model": str(models.t5_small()), "precision": "fp32"},
        "video_encoder": {"model": str(models.light_encoder()), "precision": "fp32"},
    }

    def recipe(first: int) -> Path:
        table = ((files[number], caption(number, (5, 30))) for number in range(first, first + rows))
        return write_project(WORK / "rebuilding", table, **settings)

    whole, shares = first_build(recipe(0)), []
    for turn in range(1, options.repeats + 1):
        # Other rows each time, since those that a kept version holds would not be encoded.
        os.sync()
        run = mm_assets("build", recipe(changed * turn))
        assert run.result["media_encoded"] == run.result["texts_encoded"] == changed, run
        print(f"  {run.seconds:.1f} s, {run.result['shards_written']} shards: {run.result['time']}", file=sys.stderr)
        shares.append(run.seconds / whole.seconds)
    print(
        f"{changed:,} of {rows:,} rows replaced: {statistics.median(shares):.1%} ({min(shares):.1%} to "
        f"{max(shares):.1%}) of the first build's {whole.seconds:.0f} s"
    )


def requests(options: argparse.Namespace) -> None:
    from tests.s3 import REQUESTS, s3_client, s3_environment

    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        del os.environ[name]
    os.environ.update(s3_environment())
    s3_client().create_bucket(Bucket=(bucket := f"bench-{uuid.uuid4().hex[:12]}"))
    table = ((path, caption(number, (5, 30))) for number, path in enumerate(distinct_files(options.shards, (32, 32))))
    settings = {"media": {"short_side": 32}, "text_encoder": {"model": str(models.t5_small())}, "samples_per_shard": 1}
    recipe = write_project(WORK / "rebuilding", table, **settings, output=f"s3://{bucket}/out")
    assert first_build(recipe).result["shards"] == options.shards
    REQUESTS.clear()
    assert mm_assets("build", recipe).result["shards_written"] == 0
    count = len(REQUESTS)
    print(f"Nothing to do in {options.shards} shards: {count} requests, {count / options.shards:.2f} a shard")


def main() -> None:
    parts = {part.__name__: part for part in (replaced, requests)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--side", type=int, default=512)
    parser.add_argument("--shards", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for name in options.only:
        parts[name](options)


if __name__ == "__main__":
    main()
