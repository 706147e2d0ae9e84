"""Commands in a locale whose encoding lacks what they print."""

import io
import sys

import pytest

from mm_assets.cli import main
from tests.cli.running import run_process
from tests.projects import Project


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    return Project(tmp_path / "été", "clip", rows=4, keyed=True)


def test_accented_keys_captions_and_folders_are_printed_in_an_ascii_locale(project, monkeypatch):
    project.rows[0]["id"] = "café"
    project.replace_file(0, b"no picture")
    project.set_text(1, "猫")
    built = run_process(project.folder, "build", "recipe.yaml")
    assert built.status == 0 and "Traceback" not in built.stderr
    assert "caf\\xe9" in built.stdout and "/été/" in built.stdout

    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(shown := io.BytesIO(), "ascii"))
    monkeypatch.setattr(sys, "argv", ["mm-assets", "show", str(project.out), "row-1"])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(SystemExit) as end:
        main()
    assert not end.value.code and b"\\u732b" in shown.getvalue()


def test_an_output_that_the_locale_cannot_spell_is_explained(project):
    project.set(output="sortie-é")
    planned = run_process(project.folder, "plan", "recipe.yaml")
    assert planned.status == 1 and "PYTHONUTF8=1" in planned.stderr and "Traceback" not in planned.stderr
