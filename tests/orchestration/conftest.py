import shutil

import dagster as dg
import pytest

from mm_assets.orchestration import ops
from mm_assets.orchestration.instance import open_instance
from tests.orchestration.encoders import project_in


@pytest.fixture(scope="module")
def empty_home(tmp_path_factory):
    """Making an instance's databases takes longer than copying them."""
    home = tmp_path_factory.mktemp("empty")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DAGSTER_HOME", str(home))
        open_instance().dispose()
    return home


@pytest.fixture(autouse=True)
def unhurried_history(monkeypatch):
    """However busy the machine, `plan` has time for all that it has to record."""
    monkeypatch.setattr(ops, "_HISTORY_SECONDS", 100)


@pytest.fixture
def instance():
    with dg.DagsterInstance.ephemeral() as instance:
        yield instance


@pytest.fixture
def instance_on_disk(empty_home, tmp_path, monkeypatch):
    monkeypatch.setenv("DAGSTER_HOME", str(shutil.copytree(empty_home, tmp_path / "home")))
    with open_instance() as instance:
        yield instance


@pytest.fixture
def project(tmp_path):
    return project_in(tmp_path / "project")
