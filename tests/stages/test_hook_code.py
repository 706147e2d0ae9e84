"""A factory's latents and a transform's rows come from the code that their digests cover."""

import dataclasses
import hashlib
import json
import os

import pytest

from mm_assets import build
from mm_assets.compute.ranks import Rank, build_rank
from mm_assets.encoders.models import VideoModel
from mm_assets.errors import BuildError
from mm_assets.recipe import code
from mm_assets.recipe.imports import Imports
from mm_assets.sources.notes import Notes
from mm_assets.sources.rows import read_rows
from tests.projects import Project, samples_of
from tests.sources.reading import write_files

FACTORY = """
from mm_assets.grid import Grid
{top}

class make:
    grid = Grid(spatial=8, temporal=4, channels=3)

    def encode(self, pixels):
        {inside}
        return pixels[:, :, ::4, ::8, ::8] * 0 + K
"""
# The hook, its files, and the file that sets K.
LAYOUTS = {
    "file": ("vae:make", {}, "vae.py"),
    "package": ("models.vae:make", {"models/__init__.py": ""}, "models/vae.py"),
    "namespace": ("models.vae:make", {}, "models/vae.py"),
    "helper": ("vae:make", {"vae.py": FACTORY.format(top="from gain import K", inside="")}, "gain.py"),
    "late": ("models.vae:make", {"models/vae.py": FACTORY.format(top="", inside="from .k import K")}, "models/k.py"),
}
ONCE = """
seen = set()

def once(frame):
    with open(__file__ + ".log", "a") as log:
        print(*frame.id, file=log)
    new = frame[~frame.id.isin(seen)].drop_duplicates("id")
    seen.update(new.id)
    return new
"""


def set_gain(project, layout, gain):
    """With the same size and mtime each time, which Python's compiled copy would not notice."""
    file = LAYOUTS[layout][2]
    write_files(project.folder, {file: FACTORY.format(top=f"K = {gain}", inside="")})
    os.utime(project.folder / file, (1e9, 1e9))


def with_factory(tmp_path, layout):
    hook, files, _ = LAYOUTS[layout]
    project = Project(tmp_path / "p", rows=2, video_encoder={"model": hook})
    write_files(project.folder, files)
    set_gain(project, layout, 1)
    return project


def gains(result):
    return {float(sample["tensors"][0].mean()) for sample in samples_of(result.path).values()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_factory_that_is_edited_between_builds_in_one_process_is_run(tmp_path, layout):
    project = with_factory(tmp_path, layout)
    assert gains(project.build()) == {1}
    set_gain(project, layout, 2)
    assert gains(project.build()) == {2}
    assert project.status().up_to_date


@pytest.mark.parametrize("layout", ["package", "helper"])
def test_a_factory_that_is_edited_after_planning_is_refused(tmp_path, layout):
    project = with_factory(tmp_path, layout)
    model = VideoModel(project.recipe.video_encoder, project.folder)
    planned = model.identify()
    set_gain(project, layout, 2)
    with pytest.raises(BuildError, match="has changed since this build was planned"):
        model.load(planned)


def test_a_module_that_is_imported_late_runs_as_it_was_hashed(tmp_path):
    write_files(tmp_path, {"mine.py": "def late():\n    import gain\n    return gain.K\n", "gain.py": "K = 1"})
    imports = Imports(code.find_code("mine:late", tmp_path))
    late = imports.load("mine:late")
    write_files(tmp_path, {"gain.py": "K = 22"})
    with imports.active():
        assert late() == 1


def test_an_installed_hook_that_changes_under_the_process_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(code, "_INSTALLED", (str(tmp_path / "site"),))
    write_files(tmp_path, {"site/upgraded_library.py": "def which(): return 1"})
    monkeypatch.syspath_prepend(tmp_path / "site")

    def load():
        return Imports(code.find_code("upgraded_library:which", tmp_path)).load("upgraded_library:which")

    assert (load()(), load()()) == (1, 1)
    write_files(tmp_path, {"site/upgraded_library.py": "def which(): return 2"})
    with pytest.raises(BuildError, match="Start the process again"):
        load()


def test_latents_that_know_a_factory_by_its_own_file_stand_until_another_is_edited(tmp_path, monkeypatch):
    project = with_factory(tmp_path, "helper")
    identify = VideoModel.identify

    def own_file_only(reference, folder):
        found = code.find_code(reference, folder)
        return dataclasses.replace(found, contents={"vae": found.contents["vae"]}, files={"vae": found.files["vae"]})

    with monkeypatch.context() as first_release:
        first_release.setattr("mm_assets.encoders.models.find_code", own_file_only)
        first_release.setattr(VideoModel, "identify", lambda *given: dataclasses.replace(identify(*given), memo={}))
        project.build()
    assert [project.build().media_encoded for _ in range(2)] == [0, 0]
    set_gain(project, "helper", 2)
    assert gains(project.build()) == {2}


def test_an_empty_init_file_is_no_part_of_a_factorys_identity(tmp_path):
    projects = [with_factory(tmp_path / layout, layout) for layout in ("file", "package")]
    found = [VideoModel(project.recipe.video_encoder, project.folder).identify() for project in projects]
    assert found[0].fingerprint == found[1].fingerprint


@pytest.mark.parametrize("module", ["mine", "team.mine"])
def test_each_row_passes_the_transform_once_in_each_build(tmp_path, module):
    project = Project(tmp_path / "p", "clip", 5, source={"transform": f"{module}:once"})
    file = module.replace(".", "/") + ".py"
    write_files(project.folder, {file: ONCE})
    log, ids = project.folder / f"{file}.log", [row["id"] for row in project.rows]
    for number in range(2):
        build_rank(project.recipe, Rank(number, 2))
    assert log.read_text().split() == ids
    for output in ("out", "fresh"):
        log.unlink()
        project.set(output=output)
        assert (build(project.path).packed, log.read_text().split()) == (5, ids)


def test_the_tally_counts_the_sound_rows_into_and_out_of_the_transform(tmp_path):
    project = Project(tmp_path / "p", "clip", 1, source={"path": "t.jsonl", "transform": "mine:once"})
    lines = [json.dumps({"id": number % 1100, "media": "a.jpg", "caption": "x"}) for number in range(1500)]
    write_files(project.folder, {"mine.py": ONCE, "t.jsonl": "\n".join([*lines, "{broken"])})
    tally = Notes()
    assert sum(map(len, read_rows(project.recipe, tally))) == 1101
    assert (tally.given, tally.returned, tally.digest) == (1500, 1100, hashlib.sha256(ONCE.encode()).hexdigest())
