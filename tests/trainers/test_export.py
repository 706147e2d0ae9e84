import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import mm_assets
from mm_assets.errors import BuildError, DatasetError, UsageError
from mm_assets.exporting import automodel, fastvideo
from mm_assets.shards.dataset import Dataset
from mm_assets.storage import open_storage
from tests.cli.running import run
from tests.pipelines import tiny_pipeline
from tests.projects import Project
from tests.trainers.projects import assert_rounded, expected, pipeline_of, pipeline_project
from tests.trainers.readers import (
    automodel_batches,
    fastvideo_batches,
    fastvideo_conditions,
    fastvideo_scaled,
    fastvideo_schema,
)

TRAINERS = ("automodel", "fastvideo")


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    """Pictures and clips in two splits. Do not change it."""
    project = pipeline_project(tmp_path_factory.mktemp("wan"), "wan", rows=9, clips=(1, 4, 5), validation=0.3)
    project.build()
    return project


@pytest.fixture(autouse=True)
def several_files(monkeypatch):
    monkeypatch.setattr(automodel, "_FILES_PER_FOLDER", 4)
    monkeypatch.setattr(fastvideo, "_ROWS_PER_FILE", 4)


def rows_of(project, split="train"):
    """In the order of the index."""
    rows = {row["id"]: row for row in project.rows}
    return [rows[key] for key in Dataset(project.out).index(["key"], split)["key"].to_pylist()]


def fastvideo_samples(project, name, folder, kind, batch_size=1, split="train"):
    """Each batch, a place in it and the pipeline's values, once all rows have been seen exactly once."""
    rows, found = {row["id"]: row for row in rows_of(project, split)}, []
    assert pq.read_schema(folder / "00000.parquet").equals(fastvideo_schema(kind))
    for batch in fastvideo_batches(folder, kind, batch_size):
        for number, info in enumerate(batch["info_list"]):
            row = rows.pop(info["file_name"])
            wanted = expected(name, row)
            assert (info["caption"], info["num_frames"]) == (row["text"], len(row["frames"]))
            # The rounding is that of the scaled latent, which a random VAE's raw one is small beside.
            assert_rounded(batch["vae_latent"][number], wanted["raw"], within=0.01)
            assert_rounded(fastvideo_scaled(batch["vae_latent"], pipeline_of(name).vae)[number], wanted["latent"])
            assert_rounded(batch["text_embedding"][number], wanted["text"])
            assert batch["text_attention_mask"][number].bool().equal(wanted["text"].any(dim=1))
            found.append((batch, number, wanted))
    assert not rows
    return found


@pytest.mark.parametrize("split", ["train", "val"])
def test_automodel_reads_every_wan_sample_of_a_split_scaled(wan, tmp_path, split):
    result = mm_assets.export(wan.out, tmp_path / "export", "automodel", split=split)
    assert result.samples + sum(result.other_splits.values()) == 9
    for batch, row in zip(automodel_batches(result.path, "video", 1), rows_of(wan, split), strict=True):
        wanted = expected("wan", row)
        assert_rounded(batch["video_latents"][0], wanted["latent"])
        assert_rounded(batch["text_embeddings"][0], wanted["text"])


def test_automodel_reads_every_flux_sample_with_its_first_caption(tmp_path):
    project = pipeline_project(tmp_path / "p", "flux")
    for row in project.rows:
        row["text"] = [row["text"], "a dog"]
    project.save()
    result = mm_assets.export(project.build().path, tmp_path / "export", "automodel")
    assert result.warnings == ["Automodel takes one caption, so only the first is written for 6 samples."]
    rows = {row["text"][0]: row for row in project.rows}
    for batch in automodel_batches(result.path, "text_to_image", 4):
        for number, caption in enumerate(batch["metadata"]["prompts"]):
            wanted = expected("flux", rows.pop(caption) | {"text": caption})
            assert_rounded(batch["image_latents"][number], wanted["latent"])
            assert_rounded(batch["text_embeddings"][number], wanted["text"])
            assert_rounded(batch["pooled_prompt_embeds"][number], wanted["pooled"])
    assert not rows


@pytest.mark.parametrize("split", ["train", "val"])
def test_fastvideo_reads_every_wan_sample_of_a_split_raw(wan, tmp_path, split):
    result = mm_assets.export(wan.out, tmp_path, "fastvideo", split=split)
    assert len(fastvideo_samples(wan, "wan", tmp_path, "t2v", split=split)) == result.samples
    file = pq.read_metadata(tmp_path / "00000.parquet")
    assert file.num_row_groups == file.num_rows


