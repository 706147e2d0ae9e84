import hashlib
import shutil
from datetime import UTC, datetime

import dagster as dg
import PIL

import mm_assets
from tests.cli.running import run
from tests.columns import BRIGHTNESS, edit_code, with_columns


def test_a_version_says_when_and_from_what_it_was_built(tmp_path):
    code = "\ndef same(frame):\n    return frame\n"
    project = with_columns(tmp_path, BRIGHTNESS, code=code, rows=3, source={"transform": "mine:same", "key": "id"})
    start, instance = datetime.now(UTC).replace(microsecond=0), dg.DagsterInstance.ephemeral()

    def built():
        path = mm_assets.build(project.path, instance=instance).path
        return run(project.folder, "show", path, "--json").json()["provenance"]

    first = built()
    assert start <= datetime.fromisoformat(first["built_at"]) <= datetime.now(UTC)
    assert instance.get_run_by_id(first["run_id"]).job_name == "tiny_build"
    assert first["libraries"]["pillow"] == PIL.__version__
    assert first["hooks"]["source.transform"] == hashlib.sha256((project.folder / "mine.py").read_bytes()).hexdigest()
    copy = shutil.copytree(project.out / "current", tmp_path / "copy")
    assert f"{first['built_at']}, by Dagster's run {first['run_id']}" in run(tmp_path, "show", copy).stdout

    project.replace_file(0)
    second = built()
    assert [second["source"][name] == first["source"][name] for name in ("rows", "media")] == [True, False]
    project.set_text(0, "another caption")
    edit_code(project, "frames.mean()", "frames.mean() + 1")
    third = built()
    assert third["source"]["rows"] != first["source"]["rows"]
    assert [third["hooks"][name] != digest for name, digest in first["hooks"].items()] == [True, True]
