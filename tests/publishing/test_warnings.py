import dagster as dg
import pytest

import mm_assets
from mm_assets.errors import Unfit
from mm_assets.shards.dataset import Dataset
from tests.cli.running import run
from tests.projects import Project, tars_of
from tests.stages.steps import assert_sound, work_of


def cut_to(project, rows):
    project.rows = rows
    project.save()


def test_a_table_that_is_caught_half_written_is_said_everywhere_and_costs_nothing(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=12, keyed=True)
    rows, instance = project.rows, dg.DagsterInstance.ephemeral()

    def check():
        key = dg.AssetCheckKey(dg.AssetKey(["tiny", "dataset"]), "dataset_warnings")
        return instance.get_latest_asset_check_evaluation_record(key).evaluation

    assert mm_assets.build(project.path, instance=instance).warnings == [] and check().passed
    cut_to(project, rows[:3])
    said = "9 of the 12 rows of version 1 (75%) are removed."
    assert run(project.folder, "plan", project.path).stdout.splitlines()[-1].startswith(f"Warning: {said}")
    (warning,) = mm_assets.build(project.path, instance=instance).warnings
    assert warning.startswith(said)
    assert (check().passed, check().severity.value, check().metadata["warning 1"].text) == (False, "WARN", warning)
    page = (project.out / "current/report.html").read_text()
    assert page.index(said) < page.index("<section")
    assert run(project.folder, "build", project.path).stdout.splitlines()[-1] == f"Warning: {warning}"
    for command in ("build", "plan"):
        assert run(project.folder, command, project.path, "--json").json()["warnings"] == [warning]

    cut_to(project, rows)
    result = mm_assets.build(project.path, instance=instance)
    assert (result.media_encoded, result.warnings, check().passed) == (0, [], True)


@pytest.mark.parametrize("how", ["cut", "filtered", "other rows", "missing files"])
def test_above_max_removed_nothing_is_published(tmp_path, how):
    project = Project(tmp_path / "p", "clip", rows=8, keyed=True, max_removed=0.5, max_rejected=1)
    project.build()
    if how == "filtered":
        project.set(filters={"columns": {"score": [2.5, None]}})
    for row in project.rows[:5] if how == "missing files" else ():
        project.file(row).unlink()
    if how == "other rows":
        project.add_rows(5)
    if how in ("cut", "other rows"):
        cut_to(project, project.rows[5:])
    if how in ("cut", "filtered"):
        assert project.status().warnings[-1].startswith("Nothing would be published: 5 of the 8 rows")
    with pytest.raises(Unfit, match=r"5 of the 8 rows of version 1 \(62%\) would be removed, above max_removed"):
        project.build()
    assert [folder.name for folder in (project.out / "versions").iterdir()] == ["1"]
    project.set(max_removed=0.7)
    result = project.build()
    assert (result.version, result.media_encoded, len(result.warnings)) == (2, 0, 1)


def test_new_keys_for_the_same_media_and_a_few_removed_rows_are_no_warning(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=8, max_removed=0.2)
    project.build()
    project.set(source={"key": "id"})
    project.remove_row(0)
    assert project.status().warnings == project.build().warnings == []


def test_a_copied_recipe_that_takes_an_output_over_names_the_first_and_loses_nothing(tmp_path):
    retention = {"versions": 1, "days": 0}
    first = Project(tmp_path / "a", "clip", rows=4, name="cats", retention=retention)
    tars = tars_of(first.build().path)
    second = Project(tmp_path / "b", "clip", rows=9, name="dogs", retention=retention, output=str(first.out))
    cut_to(second, second.rows[4:])
    second.set(source={"path": str(second.folder / "rows.parquet")})
    assert "`cats`" in second.status().warnings[0] and "`cats`" in second.build().warnings[0]
    second.set_text(0, "a dog")
    second.build()
    assert tars_of(first.out / "versions/1") == tars
    back = first.build()
    assert work_of(back)[:2] == (0, 0) and "`dogs`" in back.warnings[0]


def test_a_copy_of_the_recipe_in_another_folder_is_another_recipe_and_a_renamed_one_is_not(tmp_path):
    first = Project(tmp_path / "a", "clip", rows=4, name="cats")
    first.build()
    first.set(name="kittens")
    assert first.build().warnings == [] and not (first.out / "pins").exists()
    second = Project(tmp_path / "b", "clip", rows=9, name="dogs", output=str(first.out))
    cut_to(second, second.rows[4:])
    assert "`kittens`" in second.status().warnings[0] and "`kittens`" in second.build().warnings[0]


def test_the_same_media_in_both_splits(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=8, keyed=True, validation=0.5)
    splits = {row["split"]: row["key"] for row in Dataset(project.build().path).index().to_pylist()}
    train, val = (next(row for row in project.rows if row["id"] == splits[name]) for name in ("train", "val"))
    project.file(val).write_bytes(project.file(train).read_bytes())
    (warning,) = project.build().warnings
    assert warning.startswith("The same media is in both splits, train and val: 1 file, in 2 rows.")


def test_many_cut_captions(tmp_path):
    (warning,) = Project(tmp_path / "p", rows=3, text_encoder={"max_tokens": 3}).build().warnings
    assert warning.startswith("The caption of 3 of 3 rows is cut")


def test_one_dirty_cell_among_numbers(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=4, source={"keep": ["score", "id"]})
    for row in project.rows:
        row["score"] = "#DIV/0!" if row is project.rows[2] else str(row["score"])
    project.save()
    (warning,) = project.build().warnings
    assert warning.startswith("The column `score` is text in every row, since among its numbers it has '#DIV/0!'.")


def test_the_summary_says_how_many_rows_the_transform_dropped(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=6, source={"transform": "mine:even"})
    (project.folder / "mine.py").write_text("def even(frame):\n    return frame.iloc[::2]\n")
    assert "Dropped by source.transform, before these: 3 rows." in run(project.folder, "build", project.path).stdout
    assert project.build().dropped_by_transform == 3


def test_a_table_that_changes_while_it_is_read(tmp_path, monkeypatch):
    from mm_assets.planning import scanning

    project, read_rows = Project(tmp_path / "p", "clip", rows=4, source={"immutable": True}), scanning.read_rows

    def then_written_on(*arguments):
        yield from read_rows(*arguments)
        project.add_rows(1)

    with monkeypatch.context() as patched:
        patched.setattr(scanning, "read_rows", then_written_on)
        assert project.build().warnings == ["The source changed while it was read. Build again once it is written."]
    result = project.build()
    assert result.warnings == []
    assert_sound(project, result)
