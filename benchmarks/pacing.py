"""A first build from a host that limits its requests, beside the least time that the limit allows. With start-up."""

from __future__ import annotations

import argparse
import time
from pathlib import Path

from benchmarks.commands import first_build
from benchmarks.inputs import caption, numbered, photographs, write_project
from benchmarks.timing import WORK
from tests.serving import crowded, fixed_window, limited, serve, status, token_bucket

_RATE = 25
_MOST_RATIO = 1.5
_LIMITS = {
    "bucket": lambda: limited(token_bucket(_RATE, _RATE), status(429)),
    "bucket-retry-after": lambda: limited(token_bucket(_RATE, _RATE), status(429, retry_after=1)),
    "small-bucket-503": lambda: limited(token_bucket(_RATE, 5), status(503)),
    "window": lambda: limited(fixed_window(_RATE, 1), status(429)),
    "window-retry-after": lambda: limited(fixed_window(_RATE, 1), status(429, retry_after=1)),
    "connections": lambda: crowded(4, 4 / _RATE, status(429)),
}
_BUILDS = {
    "one-shard": {},
    "many-shards": {"samples_per_shard": 20},
    "two-workers": {"samples_per_shard": 20, "compute": {"devices": ["cpu", "cpu"]}},
}


def measure(folder: Path, urls: int, limit: str, build: str) -> float:
    """Print the build's time, and return it as a multiple of the least."""
    answer, times = _LIMITS[limit](), []

    def timed(handler: object) -> None:
        times.append(time.perf_counter())
        answer(handler)

    with serve(folder / "media") as server:
        server.always("*", timed)
        table = [(server.url(f"{number}.jpg"), caption(number, (5, 30))) for number in range(urls)]
        run = first_build(write_project(folder, table, task="clip", media={"short_side": 256}, **_BUILDS[build]))
    if run.result["packed"] != urls:
        raise SystemExit(f"{limit}, {build}: only {run.result['packed']} rows were packed.")
    ratio = run.seconds * _RATE / urls
    print(
        f"{limit}, {build}: {run.seconds:.1f} s, ×{ratio:.2f} of the least; "
        f"{times[-1] - times[0]:.1f} s from the first request to the last, {len(times) - urls} refused",
        flush=True,
    )
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--urls", type=int, default=600)
    parser.add_argument("--limits", nargs="+", choices=_LIMITS, default=list(_LIMITS))
    parser.add_argument("--builds", nargs="+", choices=_BUILDS, default=list(_BUILDS))
    options = parser.parse_args()
    folder = WORK / "pacing"
    (folder / "media").mkdir(parents=True, exist_ok=True)
    pictures = [path.read_bytes() for path in photographs(20, (500, 375))]
    for number in range(options.urls):
        (folder / "media" / f"{number}.jpg").write_bytes(numbered(pictures[number % len(pictures)], number))
    ratios = [measure(folder, options.urls, limit, build) for limit in options.limits for build in options.builds]
    if max(ratios) > _MOST_RATIO:
        raise SystemExit(f"A build took more than {_MOST_RATIO} times the least possible time.")


if __name__ == "__main__":
    main()
