import json
import subprocess
import sys

import pytest

from mm_assets.errors import BuildError
from mm_assets.shards.dataset import Dataset
from mm_assets.storage.local import LocalStorage
from tests.models import fake_hub
from tests.projects import TASKS, Project, picture, tiny_t5
from tests.stages.steps import files_in, size_of, work_of

COMMANDS = """
import sys
from mm_assets.cli.commands import app
for command in sys.argv[2:]:
    app([command, sys.argv[1], "--json"], standalone_mode=False)
assert not {"torch", "transformers"} & set(sys.modules), "a model was loaded"
"""


def without_torch(project, *commands):
    done = subprocess.run([sys.executable, "-c", COMMANDS, project.path, *commands], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_plan_writes_nothing_and_loads_no_model(tmp_path):
    project = Project(tmp_path / "p", rows=5)
    assert project.status().reasons == ["first build of 5 rows"]
    assert not project.out.exists()
    project.build()
    project.add_rows(2)
    project.set_text(0, "a red bird")
    before = files_in(project.folder)
    (plan,) = without_torch(project, "plan")
    assert (plan["rows"], plan["texts_to_encode"], plan["media_to_encode"]) == (7, 3, 2)
    assert files_in(project.folder) == before


def test_a_hub_model_stays_at_its_commit_and_an_idle_build_needs_no_network_or_torch(tmp_path):
    with fake_hub(tmp_path / "cache") as hub:
        first = hub.publish("team/t5", tiny_t5())
        project = Project(tmp_path / "p", rows=3, text_encoder={"model": "team/t5"})
        project.build()
        second = hub.publish("team/t5", tiny_t5(1))
        hub.requests.clear()
        plan, build = without_torch(project, "plan", "build")
        assert (plan["up_to_date"], build["version"], build["texts_encoded"], hub.requests) == (True, 1, 0, [])

        (project.out / "work/plan/plan.json").unlink()
        project.add_rows(1)
        result = project.build()
        assert result.texts_encoded == 1
        assert Dataset(result.path).manifest.models["text"]["details"]["commit"] == first

        project.set(text_encoder={"revision": second})
        assert project.status().reasons == ["text model changed"]
        assert work_of(project.build()) == (4, 0, 1)


def photo_project(folder, task, cells="paths"):
    project = Project(folder, task, rows=12, cells=cells, samples_per_shard=6, media={"short_side": 256})
    for number, row in enumerate(project.rows):
        if row["file"].endswith(".bmp"):
            project.file(row).write_bytes(picture(number, (400, 300), "PNG"))
    project.save()
    return project


@pytest.mark.parametrize(("task", "cells"), [*((task, "paths") for task in TASKS), ("conversation", "bytes")])
def test_the_size_of_a_first_build_is_known_within_a_factor_of_three(tmp_path, task, cells):
    project = photo_project(tmp_path / "p", task, cells)
    estimate = project.status().estimated_bytes
    project.build()
    actual = size_of(project.out) - (project.out / "current/report.html").stat().st_size
    print(estimate / actual)
    assert 1 / 3 < estimate / actual < 3
    project.set_text(0, "a small cat")
    assert 0.8 < project.status().estimated_bytes / actual < 1.25, "built shards are measured"


def test_a_build_that_will_not_fit_is_refused_at_the_start(tmp_path, monkeypatch):
    project = photo_project(tmp_path / "p", "diffusion")
    project.build()
    before = files_in(project.out)
    tars = sum(tar.stat().st_size for tar in project.out.glob("current/*.tar"))
    monkeypatch.setattr(LocalStorage, "free_bytes", lambda storage: round(1.5 * tars))
    project.set(media={"short_side": 512})
    with pytest.raises(BuildError, match=r"Not enough disk space: the build needs about \d"):
        project.build()
    assert {
        name: stat for name, stat in files_in(project.out).items() if "locks/" not in name
    }.items() <= before.items()

    # New captions need room for new tars, but not for the latents again.
    project.set(media={"short_side": 256}, captions={"prefix": "a "})
    assert work_of(project.build()) == (12, 0, 2)


def test_what_a_killed_build_was_writing_is_removed_before_the_room_is_measured(tmp_path, monkeypatch):
    project = Project(tmp_path / "p", "clip", rows=2)
    left = project.out / "work/pictures/train-00000/.0123.arrow.4567.tmp"
    left.parent.mkdir(parents=True)
    left.touch()
    monkeypatch.setattr(LocalStorage, "free_bytes", lambda storage: 0 if left.exists() else 10**9)
    assert project.build().packed == 2
