"""A new user's first hour in a browser, under plain `mm-assets ui`, in a folder that has the clone's recipes/."""

import csv
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from mm_assets.orchestration.instance import instance_at
from mm_assets.shards.dataset import Dataset
from tests.cli.running import run
from tests.orchestration.reading import complaints
from tests.orchestration.servers import Server, browser_page, wait_for

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")

ROOT = Path(__file__).parents[2]
GATE = """
import time
from pathlib import Path

def gate(items):
    Path(__file__).with_name("reached").touch()
    while Path(__file__).with_name("hold").exists():
        time.sleep(0.1)
    return [1] * len(items)
"""
BAD_ROWS = [["scene-01", "media/01.jpg", "again"], ["", "media/02.jpg", "no key"], ["empty", "", "no media"]]


@pytest.fixture(scope="module")
def ui(tmp_path_factory, empty_home):
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "recipes", folder / "recipes")
    shutil.copytree(empty_home, folder / ".dagster")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("DAGSTER_HOME")
        assert run(folder, "demo", "--task", "clip", "--no-build").status == 0
        environment = dict(os.environ)
    with (
        Server([sys.executable, "-m", "mm_assets", "ui"], folder, environment) as server,
        instance_at(folder / ".dagster") as instance,
        browser_page() as page,
    ):
        server.wait_until_up()
        graph = f"{server.url}/locations/mm_assets.definitions/asset-groups/demo_clip/lineage"
        yield SimpleNamespace(server=server, instance=instance, page=page, graph=graph, demo=folder / "demo-clip")


@pytest.fixture(scope="module")
def built(ui):
    """The recipe and the table are edited, and "Materialize all" is cancelled and executed again."""
    page, recipe = ui.page, ui.demo / "recipe.yaml"
    (ui.demo / "mine.py").write_text(GATE)
    (ui.demo / "hold").touch()
    more = "short_side: 64\nmax_rejected: 0.5\ncolumns: {gate: {use: mine:gate, frames: 0}}"
    recipe.write_text(recipe.read_text().replace("short_side: 224", more))
    with (ui.demo / "source/rows.csv").open("a", newline="") as table:
        csv.writer(table).writerows([*BAD_ROWS, ["lost", "media/lost.jpg", "no file"]])
    page.goto(ui.graph)
    page.get_by_role("button", name="Reload definitions").click()
    page.get_by_text("gate", exact=True).first.wait_for()
    page.get_by_role("button", name="Materialize all").click()
    page.get_by_role("button", name="All", exact=True).click()
    page.get_by_role("button", name="Launch").click()
    page.get_by_role("dialog").wait_for(state="detached")
    (first,) = ui.instance.get_runs()
    page.goto("about:blank")
    wait_for((ui.demo / "reached").exists)

    page.goto(f"{ui.server.url}/runs/{first.run_id}")
    page.get_by_role("button", name="Terminate").click()
    page.get_by_role("dialog").get_by_role("button", name="Terminate").click()
    # The page's requests are let through only while it is being asked something.
    wait_for(lambda: page.title() and ui.instance.get_run_by_id(first.run_id).is_finished)
    (ui.demo / "hold").unlink()
    assert not (ui.demo / "out/current").exists()
    page.reload()
    page.get_by_role("button", name="Re-execute all").click()
    page.wait_for_url(lambda url: first.run_id not in url)
    page.goto("about:blank")
    wait_for(lambda: all(run.is_finished for run in ui.instance.get_runs()))
    return Dataset(ui.demo / "out")


def test_the_ui_has_the_demo_that_was_not_built_and_none_of_the_examples(ui):
    nodes = ui.server.ask("{ assetNodes { assetKey { path } description } }")["assetNodes"]
    assert {node["assetKey"]["path"][0] for node in nodes} == {"demo_clip"}
    assert any(str(ui.demo / "recipe.yaml") in node["description"] for node in nodes)
    assert f"demo_clip: {ui.demo / 'recipe.yaml'}" in ui.server.log.read_text()


def test_a_cancelled_build_that_is_executed_again_publishes_all_shards_in_that_one_run(ui, built):
    assert [run.status.name for run in ui.instance.get_runs(ascending=True)] == ["CANCELED", "SUCCESS"]
    assert built.manifest.packed == 48 and len(built.manifest.shards) > 1


def test_the_edit_of_the_recipe_counts(built):
    assert {min(row.values()) for row in built.index(["width", "height"]).to_pylist()} == {64}


def test_the_log_of_a_good_run_has_no_complaint(ui, built):
    assert complaints(ui.instance, ui.instance.get_runs()[0]) == []
    assert "Warning" not in ui.server.log.read_text()


def test_the_dataset_names_each_row_that_was_set_aside_with_its_reason_and_place(ui, built):
    ui.page.goto(f"{ui.server.url}/assets/demo_clip/dataset?view=events")
    table = ui.page.get_by_role("table").filter(has_text="duplicate_key").filter(has_text="where").last
    table.wait_for()
    rows = [row.split("\t") for row in table.get_by_role("row").all_inner_texts()[1:]]
    rejects = built.rejects().to_pylist()
    assert len(rejects) == 4 and {(row[0], row[1]) for row in rows} == {(r["key"], r["reason"]) for r in rejects}
    places = {row[0]: row[-1] for row in rows}
    assert places["empty"].startswith("plan, row ") and places["lost"].startswith("raw_parquet, train-")


@pytest.mark.parametrize("asset", ["pictures", "packed_shards"])
def test_each_thumbnail_has_its_key_and_caption(ui, built, asset):
    ui.page.goto(f"{ui.server.url}/assets/demo_clip/{asset}?view=partitions&partition=train-00000")
    ui.page.get_by_text("Show Markdown").click()
    dialog = ui.page.get_by_role("dialog")
    dialog.locator("img").first.wait_for()
    labels = dialog.locator("code").all_inner_texts()
    captions = {row["key"]: row["caption"] for row in built.index(["key", "caption"]).to_pylist()}
    assert dialog.locator("img").count() == 3 and labels[1::2] == [captions[key] for key in labels[::2]]


def test_a_misspelt_key_is_an_error_that_names_it_and_no_example_takes_over(ui, built):
    recipe = ui.demo / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace("short_side", "shortside"))
    ui.page.goto(ui.graph)
    ui.page.get_by_role("button", name="Reload definitions").click()
    ui.page.get_by_text("shortside").first.wait_for()
    assert ui.server.ask("{ assetNodes { id } }")["assetNodes"] == []
