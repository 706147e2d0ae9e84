"""The assets, run in this process, and the instance read back."""

import base64
import io
import itertools
from dataclasses import replace

import dagster as dg
import pytest
from markdown_it import MarkdownIt
from PIL import Image

from mm_assets import MMAssetsError, VideoEncoderResource, build, build_definitions
from mm_assets.encoders import models
from mm_assets.engine.freshness import CHANGED, ShardState
from mm_assets.orchestration import history, internals
from mm_assets.orchestration.names import Names
from mm_assets.planning.plan import make_plan
from tests.orchestration.encoders import RESOURCES, Faulty, Words, blacken, build_without_dagster, project_in
from tests.orchestration.reading import (
    captions_of,
    complaints,
    encoded,
    evaluations,
    failing,
    materializations,
    shard_of,
    version_of,
)
from tests.orchestration.team import team_definitions
from tests.projects import Project, rejects_of

STAGES = ["raw_parquet", "captions", "text_embeddings", "video_latents", "packed_shards"]
SHARDS = ["train-00000", "train-00001"]


def materialize(project, instance, selection, shard=None, **options):
    """`selection` is assets' names, or Dagster's own kind."""
    definitions = build_definitions(project.path, RESOURCES)
    if isinstance(selection, list):
        selection = [dg.AssetKey(["tiny", name]) for name in selection]
    options |= {"resources": definitions.resources, "selection": selection, "partition_key": shard}
    return dg.materialize(definitions.assets, instance=instance, **options)


def out_of_date(instance):
    return failing(instance, "tiny", "packed_shards", "shard_up_to_date")


def test_each_shard_of_each_asset_shows_its_own_counts_and_checks(project, instance):
    build(project.path, resources=RESOURCES, instance=instance)
    for asset in ["plan", *STAGES, "dataset"]:
        found = materializations(instance, "tiny", asset)
        rows = {one.partition: one.metadata["rows"].value for one in found}
        assert (rows, len(found)) == (
            (dict(zip(SHARDS, [2, 1], strict=True)), 2) if asset in STAGES else ({None: 3}, 1)
        )
    assert (encoded(instance, "tiny", "text_embeddings"), encoded(instance, "tiny", "video_latents")) == (3, 3)
    for check in (check for asset in build_definitions(project.path).assets for check in asset.check_specs):
        shards = SHARDS if check.partitions_def else [None]
        assert internals.shown_verdicts(instance, check.key) == dict.fromkeys(shards, True), check.name
    assert [run.is_success for run in instance.get_runs()] == [True]
    assert complaints(instance, instance.get_runs()[0]) == []


def test_the_counters_say_what_a_first_build_and_an_edited_caption_took(project, instance):
    def counters():
        """Of the shard that the first row is in."""
        shard, found = shard_of(project, 0), {}
        for asset in ["plan", *STAGES, "dataset"]:
            latest = [one for one in materializations(instance, "tiny", asset) if one.partition in (None, shard)][-1]
            numbers = {name: entry.value for name, entry in latest.metadata.items() if type(entry.value) is int}
            found[asset] = {name: number for name, number in numbers.items() if name not in ("rows", "bytes")}
        return found

    project.set(samples_per_shard=3)
    project.replace_file(1, b"no picture")
    build(project.path, resources=RESOURCES, instance=instance)
    same = {"packed": 2, "rejected": 1, "samples": 2, "shards": 1, "shards_written": 1}
    assert counters()["dataset"] == same | {"version": 1, "texts_encoded": 3, "media_encoded": 2}
    project.set_text(0, "another caption")
    build(project.path, resources=RESOURCES, instance=instance)
    assert counters() == {
        "plan": {"rejected": 0, "shards": 1, "shards_out_of_date": 1},
        "raw_parquet": {"files_read": 0, "files_known": 3, "rejected": 0},
        "captions": {"rejected": 0},
        "text_embeddings": {"encoded": 1, "reused": 2, "rejected": 0, "truncated": 0},
        "video_latents": {"encoded": 0, "reused": 2, "rejected": 1},
        "packed_shards": {"written": 1, "rejected": 1, "samples": 2, "read_back": 2},
        "dataset": same | {"version": 2, "texts_encoded": 1, "media_encoded": 0},
    }


