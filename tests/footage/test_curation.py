"""Shots, scores, captions and duplicates together: under random changes, kills, ranks and Dagster."""

import random
from concurrent.futures import ThreadPoolExecutor

import dagster as dg
import pytest

import mm_assets
from mm_assets.compute.ranks import Rank, build_rank
from mm_assets.engine import store
from mm_assets.engine.progress import Listener
from mm_assets.shards.dataset import Dataset
from mm_assets.shards.verify import verify
from tests.footage.films import Folder, copies_in, film, left_out, shot
from tests.projects import assert_same_samples, picture, tars_of
from tests.stages.test_kills import finish, kill_at

SIZES = (96, 64), (144, 96), (48, 32)


def curated(tmp_path, server, films=6, **settings):
    """Each film shares a shot with the next."""
    files = {
        f"{n}.mp4": film(*(shot(seed, size=SIZES[n % 3]) for seed in (2 * n, 2 * n + 1, 2 * n + 2)))
        for n in range(films)
    }
    columns, filters = (
        {"caption": server.column(), "brightness": "brightness"},
        {"columns": {"brightness": [105, None]}},
    )
    media = {"scenes": True, "frames": 9}
    return Folder(
        tmp_path,
        files,
        media=media,
        columns=columns,
        filters=filters,
        duplicates="near",
        **{"samples_per_shard": 2} | settings,
    )


@pytest.mark.parametrize("seed", range(2))
def test_after_any_changes_it_equals_a_build_from_nothing(tmp_path, server, seed):
    project, chance = curated(tmp_path, server, 4, max_rejected=1, validation=0.3), random.Random(seed)
    project.put("kept.bmp", picture(100))

    def name():
        return f"{chance.randrange(6)}.mp4"

    def some_film():
        size = chance.choice(SIZES)
        return film(*(shot(seed, chance.choice((4, 10, 20)), size) for seed in chance.sample(range(8), 3)))

    changes = [
        lambda: project.put(name(), some_film()),
        lambda: project.put(name(), some_film()),
        lambda: project.put(name(), some_film()[:700]),
        lambda: (project.folder / "media" / name()).unlink(missing_ok=True),
        lambda: project.set(filters={"columns": {"brightness": [chance.choice((0, 100, 115)), None]}}),
        lambda: project.set(media={"clips": chance.random() < 0.5, "scenes": {"min_seconds": chance.choice((0, 0.3))}}),
        lambda: project.set(media={"min_frames": chance.choice((1, 3))}),
        lambda: project.set(duplicates=chance.choice(("near", "near", "exact", None))),
        lambda: project.set(samples_per_shard=chance.randint(1, 3)),
    ]
    reasons = set()
    for _ in range(6):
        result = project.build()
        fresh = project.from_nothing()
        assert_same_samples(result.path, fresh)
        assert Dataset(result.path).rejected_clips() == Dataset(fresh).rejected_clips()
        assert verify(result.path).problems == [] and project.status().up_to_date
        reasons |= {reason for *_, reason in left_out(result)}
        for change in chance.sample(changes, 3):
            change()
    assert {"duplicate", "filtered"} <= reasons


def test_killed_builds_finish_byte_for_byte(tmp_path, tmp_path_factory, server, monkeypatch):
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path_factory.getbasetemp() / "killed-runs"))
    project = curated(tmp_path, server)
    kill_at(project, ["out/work/scenes/*/receipt.json", "out/work/duplicates/*/receipt.json", "out/work/caption/*/*"])
    assert "duplicate" in finish(project).rejected_clips
    project.remove("1.mp4")
    project.put("new.mp4", film(40, 4))
    kill_at(project, ["out/work/perceptual_hash/*/*"])
    finish(project, through_dagster=True)


def test_a_kill_between_two_shards_verdicts_is_noticed(tmp_path):
    files = {"a.png": picture(1, (96, 72), "PNG"), "b.png": picture(1, kind="PNG"), "c.bmp": picture(2)}
    project = Folder(tmp_path, files, "clip", duplicates="near", samples_per_shard=1)
    project.build()
    receipts = sorted(project.out.glob("work/duplicates/*/receipt.json"))
    old = receipts[-1].read_bytes()
    project.put("d.bmp", picture(3))
    project.build()
    receipts[-1].write_bytes(old)
    assert not project.status().up_to_date
    assert copies_in(project.build()) == {"b.png": "a.png"}


def test_a_kill_loses_only_the_last_captions(tmp_path, server, monkeypatch):
    monkeypatch.setattr(store, "_SAVE_SECONDS", 0)
    files = {f"{number}.bmp": picture(number) for number in range(8)}
    project = Folder(tmp_path, files, "clip", columns={"caption": server.column(concurrency=1)}, samples_per_shard=8)

    class Killed(BaseException):
        pass

    def dying(stage, shard, share):
        if stage == "caption" and share >= 0.5:
            raise Killed

    listener = Listener()
    listener.advanced = dying
    with pytest.raises(Killed):
        project.build(listener=listener)
    assert project.build().computed == {"caption": 4}


def test_ranks_share_the_work_on_both_sides_of_duplicates(tmp_path, server):
    project = curated(tmp_path, server)
    alone = build_rank(project.recipe, Rank(0, 2))
    assert alone.waits and alone.media_encoded == 0 < alone.computed["scenes"]
    assert not build_rank(project.recipe, Rank(1, 2)).waits
    with ThreadPoolExecutor(2) as threads:
        ranks = list(threads.map(lambda number: build_rank(project.recipe, Rank(number, 2)), range(2)))
    assert [(rank.waits, rank.media_encoded > 0) for rank in ranks] == [(False, True), (False, False)]
    result = project.build()
    assert (result.media_encoded, set(result.computed.values())) == (0, {0})
    assert tars_of(result.path) == tars_of(project.from_nothing())


def test_dagster_has_one_duplicates_asset_and_its_sensor_finishes_a_plan(tmp_path, server):
    project = curated(tmp_path, server, 3)
    definitions = mm_assets.build_definitions([project.path])
    graph, key = definitions.resolve_asset_graph(), lambda name: dg.AssetKey(["tiny", name])
    assert graph.get(key("scenes")).is_partitioned and not graph.get(key("duplicates")).is_partitioned
    assert graph.get(key("caption")).parent_keys == {key("duplicates")}

    def finished(instance):
        dg.materialize(definitions.assets, None, instance, definitions.resources, selection=[key("plan")])
        cursor, jobs = None, []
        for _ in range(10):
            context = dg.build_sensor_context(instance, cursor, definitions=definitions)
            tick = definitions.resolve_sensor_def("tiny_finish").evaluate_tick(context)
            cursor = tick.cursor
            for request in tick.run_requests:
                job = definitions.resolve_job_def(request.job_name)
                job.execute_in_process(instance=instance, tags=request.tags, asset_selection=request.asset_selection)
                jobs.append(request.job_name.removeprefix("tiny_"))
        return jobs

    with dg.instance_for_test() as instance:
        assert finished(instance) == ["finish_plan"]
        project.remove("1.mp4")
        assert finished(instance) == ["finish_plan"]
        assert project.status().up_to_date
        assert len(instance.fetch_materializations(key("duplicates"), limit=9).records) == 2
        forced = {"ops": {"tiny_duplicates": {"config": {"force": True}}}}
        assert definitions.resolve_job_def("tiny_find_duplicates").execute_in_process(forced, instance).success
        assert project.status().up_to_date
    assert_same_samples(project.out / "current", project.from_nothing())
