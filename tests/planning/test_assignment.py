import random
import shutil
from collections import Counter

from mm_assets.fingerprints import hash64
from mm_assets.shards.dataset import Dataset
from mm_assets.storage import open_storage
from tests.projects import Project, clip
from tests.report.tables import Table, column_of


def project_of(tmp_path, rows):
    return Project(tmp_path / "p", "clip", rows=rows, keyed=True)


def remove(project, keys):
    project.rows = [row for row in project.rows if row["id"] not in keys]
    project.save()


def keys_in(result, number):
    return [key for key, shard in column_of(result, "shard").items() if shard == f"train-{number:05}.tar"]


def sizes(result):
    return {int(shard.name[6:11]): shard.samples for shard in Dataset(result.path).manifest.shards}


def test_a_first_build_and_an_append_deal_rows_in_the_order_of_their_hashes(tmp_path):
    project = project_of(tmp_path, 10)
    project.build()
    project.add_rows(7)
    keys = [row["id"] for row in project.rows]
    dealt = sorted(keys[:10], key=hash64) + sorted(keys[10:], key=hash64)
    assert column_of(project.build(), "shard") == {key: f"train-{n // 4:05}.tar" for n, key in enumerate(dealt)}


def test_replacing_rows_day_after_day_keeps_the_shards_full_and_writes_only_those_that_lost_one(tmp_path):
    project, draw = project_of(tmp_path, 20), random.Random(0)
    before = column_of(project.build(), "shard")
    for _ in range(8):
        gone = draw.sample(sorted(before), 3)
        remove(project, gone)
        project.add_rows(3)
        result = project.build()
        now = column_of(result, "shard")
        assert sizes(result) == dict.fromkeys(range(5), 4)
        assert all(now[key] == before[key] for key in now.keys() & before.keys())
        assert result.shards_written == len({before[key] for key in gone})
        before = now


def test_new_rows_go_where_they_write_least_and_an_emptied_name_is_used_again(tmp_path):
    project = project_of(tmp_path, 20)
    first = project.build()
    remove(project, keys_in(first, 0) + keys_in(first, 1)[:1] + keys_in(first, 2)[:3])
    assert sizes(project.build()) == {1: 3, 2: 1, 3: 4, 4: 4}
    for gone, new, expected, written in [
        (keys_in(first, 3)[:1], 1, {1: 3, 2: 1, 3: 4, 4: 4}, 1),
        ([], 1, {1: 3, 2: 2, 3: 4, 4: 4}, 1),
        ([], 8, {0: 4, 1: 4, 2: 4, 3: 4, 4: 4, 5: 1}, 4),
    ]:
        remove(project, gone)
        project.add_rows(new)
        result = project.build()
        assert (sizes(result), result.shards_written) == (expected, written)


def test_the_clips_of_a_new_file_stay_together_in_a_gap_that_is_too_small(tmp_path):
    def spans(name, count):
        return [{"id": f"{name}-{n}", "media": f"{name}.mp4", "start": n / 25} for n in range(count)]

    files = {f"{name}.mp4": clip(number) for number, name in enumerate("abc")}
    settings = {"source": {"start": "start"}, "samples_per_shard": 2}
    project = Table(tmp_path / "p", spans("a", 2) + spans("b", 2), files, **settings)
    first = project.build()
    remove(project, keys_in(first, 0)[:1] + keys_in(first, 1)[:1])
    project.rows += [row | {"caption": "a cat"} for row in spans("c", 3)]
    project.save()
    shards = column_of(project.build(), "shard")
    assert Counter(shard for key, shard in shards.items() if key[0] == "c") == {"train-00000.tar": 3}


def test_without_a_plan_rows_keep_the_shards_of_the_latest_whole_version_and_not_of_the_current(tmp_path):
    project = project_of(tmp_path, 3)
    project.build()
    for _ in range(3):
        project.add_rows(3)
        latest = column_of(project.build(), "shard")
    open_storage(project.out).set_current(1)
    (project.out / "versions/9").mkdir()
    shutil.rmtree(project.out / "work")
    assert column_of(project.build(), "shard") == latest
