"""One `dagster dev` on an empty instance, with the checkout's workspace and settings, beside a team's code location.

Each recipe is one story, and they all unfold at once. The browser's come first, while the clock brings the others on.
"""

import os
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import dagster as dg
import pytest

from mm_assets.orchestration import internals
from mm_assets.orchestration.instance import instance_at
from mm_assets.orchestration.names import PROCESS_TAG
from tests.columns import BRIGHTNESS, with_columns
from tests.orchestration.encoders import blacken, build_without_dagster, project_in
from tests.orchestration.reading import (
    assets_run,
    captions_of,
    encoded,
    failing,
    materializations,
    runs_of,
    shard_of,
    version_of,
)
from tests.orchestration.servers import Server, browser_page, wait_for
from tests.projects import Project

ROOT = Path(__file__).parents[2]
EACH_MINUTE = {"cron": "* * * * *"}

needs_browser = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")


def write_stories(folder):
    def team(name, built=True, **settings):
        project = project_in(folder / "team" / name, name=name, **settings)
        if built:
            build_without_dagster(project)
        return project

    stories = SimpleNamespace(
        fresh=with_columns(folder / "fresh", BRIGHTNESS, rows=3, name="fresh", samples_per_shard=2),
        built=Project(folder / "built", "clip", rows=3, name="built", samples_per_shard=2),
        nightly=team("nightly", schedule=EACH_MINUTE),
        downstream=team("downstream", source={"asset": ["catalog", "clips"]}),
        watched=team("watched", watch=True),
        touched=team("touched", watch=True),
        held=team("held", built=False, watch=True, schedule=EACH_MINUTE),
    )
    stories.built.build()
    stories.nightly.set_text(0, "edited in the night")
    stories.poisoned_shard = shard_of(stories.watched, 1)
    blacken(stories.watched, 1)
    stories.touched.file(0).touch()
    (stories.held.folder / "hold").touch()
    return stories


@pytest.fixture(scope="module")
def dev(tmp_path_factory, empty_home):
    folder = tmp_path_factory.mktemp("dev")
    dev, home = write_stories(folder), shutil.copytree(empty_home, folder / "home")
    shutil.copy(ROOT / "dagster.yaml", home)
    (folder / "team.yaml").write_text(
        "load_from: [python_module: {module_name: tests.orchestration.team, location_name: team}]"
    )
    environment = os.environ | {
        "DAGSTER_HOME": str(home),
        "MM_ASSETS_RECIPES": os.pathsep.join([str(dev.fresh.path), str(dev.built.path)]),
        "TEAM_FOLDER": str(folder / "team"),
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]]),
    }
    command = [sys.executable, "-m", "dagster", "dev", "-w", ROOT / "workspace.yaml", "-w", "team.yaml"]
    with Server(command, folder, environment) as dev.server, instance_at(home) as dev.instance:
        dev.server.wait_until_up()
        dev.server.launch(assets=[["catalog", "clips"]], location="team")
        yield dev


@pytest.fixture(scope="module")
def page(dev):
    with browser_page() as page:
        yield page


def ticks(dev, name):
    states = [state for state in dev.instance.all_instigator_state() if state.instigator_name == name]
    return [tick for one in states for tick in dev.instance.get_ticks(one.instigator_origin_id, one.selector_id)]


def wait_until_finished(dev, name, version):
    """Until the finishing sensor has looked at the output after the last run."""

    def is_done():
        runs = runs_of(dev.instance, name)
        assert not any(run.is_failure for run in runs), dev.server.log.read_text()[-5000:]
        done = runs and runs[-1].run_id in [tick.cursor for tick in ticks(dev, f"{name}_finish")[:3]]
        return done and version_of(getattr(dev, name)) == version and all(run.is_finished for run in runs)

    wait_for(is_done)


SHOWN = """query ($keys: [AssetKeyInput!]) { assetNodes(assetKeys: $keys) {
  assetKey { path } staleStatus isPartitioned
  partitionStats { numPartitions numMaterialized numFailed }
  assetChecksOrError { ... on AssetChecks { checks { name
    executionForLatestMaterialization { status }
    partitionStatuses { ... on AssetCheckDefaultPartitionStatuses { succeededPartitions failedPartitions } }
  } } }
} }"""


def assert_all_is_green(dev, name, shards):
    """As the UI's own queries have it."""
    keys = [{"path": [name, asset]} for asset in ("plan", "raw_parquet", "pictures", "packed_shards", "dataset")]
    nodes = dev.server.ask(SHOWN, keys=keys)["assetNodes"]
    assert [node["staleStatus"] for node in nodes] == ["FRESH"] * len(keys), nodes
    for node in nodes:
        if node["isPartitioned"]:
            assert node["partitionStats"] == {"numPartitions": shards, "numMaterialized": shards, "numFailed": 0}
        for check in node["assetChecksOrError"]["checks"]:
            if node["isPartitioned"]:
                statuses = check["partitionStatuses"]
                assert (len(statuses["succeededPartitions"]), statuses["failedPartitions"]) == (shards, []), check
            else:
                assert check["executionForLatestMaterialization"] == {"status": "SUCCEEDED"}


def materialize_all(dev, page, name):
    wait_for(lambda: dev.instance.get_dynamic_partitions(f"{name}_shards"))
    page.goto(f"{dev.server.url}/locations/mm-assets/asset-groups/{name}/lineage")
    page.get_by_role("button", name="Materialize all").click()
    page.get_by_role("button", name="All", exact=True).click()
    page.get_by_role("button", name="Launch").click()
    page.get_by_role("dialog").wait_for(state="detached")
    page.goto("about:blank")


