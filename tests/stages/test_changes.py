"""What each kind of change redoes. The tests of one kind of project share it, so each finds it with a history."""

import os
import shutil
from contextlib import ExitStack

import pytest

import mm_assets
from mm_assets.shards.dataset import Dataset
from mm_assets.shards.verify import verify
from tests.projects import Project, tiny_t5
from tests.serving import serve
from tests.stages.steps import assert_sound, cut_short, work_of

KINDS = [
    "diffusion paths",
    "diffusion paths keyed",
    "clip bytes keyed",
    "clip paths",
    "control bytes",
    "control paths keyed",
    "conversation paths",
    "conversation urls keyed",
]


def on(*words, but=()):
    kinds = [kind for kind in KINDS if set(words) <= set(kind.split()) and not set(but) & set(kind.split())]
    return pytest.mark.parametrize("project", kinds, indirect=True)


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    made = {}

    def project_of(kind):
        if kind not in made:
            task, cells, *keyed = kind.split()
            folder = tmp_path_factory.mktemp("changes") / "project"
            cells = servers.enter_context(serve(folder)).address if cells == "urls" else cells
            made[kind] = Project(folder, task, rows=6, keyed=bool(keyed), cells=cells, samples_per_shard=3)
        return made[kind]

    with ExitStack() as servers:
        yield project_of


@pytest.fixture
def project(projects, request):
    project = projects(request.param)
    project.before = project.build()
    return project


def rebuilt(project, texts=0, media=0, *, says=()):
    """Build, having checked the dry run. Only `diffusion` encodes texts."""
    expected = (texts if project.task == "diffusion" else 0, media)
    status = project.status()
    assert (status.texts_to_encode, status.media_to_encode) == expected
    assert set(says) <= set(status.reasons)
    result = project.build()
    assert work_of(result)[:2] == expected
    assert_sound(project, result)
    assert project.status().up_to_date
    return result


def assert_nothing_redone(project):
    result = rebuilt(project)
    assert (result.shards_written, result.version) == (0, project.before.version)


def shards_by_key(result):
    return {row["key"]: row["shard"] for row in Dataset(result.path).index(["key", "shard"]).to_pylist()}


def a_picture(project):
    return next(number for number, row in enumerate(project.rows) if row["file"].endswith(".bmp"))


def is_keyed(project):
    return "key" in project.settings["source"]


@on()
def test_no_change_redoes_nothing(project):
    status = project.status()
    assert (status.up_to_date, status.reasons, status.bytes_to_write) == (True, [], 0)
    result = project.build()
    assert (work_of(result), result.version) == ((0, 0, 0), project.before.version)


@on("paths")
def test_a_touched_file_redoes_nothing(project):
    os.utime(project.file(0))
    assert project.status().reasons == ["1 shard to look at again"]
    assert_nothing_redone(project)


@on()
def test_a_reordered_table_redoes_nothing(project):
    project.rows.reverse()
    project.save()
    assert_nothing_redone(project)


@on("diffusion", "paths", "keyed")
def test_another_device_or_batch_size_redoes_nothing(project):
    project.set(text_encoder={"device": "cpu", "batch_size": 1}, video_encoder={"device": "cpu", "batch_size": 2})
    assert project.status().up_to_date
    assert_nothing_redone(project)


@on("diffusion", "paths", "keyed")
def test_losing_dagsters_instance_redoes_nothing(project, tmp_path, monkeypatch):
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path / "home"))
    project.set_text(2, "a bird through Dagster")
    first = mm_assets.build(project.path)
    shutil.rmtree(tmp_path / "home")
    second = mm_assets.build(project.path)
    assert (work_of(first), work_of(second), second.version) == ((1, 0, 1), (0, 0, 0), first.version)
    assert_sound(project, second)


@on()
def test_an_edited_caption_encodes_one_text(project):
    project.set_text(1, project.rows[1]["text"] + " and a dog")
    if project.task == "conversation" and not is_keyed(project):
        # The turns are the key, so this is another row.
        assert 1 <= rebuilt(project, says=["1 row added", "1 row removed"]).shards_written <= 2
    else:
        noun = "conversation" if project.task == "conversation" else "caption"
        assert rebuilt(project, texts=1, says=[f"1 {noun} changed"]).shards_written == 1


@on(but=["urls"])
def test_a_file_replaced_with_the_same_size_and_mtime_is_encoded(project):
    file = project.file(a_picture(project))
    before = file.stat()
    project.replace_file(a_picture(project))
    assert (file.stat().st_size, file.stat().st_mtime_ns) == (before.st_size, before.st_mtime_ns)
    if project.cells == "bytes" and not is_keyed(project):
        # The bytes are the key, so this is another row.
        assert 1 <= rebuilt(project, media=1, says=["1 row added", "1 row removed"]).shards_written <= 2
    else:
        assert rebuilt(project, media=1, says=["1 media file changed"]).shards_written == 1


