import base64
import io
import os
import re
import shutil
import tarfile
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from mm_assets.engine.parts import Part
from mm_assets.engine.running import StageCall, run_shard
from mm_assets.errors import Unfit
from mm_assets.planning.plan import make_plan
from mm_assets.publishing.forgetting import forget as forget_rows
from mm_assets.publishing.versions import set_pinned
from mm_assets.shards.dataset import Dataset
from mm_assets.shards.layouts import read_diffusion
from mm_assets.shards.verify import verify
from mm_assets.stages import pictures
from mm_assets.storage import local, open_storage
from tests.cli.running import run
from tests.columns import ALL, counts, with_columns
from tests.driving import drive
from tests.projects import TASKS, Project, rejects_of, samples_of, tars_of
from tests.s3 import objects, s3  # noqa: F401
from tests.serving import serve
from tests.stages.processes import killed_at_change
from tests.stages.steps import build_with, cut_short, files_in, work_of

# ruff: noqa: F811

SECRET = "the giraffe of Mrs Quimby"
MAGENTA = (255, 0, 255)


def with_secret(project, number=1):
    """The row's picture is the only one that is mostly magenta."""
    file, image = io.BytesIO(), Image.new("RGB", (64, 48), MAGENTA)
    image.paste(Image.open(project.file(number)).resize((16, 12)))
    image.save(file, "BMP")
    project.replace_file(number, file.getvalue())
    project.set_text(number, SECRET)
    return project


def traces_of(project, key):
    """Byte strings that only this row puts into the output."""
    dataset = Dataset(project.out)
    (row,) = (row for row in dataset.index().to_pylist() if row["key"] == key)
    files = dataset.read(row["shard"], row["offset"], row["size"])
    traces = [b"Quimby", row["media_digest"].encode(), project.file(1).read_bytes()]
    traces += [content for suffix, content in files.items() if suffix in ("jpg", "png")]
    if "pth" in files:
        traces += [read_diffusion(files).latent.tobytes(), read_diffusion(files).texts[0].tobytes()]
    return traces


def unpacked(name, content):
    """A file's bytes, with Arrow's and Parquet's compression undone."""
    if name.endswith(".parquet"):
        return str(pq.read_table(pa.BufferReader(content)).to_pylist()).encode()
    if name.endswith(".arrow"):
        table = pa.ipc.open_file(content).read_all()
        return b"".join(filter(None, table["data"].to_pylist())) + str(table.drop(["data"]).to_pylist()).encode()
    return content


def is_magenta(thumbnail):
    image = Image.open(io.BytesIO(base64.b64decode(thumbnail))).convert("RGB")
    return (
        max(abs(a - b) for a, b in zip(image.getpixel((image.width - 2, image.height - 2)), MAGENTA, strict=True)) < 12
    )


def files_with(root, traces):
    found, storage = [], open_storage(root)
    for name in objects(root) if str(root).startswith("s3://") else files_in(root):
        content = unpacked(name, storage.read(name))
        thumbnails = re.findall(rb"data:image/\w+;base64,([\w+/=]+)", content)
        if any(trace in content for trace in traces) or any(map(is_magenta, thumbnails)):
            found.append(name)
    return found


def forget(project, *keys, status=0):
    ended = run(project.folder, "forget", project.path, *keys, "--json")
    assert ended.status == status, ended.stderr
    return ended.json()


def others(path):
    samples = samples_of(path)
    return {
        name: sample | {"tensors": [t.tobytes() for t in sample["tensors"]]}
        for name, sample in samples.items()
        if name[0] != "row-1"
    }


@pytest.mark.parametrize(("task", "cells"), list(zip(TASKS, ["urls", "paths", "bytes", "urls"], strict=True)))
def test_a_row_leaves_every_version_and_work_and_all_else_stays(tmp_path, task, cells):
    with serve(tmp_path / "p") as server:
        cells = server.address if cells == "urls" else cells
        project = with_secret(with_columns(tmp_path, ALL, task, rows=7, cells=cells))
        drive(project.recipe.trial(3))
        set_pinned(project.build().path)
        traces = traces_of(project, "row-1")
        project.set(media={"short_side": 16})
        project.build()
        traces += traces_of(project, "row-1")
        project.set_text(2, "a new caption")
        project.build()
        # Built and not published, as after a crash.
        project.set(media={"short_side": 48})
        with pytest.raises(ZeroDivisionError):
            build_with(project, "packed_shards", lambda: 1 / 0)
        versions = sorted(project.out.glob("versions/*"))
        before = [others(version) for version in versions]
        assert {"versions/1/report.html", "versions/1/index.parquet"} < set(files_with(project.out, traces))
        counts(project), server.requests.clear()

        erased = forget(project, "row-1")
        assert erased["versions"] == [*map(str, versions), f"{project.out}-trial/versions/1"]
        assert "Dagster's history" in " ".join(erased["out_of_reach"])
        assert files_with(project.out, traces) == files_with(f"{project.out}-trial", traces) == []
        assert [verify(version).problems for version in versions] == [[]] * len(versions)
        assert [others(version) for version in versions] == before
        assert "data:image" in (project.out / "versions/1/report.html").read_text()

        for side in (48, 32):
            project.set(media={"short_side": side})
            result = project.build()
            assert (work_of(result)[:2], rejects_of(result.path)) == ((0, 0), {"row-1": "excluded"})
        assert (counts(project), server.requests) == ({}, {})
        shutil.rmtree(project.out / "work")
        assert rejects_of(project.build().path) == {"row-1": "excluded"}
        assert files_with(project.out, traces) == []


