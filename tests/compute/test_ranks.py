"""`mm-assets build` as one rank of several."""

import json

import pytest
from typer.testing import CliRunner

from mm_assets import build
from mm_assets.cli.commands import app
from mm_assets.compute.ranks import Rank, build_rank, rank_in
from mm_assets.engine.plan import read_plan
from mm_assets.engine.running import BUILD_LOCK, output_of
from mm_assets.errors import UsageError
from tests.compute.watched import SETTINGS, watched_models, workers_of
from tests.projects import Project, assert_same_samples, tars_of


def slurm(task, first, last, count, step=1):
    names = ("ID", "MIN", "MAX", "COUNT", "STEP")
    return {f"SLURM_ARRAY_TASK_{n}": str(v) for n, v in zip(names, (task, first, last, count, step), strict=True)}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, None),
        ({"RANK": "3"}, None),
        ({"RANK": "0", "WORLD_SIZE": "1"}, None),
        ({"RANK": "9", "WORLD_SIZE": "16", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "8"}, (9, 16, 1, 8)),
        (slurm(1, 1, 4, 4), (0, 4, None, 1)),
        (slurm(20, 10, 30, 3, 10), (1, 3, None, 1)),
        (slurm(5, 0, 9, 10) | {"RANK": "1", "WORLD_SIZE": "2"}, (1, 2, None, 1)),
    ],
)
def test_the_rank_comes_from_torchrun_or_slurm(environment, expected):
    rank = rank_in(environment)
    assert (rank and (rank.number, rank.world_size, rank.local, rank.sharers)) == expected


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"RANK": "2", "WORLD_SIZE": "2"}, "count from 0"),
        ({"RANK": "first", "WORLD_SIZE": "2"}, "RANK must be a whole number"),
        (slurm(3, 1, 7, 3), "has gaps"),
    ],
)
def test_a_wrong_rank_is_refused(environment, message):
    with pytest.raises(UsageError, match=message):
        rank_in(environment)


def test_a_late_rank_joins_the_plan_and_the_split_of_the_first(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=20)
    storage, expected = output_of(project.recipe), tars_of(project.from_nothing())
    with storage.lock(BUILD_LOCK):
        late = build_rank(project.recipe, Rank(1, 2))
    assert list(workers_of(project.out, "packed_shards")) == ["train-00001", "train-00003"]
    token, text = read_plan(storage).token, project.rows[0]["text"]
    project.set_text(0, "edited between the ranks")
    later = build_rank(project.recipe, Rank(0, 2))
    assert read_plan(storage).token == token
    assert [(r.shards_taken, r.shards_written, r.media_encoded) for r in (late, later)] == [(2, 2, 8), (3, 3, 12)]
    assert storage.current() is None

    project.set_text(0, text)
    result = project.build()
    assert (result.media_encoded, result.shards_written) == (0, 0)
    assert tars_of(result.path) == expected


def test_a_second_launch_plans_anew(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=8)
    for number in (0, 1):
        build_rank(project.recipe, Rank(number, 2))
    project.add_rows(5)
    assert sum(build_rank(project.recipe, Rank(number, 2)).media_encoded for number in (1, 0)) == 5
    result = project.build()
    assert result.shards_written == 0
    assert_same_samples(result.path, project.from_nothing())


def test_the_local_rank_picks_the_gpu(tmp_path, monkeypatch):
    models = watched_models(tmp_path / "orders")
    monkeypatch.setattr("mm_assets.engine.pipeline.Pipeline.models", lambda pipeline: models)
    monkeypatch.setattr("mm_assets.compute.gpus.visible_gpus", lambda: ["4", "5"])
    build_rank(Project(tmp_path / "p", rows=12, **SETTINGS).recipe, Rank(3, 4, local=1, sharers=2))
    assert [entry["device"] for entry in models["video"].log()] == ["cuda:1"] * 3


def test_a_rank_says_that_it_has_not_published_and_opens_no_instance(tmp_path, monkeypatch):
    project = Project(tmp_path / "p", "clip", rows=8)
    environment = slurm(1, 0, 1, 2) | {"DAGSTER_HOME": str(tmp_path / "home")}
    text, data = (
        CliRunner().invoke(app, ["build", str(project.path), *flag], env=environment) for flag in ([], ["--json"])
    )
    assert "Nothing was published" in text.stdout and "[rank 1]" in text.stderr
    result = json.loads(data.stdout)
    assert (result["published"], result["rank"], result["shards_taken"]) == (False, 1, 1)
    assert result["publish_with"] == f"mm-assets build {project.path}"
    assert not (tmp_path / "home").exists() and not (project.out / "current").exists()

    whole = CliRunner().invoke(app, ["build", str(project.path), "--no-ranks", "--json"], env=slurm(1, 0, 1, 2))
    assert json.loads(whole.stdout)["samples"] == 8


def test_build_in_a_trainers_process_is_no_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert build(Project(tmp_path / "p", "clip", rows=8).path).samples == 8


def test_ranks_and_ray_do_not_go_together(tmp_path):
    with pytest.raises(UsageError, match="both share out"):
        build_rank(Project(tmp_path / "p", "clip", rows=1, compute={"kind": "ray"}).recipe, Rank(0, 2))
