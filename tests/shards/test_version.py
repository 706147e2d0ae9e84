"""A published version, as other programs read it."""

import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import webdataset
import yaml
from markdown_it import MarkdownIt

from mm_assets.errors import BuildError
from mm_assets.recipe import make_recipe
from mm_assets.shards.dataset import Dataset
from mm_assets.shards.verify import verify
from mm_assets.shards.version import Reject, write_version
from mm_assets.shards.writing import write_shard
from mm_assets.storage import open_storage
from tests.published import KINDS, Row, chat, encoded, latent_of, make_sample, picture_of, publish, text_of

CASES = [f"{task}-{layout}{more}" for task, layout in KINDS for more in ("", "-tensors")]
TRAIN, VAL = [f"row-{n}" for n in range(8)], ["row-8"]


@pytest.fixture(scope="module", params=CASES)
def version(request, tmp_path_factory):
    """The first five samples are alike, as `datasets` guesses from those; then come clips, captions and media."""
    task, layout, *more = request.param.split("-")
    jpeg = encoded(picture_of("a"))
    rows = [Row(kept={"score": None, "tag": None})] * 5 + [
        Row(shape=(16, 3, 2, 4), kept={"score": 1.5, "tag": "x"}),
        Row(captions=["one", "two words"], conversation=chat("<image>", "Yes."), media=[("jpg", jpeg)]),
        Row(
            conversation=chat("<image><image>", "Two."), media=[("png", encoded(picture_of("b"), "PNG")), ("jpg", jpeg)]
        ),
        Row(),
    ]
    if more:
        rows = [replace(row, tensors={"boxes": np.ones((n, 4), np.uint16)}) for n, row in enumerate(rows)]
    return Path(publish(tmp_path_factory.mktemp("out"), rows, task=task, layout=layout, val=1, samples_per_shard=6))


def key_of(sample):
    info = sample.get("json") or sample[".json"]
    return (json.loads(info) if isinstance(info, bytes) else info)["key"]


def test_webdataset_reads_every_sample(version):
    shards = [str(path) for path in sorted(version.glob("*.tar"))]
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode("pil"))
    assert [key_of(sample) for sample in samples] == TRAIN + VAL
    assert [sample["__key__"] for sample in samples] == pq.read_table(version / "index.parquet")["member"].to_pylist()


def test_energon_reads_every_sample(version):
    from megatron.energon import Cooker, DefaultTaskEncoder, WorkerConfig, get_loader, get_val_dataset, stateless

    class Keys(DefaultTaskEncoder):
        cookers = (Cooker(stateless(lambda sample: {"key": key_of(sample)})),)

    for split, keys in (("train", TRAIN), ("val", VAL)):
        config = WorkerConfig(rank=0, world_size=1, num_workers=0)
        dataset = get_val_dataset(version, split_part=split, batch_size=1, worker_config=config, task_encoder=Keys())
        assert sorted(key for batch in get_loader(dataset) for key in batch["key"]) == keys
    assert verify(version).problems == []


def test_hugging_face_datasets_reads_every_sample(version, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    splits = datasets.load_dataset(str(version), cache_dir=str(tmp_path))
    assert {name: [key_of(sample) for sample in split] for name, split in splits.items()} == {
        "train": TRAIN,
        "val": VAL,
    }
    sample = splits["train"][5]
    if ".pth" in sample:
        assert np.array_equal(sample[".pth"], latent_of("row-5", (16, 3, 2, 4)))
    if Dataset(version).manifest.more_tensors:
        stored = sample.get("more_tensors.safetensors") or sample[".more_tensors.safetensors"]
        assert safetensors.numpy.load(stored)["boxes"].shape == (5, 4)
    if "1.jpg" in sample:
        assert (sample["1.jpg"], splits["train"][7]["1.jpg"].size) == (None, (48, 32))


def test_the_manifest_has_the_digest_of_every_other_file(version):
    manifest = json.loads((version / "manifest.json").read_text())
    listed = manifest["files"] | {shard["name"]: shard["sha256"] for shard in manifest["shards"]}
    found = {str(path.relative_to(version)): path for path in version.rglob("*") if path.is_file()}
    del found["manifest.json"]
    assert listed == {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in found.items()}
    assert os.stat(version / "train-00000.tar").st_nlink == 2


def test_the_manifest_counts_rows_cut_captions_and_the_longest_sequence(tmp_path, monkeypatch):
    monkeypatch.setattr("mm_assets.shards.version.ROW_GROUP", 2)
    rows = [Row("a", clip=n, shape=(16, 3, 4, 6), truncated=True) for n in range(2)] + [Row()] * 3
    rejects = [Reject(f"bad-{n}", n, reason, "Why.") for n, reason in enumerate(["missing", "filtered", "missing"])]
    dataset = Dataset(publish(tmp_path, rows, rejects=rejects, samples_per_shard=2))
    manifest = dataset.manifest
    assert (manifest.rows, manifest.packed, manifest.rejected, manifest.samples) == (7, 4, 3, 5)
    assert (manifest.truncated, manifest.longest_sequence) == (1, 18)
    assert manifest.rejected_by_reason == {"filtered": 1, "missing": 2}
    assert dataset.index(["key"])["key"].to_pylist() == ["a", "a", "row-2", "row-3", "row-4"]
    assert dataset.rejects().to_pylist()[2] == {"key": "bad-2", "row": 2, "reason": "missing", "detail": "Why."}
    assert np.array_equal(dataset.empty_prompt(), text_of("", 1))


def write_from(folder, parts, rows):
    storage = open_storage(folder)
    shards = [
        write_shard(
            storage, f"work/{n}", f"train-{n:05}.tar", "train", [make_sample(Row(key)) for key in keys], {}, "nemo"
        )
        for n, keys in enumerate(parts)
    ]
    recipe = make_recipe({"name": "tiny", "source": {"path": "a.csv"}, "output": "out"}, folder)
    options = {"version": 1, "fingerprint": "f", "recipe": recipe.public(), "layout": "nemo", "models": {}, "files": {}}
    options["tensors"] = {"text": "float16", "latent": "bfloat16"}
    return write_version(storage, "versions/1", shards=shards, rejects=[], rows=rows, **options)


@pytest.mark.parametrize(("parts", "names"), [(["", "ab"], ["train-00001.tar"]), ([""], [])])
def test_a_shard_without_samples_is_left_out(tmp_path, parts, names):
    manifest = write_from(tmp_path, parts, len("".join(parts)))
    assert (
        [shard.name for shard in manifest.shards] == [path.name for path in tmp_path.glob("versions/1/*.tar")] == names
    )
    assert verify(tmp_path / "versions/1").problems == []


def test_a_row_that_is_not_accounted_for_stops_publishing(tmp_path):
    with pytest.raises(BuildError, match="3 rows, but 2 are packed"):
        write_from(tmp_path, ["ab"], 3)
    assert not (tmp_path / "versions/1/manifest.json").exists()


def test_the_card_shows_the_users_words_as_text_and_no_secrets(tmp_path):
    prefix = "\n---\n```\n<script>alert(1)</script> ![x](y)\n````"
    recipe = {"captions": {"prefix": prefix}, "source": {"path": "https://me:hidden@example.com/a.csv?token=hidden"}}
    version = Path(publish(tmp_path, name="007", recipe=recipe))
    _, front, body = (version / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(front)["pretty_name"] == "007"
    html = MarkdownIt().render(body)
    assert "&lt;script&gt;" in html and "<script" not in html and "<img" not in html
    assert "hidden" not in body + (version / "manifest.json").read_text()