def test_on_s3(tmp_path, s3):
    project = with_secret(Project(tmp_path / "p", "clip", rows=6, keyed=True))
    project.build()
    traces = traces_of(project, "row-1")
    project.set(output=f"{s3}/out")
    project.build()
    project.add_rows(1)
    project.build()
    assert files_with(f"{s3}/out", traces)
    forget(project, "row-1")
    assert files_with(f"{s3}/out", traces) == []
    assert [verify(f"{s3}/out/versions/{number}").problems for number in (1, 2)] == [[], []]
    assert work_of(project.build())[:2] == (0, 0)


@pytest.mark.parametrize("gone", ["removed", "removed and expired", "unreadable"])
def test_a_row_that_is_no_longer_packed_is_erased_too(tmp_path, gone):
    project = with_secret(Project(tmp_path / "p", rows=6, keyed=True))
    project.build()
    traces = traces_of(project, "row-1")
    project.replace_file(1, b"no picture") if gone == "unreadable" else project.remove_row(1)
    if gone != "removed":
        project.set(retention={"versions": 1, "days": 0})
    project.build()
    assert files_with(project.out, traces)
    forget(project, "row-1", *(["--even-if-unknown"] if gone == "removed and expired" else []))
    assert files_with(project.out, traces) == []
    assert verify(project.out).problems == []


def test_what_another_row_shares_stays_and_is_said(tmp_path):
    project = Project(tmp_path / "p", rows=3, keyed=True, samples_per_shard=9)
    project.rows += [project.rows[number] | {"id": f"twin-{number}"} for number in (0, 1)]
    project.save()
    project.build()
    assert forget(project, "row-0", "twin-1")["same_media"] == ["row-1", "twin-0"]
    shutil.rmtree(project.out / "work")
    result = project.build()
    assert (result.packed, work_of(result)[:2]) == (3, (0, 0))


def test_a_whole_shard_and_then_every_row(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=3, keyed=True, samples_per_shard=2)
    index = Dataset(project.build().path).index().to_pylist()
    forget(project, index[2]["key"])
    assert (verify(project.out).problems, list(tars_of(project.out / "current"))) == ([], ["train-00000.tar"])
    with tarfile.open(project.out / "current/train-00000.tar") as tar:
        assert len(tar.getnames()) == 6
    forget(project, index[0]["key"], index[1]["key"])
    assert (verify(project.out).problems, tars_of(project.out / "current")) == ([], {})


def test_a_mistyped_key_or_a_damaged_tar_changes_nothing(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=4, keyed=True)
    assert "Nothing is built" in forget(project, "row-1", status=2)["error"]
    project.build()
    before = tars_of(project.out / "current")
    assert "The nearest keys are:\n  row-1" in forget(project, "row-0", "rov-1", status=2)["error"]
    assert tars_of(project.out / "current") == before
    cut_short(project.out / "current/train-00000.tar")
    assert "damage in train-00000.tar" in forget(project, "row-0", status=1)["error"]
    assert project.build().packed == 4


def test_a_damaged_list_of_forgotten_keys_stops_the_build(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=2, keyed=True)
    project.build()
    forget(project, "row-0")
    cut_short(project.out / "forgotten.json")
    ended = run(project.folder, "build", project.path)
    assert ended.status == 1 and "erased rows could come back" in ended.stderr


@pytest.mark.parametrize("how", ["a key column", "an edited conversation", "an edited caption of a shared file"])
def test_a_forgotten_row_that_comes_back_under_another_key_is_a_warning(tmp_path, how):
    project = Project(tmp_path / "p", "conversation" if "conversation" in how else "clip", rows=5)
    project.rows += [project.rows[0] | {"text": "a twin"}] if "shared" in how else []
    project.save()
    index = Dataset(project.build().path).index().to_pylist()
    (key,) = (row["key"] for row in index if row["media"] == "media/0.bmp" and row["caption"] != "a twin")
    forget(project, key)
    assert project.build().warnings == []
    project.set(source={"key": "id"}) if "column" in how else project.set_text(0, "edited")
    assert project.build().warnings[0].startswith("The media of a forgotten row is packed again")


