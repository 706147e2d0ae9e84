import json

import pytest

from mm_assets.engine.plan import PLAN_PATH, SCHEMA_VERSION
from mm_assets.errors import BuildError
from tests.projects import Project
from tests.stages.steps import files_in


@pytest.mark.parametrize("other_fields", [{}, {"shards": "of another form"}])
def test_a_plan_of_a_later_release_is_refused_and_nothing_is_changed(tmp_path, other_fields):
    project = Project(tmp_path / "p", "clip", rows=2)
    project.build()
    plan = json.loads((project.out / PLAN_PATH).read_text())
    assert plan["schema_version"] == SCHEMA_VERSION
    (project.out / PLAN_PATH).write_text(json.dumps(plan | other_fields | {"schema_version": SCHEMA_VERSION + 1}))
    before = files_in(project.out)
    for command in (project.status, project.build):
        with pytest.raises(BuildError, match="Upgrade mm-assets"):
            command()
    assert files_in(project.out) == before
