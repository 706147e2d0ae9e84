"""`mm-assets build` beside the baseline, on photographs and on clips, with t5-small and dct. Start-up is included."""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.commands import first_build
from benchmarks.inputs import caption, clips, photographs, write_project
from benchmarks.timing import WORK, alternate, print_ratio

# Relative error. Pillow's bicubic and the decoders' own scalers differ, most in the finest detail.
_LATENT_TOLERANCE, _TEXT_TOLERANCE = 0.1, 1e-2


def compare(label: str, media: list[Path], words: tuple[int, int], side: int, sampled: int, repeats: int) -> None:
    folder, rows = WORK / "building", len(media)
    shutil.rmtree(folder, ignore_errors=True)
    table = [(path, caption(number, words)) for number, path in enumerate(media)]
    # The baseline's precision, which `auto` might halve on a GPU.
    recipe = write_project(folder, table, media={"short_side": side}, text_encoder={"precision": "fp32"})
    sampled = min(sampled or rows, rows)
    (folder / "peer").mkdir()

    def ours() -> float:
        run = first_build(recipe)
        assert run.result["packed"] == run.result["media_encoded"] == run.result["texts_encoded"] == rows, run.result
        print(f"  ours {run.seconds:.1f} s: {run.result['time']}", file=sys.stderr)
        return run.seconds

    def baseline() -> float:
        start = time.perf_counter()
        command = [sys.executable, "-m", "benchmarks.baseline", folder / "rows.csv", folder / "peer", side, sampled]
        loop = float(subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout)
        return time.perf_counter() - start + loop * (rows / sampled - 1)

    seconds = alternate({"ours": ours, "baseline": baseline}, repeats)
    error = largest_difference(folder / "out" / "current", folder / "peer", sampled)
    scaled = f", baseline scaled from {sampled} rows" if sampled < rows else ""
    print_ratio(f"{rows:,} {label} (latents within {error:.1%}{scaled})", seconds, peer="baseline")


def largest_difference(ours: Path, theirs: Path, count: int) -> float:
    from mm_assets.training import open_dataset

    built, expected, largest = open_dataset(ours), open_dataset(theirs), 0.0
    assert len(expected) == count
    for peer in (expected[number] for number in range(count)):
        sample = built[peer["json"]["key"]]
        latent, text = peer["latent"].float(), peer["text"].float()
        largest = max(largest, float((sample["latent"].float() - latent).norm() / latent.norm()))
        if largest > _LATENT_TOLERANCE or (sample["text"].float() - text).abs().max() > _TEXT_TOLERANCE:
            raise SystemExit(f"The two sides differ on {sample['key']} (latents by {largest:.1%}).")
    return largest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photographs", type=int, default=2000)
    parser.add_argument("--clips", type=int, default=200)
    parser.add_argument("--baseline-share", type=float, default=0.1, help="of the rows; 1 runs the baseline on all")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for label, media, words, side in (
        ("photographs of 1024×768", photographs(options.photographs, (1024, 768)), (5, 30), 512),
        ("clips of 720p", clips(options.clips), (60, 180), 256),
    ):
        if media:
            compare(label, media, words, side, round(len(media) * options.baseline_share), options.repeats)


if __name__ == "__main__":
    main()