def test_a_files_path_means_all_its_rows_and_their_warning_goes_with_them(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=8, validation=0.5)
    project.build()
    project.rows.append(project.rows[0] | {"text": "a twin"})
    for row in project.rows[1:6]:
        project.file(row).write_bytes(project.file(0).read_bytes())
    project.save()
    assert "both splits" in project.build().warnings[0]
    assert len(forget(project, *(f"media/{number}.bmp" for number in range(6)))["keys"]) == 8
    assert [Dataset(version).manifest.packed for version in project.out.glob("versions/*")] == [2, 2]
    assert "in both splits, train" not in (project.out / "current/report.html").read_text()


@pytest.mark.parametrize("damage", [os.remove, cut_short])
def test_a_version_whose_manifest_is_damaged_is_neither_passed_over_nor_removed(tmp_path, damage):
    project = Project(tmp_path / "p", "clip", rows=4, keyed=True)
    project.build()
    damage(project.out / "current/manifest.json")
    assert "damage in manifest.json" in forget(project, "row-0", status=1)["error"]
    assert work_of(project.build()) == (0, 0, 0)
    assert len(forget(project, "row-0")["versions"]) == 1


def test_the_downloads_of_rows_that_a_refused_build_lacked_stay(tmp_path):
    with serve(tmp_path / "p") as server:
        project = Project(tmp_path / "p", "clip", rows=8, keyed=True, cells=server.address, max_removed=0.3)
        project.build()
        rows, project.rows = project.rows, project.rows[:2]
        project.save()
        with pytest.raises(Unfit):
            project.build()
        forget(project, "row-1")
        project.rows = rows
        project.save()
        server.requests.clear()
        assert (project.build().packed, server.requests) == (7, {})


def test_a_step_that_is_at_work_ends_before_its_rows_are_erased(tmp_path, monkeypatch):
    project, convert = with_secret(Project(tmp_path / "p", "clip", rows=3, keyed=True)), pictures._convert
    project.build()
    traces = traces_of(project, "row-1")
    project.set(media={"short_side": 16})
    pipeline, forgetting = project.pipeline, threading.Thread(target=lambda: forget_rows(project.pipeline, ["row-1"]))

    def slowly(*arguments):
        forgetting.start()
        forgetting.join(1)
        return convert(*arguments)

    monkeypatch.setattr(pictures, "_convert", slowly)
    plan = make_plan(pipeline, {}).plan
    receipt = run_shard(StageCall(pipeline, plan, "pictures"), "train-00000")
    forgetting.join()
    (part,) = project.out.glob("work/pictures/*/*.arrow")
    assert (receipt.encoded, len(Part(open_storage(part.parent), part.name).fingerprints())) == (3, 2)
    assert files_with(project.out, traces) == []


@pytest.mark.parametrize("version", [1, 2])
def test_where_folders_cannot_be_swapped_at_once_a_kill_between_the_steps_loses_nothing(tmp_path, monkeypatch, version):
    project, rename = Project(tmp_path / "p", "clip", rows=6, keyed=True), os.rename
    drive(project.recipe.trial(3))
    project.build()
    project.add_rows(1)
    project.build()

    def dying(source, target):
        if target.endswith(f"out/versions/{version}"):
            raise KeyboardInterrupt
        rename(source, target)

    monkeypatch.setattr(local, "_exchange", lambda *_: False)
    with monkeypatch.context() as patched:
        patched.setattr(os, "rename", dying)
        forget(project, "row-1", status=130)
    assert not (project.out / f"versions/{version}").exists()
    assert work_of(project.build())[:2] == (0, 0)
    folders = [project.out / "versions/1", project.out / "versions/2", f"{project.out}-trial"]
    assert [(verify(path).problems, verify(path).samples) for path in folders] == [([], 5), ([], 6), ([], 2)]


def test_a_kill_at_any_step_leaves_every_version_whole_and_the_next_command_finishes(tmp_path):
    project = with_secret(Project(tmp_path / "p", "clip", rows=6, keyed=True))
    project.build()
    traces = traces_of(project, "row-1")
    project.add_rows(1)
    project.build()
    shutil.move(project.out, tmp_path / "before")
    ends = []
    for step in range(0, 1000, 11):
        shutil.rmtree(project.out, ignore_errors=True)
        shutil.copytree(tmp_path / "before", project.out, symlinks=True)
        killed = killed_at_change(step, project.folder, "forget", project.path, "row-1")
        assert [verify(project.out / f"versions/{number}").problems for number in (1, 2)] == [[], []], step
        if step % 2 or not (project.out / "forgotten.json").exists():
            forget(project, "row-1")
        assert work_of(project.build())[:2] == (0, 0), step
        assert files_with(project.out, traces) == [], step
        ends.append([tars_of(version) for version in sorted(project.out.glob("versions/*"))])
        if not killed:
            break
    assert len(ends) > 8 and all(end == ends[-1] for end in ends)
