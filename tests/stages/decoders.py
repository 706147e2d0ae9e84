"""A decoder that hangs or dies on files that say so. The pool's workers import it."""

import os
import signal
import time

from mm_assets.media.jobs import picture_of


def treacherous(job):
    file = job[0][0].content
    order, mark = file.stem.partition("-")[0], file.with_suffix(".seen")
    if order == "hang":
        time.sleep(600)
    if order == "crash" or (order == "once" and not mark.exists()):
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    yield from picture_of(job)
