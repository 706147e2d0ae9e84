"""What the pool's tests run in its workers. A job is a list of steps."""

import ctypes
import os
import signal
import time
from pathlib import Path

from mm_assets.errors import BadSample


class Awkward(Exception):
    def __init__(self, one, two):
        super().__init__(f"{one} and {two}")


def follow(steps):
    for step, *given in steps:
        match step:
            case "give":
                yield given[0]
            case "pid":
                yield os.getpid()
            case "sleep":
                time.sleep(given[0])
            case "compute":
                end = time.process_time() + given[0]
                while time.process_time() < end:
                    pass
            case "spin":
                while True:
                    pass
            case "touch":
                Path(given[0]).touch()
            case "hang":
                ctypes.PyDLL(None).sleep(600)  # In C code, holding the GIL.
            case "hang once" if not os.path.exists(given[0]):
                Path(given[0]).touch()
                time.sleep(600)
            case "signal":
                os.kill(os.getpid(), given[0])
            case "crash":
                os.kill(os.getpid(), signal.SIGUSR1)
            case "crash once" if not os.path.exists(given[0]):
                Path(given[0]).touch()
                os._exit(3)
            case "bad":
                raise BadSample("too_small", "It is small.", lasting=False)
            case "raise":
                raise given[0]
            case "awkward":
                raise Awkward(1, 2)


def megabytes(count):
    for number in range(count):
        yield bytes([number % 256]) * 2**20
