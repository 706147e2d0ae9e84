import os
import re
import shutil
import socket
from pathlib import Path

import pytest

from tests.cli.running import run
from tests.projects import Project


def cut(file):
    os.truncate(file, file.stat().st_size // 2)


def overwrite(file):
    file.write_bytes(b"no database\n" * 1000)


def scramble(file):
    with file.open("r+b") as stream:
        stream.seek(4096)
        stream.write(b"\xff" * 8192)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("built"), "clip", 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("DAGSTER_HOME")
        assert [run(project.folder, "build", project.path).status for _ in range(2)] == [0, 0]
    return project.folder


@pytest.mark.parametrize(
    ("database", "damage"),
    [
        ("history/runs.db", cut),
        ("history/runs/index.db", scramble),
        ("history/runs/*-*.db", cut),
        ("schedules/schedules.db", overwrite),
    ],
)
def test_a_damaged_database_is_named_before_any_work_with_a_fix_that_works(
    tmp_path, monkeypatch, built, database, damage
):
    monkeypatch.delenv("DAGSTER_HOME")
    monkeypatch.setenv("MM_ASSETS_RECIPES", "recipe.yaml")
    monkeypatch.setattr(os, "execve", lambda *given: pytest.fail("The UI was started."))
    folder = shutil.copytree(built, tmp_path / "p", ignore=shutil.ignore_patterns("out"))
    damage(file := next((folder / ".dagster").glob(database)))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for command in (["build", "recipe.yaml"], ["ui", "--port", port]):
        ended = run(folder, *command)
        assert ended.status == 1 and f"{file} is damaged" in ended.stderr
    assert not (folder / "out/work/plan").exists()
    lost = Path(re.search(r"delete (\S+)", ended.stderr)[1])
    (shutil.rmtree if lost.is_dir() else os.remove)(lost)
    assert run(folder, "build", "recipe.yaml", "--json").json()["packed"] == 2
