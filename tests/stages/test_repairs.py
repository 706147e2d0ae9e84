import os
import re
import shutil
import subprocess

import pytest

import mm_assets
from mm_assets.encoders.models import CustomVideoModel
from mm_assets.errors import BuildError
from mm_assets.publishing.versions import set_pinned
from mm_assets.shards.verify import verify
from tests.cli.running import run
from tests.compute.watched import SETTINGS, Letters
from tests.projects import TASKS, Project, assert_same_samples, picture, rejects_of, tars_of, tiny_t5
from tests.stages.networks import Pooling
from tests.stages.steps import assert_sound, build_with, cut_short, files_in, flip_bit, work_of


def kinds_of_files(project):
    """Each file of the current version and of `work/`, by a name that does not change when it is written again."""
    found = {f"current/{name}": project.out / "current" / name for name in files_in(project.out / "current")}
    del found["current/provenance.json"]
    for name in files_in(project.out / "work"):
        found["work/" + re.sub("[0-9a-f]{16}", "*", name)] = project.out / "work" / name
    return {kind: file for kind, file in found.items() if not re.search("locks/|train-0000[1-9]", kind)}


@pytest.mark.parametrize(("task", "cells", "damage"), [("diffusion", "paths", cut_short), ("clip", "bytes", os.remove)])
def test_any_one_file_is_mended_with_the_least_work(tmp_path, task, cells, damage):
    project = Project(tmp_path / "p", task, rows=7, keyed=True, cells=cells, max_rejected=0.5, samples_per_shard=5)
    project.build()
    project.replace_file(0, b"no picture")
    project.set_text(1, "")
    first = project.build()
    published = {name: (project.out / "current" / name).read_bytes() for name in files_in(first.path)}
    kinds = sorted(kinds_of_files(project))
    assert {"work/plan/plan.json", "current/manifest.json", "current/report.html"} < set(kinds)
    for kind in kinds:
        if kind not in kinds_of_files(project):
            continue  # An index of old parts, which the last repair made needless.
        damage(kinds_of_files(project)[kind])
        assert not project.status().up_to_date or kind.endswith(".npy"), kind
        result = project.build()
        texts, media, shards = work_of(result)
        assert (texts, media) == (0, 0) or kind.endswith(".tar"), kind
        # A version's `.idx` may be a hard link to the stage's own.
        assert shards == ("packed_shards" in kind or kind.endswith(".tar")) or (kind.endswith(".idx") and shards), kind
        assert result.version == first.version, kind
        for name, content in published.items():
            now = (project.out / "current" / name).read_bytes()
            assert now == content or (name == "report.html" and now.rstrip().endswith(b"</html>")), (kind, name)
        assert project.status().up_to_date, kind
    assert_sound(project, result)
    assert set(kinds_of_files(project)) - set(kinds) <= {kind for kind in kinds_of_files(project) if ".npy" in kind}


def test_a_lost_current_is_only_linked_again(tmp_path):
    project = Project(tmp_path / "p", "clip")
    project.build()
    (project.out / "current").unlink()
    result = project.build()
    assert (work_of(result), os.readlink(project.out / "current")) == ((0, 0, 0), "versions/1")


@pytest.mark.parametrize("name", ["train-00000.tar", "train-00000.tar.idx"])
def test_a_shared_file_is_mended_in_older_versions_too(tmp_path, name):
    project = Project(tmp_path / "p", "clip", rows=4)
    old = project.build()
    project.add_rows(1)
    project.build()
    cut_short(project.out / "current" / name)
    assert verify(old.path).problems
    assert work_of(project.build()) == (0, 2 if name.endswith(".tar") else 0, 1), "half of the tar is left"
    assert verify(old.path).problems == verify(project.out).problems == []


def test_without_work_the_rows_keep_their_shards_and_the_version_stays(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=6)
    project.build()
    project.add_rows(5)
    before = project.build()
    shutil.rmtree(project.out / "work")
    assert project.build().version == before.version


def test_without_versions_the_shards_are_made_again(tmp_path):
    project = Project(tmp_path / "p", "clip")
    tars = tars_of(project.build().path)
    shutil.rmtree(project.out / "versions")
    result = project.build()
    assert (work_of(result), result.version, tars_of(result.path)) == ((0, 10, 3), 2, tars)


def test_a_flipped_bit_in_a_tar_costs_only_its_sample_and_is_never_packed_again(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=4)
    old = project.build()
    flip_bit(project.out / "current/train-00000.tar", b"JFIF", 300)
    project.set_text(1, "another caption")
    result = mm_assets.build(project.path)
    assert work_of(result) == (0, 1, 1)
    assert_sound(project, result)
    assert verify(old.path).problems, "no recipe makes that tar any more"


@pytest.mark.parametrize("removed", ["versions/1", "versions/2"])
@pytest.mark.parametrize("damage", ["a flipped bit", "cut short"])
def test_a_damaged_tar_that_a_pinned_version_shares_is_mended_by_doing_as_verify_says(tmp_path, removed, damage):
    project = Project(tmp_path / "p", "clip", rows=4)
    tars = tars_of(set_pinned(project.build().path).path)
    project.add_rows(1)
    project.build()
    tar = project.out / removed / "train-00000.tar"
    cut_short(tar) if damage == "cut short" else flip_bit(tar, b"JFIF", 300)
    said = run(project.folder, "verify", tar.parent).stdout
    assert "train-00000.tar" in said and "Remove the damaged files; `mm-assets build`" in said
    tar.unlink()
    result = project.build()
    assert (result.version, result.warnings, tars_of(project.out / "versions/1")) == (2, [], tars)
    assert verify(project.out / "versions/1").problems == verify(project.out).problems == []


