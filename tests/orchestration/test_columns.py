"""A column as an asset."""

import dagster as dg

from mm_assets import build, build_definitions
from tests.columns import ALL, counts, values, with_columns
from tests.orchestration.reading import evaluations, materializations

ON_A_DEVICE = "\ndef placed(items, device):\n    return [device for item in items]\n"


def test_each_column_is_a_partitioned_asset_and_only_one_that_takes_a_device_is_in_the_pool(tmp_path):
    columns = ALL | {"placed": "mine:placed"}
    project = with_columns(tmp_path, columns, code=ON_A_DEVICE, rows=1, filters={"columns": {"brightness": [0, None]}})
    graph = build_definitions(project.path).resolve_asset_graph()
    nodes = {name: graph.get(dg.AssetKey(["tiny", name])) for name in (*columns, "captions", "pictures")}
    parents = {name: [key.path[1] for key in node.parent_keys] for name, node in nodes.items()}
    assert parents == {
        "brightness": ["raw_parquet"],
        "colour": ["brightness"],
        "tint": ["colour"],
        "placed": ["tint"],
        "captions": ["placed"],
        "pictures": ["placed"],
    }
    assert {node.partitions_def.name for node in nodes.values()} == {"tiny_shards"}
    assert {name: node.pools for name, node in nodes.items() if node.pools} == {"placed": {"gpu"}}


def test_a_column_whose_file_is_missing_does_not_keep_the_definitions_from_loading(tmp_path):
    project = with_columns(tmp_path, {"shine": "nowhere:brightness"}, rows=1)
    assert dg.AssetKey(["tiny", "shine"]) in build_definitions(project.path).resolve_all_asset_keys()


def test_a_shard_shows_its_values_and_its_check(tmp_path, instance):
    project = with_columns(tmp_path, ALL, rows=4)
    result = build(project.path, instance=instance)
    assert result.computed == counts(project) == dict.fromkeys(ALL, 4)
    shown = {name: materializations(instance, "tiny", name)[0].metadata for name in ALL}
    tables = {name: {row.data["key"]: row.data["value"] for row in shown[name]["values"].records} for name in ALL}
    brightness = values(result, "brightness")
    assert tables["brightness"] == {key: f"{value:.6g}" for key, value in brightness.items()}
    assert tables["tint"] == values(result, "tint") and set(tables["colour"].values()) == {"float32 [3]"}
    assert shown["brightness"]["most"].value == max(brightness.values())
    assert evaluations(instance, "tiny", "colour", "values_finite")["train-00000"].passed