@pytest.mark.parametrize("task", ["diffusion", "clip"])
def test_thumbnails_are_those_of_their_keys_in_the_order_of_the_captions_and_labels_stay_text(tmp_path, instance, task):
    project = project_in(tmp_path / "project", task=task, samples_per_shard=3)
    colours = {row["id"]: tuple(200 * (channel == n) for channel in range(3)) for n, row in enumerate(project.rows)}
    for number, row in enumerate(project.rows):
        Image.new("RGB", (64, 48), colours[row["id"]]).save(project.file(row), "BMP")
        project.set_text(number, f"![x](http://127.0.0.1/{number}.png) `<b>*{number}*")
    build(project.path, resources=RESOURCES, instance=instance)
    for asset in ("video_latents" if task == "diffusion" else "pictures", "packed_shards"):
        metadata, samples = materializations(instance, "tiny", asset)[-1].metadata, []
        for block in metadata["thumbnails"].value.split("---"):
            tokens = [token for line in MarkdownIt().parse(block) for token in line.children or ()]
            key, caption = (token.content for token in tokens if token.type == "code_inline")
            uris = [token.attrs["src"] for token in tokens if token.type == "image"]
            source, *_ = (
                Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2], validate=True))) for uri in uris
            )
            assert source.getpixel((5, 5)) == pytest.approx(colours[key], abs=12)
            samples.append({"key": key, "caption": caption})
        assert sorted(samples, key=str) == [{"key": row["id"], "caption": row["text"]} for row in project.rows]
    assert [record.data for record in metadata["captions"].records] == samples


def test_a_failed_build_shows_its_cause_on_the_dataset_until_the_next_is_published(project, instance):
    build(project.path, resources=RESOURCES, instance=instance)
    project.set_text(0, "another caption")
    (project.folder / "broken").touch()
    with pytest.raises(RuntimeError, match="broken"):
        build(project.path, resources=RESOURCES, instance=instance)
    complete = evaluations(instance, "tiny", "dataset", "dataset_complete")[None]
    assert (complete.severity.name, complete.metadata["why"].value) == ("ERROR", "The encoder is broken.")
    (project.folder / "broken").unlink()
    build(project.path, resources=RESOURCES, instance=instance)
    assert not failing(instance, "tiny", "dataset", "dataset_complete")


def test_materialize_all_on_one_shard_builds_all_that_its_plan_finds_and_publishes(project, instance):
    instance.add_dynamic_partitions("tiny_shards", SHARDS[:1])
    assert materialize(project, instance, dg.AssetSelection.all(), SHARDS[0]).success
    assert version_of(project) == 1 and complaints(instance, instance.get_runs()[0]) == []
    assert [one.partition for one in materializations(instance, "tiny", "packed_shards")] == SHARDS


def test_an_encoder_is_loaded_when_it_is_first_needed_and_once(tmp_path, instance, monkeypatch):
    loads = []
    monkeypatch.setattr(models, "_loaded", {})
    monkeypatch.setattr(models, "DctEncoder", lambda size, real=models.DctEncoder: loads.append(size) or real(size))
    project = project_in(tmp_path / "project", name="my-set")
    resources = {"my_set_text_encoder": Words(), "video_encoder": VideoEncoderResource(batch_size=7)}
    ours = build_definitions(project.path, resources)
    dg.materialize(
        ours.assets, instance=instance, resources=ours.resources, selection=[dg.AssetKey(["my-set", "plan"])]
    )
    assert loads == []
    assert build(project.path, resources=resources, instance=instance).media_encoded == 3
    assert loads == [7]