@pytest.mark.parametrize("name", ["wan_i2v", "wan22_i2v"])
def test_fastvideos_trainer_makes_the_pipelines_condition_of_an_export(tmp_path, name):
    project = pipeline_project(tmp_path / "p", name, rows=4, clips=range(4))
    assert mm_assets.export(project.build().path, tmp_path / "export", "fastvideo").warnings == []
    for batch, number, wanted in fastvideo_samples(project, name, tmp_path / "export", "i2v", batch_size=2):
        condition, image_embeds = fastvideo_conditions(batch)
        assert_rounded(condition[number], wanted["condition"])
        if name == "wan_i2v":
            assert_rounded(image_embeds[number], wanted["image_embeds"])
        else:
            assert not image_embeds.numel()


def test_raw_latents_reach_fastvideo_as_they_are_and_their_variance_is_said_to_be_left_out(tmp_path):
    settings = {"normalize": False, "log_variance": True}
    project = pipeline_project(tmp_path / "p", "wan", rows=2, layout="plain", video_encoder=settings)
    (warning,) = mm_assets.export(project.build().path, tmp_path / "export", "fastvideo").warnings
    assert "left out: `latent_log_variance`" in warning
    assert len(fastvideo_samples(project, "wan", tmp_path / "export", "t2v")) == 2


def test_a_recipe_that_names_wans_encoders_and_no_model_is_exported(tmp_path):
    wan = {"model": str(tiny_pipeline("wan", real_t5=False))}
    project = pipeline_project(tmp_path / "p", "wan", rows=2, model=None, text_encoder=wan, video_encoder=wan)
    mm_assets.export(project.build().path, tmp_path / "export", "fastvideo")
    assert len(fastvideo_samples(project, "wan", tmp_path / "export", "t2v")) == 2


def test_a_version_on_object_storage_gives_the_same_bytes(wan, tmp_path):
    remote = open_storage(f"memory://{tmp_path.name}")
    for file in (wan.out / "current").glob("[!.]*"):
        remote.write(file.name, file.read_bytes())
    for name, dataset in {"local": wan.out, "remote": remote.url()}.items():
        mm_assets.export(dataset, tmp_path / name, "fastvideo")
    assert (tmp_path / "local/00000.parquet").read_bytes() == (tmp_path / "remote/00000.parquet").read_bytes()


def test_the_command_needs_only_the_version_and_says_what_it_left(wan, tmp_path):
    shutil.copytree(wan.out / "current", tmp_path / "copy")
    splits = Dataset(wan.out).manifest.splits
    text = run(tmp_path, "export", "copy", "a/b", "--for", "automodel").stdout
    assert f"Wrote {splits['train']} samples of version 1" in text and "--split val" in text
    assert "Warning: Clips of one size have several lengths" in text
    assert len(automodel_batches(tmp_path / "a/b", "video", 1)) == splits["train"]

    result = run(tmp_path, "export", "copy", "a/c", "--for", "fastvideo", "--json").json()
    assert (result["latents"], result["other_splits"]) == ("raw", {"val": splits["val"]})
    assert "The latents have 2 shapes" in result["warnings"][0]
    assert json.loads((tmp_path / "a/c/export.json").read_text()) == result
    assert sorted(os.listdir(tmp_path / "a")) == ["b", "c"]


def tiny_ti2v(project):
    """Wan 2.2's TI2V, saved as an image-to-video pipeline."""
    folder = shutil.copytree(project.settings["model"], project.folder / "ti2v")
    index = json.loads((folder / "model_index.json").read_text()) | {"expand_timesteps": True}
    (folder / "model_index.json").write_text(json.dumps(index))
    project.set(model=str(folder))


def with_hints(project):
    for row in project.rows:
        row["hint"] = row["file"]
    project.save()
    project.set(source={"hint": "hint"})


def cosmos_by_its_encoders(project):
    encoder = {"model": project.settings["model"]}
    project.set(model=None, text_encoder=encoder, video_encoder=encoder)


RAW = {"video_encoder": {"normalize": False}}


@pytest.mark.parametrize(
    ("name", "change", "trainers", "message"),
    [
        ("cosmos2", {}, TRAINERS, "is for Cosmos-Predict2"),
        ("cosmos2", cosmos_by_its_encoders, TRAINERS, "does not say which model"),
        ("flux", {}, ["fastvideo"], "takes Wan, and .* is for FLUX"),
        ("flux", {"text_encoder": {"max_tokens": 77}}, ["automodel"], "a multiple of 8 tokens"),
        ("wan", {"video_encoder": {"model": "dct"}}, TRAINERS, "from dct, which is not a VAE of Wan"),
        ("wan", with_hints, TRAINERS, "without the `hint_latents`"),
        ("wan22_i2v", RAW, TRAINERS, "takes scaled latents.* holds raw ones"),
        ("wan22_i2v", {}, ["automodel"], "without the `condition`"),
        ("wan22_i2v", tiny_ti2v, ["fastvideo"], "the first frame alone"),
    ],
)
def test_what_a_trainer_would_train_wrongly_on_is_refused(tmp_path, name, change, trainers, message):
    project = pipeline_project(tmp_path / "p", name, rows=1)
    change(project) if callable(change) else project.set(**change)
    path = project.build().path
    for trainer in trainers:
        with pytest.raises(UsageError, match=message):
            mm_assets.export(path, tmp_path / "export", trainer)
    assert os.listdir(tmp_path) == ["p"]


