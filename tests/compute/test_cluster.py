"""One dataset from every kind of compute, a Ray node that dies, and the shared deployment of the manual."""

import json
import re
from pathlib import Path

import pytest

from tests.columns import MINE
from tests.compute.cluster import ADDRESS, Network, kill, postgres_programs, with_children
from tests.compute.watched import SETTINGS, until, watched_models, workers_of
from tests.projects import Project, tars_of
from tests.s3 import KEY, SECRET

RAY = {"kind": "ray", "address": ADDRESS}
CONVOLUTION = """
import torch
from mm_assets.grid import Grid

class Network(torch.nn.Sequential):
    grid = Grid(spatial=8, temporal=4, channels=16)

    def encode(self, pixels):
        return self(torch.nn.functional.pad(pixels, (0, 0, 0, 0, 3, 0)))

def make():
    torch.manual_seed(0)
    return Network(torch.nn.Conv3d(3, 64, (4, 8, 8), (4, 8, 8)), torch.nn.GELU(), torch.nn.Conv3d(64, 16, 1))
"""
WATCHED_BUILD = (
    "import sys; from tests.driving import drive;"
    "from tests.compute.watched import watched_models; drive(sys.argv[1], watched_models(sys.argv[2]))"
)
# A shard goes to whichever actor is ready, so the first could do all of a stage's tiny shards before the second has
# started. This is the command line, with actors that wait until each node has been given a shard of their step.
MEETING_COMMAND = """
import os, pathlib, sys
from mm_assets.cli import main
from mm_assets.compute import on_ray
from tests.compute.watched import until

folder = pathlib.Path(sys.argv.pop(1))

class Meeting(on_ray.Encoder):
    def run(self, order, shard):
        (folder / f"{order.name}.{os.environ['RAY_RAYLET_PID']}.arrived").touch()
        until(lambda: len(list(folder.glob(f"{order.name}.*"))) == 2)
        return super().run(order, shard)

on_ray.Encoder = Meeting
main()
"""


@pytest.fixture(scope="module")
def network():
    network = Network()
    yield network
    network.close()


@pytest.fixture(scope="module")
def second_node(network):
    return network.start_ray()


def test_a_build_never_starts_a_cluster(network, tmp_path):
    project = Project(tmp_path / "p", "clip", rows=1)
    code = """if True:
        import os, sys, psutil
        from mm_assets import MMAssetsError
        from mm_assets.compute.cluster import connect
        for address, variable in (("local", ""), ("auto", "local"), ("127.0.0.1:1", "")):
            os.environ["RAY_ADDRESS"] = variable
            try:
                connect(address)
            except MMAssetsError as error:
                print(error.exit_status, error)
        print(len(psutil.Process().children()), "children")
    """
    lines = network.run("python", "-c", code, cwd=project.folder).splitlines()
    assert [line.startswith("2 'local' is not the address") for line in lines[:2]] == [True, True]
    assert lines[2].startswith("1 No Ray cluster answers at 127.0.0.1:1")
    assert lines[3] == "0 children"


def test_one_worker_two_workers_two_ranks_and_two_nodes_give_the_same_tars(network, second_node, tmp_path):
    encoders = {"video_encoder": {"model": "mine:make", "batch_size": 2}, "text_encoder": {"batch_size": 2}}
    project = Project(tmp_path / "p", rows=16, validation=0.25, compute={"cpus_per_worker": 1}, **encoders)
    (project.folder / "mine.py").write_text(CONVOLUTION)
    (project.folder / "values.py").write_text(MINE)
    project.set(
        columns={name: f"values:{name}" for name in ("brightness", "colour")},
        filters={"columns": {"brightness": [1, None]}},
    )
    expected = tars_of(project.build().path)
    assert len(expected) >= 4

    def check(both_did):
        assert tars_of(project.out / "current") == expected
        for stage in both_did:
            assert len(set(workers_of(project.out, stage).values())) == 2, stage

    project.set(output="workers", compute={"devices": ["cpu", "cpu"]})
    project.build()
    check(["brightness", "colour", "text_embeddings", "video_latents"])

    project.set(output="ranks", compute={"devices": None})
    launch = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "-m", "mm_assets", "build", project.path]
    assert network.run(*launch).count("Nothing was published") == 2
    assert not (project.out / "current").exists()
    assert project.build().shards_written == 0
    check(["brightness", "colour", "text_embeddings", "video_latents", "packed_shards"])

    project.set(output="ray", compute=RAY)
    printed = network.run("python", "-c", MEETING_COMMAND, tmp_path, "build", project.path, "--json")
    result = json.loads(printed.splitlines()[-1])
    assert (result["texts_encoded"], result["media_encoded"]) == (16, 16)
    assert result["computed"] == {"brightness": 16, "colour": 16}
    check(["brightness", "colour", "text_embeddings", "video_latents"])
    assert len(list(tmp_path.glob("*.arrived"))) == 4 * 2


