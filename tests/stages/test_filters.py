import pytest

import mm_assets
from mm_assets.errors import BuildError
from mm_assets.shards.dataset import Dataset
from tests.projects import Project, assert_same_samples, clip, picture, rejects_of, tars_of
from tests.report.tables import Table, column_of, work_of

FILES = {
    "plain.bmp": picture(0, (64, 48)),
    "small.bmp": picture(1, (40, 30)),
    "wide.bmp": picture(2, (144, 48)),
    "tall.bmp": picture(3, (48, 96)),
    "brief.mp4": clip(4, frames=5),
    "long.mp4": clip(5, frames=50),
}
CAPTIONS = {"small": "  a \u200b cat  ", "wide": "a very long caption about a wide picture"}
SCORES = {"plain": 5.0, "small": 4.9999999, "wide": 9.0, "tall": None, "brief": 6.0, "long": 7.0}


@pytest.fixture
def project(tmp_path):
    project = Table.of_files(tmp_path / "p", FILES, max_rejected=0)
    for row in project.rows:
        row.update(caption=CAPTIONS.get(row["id"], row["caption"]), score=SCORES[row["id"]])
    project.save()
    return project


@pytest.mark.parametrize(
    ("tight", "details", "loose", "let_in"),
    [
        (
            {"min_side": 48},
            {"small": "The shorter side is 30, below the 48 of filters.min_side."},
            {"min_side": 30},
            {"small"},
        ),
        (
            {"aspect_ratio": [0.75, 2]},
            {"wide": "is 3, above the 2 of filters.aspect_ratio", "tall": "is 0.5, below the 0.75"},
            {"aspect_ratio": [0.75, None]},
            {"wide"},
        ),
        (
            {"duration": [0.5, 1.5]},
            {"brief": "is 0.2, below the 0.5 of filters.duration", "long": "is 2, above the 1.5"},
            {"duration": [0.5, 2]},
            {"long"},
        ),
        (
            {"caption_length": [6, 30]},
            {"small": "is 5, below the 6 of filters.caption_length", "wide": "is 40, above the 30"},
            {"caption_length": [5, 30]},
            {"small"},
        ),
        (
            {"columns": {"score": [5, 7]}},
            {"small": "`score` is 4.9999999, below the 5 of", "wide": "is 9, above the 7", "tall": "holds no number"},
            {"columns": {"score": [None, 9]}},
            {"small", "wide"},
        ),
    ],
    ids=["min_side", "aspect_ratio", "duration", "caption_length", "columns"],
)
def test_a_filter_says_why_and_loosening_it_encodes_only_what_it_lets_in(project, tight, details, loose, let_in):
    project.set(filters=tight)
    first = project.build()
    rejects = Dataset(first.path).rejects().to_pylist()
    assert {reject["key"]: reject["reason"] for reject in rejects} == dict.fromkeys(details, "filtered")
    assert all(details[reject["key"]] in reject["detail"] for reject in rejects)
    assert work_of(first) == (len(FILES) - len(details),) * 2

    project.set(filters=loose)
    forecast = project.status()
    loosened = project.build()
    assert (forecast.texts_to_encode, forecast.media_to_encode) == work_of(loosened) == (len(let_in),) * 2
    assert set(rejects_of(loosened.path)) == set(details) - let_in

    project.set(filters=tight)
    tightened = project.build()
    assert work_of(tightened) == (0, 0)
    assert_same_samples(tightened.path, first.path)


def test_filtered_rows_count_on_neither_side_of_max_rejected(project):
    project.set(filters={"columns": {"score": [6.5, None]}}, max_rejected=0.4)
    (project.folder / "wide.bmp").unlink()
    with pytest.raises(BuildError, match="1 of 2 rows"):
        project.build()
    project.set(max_rejected=0.5)
    assert project.build().rejected_by_reason == {"filtered": 4, "missing": 1}


def test_a_broken_file_is_faulty_and_not_filtered(project):
    (project.folder / "plain.bmp").write_bytes(b"not a picture")
    project.set(filters={"min_side": 16}, max_rejected=0.5)
    assert rejects_of(project.build().path) == {"plain": "unreadable"}


def test_duration_is_that_of_the_rows_span(tmp_path):
    spans = {"whole": (None, None), "part": (0.2, 0.6), "overhanging": (1.6, 9.0)}
    rows = [{"id": key, "media": "long.mp4", "from": start, "to": end} for key, (start, end) in spans.items()]
    project = Table(tmp_path / "p", rows, FILES, source={"start": "from", "end": "to"}, filters={"duration": [0, 1]})
    assert rejects_of(project.build().path) == {"whole": "filtered"}


@pytest.mark.parametrize("task", ["clip", "control", "conversation"])
def test_the_other_tasks_are_filtered_too(tmp_path, task):
    project = Project(
        tmp_path / "p", task, rows=4, keyed=True, filters={"min_side": 40, "columns": {"score": [0.5, 9]}}
    )
    project.replace_file(2, picture(9, (40, 30)))
    assert rejects_of(project.build().path) == {"row-0": "filtered", "row-2": "filtered"}
    project.set(filters=None)
    assert project.build().media_encoded == 2


def test_a_trial_builds_the_first_rows_beside_the_output_and_leaves_that_alone(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=7, keyed=True)
    whole = project.build()
    before = tars_of(whole.path)
    trial = mm_assets.build(project.path, limit=3)
    assert trial.path == str(project.folder / "out-trial/versions/1")
    assert sorted(column_of(trial, "caption")) == ["row-0", "row-1", "row-2"]
    assert tars_of(project.out / "current") == before
    assert work_of(project.build()) == (0, 0)

    longer = mm_assets.build(project.path, limit=5)
    assert (longer.rows, longer.media_encoded) == (5, 2)
