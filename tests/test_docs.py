"""The README, the guide and the page on columns are run, block by block, in an empty folder.

A `sh` block is run a line at a time, and a `python` block with the names of those before it. A block that starts with
`# NAME.yaml` or `# NAME.py` is saved under that name. The lines of a `text` block are what the block before it printed,
with `…` for what varies.
"""

import io
import json
import re
import shlex
import subprocess
from contextlib import chdir, redirect_stdout
from pathlib import Path

import pytest
import typer
import yaml

import mm_assets
from mm_assets import training
from mm_assets.cli.commands import app
from mm_assets.recipe import make_recipe
from mm_assets.recipe.reference import reference
from mm_assets.shards.dataset import Dataset
from tests.cli.running import run

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def run_line(line, folder):
    program, *arguments = shlex.split(line, comments=True)
    if program == "mm-assets":
        ended = run(folder, *arguments)
        assert ended.status == 0, f"{line}\n{ended.stderr}"
        return ended.stdout
    if program == "make":
        assert re.search(rf"^{arguments[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
        return ""
    if (program, arguments[0]) == ("pip", "install"):
        return ""
    return subprocess.run(line, shell=True, cwd=folder, check=True, capture_output=True, text=True).stdout


def check_sections(code, folder):
    make_recipe({"name": "a", "source": {"path": "a"}, "output": "a"} | yaml.safe_load(code), folder)


def run_page(page, folder):
    """The names that the page's Python left."""
    names, printed = {}, ""
    for language, code in BLOCK.findall(page.read_text()):
        if named := re.match(r"# (\S+\.(?:yaml|py))\n", code):
            (folder / named[1]).write_text(code)
        if language == "sh":
            printed = "".join(run_line(line, folder) for line in code.splitlines())
        elif language == "python":
            with chdir(folder), redirect_stdout(io.StringIO()) as output:
                exec(code, names)
            printed = output.getvalue()
        elif language == "yaml":
            check_sections(code, folder)
        else:
            assert language == "text"
            for line in code.splitlines():
                pattern = ".*".join(map(re.escape, line.split("…")))
                assert re.search(f"^{pattern}$", printed, re.MULTILINE), f"{line!r} is not in:\n{printed}"
    return names


def test_the_readme_runs(tmp_path):
    names = run_page(ROOT / "README.md", tmp_path)
    assert names["batch"]["video"].shape[1:] == (2048, 64)
    assert (tmp_path / "demo/out/current/val-00000.tar").exists()


def test_the_guide_runs_and_prints_what_it_shows(tmp_path):
    names = run_page(ROOT / "docs/guide.md", tmp_path)
    assert names["loss"] < 1 and not names["loader"].left_out
    assert "A red triangle over the sea at sunset." in names["captions"]
    assert all((tmp_path / name).exists() for name in ("scene-01.png", "out/current/report.html", "out-trial/current"))


def test_the_page_on_columns_runs_and_its_filter_drops_some_rows(tmp_path):
    run_page(ROOT / "docs/columns.md", tmp_path)
    assert 5 < Dataset(tmp_path / "out").manifest.rejected_by_reason["filtered"] < 40


def test_the_api_page_lists_every_public_name():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text()))
    released = json.loads((ROOT / "tests/release/interface.json").read_text())["imports"]
    assert {*mm_assets.__all__, *training.__all__, *(path.partition(":")[2] for path in released)} <= listed


def test_the_recipe_reference_is_up_to_date():
    fix = "Run: python -m mm_assets.recipe.reference > docs/recipe.md"
    assert (ROOT / "docs/recipe.md").read_text() == reference(), fix
    assert "| None |" not in reference(), "Give the new key a description."


def test_every_command_is_documented():
    documented = re.findall(r"^\| `mm-assets (\w+)", (ROOT / "docs/commands.md").read_text(), re.MULTILINE)
    assert set(documented) == set(typer.main.get_command(app).commands)


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text()))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
