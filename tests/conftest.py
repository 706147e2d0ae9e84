import gc
import importlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest

# No test may reach a host other than loopback and the model hub.
os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
# Test processes share the cores, so each gets one thread. Where a test asks for more, idle ones must not spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

MEMORY = "/dev/shm"


def has_room_in_memory():
    """The tests write about 2 GB, and run some of what they write."""
    if not os.access(MEMORY, os.W_OK):
        return False
    return shutil.disk_usage(MEMORY).free > 8 << 30 and not os.statvfs(MEMORY).f_flag & os.ST_NOEXEC


# A small build makes and removes hundreds of files, which on a disk is a fifth of its time. TMPDIR chooses a disk.
if "TMPDIR" not in os.environ and has_room_in_memory():
    os.environ["TMPDIR"] = tempfile.tempdir = MEMORY

HURRIED = str(Path(__file__).with_name("hurried"))
# xdist's workers inherit the path, and so have run the module already.
if HURRIED not in os.environ.get("PYTHONPATH", ""):
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (HURRIED, os.environ.get("PYTHONPATH"))))
    importlib.import_module("tests.hurried.sitecustomize")

# The files that take longest. One that began last would leave the other workers idle.
FIRST = ("test_gpu_check.py", "orchestration/test_daemon.py", "compute/test_cluster.py", "stages/test_kills.py")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.path.as_posix().endswith(FIRST))


def pytest_collection_finish():
    """The libraries are imported by now and stay. With them in view, each full collection takes a second."""
    gc.freeze()
    # Energon's loaders collect several times each, and would undo it.
    gc.unfreeze = lambda: None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def dagster_home(tmp_path_factory):
    """One instance for all builds, and none in the checkout."""
    os.environ["DAGSTER_HOME"] = str(tmp_path_factory.mktemp("dagster"))


@pytest.fixture(scope="session")
def demo_dataset(tmp_path_factory, dagster_home):
    """The path of the built demo: pictures and clips, t5-small and dct. Do not change it."""
    from mm_assets import build
    from mm_assets.starters.demo import write_demo

    return Path(build(write_demo(tmp_path_factory.mktemp("demo"))).path)


def pytest_make_parametrize_id(val, argname):
    """Bytes may hold a clock, as gzip's do, and xdist's workers must agree on the tests' names."""
    return argname if isinstance(val, bytes) else None