def test_one_asset_of_one_shard_is_materialized_alone_and_forced(project, instance):
    with pytest.raises(MMAssetsError, match="Materialize `plan` first"):
        instance.add_dynamic_partitions("tiny_shards", SHARDS[:1])
        materialize(project, instance, ["raw_parquet"], SHARDS[0])
    materialize(project, instance, ["plan"])
    with pytest.raises(MMAssetsError, match="Materialize raw_parquet for this shard first"):
        materialize(project, instance, ["captions"], SHARDS[0])
    materialize(project, instance, ["raw_parquet", "captions"], SHARDS[0])

    def counts(**run_config):
        result = materialize(project, instance, ["text_embeddings"], SHARDS[0], run_config=run_config)
        (event,), (check,) = result.get_asset_materialization_events(), result.get_asset_check_evaluations()
        assert (event.partition, check.partition, check.passed) == (SHARDS[0], SHARDS[0], True)
        return [event.materialization.metadata[name].value for name in ("encoded", "reused")]

    assert counts() == [2, 0]
    assert counts() == [0, 2]
    resources = {"tiny_text_encoder": {"config": {"device": "cpu", "batch_size": 5}}}
    assert counts(ops={"tiny_text_embeddings": {"config": {"force": True}}}, resources=resources) == [2, 0]
    assert (project.folder / "loads.txt").read_text().splitlines() == ["auto auto", "cpu 5"]

    waiting = materialize(project, instance, ["dataset"])
    assert waiting.success and not waiting.get_asset_materialization_events() and version_of(project) is None


def test_a_run_whose_own_plan_drops_its_shard_passes_over_it(tmp_path, instance):
    project = project_in(tmp_path / "project", validation=0.999999)
    instance.add_dynamic_partitions("tiny_shards", SHARDS[:1])
    assert materialize(project, instance, ["plan", *STAGES, "dataset"], SHARDS[0]).success
    assert version_of(project) == 1
    assert instance.get_dynamic_partitions("tiny_shards") == [SHARDS[0], "val-00000", "val-00001"]
    materialize(project, instance, ["plan"])
    assert instance.get_dynamic_partitions("tiny_shards") == ["val-00000", "val-00001"]


def test_checks_alone_build_nothing_and_assets_run_without_their_checks(project, instance):
    build_without_dagster(project)
    edited = shard_of(project, 0)
    project.set_text(0, "another caption")
    materialize(project, instance, ["plan"])
    files = {path: path.stat().st_mtime_ns for path in project.out.rglob("*") if path.is_file()}
    result = materialize(project, instance, dg.AssetSelection.all_asset_checks())
    assert not result.get_asset_materialization_events()
    checks = result.get_asset_check_evaluations()
    failed = {(check.check_name, check.partition) for check in checks if not check.passed}
    assert failed == {("shard_up_to_date", edited), ("dataset_complete", None)}
    assert {check.partition for check in checks if check.passed} == set(SHARDS) - {edited}
    assert {path: path.stat().st_mtime_ns for path in project.out.rglob("*") if path.is_file()} == files

    result = materialize(project, instance, dg.AssetSelection.all().without_checks(), edited)
    assert not result.get_asset_check_evaluations() and version_of(project) == 2


def test_a_nan_warns_on_its_own_shard_and_names_the_key_as_text(project, instance):
    project.rows[1]["id"] = key = "![x](y) `` <b>*z*"
    project.save()
    build_without_dagster(project)
    shard = shard_of(project, 1)
    blacken(project, 1)
    assert rejects_of(build(project.path, resources=RESOURCES, instance=instance).path) == {key: "non_finite"}
    found = evaluations(instance, "tiny", "video_latents", "latents_finite")
    assert {name: check.passed for name, check in found.items()} == {name: name != shard for name in SHARDS}
    assert (found[shard].severity, found[shard].metadata["keys"].value) == (dg.AssetCheckSeverity.WARN, key)
    (line,) = MarkdownIt().parseInline(found[shard].description)
    assert [(token.type, token.content) for token in line.children if token.type != "text"] == [("code_inline", key)]


