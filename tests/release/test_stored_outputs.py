"""What users stored with the first release opens whole, and rebuilds with nothing encoded."""

import hashlib
import shutil

import pytest

import mm_assets
from mm_assets.shards.verify import verify
from mm_assets.training import open_dataset
from tests.cli.running import run
from tests.driving import drive
from tests.projects import assert_same_samples
from tests.release.stored import PROJECTS, contents, history, open_loader, passes, read_json, replace_text, taken_away
from tests.stages.steps import size_of


@pytest.fixture(params=PROJECTS)
def name(request):
    return request.param


@pytest.fixture
def project(name, shared, tmp_path):
    """A copy that the test may change."""
    shutil.copytree(shared / "t5", tmp_path / "t5")
    return shutil.copytree(shared / name, tmp_path / name, symlinks=True)


def published(project):
    """The version that is current, and the digest of each file of every version."""
    out = project / "out"
    files = filter(lambda path: path.is_file(), (out / "versions").rglob("*"))
    digests = {file.relative_to(out).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
    return {"current": (out / "current").resolve().name, **digests}


def through_dagster(recipe):
    return mm_assets.build(recipe, instance=history())


def rebuild(project, build=drive):
    result = build(project / "recipe.yaml")
    return {name: getattr(result, name) for name in ("texts_encoded", "media_encoded", "shards_written", "version")}


def work(texts=0, shards=0, version=2):
    return {"texts_encoded": texts, "media_encoded": 0, "shards_written": shards, "version": version}


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_verifies(name, shared, version):
    ended = run(shared / name, "verify", f"out/versions/{version}", "--json")
    assert taken_away({"ok": True, "problems": [], "version": version}, ended.json()) == {}
    assert ended.status == 0


@pytest.mark.parametrize("version", ["1", "2"])
def test_each_version_gives_the_samples_that_it_gave(name, shared, version):
    released = read_json(shared / name / "expected.json")["samples"][version]
    today = contents(shared / name / "out/versions" / version)
    for split, samples in released.items():
        for sample, found in zip(samples, today[split], strict=True):
            assert taken_away(sample, found) == {}


@pytest.mark.parametrize("split", ["train", "val"])
def test_the_loader_gives_every_sample_of_the_current_version(name, shared, split):
    samples = read_json(shared / name / "expected.json")["samples"]["2"][split]
    keys = [key for batch in open_loader(PROJECTS[name], shared / name, split=split) for key in batch["keys"]]
    assert sorted(keys) == sorted(sample["key"] for sample in samples)


def test_a_saved_state_resumes_at_the_next_batch_of_its_own_version(name, shared):
    expected = read_json(shared / name / "expected.json")
    loader = open_loader(PROJECTS[name], shared / name, state=expected["state"])
    assert passes(loader, 2) == expected["following"]
    assert [dataset["version"] for dataset in loader.state_dict()["datasets"]] == [1]


def test_a_saved_count_of_samples_resumes_at_the_next_batch(name, project):
    expected = read_json(project / "expected.json")
    (project / "out/current").unlink()
    (project / "out/current").symlink_to("versions/1")
    position = {key: expected["state"][key] for key in ("seed", "consumed_samples")}
    assert passes(open_loader(PROJECTS[name], project, **position), 2) == expected["following"]


def test_status_plans_no_encoding(name, shared):
    status = mm_assets.status(shared / name / "recipe.yaml")
    assert (status.rows, status.texts_to_encode, status.media_to_encode) == (14, 0, 0)


def test_a_rebuild_encodes_nothing_writes_no_shard_and_keeps_the_version(project):
    before = published(project)
    assert rebuild(project, through_dagster) == work()
    assert published(project) == before
    assert mm_assets.status(project / "recipe.yaml").up_to_date


def test_without_the_plan_and_the_receipts_the_parts_are_found_by_their_fingerprints(project):
    before = published(project)
    shutil.rmtree(project / "out/work/plan")
    for receipt in list((project / "out/work").rglob("receipt.json")):
        receipt.unlink()
    done = rebuild(project)
    assert done == work(shards=done["shards_written"])
    assert published(project) == before


def test_migrating_frees_the_room_of_the_parts(project):
    before = size_of(project / "out")
    rebuild(project)
    assert {part.parts[-3] for part in project.glob("out/work/*/*/*.arrow")} == {"raw_parquet"} and size_of(
        project / "out"
    ) < before


@pytest.mark.parametrize("how", ["without work", "reused", "reused without work"])
def test_the_results_are_taken_from_its_versions(project, how):
    before, current = published(project), project / "out/versions/2"
    if "without work" in how:
        shutil.rmtree(project / "out/work")
    if "reused" in how:
        text = (project / "recipe.yaml").read_text()
        (project / "recipe.yaml").write_text(text.replace("output: out", "output: other\nreuse: out"))
    status, result = mm_assets.status(project / "recipe.yaml"), drive(project / "recipe.yaml")
    assert (status.texts_to_encode, result.texts_encoded, result.media_encoded) == (0, 0, 0)
    assert_same_samples(result.path, current)
    assert published(project) == before


@pytest.mark.parametrize("name", ["nemo", "plain"])
def test_an_edit_that_is_taken_back_finds_its_embedding_in_the_older_version(project):
    replace_text(project, "a picture of a bird", "a photo of cat 01")
    assert rebuild(project) == work(shards=1, version=3)
    assert_same_samples(project / "out/versions/3", project / "out/versions/1")


def test_a_row_is_forgotten_before_the_first_rebuild(project):
    (key,) = {sample["key"] for sample in open_dataset(project / "out", split=None) if "a bird" in str(sample["json"])}
    assert run(project, "forget", "recipe.yaml", key).status == 0
    assert [verify(project / "out/versions" / version).problems for version in "12"] == [[], []]
    assert not [file for file in (project / "out").rglob("*") if file.is_file() and b"of a bird" in file.read_bytes()]
    assert rebuild(project) == work(shards=1, version=3)


@pytest.mark.parametrize(("lost", "shards"), [("train-00000.tar", 1), ("README.md", 0)])
def test_a_lost_file_is_put_back_byte_for_byte_in_the_same_version(project, lost, shards):
    before = published(project)
    for file in sorted(project.glob(f"out/versions/*/{lost}")) if shards else [project / "out/current" / lost]:
        if file.read_bytes() == (project / "out/versions/2" / lost).read_bytes():
            file.unlink()
    assert rebuild(project) == work(shards=shards)
    assert published(project) == before


@pytest.mark.parametrize("name", ["nemo", "plain"])
def test_an_edited_caption_is_all_that_is_encoded_and_a_pinned_version_outlives_retention(project):
    replace_text(project, "a photo of cat 02", "a red butterfly")
    with (project / "recipe.yaml").open("a") as recipe:
        recipe.write("retention: {versions: 1, days: 0}\n")
    assert rebuild(project) == work(texts=1, shards=1, version=3)
    assert sum("a red butterfly" in str(sample["json"]) for sample in open_dataset(project / "out", split=None)) == 1
    assert sorted(folder.name for folder in (project / "out/versions").glob("[0-9]")) == ["1", "3"]
