"""Versions are the cache: what a kept version holds is never made again, and is on the disk once."""

import io
import shutil
import uuid
from contextlib import nullcontext

import fsspec
import numpy as np
import pytest
from PIL import Image

import mm_assets
from mm_assets.engine.receipts import read_receipt
from mm_assets.errors import MMAssetsError
from mm_assets.shards.dataset import Dataset
from mm_assets.shards.verify import verify
from mm_assets.storage import open_storage
from mm_assets.storage.remote import RemoteStorage
from tests.columns import ALL, counts, with_columns
from tests.driving import drive
from tests.projects import TASKS, Project, assert_same_samples, tars_of
from tests.s3 import objects, s3  # noqa: F401
from tests.stages.steps import assert_sound, files_in, flip_bit, size_of, work_of


@pytest.fixture(params=["disk", "objects"])
def place(request, tmp_path):
    """Where outputs go. Objects in memory take the code that S3 takes, without its 500 requests for each build."""
    return f"memory://{uuid.uuid4().hex}" if request.param == "objects" else str(tmp_path)


def encoded(project):
    """The build's result, having checked that the dry run foresaw its work."""
    status, result = project.status(), project.build()
    assert (status.texts_to_encode, status.media_to_encode) == work_of(result)[:2]
    return result


def listing(root):
    if root.startswith("memory://"):
        return fsspec.filesystem("memory").cat(root, recursive=True, on_error="omit")
    return objects(root) if root.startswith("s3://") else files_in(root)


def test_undoing_cutting_deleting_work_and_reusing_encode_nothing(tmp_path, place):
    project = Project(tmp_path / "p", rows=6, keyed=True, samples_per_shard=6, output=f"{place}/out")
    # This row's caption is embedded, and is in no tar.
    project.replace_file(0, b"no picture")
    first, rows = project.build(), project.rows

    project.set(media={"short_side": 16})
    assert work_of(project.build())[:2] == (0, 5)
    project.set(media={"short_side": 32})
    assert work_of(encoded(project))[:2] == (0, 0)

    project.rows = rows[1:3]
    project.save()
    assert work_of(encoded(project))[:2] == (0, 0)
    project.rows = rows
    project.save()
    restored = encoded(project)
    assert work_of(restored)[:2] == (0, 0)

    open_storage(f"{place}/out").remove("work")
    again = encoded(project)
    assert (work_of(again)[:2], again.version) == ((0, 0), restored.version)
    assert_same_samples(again.path, first.path)

    before = listing(f"{place}/out")
    project.set(name="second", output=f"{place}/second", reuse=[f"{place}/out"], samples_per_shard=3, layout="plain")
    second = project.build()
    assert (work_of(second)[:2], second.warnings, listing(f"{place}/out")) == ((0, 0), [], before)
    open_storage(f"{place}/out").remove("")
    assert verify(second.path).problems == []
    project.set(layout="nemo", reuse=None)
    assert_same_samples(encoded(project).path, project.from_nothing())


def test_on_s3_an_output_without_its_work_lends_its_results_and_is_left_as_it_is(tmp_path, s3):  # noqa: F811
    project = Project(tmp_path / "p", "clip", rows=2, output=f"{s3}/out")
    first = tars_of(project.from_nothing())
    project.build()
    open_storage(f"{s3}/out").remove("work")
    before = listing(f"{s3}/out")
    project.set(output="second", reuse=[f"{s3}/out"])
    second = encoded(project)
    assert (second.media_encoded, tars_of(second.path), listing(f"{s3}/out")) == (0, first, before)
    open_storage(f"{s3}/out").remove("")
    assert objects(s3) == {}


@pytest.mark.parametrize("task", TASKS)
def test_columns_and_every_task_survive_the_loss_of_work(tmp_path, task):
    columns = ALL | {"colour": {"use": "mine:colour", "store": task != "clip"}}
    project = with_columns(tmp_path, columns, task, rows=8, filters={"columns": {"brightness": [125, None]}})
    first = project.build()
    assert 0 < first.packed < 8
    shutil.rmtree(project.out / "work")
    counts(project)
    result = project.build()
    assert (work_of(result)[:2], counts(project), result.version) == ((0, 0), {}, 1)


def test_going_back_shares_the_first_versions_tars(tmp_path):
    project = Project(tmp_path / "p", "clip")
    project.build()
    for side in (16, 32):
        project.set(media={"short_side": side})
        project.build()
    inodes = [{tar.stat().st_ino for tar in project.out.glob(f"versions/{number}/*.tar")} for number in (1, 2, 3)]
    assert inodes[0] == inodes[2] != inodes[1]


