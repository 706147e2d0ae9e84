import importlib
import os
from pathlib import Path

import pytest

# No test may reach a host other than loopback and the model hub.
os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
# Test processes share the cores, so torch's idle threads must sleep instead of spinning.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

HURRIED = str(Path(__file__).with_name("hurried"))
# xdist's workers inherit the path, and so have run the module already.
if HURRIED not in os.environ.get("PYTHONPATH", ""):
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (HURRIED, os.environ.get("PYTHONPATH"))))
    importlib.import_module("tests.hurried.sitecustomize")

# The files that take longest. One that began last would leave the other workers idle.
FIRST = ("orchestration/test_daemon.py", "compute/test_cluster.py", "stages/test_kills.py")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.path.as_posix().endswith(FIRST))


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