@needs_browser
def test_materialize_all_on_an_empty_instance_publishes_or_finds_it_built(dev, page):
    materialize_all(dev, page, "fresh")
    materialize_all(dev, page, "built")
    for name in ("fresh", "built"):
        wait_until_finished(dev, name, version=1)
        assert_all_is_green(dev, name, shards=2)
    assert (encoded(dev.instance, "fresh", "pictures"), encoded(dev.instance, "built", "pictures")) == (3, 0)
    assert encoded(dev.instance, "fresh", "brightness") == 3


@needs_browser
def test_materialize_all_after_an_edit_follows_shards_that_come_and_go(dev, page):
    if not dev.instance.has_dynamic_partition("built_shards", "train-00001"):
        materialize_all(dev, page, "built")
        wait_until_finished(dev, "built", version=1)
    dev.built.set_text(0, "edited by hand")
    dev.built.set(samples_per_shard=3, validation=0.6)
    materialize_all(dev, page, "built")
    wait_until_finished(dev, "built", version=2)
    assert [backfill.status.name for backfill in dev.instance.get_backfills()] == ["COMPLETED_SUCCESS"]
    assert dev.instance.get_dynamic_partitions("built_shards") == ["train-00000", "val-00000"]
    assert "edited by hand" in captions_of(dev.built)
    assert_all_is_green(dev, "built", shards=2)


@needs_browser
def test_a_nan_shows_on_its_own_shard_with_its_key(dev, page):
    wait_until_finished(dev, "watched", version=2)
    assert failing(dev.instance, "watched", "video_latents", "latents_finite") == {dev.poisoned_shard}
    page.goto(f"{dev.server.url}/assets/watched/video_latents?view=checks&checkDetail=latents_finite")
    page.get_by_text(f"Set aside, and not packed: {dev.watched.rows[1]['id']}.").first.wait_for()


@needs_browser
def test_one_asset_of_one_shard_is_forced_from_the_launchpad(dev, page):
    wait_until_finished(dev, "downstream", version=2)
    before = len(runs_of(dev.instance, "downstream"))
    page.goto(f"{dev.server.url}/assets/downstream/text_embeddings?view=partitions")
    page.get_by_role("button", name="Materialize").first.click(modifiers=["Shift"])
    launchpad = page.get_by_role("dialog")
    launchpad.get_by_placeholder("Partition").click()
    page.get_by_role("menuitem", name="train-00001").click()
    launchpad.get_by_text("partition: train-00001").wait_for()
    config = (
        "ops: {downstream_text_embeddings: {config: {force: true}}}\n"
        "resources: {downstream_text_encoder: {config: {device: cpu, batch_size: 5}}}"
    )
    launchpad.locator(".CodeMirror").first.evaluate("(editor, text) => editor.CodeMirror.setValue(text)", config)
    launchpad.get_by_role("button", name="Materialize").click()
    (run,) = wait_for(lambda: [run for run in runs_of(dev.instance, "downstream")[before:] if run.is_finished])
    latest = materializations(dev.instance, "downstream", "text_embeddings")[-1]
    assert run.is_success and assets_run([run]) == {"text_embeddings"}
    assert (latest.partition, latest.metadata["encoded"].value, latest.metadata["reused"].value) == (
        "train-00001",
        1,
        0,
    )
    assert (dev.downstream.folder / "loads.txt").read_text().splitlines()[-1] == "cpu 5"


def test_an_upstream_asset_of_a_team_publishes_a_version_having_encoded_one_text(dev):
    wait_until_finished(dev, "downstream", version=2)
    assert "from the catalog" in captions_of(dev.downstream)
    asked = [run for run in runs_of(dev.instance, "downstream") if "dagster/sensor_name" in run.tags]
    assert encoded(dev.instance, "downstream", "text_embeddings", asked) == 1
    assert encoded(dev.instance, "downstream", "video_latents") == 0
    (plan,) = dev.server.ask(SHOWN, keys=[{"path": ["downstream", "plan"]}])["assetNodes"]
    assert plan["staleStatus"] == "FRESH"


def test_a_schedule_tick_after_an_edited_caption_publishes_a_version_having_encoded_one_text(dev):
    wait_until_finished(dev, "nightly", version=2)
    assert "edited in the night" in captions_of(dev.nightly)
    assert runs_of(dev.instance, "nightly")[0].tags["dagster/schedule_name"] == "nightly_schedule"
    assert [encoded(dev.instance, "nightly", asset) for asset in ("text_embeddings", "video_latents")] == [1, 0]


def test_a_watch_on_files_that_were_only_touched_encodes_nothing(dev):
    wait_until_finished(dev, "touched", version=1)
    (run,) = runs_of(dev.instance, "touched")
    assert run.tags["dagster/sensor_name"] == "touched_watch"
    assert [encoded(dev.instance, "touched", asset) for asset in ("text_embeddings", "video_latents")] == [0, 0]
    assert not failing(dev.instance, "touched", "packed_shards", "shard_up_to_date")


def test_a_tick_during_a_build_starts_no_second_and_a_killed_run_does_not_keep_the_pool(dev):
    wait_for((dev.held.folder / "loads.txt").exists)
    wait_for(lambda: any("under way" in (tick.skip_reason or "") for tick in ticks(dev, "held_schedule")))
    (run,) = [run for run in runs_of(dev.instance, "held") if run.run_id in internals.runs_in_pools(dev.instance)]
    os.kill(int(run.tags[PROCESS_TAG].split()[1]), signal.SIGKILL)
    wait_for(lambda: run.run_id not in internals.runs_in_pools(dev.instance))
    assert dev.instance.get_run_by_id(run.run_id).status == dg.DagsterRunStatus.FAILURE