def test_a_lost_tar_whose_samples_round_otherwise_the_second_time_is_mended_and_said(tmp_path):
    class Drifting(Pooling):
        def encode(self, pixels):
            return super().encode(pixels) * (1 + self.drift)

    project, network = Project(tmp_path / "p", rows=3, **SETTINGS), Drifting()
    models, network.drift = {"text": Letters(), "video": CustomVideoModel(network, "network")}, 0
    old = project.build(models)
    (project.out / "current/train-00000.tar").unlink()
    network.drift = 2**-8
    result = project.build(models)
    assert verify(old.path).problems == verify(result.path).problems == []
    assert tars_of(old.path) == tars_of(result.path) and "within rounding" in result.warnings[0]


def test_a_loss_that_nothing_can_mend_is_a_warning(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=4)
    project.build()
    project.set_text(0, "another caption")
    project.build()
    (project.out / "versions/1/train-00000.tar").unlink()
    assert [warning[:37] for warning in project.build().warnings] == ["Version 1 has lost train-00000.tar, w"]


@pytest.mark.parametrize(
    ("pattern", "mark"),
    [
        ("captions/*/*.parquet", None),
        ("raw_parquet/*/*.parquet", None),
        ("plan/*.train-00000.parquet", None),
        ("plan/*.places.npy", None),
        ("packed_shards/*/*.parquet", None),
        ("packed_shards/*/receipt.json", b'"samples":'),
        ("plan/plan.json", b'"rows":'),
    ],
)
def test_a_flipped_bit_in_work_is_never_published(tmp_path, pattern, mark):
    project = Project(tmp_path / "p", "clip", rows=4, keyed=True)
    project.build()
    (file,) = project.out.glob(f"work/{pattern}")
    flip_bit(file, mark or b"", len(mark) if mark else file.stat().st_size // 3)
    if "packed_shards" in pattern:
        project.add_rows(1)
    else:
        project.set(limits={"pixels": 10**6} if "plan" in pattern else {})
        shutil.rmtree(project.out / "work/packed_shards")
    result = mm_assets.build(project.path)
    assert result.media_encoded == ("packed_shards" in pattern)
    assert_sound(project, result)


def test_a_tar_that_is_damaged_before_it_is_published_is_packed_again(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=4)
    with pytest.raises(BuildError, match="lost or damaged"):
        build_with(project, "packed_shards", lambda: flip_bit(*project.out.glob("work/*/*/*.tar"), b"JFIF", 300))
    result = project.build()
    assert work_of(result) == (0, 0, 1)
    assert_sound(project, result)


@pytest.mark.parametrize(
    ("task", "cells", "command"),
    [
        ("diffusion", "paths", "mv"),
        ("diffusion", "paths", "cp -r"),
        ("control", "paths", "cp -rL"),
        ("conversation", "bytes", "cp -r"),
    ],
)
def test_a_moved_or_copied_project_redoes_nothing(tmp_path, task, cells, command):
    project = Project(tmp_path / "here", task, rows=6, cells=cells)
    if task == "diffusion":
        shutil.copytree(tiny_t5(), project.folder / "t5")
        project.set(text_encoder={"model": "t5"})
    project.build()
    project.add_rows(1)
    project.build()
    subprocess.run([*command.split(), project.folder, tmp_path / "there"], check=True)
    shutil.rmtree(project.folder, ignore_errors=True)
    project.folder = tmp_path / "there"
    status, result = project.status(), project.build()
    assert (status.texts_to_encode, status.media_to_encode, work_of(result), result.version) == (0, 0, (0, 0, 0), 2)
    assert project.status().up_to_date
    assert_sound(project, result)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("after", ["plan", "raw_parquet"])
def test_a_file_edited_during_a_build_never_passes_for_what_it_was(tmp_path, task, after):
    project = Project(tmp_path / "p", task, rows=4, keyed=True)
    original = project.file(0).read_bytes()
    during = build_with(project, after, lambda: project.replace_file(0))
    if after == "plan":
        assert_same_samples(during, project.from_nothing())
    else:
        assert rejects_of(during) == {"row-0": "missing"}
    project.replace_file(0, original)
    result = project.build()
    assert (result.media_encoded, result.rejected) == (1, 0)
    assert_sound(project, result)


def test_a_conversations_file_edited_just_before_packing_fails_that_build_only(tmp_path):
    project = Project(tmp_path / "p", "conversation", rows=4)
    with pytest.raises(BuildError, match="changed or vanished after it was hashed"):
        build_with(project, "conversations", lambda: project.replace_file(0))
    assert_sound(project, project.build())


def test_a_file_that_is_there_only_during_a_build_is_not_kept(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=4)
    project.file(0).unlink()
    build_with(project, "plan", lambda: project.file(0).write_bytes(picture(0)))
    project.file(0).unlink()
    assert rejects_of(project.build().path) == {"media/0.bmp": "missing"}
