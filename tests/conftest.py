import os

# No test may reach a host other than loopback and the model hub.
os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ.pop("DAGSTER_HOME", None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import pytest
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
