"""A first build from a host that limits its requests, beside the least time that the limit allows. With start-up."""

from __future__ import annotations

import argparse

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--urls", type=int, default=600)
    parser.add_argument("--limits", nargs="+", choices=_LIMITS, default=list(_LIMITS))
    parser.add_argument("--builds", nargs="+", choices=_BUILDS, default=list(_BUILDS))
    options = parser.parse_args()
    folder, least, ratios = WORK / "pacing", options.urls / _RATE, []
    (folder / "media").mkdir(parents=True, exist_ok=True)
    pictures = [path.read_bytes() for path in photographs(20, (500, 375))]
    for number in range(options.urls):
        (folder / "media" / f"{number}.jpg").write_bytes(numbered(pictures[number % len(pictures)], number))
    for limit in options.limits:
        for build in options.builds:
            with serve(folder / "media") as server:
                server.always("*", _LIMITS[limit]())
                table = [(server.url(f"{number}.jpg"), caption(number, (5, 30))) for number in range(options.urls)]
                run = first_build(
                    write_project(folder, table, task="clip", media={"short_side": 256}, **_BUILDS[build])
                )
            if run.result["packed"] != options.urls:
                raise SystemExit(f"{limit}, {build}: only {run.result['packed']} rows were packed.")
            ratios.append(run.seconds / least)
            refused = server.requests.total() - options.urls
            print(
                f"{limit}, {build}: {run.seconds:.1f} s, ×{ratios[-1]:.2f} of {least:g} s, {refused} refused",
                flush=True,
            )
    if max(ratios) > _MOST_RATIO:
        raise SystemExit(f"A build took more than {_MOST_RATIO} times the least possible time.")


if __name__ == "__main__":
    main()