def test_results_go_with_the_last_version_that_holds_them(tmp_path):
    project = Project(tmp_path / "p", "clip", retention={"versions": 1, "days": 0})
    project.build()
    catalog = len(files_in(project.out / "catalog"))
    for side in (16, 32):
        project.set(media={"short_side": side})
        assert project.build().media_encoded == 10
    assert len(files_in(project.out / "catalog")) == catalog


@pytest.mark.parametrize("task", ["diffusion", "clip", "conversation"])
def test_an_output_of_one_version_is_little_more_than_its_tars_and_was_estimated(tmp_path, task):
    project = Project(tmp_path / "p", task, rows=100, samples_per_shard=50, media={"short_side": 512, "frames": 1})
    for number, row in enumerate(project.rows):
        colours, file = np.random.default_rng(number).integers(0, 256, (64, 64, 3), np.uint8), io.BytesIO()
        Image.fromarray(colours).resize((512, 512), Image.Resampling.BICUBIC).save(file, "JPEG", quality=95)
        project.file(row).write_bytes(file.getvalue())
    estimate, tars = project.status(), sum(map(len, tars_of(project.build().path).values()))
    assert size_of(project.out) < 1.15 * tars
    assert 0.6 < estimate.estimated_bytes / size_of(project.out) < 1.4
    assert task == "conversation" or estimate.bytes_to_write > 1.8 * estimate.estimated_bytes


def test_a_full_build_reuses_its_trial(tmp_path):
    project = Project(tmp_path / "p", rows=6)
    drive(project.recipe.trial(4))
    result = encoded(project)
    assert work_of(result)[:2] == (2, 2)
    assert_sound(project, result)


def test_a_smaller_trial_is_no_removal(tmp_path):
    project = Project(tmp_path / "p", "clip", max_removed=0.5)
    assert [drive(project.recipe.trial(rows)).warnings for rows in (10, 3)] == [[], []]


def test_on_s3_a_build_that_died_before_its_manifest_is_finished_by_the_next(tmp_path, s3, monkeypatch):  # noqa: F811
    project = Project(tmp_path / "p", "clip", rows=5, output=f"{s3}/out")
    project.build()
    project.add_rows(1)
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(RemoteStorage, "staging", lambda storage, folder: nullcontext(folder))
        patched.setattr("mm_assets.shards.version.write_manifest", lambda *_: 1 / 0)
        project.build()
    result = project.build()
    assert (result.version, work_of(result), verify(result.path).problems) == (2, (0, 0, 0), [])


def test_a_flipped_bit_in_the_catalog_is_mended_by_the_build_that_meets_it(tmp_path):
    project = Project(tmp_path / "p", rows=6, keyed=True)
    index = Dataset(project.build().path).index().to_pylist()
    part = read_receipt(open_storage(project.out), "text_embeddings", "train-00000").files["part"]
    flip_bit(project.out / part.path, b"", part.size * 2 // 3)
    project.set_text(int(index[-1]["key"][4:]), "another caption")
    result = mm_assets.build(project.path)
    assert work_of(result) == (1, 0, 1)
    assert_sound(project, result)


def test_another_output_lends_only_what_the_same_settings_would_give(tmp_path):
    project = Project(tmp_path / "p", rows=4)
    project.build()
    project.set(output="other", reuse="out/current", media={"short_side": 16}, text_encoder={"max_tokens": 4})
    result = encoded(project)
    assert work_of(result)[:2] == (4, 4)
    assert_sound(project, result)


def test_another_output_does_not_vouch_for_a_file_that_only_has_the_same_name(tmp_path):
    one, two = (Project(tmp_path / name, "clip", rows=3, source={"immutable": True}) for name in "ab")
    one.build()
    two.replace_file(0)
    two.set(reuse=[str(one.out)])
    result = two.build()
    assert result.media_encoded == 1
    two.set(reuse=None)
    assert_sound(two, result)


def test_reusing_what_is_not_there_is_said_and_creates_nothing(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=2, reuse=["../typo"])
    for said in (project.status(), project.build(), project.build()):
        assert said.warnings == [f"`reuse` names {tmp_path / 'typo'}, where nothing is built. Check the path."]
    assert not (tmp_path / "typo").exists()
    project.set(reuse=["s3://key:secret@bucket/out"])
    with pytest.raises(MMAssetsError, match="Take the credentials out of `reuse`"):
        project.build()
