"""What becomes of downloads: which are asked for again, which stay, and which a server does not want used."""

import shutil

import pytest

from mm_assets.shards.dataset import Dataset
from mm_assets.shards.verify import verify
from tests.cli.running import run
from tests.columns import with_columns
from tests.projects import Project, assert_same_samples, picture, rejects_of
from tests.serving import serve, status, tagged
from tests.stages.steps import assert_sound, files_in, work_of


@pytest.fixture
def server(tmp_path):
    with serve(tmp_path / "p") as server:
        yield server


def online(tmp_path, server, task="clip", **settings):
    return Project(
        tmp_path / "p", task, **{"rows": 6, "keyed": True, "cells": server.address, "max_rejected": 1} | settings
    )


def asked(server):
    """The files that were requested since the last time."""
    names = sorted(server.requests.elements())
    server.requests.clear()
    return [name.removeprefix("media/") for name in names]


@pytest.mark.parametrize("task", ["diffusion", "clip", "conversation"])
def test_a_body_that_does_not_decode_is_asked_for_again_by_the_next_build(tmp_path, server, task):
    project = online(tmp_path, server, task, rows=3)
    half = picture(0, (640, 480), "JPEG")[:2000]
    server.always("media/0.bmp", lambda handler: handler.send(200, half))
    assert rejects_of(project.build().path) == {"row-0": "unreadable"}
    asked(server)
    again = project.build()
    assert (asked(server), again.version, work_of(again)) == (["0.bmp"], 1, (0, 0, 0))
    server.always("media/0.bmp", None)
    result = project.build()
    assert (asked(server), result.rejected, result.media_encoded) == (["0.bmp"], 0, 1)
    assert (work_of(project.build()), asked(server)) == ((0, 0, 0), [])


@pytest.mark.parametrize("meanwhile", ["nothing", "work deleted"])
def test_retry_asks_again_for_the_faulty_rows_alone(tmp_path, server, meanwhile):
    project = online(tmp_path, server, filters={"min_side": 20})
    project.replace_file(5, picture(5, (16, 16)))
    server.always("media/0.bmp", status(403))
    server.always("media/1.bmp", status(404))
    assert rejects_of(project.build().path) == {"row-0": "download", "row-1": "download", "row-5": "filtered"}
    server.always("media/0.bmp", None)
    asked(server)
    assert (project.build().rejected, asked(server)) == (3, [])
    if meanwhile == "work deleted":
        shutil.rmtree(project.out / "work")
    result = run(project.folder, "build", project.path, "--retry", "--json").json()
    assert (result["media_encoded"], result["rejected"]) == (1, 2)
    assert meanwhile != "nothing" or asked(server) == ["0.bmp", "1.bmp"]
    assert project.status().up_to_date


def test_retry_runs_a_later_stage_again_for_its_faults(tmp_path):
    code = "\ndef flaky(items):\n    log('flaky', items)\n    return [float(os.environ['FLAKY'])] * len(items)\n"
    project = with_columns(tmp_path, {"flaky": "mine:flaky"}, code=code, rows=2, max_rejected=1)
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("FLAKY", "1")
        project.build()
        project.add_rows(1)
        patched.setenv("FLAKY", "nan")
        project.build()
        patched.setenv("FLAKY", "2")
        assert project.build().rejected_by_reason == {"non_finite": 1}
        result = project.build(retry=True)
    assert (result.rejected, result.computed) == (0, {"flaky": 1})


def test_a_fault_that_may_pass_is_a_warning_until_it_has(tmp_path, server):
    project = online(tmp_path, server, limits={"download_seconds": 0.5})
    server.always("media/0.bmp", status(500))
    assert project.build().warnings == ["Set aside for a fault that may pass: 1 row. The next build tries again."]
    server.always("media/0.bmp", None)
    assert project.build().warnings == []


def test_an_opt_out_is_counted_and_warned_of_and_set_aside_on_request(tmp_path, server):
    project = online(tmp_path, server, max_rejected=0)
    server.always("media/0.bmp", tagged("noai"))
    server.always("media/1.bmp", tagged("otherbot: noai"))
    result = project.build()
    assert result.packed == 6 and result.warnings[0].startswith("The server of 1 row opts out of AI training")
    asked(server)
    project.set(downloads={"skip_noai": True})
    result = project.build()
    assert (rejects_of(result.path), result.warnings, asked(server)) == ({"row-0": "excluded"}, [], [])
    assert_sound(project, result)


def test_the_originals_of_removed_rows_stay_with_their_version(tmp_path, server):
    project = online(tmp_path, server)
    first, rows = project.build(), project.rows
    project.rows = rows[:1]
    project.save()
    project.build()
    server.always("*", status(404))
    project.rows = rows
    project.save()
    assert_same_samples(project.build().path, first.path)
    project.set(media={"short_side": 16})
    assert project.build().media_encoded == 6


@pytest.mark.parametrize("task", ["clip", "conversation"])
def test_originals_that_are_let_go_are_fetched_again_only_when_they_are_needed(tmp_path, server, task):
    project = online(tmp_path, server, task)
    project.build()

    def copies():
        files = (project.out / name for name in files_in(project.out) if not name.endswith(".tar"))
        return sum(project.file(0).read_bytes() in file.read_bytes() for file in files)

    assert (copies(), len(asked(server))) == (1, 6)
    project.set(downloads={"keep": False})
    assert (project.build().version, copies(), asked(server)) == (1, 0, [])
    project.set_text(0, "another caption")
    project.add_rows(1)
    assert (project.build().media_encoded, asked(server)) == (1, ["6.bmp"])
    shutil.rmtree(project.out / "work")
    assert (project.build().media_encoded, asked(server), copies()) == (0, [], 0)
    assert verify(project.out).problems == []
    project.set(downloads={"keep": True})
    assert (project.build().media_encoded, copies()) == (0, 1)


def test_an_original_that_was_let_go_and_is_no_longer_the_same_is_set_aside(tmp_path, server):
    project = online(tmp_path, server, downloads={"keep": False}, samples_per_shard=6)
    project.build()
    server.always("media/0.bmp", status(404))
    project.replace_file(1)
    project.set(media={"short_side": 16})
    asked(server)
    result = project.build()
    assert (rejects_of(result.path), len(asked(server))) == ({"row-0": "download", "row-1": "download"}, 6)
    assert "--retry" in "".join(reject["detail"] for reject in Dataset(result.path).rejects().to_pylist())
    result = project.build(retry=True)
    assert rejects_of(result.path) == {"row-0": "download"}
    assert_sound(project, result)
