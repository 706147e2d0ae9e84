"""What scripts rely on: exit statuses, the two streams, and the fields of --json."""

import os
import pty
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.cli.running import run, run_process, write_pictures

RECIPE = "name: {name}\ntask: clip\nsource:\n  path: rows.csv\n  transform: mine:chatty\noutput: out\n"
CHATTY = "print('importing')\ndef chatty(frame):\n    print('{\"rows\": 0}')\n    return frame\n"


def write_project(folder, name):
    """Five rows, of which one names no file, and a transform that prints."""
    write_pictures(folder, 5)
    (folder / "4.jpg").unlink()
    (folder / "mine.py").write_text(CHATTY)
    (folder / "recipe.yaml").write_text(RECIPE.format(name=name))


def imported(ended):
    """The top-level packages in the log of `python -X importtime`."""
    return set(re.findall(r"^import time:.*\| +(\w+)", ended.stderr, re.MULTILINE))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    write_project(folder, "commands")
    return folder, run_process(folder, "build", "recipe.yaml", "--json", python=("-X", "importtime"))


def test_help_lists_the_commands_and_imports_nothing_heavy(tmp_path):
    ended = run_process(tmp_path, "--help", python=("-X", "importtime"))
    assert ended.status == 0
    assert {"demo", "init", "build", "plan", "verify", "show", "pin", "ui"} <= set(ended.stdout.split())
    assert "typer" in imported(ended)
    assert not imported(ended) & {"torch", "dagster", "transformers", "pandas", "pyarrow", "numpy"}


def test_a_build_prints_one_object_whatever_a_hook_prints(built):
    folder, ended = built
    assert ended.status == 0, ended.stderr[-2000:]
    expected = {"rows": 5, "packed": 4, "rejected": 1, "samples": 4, "shards": 1, "version": 1}
    expected |= {"texts_encoded": 0, "media_encoded": 4, "shards_written": 1, "path": str(folder / "out/versions/1")}
    assert {name: ended.json()[name] for name in expected} == expected
    assert ended.json()["seconds"] > 0
    assert '{"rows": 0}' in ended.stderr and "packed_shards" in ended.stderr


def test_a_clip_build_imports_no_torch(built):
    assert "dagster" in imported(built[1]) and "torch" not in imported(built[1])


def test_a_build_ends_with_what_was_packed_and_set_aside_and_where(built):
    ended = run(built[0], "build", "recipe.yaml")
    assert ended.status == 0
    assert "Packed 4 of 5 rows" in ended.stdout and "1 missing, such as 4.jpg" in ended.stdout
    assert f"Version 1: {built[0] / 'out/versions/1'}" in ended.stdout


def test_plan_prints_its_fields_and_writes_nothing(tmp_path):
    write_project(tmp_path, "planned")
    before = set(os.listdir(tmp_path))
    found = run(tmp_path, "plan", "recipe.yaml", "--json").json()
    assert (found["rows"], found["texts_to_encode"], found["media_to_encode"]) == (5, 0, 4)
    assert found["estimated_bytes"] > 0 and set(os.listdir(tmp_path)) == before


def test_pin_prints_only_the_fixed_path(built):
    for command in ("pin", "unpin"):
        ended = run(built[0], command, "out/current")
        assert (ended.status, Path(ended.stdout.strip())) == (0, built[0] / "out/versions/1")


def test_verify_ends_with_1_for_a_damaged_shard(built, tmp_path):
    shutil.copytree(built[0] / "out/versions/1", tmp_path / "copy")
    assert run(tmp_path, "verify", "copy").status == 0
    os.truncate(tmp_path / "copy/train-00000.tar", 2000)
    ended = run(tmp_path, "verify", "copy", "--json")
    assert (ended.status, ended.json()["ok"]) == (1, False)
    assert "train-00000.tar" in ended.json()["problems"][0]


def test_on_a_terminal_a_failing_build_shows_bars_then_its_reason_and_ends_with_1(tmp_path):
    write_project(tmp_path, "failing")
    with (tmp_path / "recipe.yaml").open("a") as recipe:
        recipe.write("max_rejected: 0.1\n")
    screen, terminal = pty.openpty()
    command, shown = [sys.executable, "-m", "mm_assets", "build", "recipe.yaml"], b""
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=terminal) as process:
        os.close(terminal)
        # Linux tells of the other end's closing by an error.
        with suppress(OSError):
            while block := os.read(screen, 65536):
                shown += block
        os.close(screen)
        assert process.stdout.read() == b""
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", shown.decode())
    assert process.returncode == 1
    assert re.search(r"raw_parquet +━+ 5/5 rows, [\d.,]+ rows/s", text)
    assert "max_rejected" in text and "Traceback" not in text
    assert not (tmp_path / "out/current").exists()


def test_init_writes_a_recipe_for_the_pipeline_that_model_names(tmp_path):
    from tests.pipelines import tiny_pipeline

    write_pictures(tmp_path)
    model = str(tiny_pipeline("wan", real_t5=False))
    written = run(tmp_path, "init", "rows.csv", "--model", model, "--json").json()
    assert (written["model"], written["media"]["size"]) == (model, [832, 480])
    assert run(tmp_path, "plan", "recipe.yaml", "--json").json()["media_to_encode"] == 4
