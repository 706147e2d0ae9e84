"""`mm-assets build` beside the tuned script and Daft: same models, precision and rows, with start-up included.

    photographs  2,000 of 1024×768 at short side 512, through t5-small and a light video encoder
    clips        120 of 720p at short side 256, with long captions, through the same
    wan          pictures at short side 256 through Wan's architecture; the script has diffusers' own module

`--tune` times each peer once at each of its settings, in place of the comparison.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from benchmarks import models
from benchmarks.commands import Run, first_build
from benchmarks.inputs import caption, clips, photographs, write_project
from benchmarks.script import Job
from benchmarks.timing import WORK, alternate, peer_packages, print_ratio

_DAFT = "daft==0.7.26"
# The peers get the settings that `mm-assets` gives its own process.
_ENVIRONMENT = {
    "GOMP_SPINCOUNT": "3000",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "THP_MEM_ALLOC_ENABLE": "1",
    "HF_HUB_OFFLINE": "1",
}
_SHARDS, _LEAST_SHARD = 8, 60
_PRECISIONS = {"float32": "fp32", "bfloat16": "bf16"}
# Relative error of a sample. The sides scale with different code, and differ most in the finest detail.
_LATENT_TOLERANCE, _TEXT_TOLERANCE = 0.1, {"float32": 0.002, "bfloat16": 0.1}
# The fastest that `--tune` found on two cores.
_BEST = {
    "photographs": {
        "script": {"workers": 2, "threads": 1, "text_batch": 32},
        "daft": {"workers": 2, "threads": 2, "text_batch": 32},
    },
    "clips": {
        "script": {"workers": 2, "threads": 1, "text_batch": 4},
        "daft": {"workers": 2, "threads": 1, "text_batch": 4},
    },
    "wan": {"script": {"workers": 1, "threads": 2, "text_batch": 16}},
}


@dataclass(frozen=True)
class Work:
    folder: Path
    job: Job
    rows: int

    @classmethod
    def of(cls, folder: Path, media: list[Path], words: tuple[int, int], **settings: object) -> Work:
        """Writes the table, and the recipe that asks for what the job with these `settings` does."""
        shutil.rmtree(folder, ignore_errors=True)
        job = Job(str(folder / "rows.csv"), "", **settings)
        write_project(
            folder,
            [(path, caption(number, words)) for number, path in enumerate(media)],
            media={"short_side": job.short_side, "frames": job.frames},
            text_encoder={"model": job.text_model, "precision": _PRECISIONS[job.text_dtype]},
            video_encoder={"model": job.video_model, "precision": _PRECISIONS[job.video_dtype], "normalize": False},
            compute={"devices": [job.device]},
            # The last shard is packed after all encoding, so a short build is quickest in several.
            samples_per_shard=max(len(media) // _SHARDS, _LEAST_SHARD),
        )
        return cls(folder, job, len(media))

    def build(self) -> Run:
        run = first_build(self.folder / "recipe.yaml")
        assert run.result["packed"] == run.result["media_encoded"] == run.result["texts_encoded"] == self.rows, run
        print(f"  ours {run.seconds:.1f} s: {run.result['time']}", file=sys.stderr)
        return run

    def run_peer(self, peer: str, settings: dict[str, int]) -> float:
        output, file = self.folder / peer, self.folder / f"{peer}.json"
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir()
        file.write_text(json.dumps(asdict(replace(self.job, output=str(output), **settings))))
        command, environment = [sys.executable, "-m", "benchmarks.script", file], os.environ | _ENVIRONMENT
        if peer == "daft":
            command = ["unshare", "--net", "--map-current-user", *command[:2], "benchmarks.daft_pipeline", file]
            environment |= {"DO_NOT_TRACK": "true", "PYTHONPATH": str(peer_packages("daft", [_DAFT]))}
        os.sync()
        start = time.perf_counter()
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"The {peer} failed:\n{done.stderr}")
        return time.perf_counter() - start

    def difference(self, peer: str, of_latents: float = _LATENT_TOLERANCE) -> str:
        """Compares every sample of the last runs, and fails beyond the tolerance."""
        from mm_assets.training import open_dataset

        built, expected = open_dataset(self.folder / "out"), open_dataset(self.folder / peer)
        assert len(built) == len(expected) == self.rows
        largest = {"latent": 0.0, "text": 0.0}
        for theirs in expected:
            ours = built[theirs["json"]["key"]]
            for name, tolerance in {"latent": of_latents, "text": _TEXT_TOLERANCE[self.job.text_dtype]}.items():
                error = float((ours[name].float() - theirs[name].float()).norm() / theirs[name].float().norm())
                if not error <= tolerance:
                    raise SystemExit(f"The {name} of {ours['key']} differs from the {peer}'s by {error:.1%}.")
                largest[name] = max(largest[name], error)
        return f"latents within {largest['latent']:.1%}, embeddings within {largest['text']:.2%}"


def _work(name: str, rows: int | None) -> Work:
    folder, shared = WORK / "peers-work", {"text_model": str(models.t5_small()), "frames": 33}
    if name == "clips":
        light = str(models.light_encoder())
        return Work.of(folder, clips(rows or 120), (60, 180), video_model=light, short_side=256, **shared)
    model, count, side = (models.vae("Wan"), 120, 256) if name == "wan" else (models.light_encoder(), 2000, 512)
    media = photographs(rows or count, (1024, 768))
    return Work.of(folder, media, (5, 30), video_model=str(model), short_side=side, **shared)


def compare(name: str, work: Work, repeats: int) -> None:
    peers = _BEST[name]
    sides = {peer: lambda peer=peer: work.run_peer(peer, peers[peer]) for peer in peers}
    seconds = alternate({"ours": lambda: work.build().seconds, **sides}, repeats)
    for peer in sorted(peers, key=lambda peer: statistics.median(seconds[peer])):
        print_ratio(f"{name}, {work.rows:,} rows, beside the {peer} ({work.difference(peer)})", seconds, peer=peer)


def tune(name: str, work: Work) -> None:
    """One setting at a time, from the best so far."""
    choices = {"workers": (1, 2), "threads": (1, 2), "text_batch": (4, 16, 32), "media_batch": (1, 4)}
    for peer, best in _BEST[name].items():
        timed = {}
        for setting, value in itertools.chain(*(itertools.product([key], values) for key, values in choices.items())):
            job = replace(work.job, **best | {setting: value})
            if job not in timed and (setting != "media_batch" or peer == "script"):
                timed[job] = work.run_peer(peer, best | {setting: value})
                print(f"{name}, {peer}, {best | {setting: value}}: {timed[job]:.1f} s", flush=True)
                best = best | {setting: value} if timed[job] == min(timed.values()) else best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(_BEST), default=list(_BEST))
    parser.add_argument("--rows", type=int)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for name in options.only:
        work = _work(name, options.rows)
        tune(name, work) if options.tune else compare(name, work, options.repeats)


if __name__ == "__main__":
    main()
