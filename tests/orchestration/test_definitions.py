import os
import subprocess
import sys
from pathlib import Path

import dagster as dg
import pytest

from mm_assets import MMAssetsError, Recipe, build_definitions

ROOT = Path(__file__).parents[2]

PICTURE_GRAPH = """\
plan
raw_parquet <- plan; by shard
captions <- raw_parquet; by shard
pictures <- raw_parquet; by shard
packed_shards <- captions, pictures; by shard; checks shard_readable, shard_up_to_date
dataset <- packed_shards; checks dataset_complete, dataset_warnings"""

GRAPHS = {
    "diffusion": """\
plan
raw_parquet <- plan; by shard
captions <- raw_parquet; by shard
video_latents <- raw_parquet; by shard; pool gpu; checks latents_finite, latents_round_trip
text_embeddings <- captions; by shard; pool gpu; checks embeddings_finite
packed_shards <- text_embeddings, video_latents; by shard; checks shard_readable, shard_up_to_date
dataset <- packed_shards; checks dataset_complete, dataset_warnings""",
    "clip": PICTURE_GRAPH,
    "control": PICTURE_GRAPH,
    "conversation": """\
plan
raw_parquet <- plan; by shard
conversations <- raw_parquet; by shard
packed_shards <- conversations; by shard; checks shard_readable, shard_up_to_date
dataset <- packed_shards; checks dataset_complete, dataset_warnings""",
}


def recipe(name="set", task="diffusion", **settings):
    source = {"path": "absent.csv"} | ({"hint": "hint"} if task == "control" else {})
    return Recipe.model_validate({"name": name, "task": task, "source": source, "output": name, **settings})


def nodes_of(definitions):
    graph = definitions.resolve_asset_graph()
    return [graph.get(key) for key in graph.toposorted_asset_keys]


def drawn(node):
    parents = ", ".join(sorted(key.path[-1] for key in node.parent_keys))
    checks = ", ".join(sorted(key.name for key in node.check_keys))
    parts = [node.key.path[-1] + (parents and f" <- {parents}"), node.is_partitioned and "by shard"]
    return "; ".join(filter(None, [*parts, *(f"pool {pool}" for pool in node.pools), checks and f"checks {checks}"]))


@pytest.mark.parametrize("task", GRAPHS)
def test_the_graph_of_each_task(task):
    definitions = build_definitions(recipe(task=task))
    dg.Definitions.validate_loadable(definitions)
    nodes = nodes_of(definitions)
    assert "\n".join(map(drawn, nodes)) == GRAPHS[task]
    assert {node.key.path[0] for node in nodes} == {"set"}
    checks = [check for asset in definitions.assets for check in asset.check_specs]
    assert all(thing.description for thing in [*nodes, *checks, *definitions.jobs, *definitions.sensors])


@pytest.mark.parametrize("pool", ["a100", None])
def test_the_pool_and_the_run_tags_can_be_chosen(pool):
    definitions = build_definitions(recipe(), run_tags={"team": "video"}, pool=pool)
    assert {found for node in nodes_of(definitions) for found in node.pools} == {pool} - {None}
    assert {op.pool for op in definitions.resolve_job_def("set_build").all_node_defs} == {pool, None}
    assert [definitions.resolve_job_def(job.name).run_tags["team"] for job in definitions.jobs] == ["video"] * 4


def test_several_recipes_load_together_and_their_names_may_have_dashes():
    definitions = build_definitions([recipe("my-clips"), recipe("2024-pairs", "clip")])
    dg.Definitions.validate_loadable(definitions)
    assert {node.key.path[0] for node in nodes_of(definitions)} == {"my-clips", "2024-pairs"}
    assert sorted(definitions.resources) == [
        "my_clips_compute",
        "my_clips_text_encoder",
        "my_clips_video_encoder",
        "recipe_2024_pairs_compute",
    ]
    assert definitions.executor is None


@pytest.mark.parametrize("other", [{"name": "my_set"}, {"name": "other", "output": "my-set/"}])
def test_two_recipes_may_not_share_a_name_or_an_output(other):
    with pytest.raises(MMAssetsError, match="Give each its own"):
        build_definitions([recipe("my-set"), recipe(**other)])


def test_only_the_finishing_sensor_is_there_unless_the_recipe_asks_for_more():
    plain = build_definitions(recipe())
    assert ([sensor.name for sensor in plain.sensors], list(plain.schedules)) == (["set_finish"], [])
    source, schedule = {"path": "a.csv", "asset": ["a", "b"]}, {"cron": "0 3 * * *", "timezone": "Europe/Paris"}
    asked = build_definitions(recipe(source=source, watch=True, schedule=schedule))
    assert [sensor.name for sensor in asked.sensors] == ["set_finish", "set_watch", "set_upstream"]
    assert [(one.cron_schedule, one.execution_timezone) for one in asked.schedules] == [("0 3 * * *", "Europe/Paris")]
    assert asked.resolve_asset_graph().get(dg.AssetKey(["set", "plan"])).parent_keys == {dg.AssetKey(["a", "b"])}


LOAD = """
import sys
def audit(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo"), arguments
    assert not (event == "open" and "rows.csv" in str(arguments[0])), arguments
sys.addaudithook(audit)
from mm_assets.definitions import defs
assert len(defs.resolve_asset_graph().get_all_asset_keys()) == 14
assert not {"torch", "transformers", "diffusers", "ray"} & set(sys.modules)
"""


def test_loading_the_definitions_imports_no_torch_and_touches_no_network_source_or_output(tmp_path):
    (tmp_path / "rows.csv").write_text("media,caption\n")
    (tmp_path / "a.yaml").write_text("name: a\nsource: {path: rows.csv}\noutput: a")
    (tmp_path / "b.yaml").write_text("name: b\nsource: {path: 'http://127.0.0.1:9/rows.csv'}\noutput: b")
    environment = os.environ | {"DAGSTER_HOME": str(tmp_path / "home")}
    subprocess.run([sys.executable, "-c", LOAD], cwd=tmp_path, env=environment, check=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.yaml", "b.yaml", "rows.csv"]


def test_the_checkout_and_the_command_line_have_the_same_settings():
    assert (ROOT / "dagster.yaml").read_text() == (ROOT / "mm_assets/orchestration/dagster.yaml").read_text()
