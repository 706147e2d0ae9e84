"""The tuned script's work as a Daft pipeline: decoding, T5 and the video encoder are steps that overlap.

Daft reports its use, so `benchmarks.peers` starts this with DO_NOT_TRACK, in a network namespace with only loopback.

    python -m benchmarks.daft_pipeline JOB.json
"""

from __future__ import annotations

import gc
from concurrent.futures import ThreadPoolExecutor

import daft
import torch
from filelock import FileLock

from benchmarks.script import Job, Latents, Texts, read_media, write_tar


def main(job: Job) -> None:
    torch.set_num_threads(job.threads)
    # transformers cannot load models in two threads at once, and Daft cannot pickle a thread's lock.
    loading = f"{job.table}.lock"

    @daft.cls(use_process=False)
    class Embed:
        def __init__(self) -> None:
            with FileLock(loading):
                self._texts = Texts(job)
            gc.freeze()

        @daft.method.batch(return_dtype=daft.DataType.binary(), batch_size=job.text_batch)
        def run(self, captions: daft.Series) -> list[bytes]:
            return self._texts.encode(captions.to_pylist())

    # Decoding and encoding are one step, since Daft would copy the frames between two.
    @daft.cls(use_process=False)
    class Encode:
        def __init__(self) -> None:
            with FileLock(loading):
                self._latents = Latents(job)
            self._decoders = ThreadPoolExecutor(job.workers)

        @daft.method.batch(return_dtype=daft.DataType.binary(), batch_size=job.text_batch)
        def run(self, paths: daft.Series) -> list[bytes]:
            clips = self._decoders.map(lambda path: read_media(path, job), paths.to_pylist())
            return [latent for clip in clips for latent in self._latents.encode(clip[None])]

    rows = daft.read_csv(job.table).sort(daft.col("caption").length()).into_batches(job.text_batch)
    rows = rows.with_column("text", Embed().run(rows["caption"])).with_column("latent", Encode().run(rows["media"]))
    write_tar(job.output, ((row["media"], row["latent"], row["text"]) for row in rows.iter_rows()))


if __name__ == "__main__":
    main(Job.from_arguments())
