import tarfile

import pyarrow.parquet as pq
import pytest

from mm_assets.errors import BuildError, RecipeError
from mm_assets.shards.dataset import Dataset
from mm_assets.shards.verify import verify
from tests.projects import Project, picture, rejects_of, samples_of
from tests.serving import serve, status
from tests.stages.steps import assert_sound, files_in, work_of


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "p", "clip", rows=8, keyed=True)


def test_a_lasting_reject_is_not_tried_again_until_its_file_or_a_limit_changes(project, monkeypatch):
    project.replace_file(0, b"no picture")
    project.replace_file(1, picture(1, (100, 100)))
    project.set(limits={"pixels": 5000})
    assert rejects_of(project.build().path) == {"row-0": "unreadable", "row-1": "too_large"}
    with monkeypatch.context() as patch:
        patch.delattr("mm_assets.engine.shard.shared_pool")
        project.set(samples_per_shard=3)
        assert project.build().rejected == 2
    project.replace_file(0)
    assert work_of(project.build()) == (0, 1, 1)
    project.set(limits=None)
    result = project.build()
    assert (work_of(result), result.rejected) == ((0, 1, 1), 0)


def test_only_downloads_that_may_pass_are_tried_again(tmp_path):
    with serve(tmp_path / "p") as server:
        project = Project(tmp_path / "p", "clip", rows=8, keyed=True, cells=server.address)
        server.always("media/0.bmp", status(404))
        server.always("media/1.bmp", status(503, retry_after=100_000))
        assert rejects_of(project.build().path) == {"row-0": "download", "row-1": "download"}
        assert project.status().reasons == ["1 shard: some rows failed in a way that may pass"]
        server.requests.clear()
        result = project.build()
        assert (work_of(result), result.version, set(server.requests)) == ((0, 0, 0), 1, {"media/1.bmp"})
        server.always("media/1.bmp", None)
        result = project.build()
        assert (work_of(result), rejects_of(result.path)) == ((0, 1, 1), {"row-0": "download"})
        server.requests.clear()
        project.set(samples_per_shard=3, media={"short_side": 16})
        assert (project.build().media_encoded, server.requests) == (7, {})


@pytest.mark.parametrize("immutable", [False, True])
def test_a_missing_file_that_appears_is_picked_up(project, immutable):
    project.set(source={"immutable": immutable})
    project.file(2).unlink()
    assert rejects_of(project.build().path) == {"row-2": "missing"}
    project.file(2).write_bytes(picture(2))
    assert project.status().media_to_encode == 1
    result = project.build()
    assert (work_of(result), result.rejected) == ((0, 1, 1), 0)


def test_a_file_that_appears_in_an_immutable_archive_is_picked_up(project):
    def pack(rows):
        with tarfile.open(project.folder / "media.tar", "w") as tar:
            for row in rows:
                tar.add(project.file(row), row["file"])

    project.set(source={"root": "media.tar", "immutable": True})
    pack(project.rows[1:])
    assert rejects_of(project.build().path) == {"row-0": "missing"}
    pack(project.rows)
    assert work_of(project.build()) == (0, 1, 1)


def test_immutable_files_are_not_looked_at_again(project):
    project.set(source={"immutable": True})
    project.build()
    project.replace_file(0)
    project.file(1).unlink()
    assert project.status().up_to_date
    project.add_rows(1)
    assert work_of(project.build()) == (0, 1, 1)
    project.set(source={"immutable": False})
    result = project.build()
    assert (result.media_encoded, rejects_of(result.path)) == (1, {"row-1": "missing"})


def test_another_immutable_folder_with_the_same_names_is_read(project):
    for seed, name in enumerate(["cats", "dogs"]):
        (project.folder / name).mkdir()
        (project.folder / name / "1.png").write_bytes(picture(seed, kind="PNG"))
        (project.folder / name / "1.txt").write_text("a pet")
        project.set(source={"path": name, "key": None, "immutable": True})
        assert work_of(project.build()) == (0, 1, 1)