def test_embeddings_that_fastvideo_would_cut_are_refused(tmp_path):
    project = pipeline_project(tmp_path / "p", "wan", rows=1, text_encoder={"max_tokens": 520})
    project.set_text(0, "cat " * 600)
    with pytest.raises(UsageError, match=r"cut embeddings at 512 tokens.* up to 520"):
        mm_assets.export(project.build().path, tmp_path / "export", "fastvideo")


def test_a_wrong_call_exits_with_2_and_touches_nothing(wan, tmp_path):
    pictures = Project(tmp_path / "pictures", "clip", rows=1).build().path
    (here := tmp_path / "here").mkdir()
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/metadata.json").write_text("mine")
    calls = {
        (wan.out, "../mine"): "is there already",
        (wan.out, "../mine/metadata.json"): "is there already",
        (wan.out, "."): "a new folder inside it",
        (wan.out, wan.out / "current/export"): "inside the version",
        (wan.out, "memory://export"): "is a URL",
        (wan.out, "new", "--split", "test"): "Its splits: train, val",
        (pictures, "new"): "Only latents can be exported",
        ("nowhere", "new"): "no published dataset",
    }
    for arguments, message in calls.items():
        ended = run(here, "export", *arguments, "--for", "automodel")
        assert ended.status == 2 and message in ended.stderr
    with pytest.raises(UsageError, match="Choose from: automodel, fastvideo"):
        mm_assets.export(wan.out, here / "new", "nemo")
    assert not os.listdir(here) and [file.read_text() for file in (tmp_path / "mine").iterdir()] == ["mine"]


@pytest.mark.parametrize("damage", ["a value", "a header", "the end", "the index"])
def test_a_damaged_version_gives_no_export(wan, tmp_path, damage):
    copy = shutil.copytree(wan.out / "current", tmp_path / "copy")
    file = copy / "index.parquet" if damage == "the index" else max(copy.glob("train-*.tar"))
    data = bytearray(file.read_bytes())
    if damage == "the end":
        del data[-2000:]
    else:
        data[data.index(b"..pickle") + 800 if damage == "a value" else 10] ^= 1
    file.write_bytes(data)
    with pytest.raises(DatasetError, match=file.name):
        mm_assets.export(copy, tmp_path / "export", "fastvideo")
    assert os.listdir(tmp_path) == ["copy"]


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_full_disk_leaves_nothing(wan, tmp_path, trainer):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(BuildError, match=f"Nothing was exported.*{os.strerror(errno.EFBIG)}"):
            mm_assets.export(wan.out, tmp_path / "export", trainer)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not os.listdir(tmp_path)


def test_a_file_that_appears_in_the_folder_meanwhile_is_kept(wan, tmp_path, monkeypatch):
    (folder := tmp_path / "export").mkdir()
    monkeypatch.setattr(fastvideo, "raw_latent", lambda _, latent: (folder / "mine").touch() or latent)
    with pytest.raises(BuildError, match="not empty"):
        mm_assets.export(wan.out, folder, "fastvideo")
    assert list(tmp_path.rglob("*")) == [folder, folder / "mine"]


def test_an_interrupted_export_leaves_nothing_and_says_so(wan, tmp_path, monkeypatch):
    monkeypatch.setattr(fastvideo, "raw_latent", lambda *_: signal.raise_signal(signal.SIGTERM))
    ended = run(tmp_path, "export", wan.out, "export", "--for", "fastvideo")
    assert ended.status == 130 and "Nothing was exported" in ended.stderr and not os.listdir(tmp_path)


def test_a_killed_export_leaves_no_folder_and_the_next_one_cleans_up(wan, tmp_path):
    script = """
import os, signal, sys
import mm_assets
def die(*_):
    assert not {"torch", "dagster"} & set(sys.modules)
    os.kill(os.getpid(), signal.SIGKILL)
os.rename = die
mm_assets.export(*sys.argv[1:], "fastvideo")
"""
    folder = tmp_path / "export"
    killed = subprocess.run([sys.executable, "-c", script, wan.out, folder], cwd=Path(__file__).parents[2])
    (left,) = tmp_path.iterdir()
    assert killed.returncode == -signal.SIGKILL and left.name.startswith(".")
    with open_storage(left).lock("export"), pytest.raises(BuildError, match="Another export is writing"):
        mm_assets.export(wan.out, folder, "automodel")
    mm_assets.export(wan.out, folder, "automodel")
    assert os.listdir(tmp_path) == ["export"] and not list(folder.rglob("*.parquet"))
