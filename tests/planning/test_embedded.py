"""Media that the table itself holds."""

import os

import pytest

from mm_assets.planning import drafting
from tests.projects import Project, picture
from tests.stages.steps import assert_sound


@pytest.mark.parametrize("change", ["caption", "file", "shard size"])
def test_only_new_media_is_spilled(tmp_path, monkeypatch, change):
    project, spilled, assign = Project(tmp_path / "p", "clip", rows=8, keyed=True, cells="bytes"), [], drafting.assign
    size = len(picture(0))

    def measured(scan, *arguments):
        spilled.append(os.fstat(scan._spill.fileno()).st_size // size)
        return assign(scan, *arguments)

    monkeypatch.setattr(drafting, "assign", measured)
    project.build()
    {
        "caption": lambda: project.set_text(0, "another caption"),
        "file": lambda: project.replace_file(0),
        "shard size": lambda: project.set(samples_per_shard=3),
    }[change]()
    result = project.build()
    assert spilled == [8, change == "file"]
    assert_sound(project, result)