@pytest.mark.parametrize("loss", ["gone", "no bytes", "no rows", "media gone", "all filtered"])
def test_a_source_that_is_lost_keeps_the_version_and_the_work(project, loss):
    first, table = project.build(), project.folder / "rows.parquet"
    {
        "gone": table.unlink,
        "no bytes": lambda: table.write_bytes(b""),
        "no rows": lambda: pq.write_table(pq.read_table(table)[:0], table),
        "media gone": lambda: (project.folder / "media").rename(project.folder / "unmounted"),
        "all filtered": lambda: project.set(filters={"columns": {"score": [100, None]}}),
    }[loss]()
    with pytest.raises(BuildError if loss in ("media gone", "all filtered") else RecipeError):
        project.build()
    assert (verify(project.out).path, verify(project.out).problems) == (first.path, [])
    if loss == "media gone":
        (project.folder / "unmounted").rename(project.folder / "media")
    project.set(filters=None)
    project.save()
    result = project.build()
    assert (result.media_encoded, result.version) == (0, 1)


def test_above_max_rejected_nothing_is_published_and_filtered_rows_do_not_count(project):
    for number in (6, 7):
        project.file(number).unlink()
    assert project.build().rejected == 2, "exactly the share is allowed"
    project.set(filters={"columns": {"score": [1, None]}})
    with pytest.raises(BuildError, match=r"(?s)2 of 6 rows \(33%\) are faulty.*2 missing, such as row-6"):
        project.build()
    assert Dataset(project.out).manifest.version == 1
    project.set(max_rejected=0.34)
    result = project.build()
    assert (work_of(result), result.rejected_by_reason) == ((0, 0, 0), {"filtered": 2, "missing": 2})


def test_of_two_rows_with_one_key_the_first_stays(project):
    project.rows[5]["id"] = "row-2"
    project.save()
    path = project.build().path
    assert samples_of(path)["row-2", 0]["json"]["caption"] == "a photo of cat 2"
    assert Dataset(path).rejects().to_pylist() == [
        {"key": "row-2", "row": 5, "reason": "duplicate_key", "detail": "Row 2 has the same key."}
    ]
    project.remove_row(2)
    result = project.build()
    assert samples_of(result.path)["row-2", 0]["json"]["caption"] == "a photo of cat 5"
    assert_sound(project, result)


@pytest.mark.parametrize("task", ["clip", "conversation"])
def test_one_file_under_two_captions_is_two_samples_in_one_split(tmp_path, task):
    project = Project(tmp_path / "p", task, rows=12, validation=0.5, samples_per_shard=100)
    project.rows += [row | {"text": "a dog"} for row in project.rows]
    project.save()
    result = project.build()
    places = {(row["media"], row["split"]) for row in Dataset(result.path).index().to_pylist()}
    assert (result.samples, result.media_encoded, len(places)) == (24, 12, 12)
    assert {split for _, split in places} == {"train", "val"}


def test_a_table_sorted_by_class_gives_mixed_shards(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=1, keyed=True, samples_per_shard=20)
    project.rows = [project.rows[0] | {"id": f"{name}-{n:02}", "text": name} for name in "ab" for n in range(40)]
    project.save()
    rows = Dataset(project.build().path).index().to_pylist()
    for shard in {row["shard"] for row in rows}:
        keys = [row["key"] for row in rows if row["shard"] == shard]
        assert len(keys) == 20 and keys != sorted(keys)
        assert 4 <= sum(key.startswith("a") for key in keys) <= 16


def test_tokens_in_urls_reach_no_published_file(tmp_path):
    with serve(tmp_path / "p") as server:
        host = server.address.removeprefix("http://")
        project = Project(tmp_path / "p", "clip", rows=4, cells=f"http://user:SECRET@{host}", max_rejected=0.5)
        project.file(0).unlink()
        project.replace_file(1, b"no picture")
        for row in project.rows:
            row["file"] += "?token=SECRET"
        project.save()
        project.set(source={"path": f"{server.url('rows.parquet')}?token=SECRET", "keep": ["media"]})
        result = project.build()
        assert all("token=SECRET" in target for target in server.targets)
    assert (result.packed, result.rejected_by_reason) == (2, {"download": 1, "unreadable": 1})
    assert "SECRET" not in str(result)
    for name in files_in(result.path):
        file = project.out / "current" / name
        content = str(pq.read_table(file).to_pylist()).encode() if name.endswith(".parquet") else file.read_bytes()
        assert b"SECRET" not in content, name
