import time

import pytest

from mm_assets.engine.running import output_of
from mm_assets.errors import RecipeError
from mm_assets.publishing.dataset import Incomplete, publish
from mm_assets.publishing.versions import set_pinned
from mm_assets.shards.verify import verify
from tests.projects import Project
from tests.stages.steps import files_in, work_of

DAY = 24 * 3600


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "p", "clip", rows=6)


@pytest.fixture
def wait(monkeypatch):
    def wait(days):
        clock = time.time
        monkeypatch.setattr(time, "time", lambda: clock() + days * DAY)

    return wait


def publish_more(project, count):
    for _ in range(count):
        project.set_text(0, project.rows[0]["text"] + " again")
        result = project.build()
    return result


def versions(project):
    return sorted(int(folder.name) for folder in (project.out / "versions").iterdir())


def test_the_last_three_stay_and_any_superseded_under_14_days_ago(project, wait):
    publish_more(project, 1)
    wait(100)
    publish_more(project, 1)
    wait(5)
    publish_more(project, 4)
    wait(8.9)
    project.build()
    assert versions(project) == [1, 2, 3, 4, 5, 6], "days count from when a version stopped being current"
    wait(0.2)
    assert not project.status().up_to_date
    assert work_of(project.build()) == (0, 0, 0)
    assert versions(project) == [2, 3, 4, 5, 6]
    wait(1000)
    project.build()
    assert versions(project) == [4, 5, 6]
    assert [verify(project.out / f"versions/{number}").problems for number in (4, 5, 6)] == [[], [], []]


def test_a_pinned_version_stays_until_it_is_unpinned(project):
    project.set(retention={"versions": 1, "days": 0})
    first = publish_more(project, 1)
    assert set_pinned(str(project.out / "current")).path == first.path
    publish_more(project, 2)
    assert (versions(project), verify(first.path).problems) == ([1, 3], [])
    set_pinned(first.path, False)
    project.build()
    assert versions(project) == [3]


def test_unchanged_shards_are_hard_links_and_old_versions_do_not_change(project):
    first = project.build()
    before = files_in(first.path)
    publish_more(project, 1)
    assert sorted(tar.stat().st_nlink for tar in project.out.glob("current/*.tar")) == [1, 2]
    assert files_in(first.path) == before


def test_unused_parts_are_removed(project):
    def work(path):
        names = [name for name in files_in(path / "work") if "locks/" not in name and not name.endswith(".npy")]
        return sorted((name.rpartition("/")[0], name.rpartition(".")[2]) for name in names)

    project.build()
    (project.out / "work/pictures/train-00000/.left.arrow.1234.tmp").write_bytes(b"of a killed build")
    project.set(media={"short_side": 16}, samples_per_shard=2)
    project.build()
    project.set(samples_per_shard=6)
    project.build()
    assert work(project.out) == work(project.folder.joinpath(project.from_nothing()).parent.parent)
    assert not list(project.out.glob("work/**/*.tar"))


def test_a_recipe_that_changed_after_the_plan_publishes_nothing(tmp_path):
    project = Project(tmp_path / "p", rows=2)
    project.build()
    project.set(layout="plain")
    with pytest.raises(Incomplete, match="plan must be built first"):
        publish(project.pipeline, output_of(project.recipe))


def test_someone_elses_versions_are_left_alone(project):
    (project.out / "versions/1").mkdir(parents=True)
    (project.out / "versions/1/thesis.tex").write_text("mine")
    with pytest.raises(RecipeError, match="no build wrote"):
        project.build()
    assert list(files_in(project.out)) == ["versions/1/thesis.tex"]
