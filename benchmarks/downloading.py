"""The `clip` task beside img2dataset: URLs of a local server to JPEGs of short side 256. Start-up is included."""

from __future__ import annotations

import argparse
import asyncio
import io
import json
import multiprocessing
import os
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from aiohttp import web
from PIL import Image

from benchmarks.commands import first_build
from benchmarks.inputs import caption, numbered, photographs, write_project
from benchmarks.timing import WORK, alternate, peer_python, print_ratio

_DISTINCT_PICTURES = 500
_LEAST_PSNR = 30
# Its fastest settings that give the same samples: no hashes, no EXIF, and a shard for every process.
_IMG2DATASET = {
    "input_format": "csv",
    "url_col": "media",
    "caption_col": "caption",
    "output_format": "webdataset",
    "image_size": 256,
    "resize_mode": "keep_ratio",
    "resize_only_if_bigger": True,
    "encode_quality": 95,
    "compute_hash": None,
    "extract_exif": False,
    "disallowed_header_directives": [],
    "enable_wandb": False,
}
_PEER = "import img2dataset, json, sys; img2dataset.download(**json.loads(sys.argv[1]))"


def _serve(listener: socket.socket, files: list[Path]) -> None:
    pictures = [path.read_bytes() for path in files]

    async def answer(request: web.BaseRequest) -> web.Response:
        number = int(request.path.strip("/").removesuffix(".jpg"))
        return web.Response(body=numbered(pictures[number % len(pictures)], number), content_type="image/jpeg")

    async def forever() -> None:
        server = await asyncio.get_running_loop().create_server(
            web.Server(answer, access_log=None), sock=listener, backlog=1024
        )
        await server.serve_forever()

    asyncio.run(forever())


@contextmanager
def serving(files: list[Path]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        server = multiprocessing.get_context("fork").Process(target=_serve, args=(listener, files), daemon=True)
        server.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.kill()


def compare(size: tuple[int, int], count: int, threads: int, repeats: int) -> None:
    folder, cores = WORK / "downloading", len(os.sched_getaffinity(0))
    python = peer_python("img2dataset", ["img2dataset==1.47.0"])
    with serving(photographs(_DISTINCT_PICTURES, size)) as address:
        table = [(f"{address}/{number}.jpg", caption(number, (5, 30))) for number in range(count)]
        recipe = write_project(folder, table, task="clip", media={"short_side": 256})
        settings = _IMG2DATASET | {
            "url_list": str(folder / "rows.csv"),
            "output_folder": str(folder / "peer"),
            "processes_count": cores,
            "thread_count": threads,
            "number_sample_per_shard": -(-count // cores),
        }

        def ours() -> float:
            run = first_build(recipe)
            assert run.result["media_encoded"] == count and not run.imported_torch, run
            print(f"  ours {run.seconds:.1f} s: {run.result['time']}", file=sys.stderr)
            return run.seconds

        def img2dataset() -> float:
            shutil.rmtree(folder / "peer", ignore_errors=True)
            os.sync()
            # Its albumentations would ask the network for a newer version.
            environment = os.environ | {"NO_ALBUMENTATIONS_UPDATE": "1", "WANDB_MODE": "disabled"}
            start = time.perf_counter()
            subprocess.run(
                [python, "-c", _PEER, json.dumps(settings)], env=environment, check=True, capture_output=True
            )
            return time.perf_counter() - start

        seconds = alternate({"ours": ours, "img2dataset": img2dataset}, repeats)
    psnr = least_psnr(folder / "out" / "current", folder / "peer", count)
    print_ratio(f"{count:,} URLs of {size[0]}×{size[1]} (alike to {psnr:.0f} dB)", seconds, peer="img2dataset")


def main_process_cost(size: tuple[int, int], count: int, repeats: int) -> None:
    """CPU time beyond that of a build of a few rows. `cpus_per_worker` lays the build out as that many cores would."""
    with serving(photographs(_DISTINCT_PICTURES, size)) as address:

        def cpu_seconds(rows: int, cores: int) -> float:
            table = [(f"{address}/{number}.jpg", caption(number, (5, 30))) for number in range(rows)]
            settings = {"task": "clip", "media": {"short_side": 256}, "compute": {"cpus_per_worker": cores}}
            run = first_build(write_project(WORK / "downloading", table, **settings))
            assert run.result["media_encoded"] == rows, run
            return run.cpu_seconds

        sides = {"few": lambda: cpu_seconds(10, 2), 2: lambda: cpu_seconds(count, 2), 4: lambda: cpu_seconds(count, 4)}
        seconds = alternate(sides, repeats)
    for cores in (2, 4):
        costs = sorted(
            1000 * (large - few) / (count - 10) for few, large in zip(seconds["few"], seconds[cores], strict=True)
        )
        spread = f"{costs[0]:.2f} to {costs[-1]:.2f}"
        print(f"The main process, as on {cores} cores: {statistics.median(costs):.2f} ms a row ({spread})")


def least_psnr(ours: Path, theirs: Path, count: int) -> float:
    from mm_assets.training import open_dataset

    built, expected, least = open_dataset(ours), open_dataset(theirs), float("inf")
    assert len(built) == len(expected) == count
    numbers = {built.key(number): number for number in range(count)}
    for number in range(0, count, max(1, count // 200)):
        peer = expected.files(number)
        sample = built.files(numbers[json.loads(peer["json"])["url"]])
        first, second = (np.asarray(Image.open(io.BytesIO(files["jpg"])), np.float32) for files in (sample, peer))
        assert sample["txt"] == peer["txt"] and first.shape == second.shape
        least = min(least, 10 * np.log10(255**2 / np.mean((first - second) ** 2)))
    if least < _LEAST_PSNR:
        raise SystemExit(f"The two sides' pictures differ: {least:.1f} dB.")
    return least


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--urls", type=int, default=10_000)
    parser.add_argument("--sizes", nargs="+", default=["1024x768", "500x375"])
    parser.add_argument("--threads", type=int, default=4, help="img2dataset's, in each process")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--main-process", action="store_true", help="measure its CPU time, in place of the comparison")
    options = parser.parse_args()
    for size in options.sizes:
        width, height = map(int, size.split("x"))
        if options.main_process:
            main_process_cost((width, height), options.urls, options.repeats)
        else:
            compare((width, height), options.urls, options.threads, options.repeats)


if __name__ == "__main__":
    main()