@on("control", "paths")
def test_a_replaced_hint_is_encoded(project):
    project.replace_file(0, column="hint")
    assert rebuilt(project, media=1, says=["1 media file changed"]).shards_written == 1


@on("paths")
def test_a_renamed_file_is_not_encoded(project):
    project.rename_file(3)
    assert 1 <= rebuilt(project).shards_written <= (1 if is_keyed(project) else 2)


@on("urls")
def test_a_file_at_a_new_url_is_downloaded_but_not_encoded(project):
    project.rename_file(3)
    assert project.status().media_to_encode == 1, "the dry run downloads nothing, so it takes the file to be new"
    result = project.build()
    assert work_of(result) == (0, 0, 1)
    assert_sound(project, result)


@on()
def test_added_rows_are_encoded_and_the_others_keep_their_shard(project):
    project.add_rows(2, at=1)
    result = rebuilt(project, texts=2, media=2, says=["2 rows added"])
    old, new = shards_by_key(project.before), shards_by_key(result)
    assert old.items() <= new.items()
    assert result.shards_written == len({new[key] for key in new.keys() - old.keys()})


@on()
def test_a_removed_row_rewrites_its_shard(project):
    project.remove_row(0)
    result = rebuilt(project, says=["1 row removed"])
    old, new = shards_by_key(project.before), shards_by_key(result)
    (gone,) = old.keys() - new.keys()
    assert result.shards_written == (old[gone] in new.values())


@on("diffusion", "paths")
def test_another_text_model_or_other_weights_in_its_folder_encode_all_texts(project):
    shutil.copytree(tiny_t5(1), project.folder / "t5")
    project.set(text_encoder={"model": "t5"})
    result = rebuilt(project, texts=len(project.rows), says=["text model changed"])
    assert result.shards_written == result.shards
    shutil.copy2(tiny_t5(2) / "model.safetensors", project.folder / "t5")
    result = rebuilt(project, texts=len(project.rows), says=["text model changed"])
    assert result.shards_written == result.shards


@on("diffusion", "paths", "keyed")
def test_another_video_model_encodes_all_media(project):
    project.set(video_encoder={"model": "tests.stages.networks:Pooling"})
    result = rebuilt(project, media=len(project.rows), says=["video model changed"])
    assert result.shards_written == result.shards


@on(but=["conversation"])
def test_another_short_side_encodes_all_media(project):
    project.set(media={"short_side": 16})
    result = rebuilt(project, media=len(project.rows), says=["media.short_side changed"])
    assert result.shards_written == result.shards


@on("diffusion", "paths")
def test_another_layout_only_packs(project):
    project.set(layout="plain")
    result = rebuilt(project, says=["layout changed"])
    assert result.shards_written == result.shards


@on()
def test_keeping_a_column_only_packs(project):
    project.set(source={"keep": ["score"]})
    result = rebuilt(project, says=["source.keep changed"])
    assert result.shards_written == result.shards
    assert sorted(Dataset(result.path).index()["score"].to_pylist()) == sorted(row["score"] for row in project.rows)


@on("paths")
@pytest.mark.parametrize(("key", "value"), [("validation", 0.5), ("samples_per_shard", 4)])
def test_another_split_or_shard_size_packs_the_shards_that_differ(project, key, value):
    project.set(**{key: value})
    result = rebuilt(project, says=[f"{key} changed"])
    old, new = ({(s.name, s.sha256) for s in Dataset(built.path).manifest.shards} for built in (project.before, result))
    assert result.shards_written == len(new - old)


@on("paths")
@pytest.mark.parametrize("damage", [os.remove, cut_short])
def test_a_lost_tar_is_made_again_into_the_same_version(project, damage):
    shard = Dataset(project.before.path).manifest.shards[0]
    for tar in project.out.glob(f"versions/*/{shard.name}"):
        damage(tar)
    status, result = project.status(), project.build()
    assert "1 shard: a file of it is lost or damaged" in status.reasons
    assert (status.texts_to_encode, status.media_to_encode) == work_of(result)[:2]
    assert max(work_of(result)[:2]) <= shard.samples and result.shards_written == 1
    assert verify(project.before.path).problems == []
    assert_sound(project, result)


@on(but=["keyed"])
@pytest.mark.parametrize("damage", [os.remove, cut_short])
def test_with_the_catalog_lost_the_results_are_read_from_the_tars(project, damage):
    for part in project.out.glob("catalog/*.arrow"):
        damage(part)
    assert rebuilt(project).version == project.before.version