def test_the_manuals_deployment_builds_on_postgres_ray_and_s3(network, second_node, tmp_path):
    postgres_programs()
    page = Path("docs/deployment.md").read_text()
    files = dict(re.findall(r"```\w+\n# ([\w./]+\.(?:py|yaml))\n(.*?)```", page, re.DOTALL))
    project = Project(tmp_path / "recipes", "clip", rows=8, name="clips", output="s3://datasets/clips")
    project.path.rename(project.folder / "clips.yaml")
    for name in ("dagster.yaml", "definitions.py", "workspace.yaml"):
        (tmp_path / name).write_text(files[name])
    password = "made-up-password"
    query = network.start_postgres(password)
    network.start_s3("datasets")
    settings = {
        "cwd": tmp_path,
        "DAGSTER_HOME": str(tmp_path),
        "DAGSTER_PG_HOST": "127.0.0.1",
        "DAGSTER_PG_PASSWORD": password,
        "RAY_ADDRESS": ADDRESS,
    }

    network.run("dagster", "job", "launch", "-w", "workspace.yaml", "-j", "clips_build", **settings)
    daemon = network.start("dagster-daemon", "run", "-w", "workspace.yaml", **settings)

    def runs():
        found = query("select pipeline_name || ':' || status from runs order by id")
        assert daemon.poll() is None and not any("FAILURE" in run for run in found), daemon.log.read_text()
        return "clips_build:SUCCESS" in found and found

    assert until(runs, pause=1) == ["clips_build:SUCCESS"]
    kill(with_children(daemon.pid))
    packed = "asset_key like '%packed_shards%' and dagster_event_type = 'ASSET_MATERIALIZATION'"
    assert query(f"select partition from event_logs where {packed} order by 1") == ["train-00000", "train-00001"]
    assert not list(tmp_path.glob("**/*.db"))
    for secret in (KEY, SECRET, password):
        assert query(f"select count(*) from event_logs where event like '%{secret}%'") == ["0"]
        assert query(f"select count(*) from runs where run_body like '%{secret}%'") == ["0"]
    verified = json.loads(network.run("mm-assets", "verify", "s3://datasets/clips", "--json"))
    assert (verified["ok"], verified["samples"]) == (True, 8)


def test_an_error_on_a_node_keeps_its_type_and_message(network, second_node, tmp_path):
    project = Project(tmp_path / "p", rows=3, compute=RAY, **SETTINGS)
    video = watched_models(tmp_path / "orders")["video"]
    video.order("overheat")
    output = network.run("python", "-c", WATCHED_BUILD, project.path, video.folder, status=1)
    assert "\ntests.compute.watched.Overheated: Card 3 is at 105 degrees.\nIn a worker" in output
    assert len(video.log()) == 1


def test_a_node_is_killed_and_only_its_shard_is_redone(network, second_node, tmp_path):
    """The last test, since the node stays dead: its actor, and two that never fitted, wait for room to the end."""
    project = Project(tmp_path / "p", rows=18, **SETTINGS)
    expected = tars_of(project.from_nothing(watched_models(tmp_path / "reference")))
    project.set(compute=RAY)
    video = watched_models(tmp_path / "orders")["video"]
    video.order("hold")
    building = network.start("python", "-c", WATCHED_BUILD, project.path, video.folder)
    until(lambda: len(video.held()) == 2 or building.poll() is not None)
    before, doomed = workers_of(project.out, "video_latents"), with_children(*second_node)
    assert sum(process.pid in video.held() for process in doomed) == 1, building.log.read_text()
    kill(doomed)
    video.release()

    assert building.wait() == 0, building.log.read_text()
    assert tars_of(project.out / "current") == expected
    after = workers_of(project.out, "video_latents")
    assert before.items() <= after.items() and set(after.values()) == set(before.values()) == set(video.held())
    assert video.repeated() == 1
    assert {entry["gpus"] for entry in video.log()} == {"0"}
