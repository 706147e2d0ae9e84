import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from mm_assets.errors import UsageError
from mm_assets.home import RECIPES_VARIABLE
from mm_assets.orchestration.serving import serve
from tests.orchestration.servers import Server, wait_for

COMMAND = [sys.executable, "-m", "mm_assets"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "DAGSTER_HOME"}
SHOWN = """{ assetNodes { assetKey { path } assetMaterializations(limit: 1) { runId } }
  runsOrError { ... on Runs { results { jobName status } } } }"""


def run(folder, *arguments):
    return subprocess.run([*COMMAND, *arguments], cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("anywhere")
    demo = run(folder, "demo", "--task", "conversation")
    assert demo.returncode == 0, demo.stderr
    return folder


# A terminal sends Ctrl-C to the whole group.
@pytest.mark.parametrize(("send", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)])
def test_the_ui_shows_what_the_command_line_built_and_stops_with_no_orphan(folder, send, number):
    with Server([*COMMAND, "ui"], folder, ENVIRONMENT) as server:
        server.wait_until_up()
        shown = server.ask(SHOWN)
        assert {node["assetKey"]["path"][0] for node in shown["assetNodes"]} == {"demo_conversation"}
        assert all(node["assetMaterializations"] for node in shown["assetNodes"])
        runs = {(found["jobName"], found["status"]) for found in shown["runsOrError"]["results"]}
        assert runs == {("demo_conversation_build", "SUCCESS")}

        family = server.family()
        send(server.process.pid, number)
        assert server.process.wait(90) == 0
        wait_for(lambda: not any(is_alive(process) for process in family), seconds=20)
    assert "Traceback" not in server.log.read_text()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_no_recipe_and_a_port_in_use_are_refused(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path))
    monkeypatch.setenv(RECIPES_VARIABLE, "")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        with pytest.raises(UsageError, match="mm-assets demo"):
            serve([], *taken.getsockname())
        with pytest.raises(UsageError, match="--port"):
            serve([folder / "demo-conversation" / "recipe.yaml"], *taken.getsockname())