def test_above_max_rejected_the_check_is_an_error_until_that_is_raised(project, instance):
    def severities():
        found = evaluations(instance, "tiny", "video_latents", "latents_finite").values()
        return [check.severity.name for check in found if not check.passed]

    blacken(project, 1)
    project.set(max_rejected=0.1)
    with pytest.raises(MMAssetsError, match="above max_rejected"):
        build(project.path, resources=RESOURCES, instance=instance)
    complete = evaluations(instance, "tiny", "dataset", "dataset_complete")[None]
    assert (severities(), complete.passed, complete.severity.name) == (["ERROR"], False, "ERROR")
    assert [record.data["key"] for record in complete.metadata["rejects"].records] == ["row-1"]
    assert version_of(project) is None

    project.set(max_rejected=0.5)
    build_without_dagster(project)
    materialize(project, instance, ["plan"])
    assert severities() == ["WARN"] and not failing(instance, "tiny", "dataset", "dataset_complete")


def test_a_new_instance_learns_what_is_built_and_plan_shows_what_is_out_of_date(project, instance):
    def recorded():
        return [len(materializations(instance, "tiny", asset)) for asset in [*STAGES, "dataset"]]

    build_without_dagster(project)
    for _ in range(2):
        materialize(project, instance, ["plan"])
        assert (recorded(), out_of_date(instance)) == ([2, 2, 2, 2, 2, 1], set())

    caption = project.rows[0]["text"]
    project.set_text(0, "another caption")
    (event,) = materialize(project, instance, ["plan"]).get_asset_materialization_events()
    listed = [record.data["shard"] for record in event.materialization.metadata["out_of_date"].records]
    assert list(out_of_date(instance)) == listed == [shard_of(project, 0)]
    assert failing(instance, "tiny", "dataset", "dataset_complete")

    project.set_text(0, caption)
    materialize(project, instance, ["plan"])
    assert (recorded(), out_of_date(instance)) == ([2, 2, 2, 2, 2, 1], set())


def test_shards_that_a_failed_run_left_red_are_cleared_once_they_are_built(project, instance):
    (project.folder / "broken").touch()
    materialize(project, instance, ["plan"])
    with pytest.raises(RuntimeError, match="broken"):
        materialize(project, instance, STAGES, SHARDS[0])
    names = Names(project.recipe)
    assert internals.failed_shards(instance, names.asset("text_embeddings"), names.partitions) == {SHARDS[0]}
    (project.folder / "broken").unlink()
    build_without_dagster(project)
    materialize(project, instance, ["plan"])
    assert not any(internals.failed_shards(instance, names.asset(stage), names.partitions) for stage in STAGES)


def test_catching_up_on_a_thousand_shards_stops_in_time_and_goes_on_from_there(project, instance, monkeypatch):
    build_without_dagster(project)
    recipe = project.recipe
    planned = make_plan(project.pipeline, {"text": Words().model(recipe), "video": Faulty().model(recipe)})
    receipt = planned.states[SHARDS[0]].fresh["raw_parquet"]
    states = {
        name: ShardState({"raw_parquet": replace(receipt, shard=name)}, {"captions": CHANGED})
        for name in (f"train-{number:05}" for number in range(1000))
    }
    monkeypatch.setattr(history, "monotonic", itertools.count().__next__)
    for _ in range(2):
        assert not history.catch_up(instance, dg.DagsterRun("any"), project.pipeline, planned.plan, states, seconds=4)
    assert [one.partition for one in materializations(instance, "tiny", "raw_parquet")] == list(states)[:10]


def test_no_output_reaches_the_io_manager_of_a_team(tmp_path, instance):
    project = Project(tmp_path / "project", "clip", rows=2, source={"asset": ["catalog", "clips"]})
    merged = dg.Definitions.merge(team_definitions(project.folder / "rows.parquet"), build_definitions(project.path))
    instance.add_dynamic_partitions("tiny_shards", SHARDS[:1])
    merged.resolve_implicit_global_asset_job_def().execute_in_process(instance=instance, partition_key=SHARDS[0])
    assert "from the catalog" in captions_of(project)
