import pytest

from mm_assets.errors import RecipeError
from mm_assets.shards.dataset import Dataset
from tests.projects import Project, rejects_of
from tests.stages.steps import assert_sound, work_of


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "p", "clip", rows=6, keyed=True, exclude="bad.txt", max_rejected=0, max_removed=0)


def test_excluded_rows_are_no_faults_and_no_removals_and_come_back_for_nothing(project):
    project.set(source={"immutable": True})
    (project.folder / "bad.txt").write_text("")
    project.build()
    (project.folder / "bad.txt").write_text("row-0\nrow-1\nrow-2\nrow-3\n")
    assert project.status().warnings == []
    result = project.build()
    assert (rejects_of(result.path), result.warnings) == ({f"row-{n}": "excluded" for n in range(4)}, [])
    assert_sound(project, result)
    (project.folder / "bad.txt").write_text("row-0")
    result = project.build()
    assert (result.packed, work_of(result)[:2]) == (5, (0, 0))


@pytest.mark.parametrize(
    ("encoding", "end"),
    [
        *((encoding, end) for encoding in ("utf-8", "utf-8-sig", "utf-16") for end in ("\n", "\r\n", "\r")),
        *(("cp1252", "\n"), ("cp1252", "\r\n"), ("mac_roman", "\r")),
    ],
)
def test_the_file_as_people_save_it(project, encoding, end):
    project.rows[1]["id"], project.rows[2]["id"] = "café au lait", "https://example.com/a.jpg?token=secret"
    project.save()
    lines = ["row-0 ", "", "café au lait", "https://example.com/a.jpg?token=secret", "row-0"]
    (project.folder / "bad.txt").write_bytes(end.join(lines).encode(encoding))
    result = project.build()
    assert (result.rejected_by_reason, result.warnings) == ({"excluded": 3}, [])


def test_a_key_that_no_row_has_is_a_warning_and_a_missing_file_an_error(project):
    with pytest.raises(RecipeError, match=r"Cannot read the exclude file .*bad\.txt: No such file"):
        project.build()
    (project.folder / "bad.txt").write_text("row-0\nrow-O\n")
    assert project.status().warnings == project.build().warnings
    assert project.build().warnings[0].startswith("No row has the key of 1 line of the exclude file: row-O.")
    (project.folder / "bad.txt").write_text("row-0\n")
    result = project.build()
    assert (result.version, result.warnings) == (1, [])


def test_a_row_stays_out_when_others_begin_or_cease_to_share_its_file(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=3)
    project.rows.append(project.rows[0] | {"text": "a second caption"})
    project.save()
    key = next(row["key"] for row in Dataset(project.build().path).index().to_pylist() if "second" in row["caption"])
    (project.folder / "bad.txt").write_text(f"{key}\nmedia/1.bmp")
    project.set(exclude="bad.txt")
    assert set(rejects_of(project.build().path)) == {key, "media/1.bmp"}
    project.rows[0]["file"] = "media/1.bmp"
    project.save()
    result = project.build()
    assert (result.packed, result.rejected_by_reason) == (1, {"excluded": 3})
