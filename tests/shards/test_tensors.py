"""Tensors that columns make, as they are stored and verified."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from mm_assets.shards.dataset import Dataset
from mm_assets.shards.fields import add_latent, add_origin, add_texts
from mm_assets.shards.sample import Sample, StoredText
from mm_assets.shards.verify import verify
from mm_assets.shards.writing import write_shard
from mm_assets.storage import open_storage
from tests.published import KINDS, Row, assorted_arrays, publish, text_of

DINO = {"dino": np.ones(3, np.float32)}


def members(path):
    dataset = Dataset(path)
    return [dataset.read(row["shard"], row["offset"], row["size"]) for row in dataset.index().to_pylist()]


def list_tensors(path, tensors):
    """Change the manifest's list, or with None remove it."""
    file = Path(path) / "manifest.json"
    manifest = json.loads(file.read_text()) | {"tensors": tensors}
    file.write_text(json.dumps({name: value for name, value in manifest.items() if value is not None}))


@pytest.mark.parametrize(("task", "layout"), KINDS)
def test_safetensors_reads_every_type_and_shape_and_the_other_members_stay_as_they_are(tmp_path, task, layout):
    arrays = assorted_arrays()
    path = publish(tmp_path / "with", [Row(tensors=arrays)], task=task, layout=layout)
    [files] = members(path)
    found = safetensors.numpy.load(files.pop("more_tensors.safetensors"))
    assert {name: (array.dtype.name, array.shape, array.tolist()) for name, array in found.items()} == {
        name: (array.dtype.name, array.shape, array.tolist()) for name, array in arrays.items()
    }
    assert [files] == members(publish(tmp_path / "without", 1, task=task, layout=layout))
    assert verify(path).problems == []
    assert "`a_uint16` (uint16)" in (Path(path) / "README.md").read_text()


def test_the_order_in_which_a_sample_is_made_changes_no_byte(tmp_path):
    pixels = {"width": 16, "height": 16, "num_frames": 1, "framerate": 1, "start": 0}
    steps = [
        lambda sample: add_origin(sample, "a.jpg", "digest"),
        lambda sample: add_texts(sample, [StoredText("one", text_of("one"), False, [(0, 3), (0, 0)])] * 2, True),
        lambda sample: add_latent(
            sample, np.ones((4, 1, 2, 2), np.uint16), clip=0, result="r", source=(9, 9), **pixels
        ),
        lambda sample: sample.tensors.update(b=np.ones(2)),
        lambda sample: sample.tensors.update(a=np.zeros(2)),
    ]
    empty, digests = Sample("a"), []
    for order in (steps, steps[::-1]):
        sample = empty.copy()
        for step in order:
            step(sample)
        shard = write_shard(open_storage(tmp_path), str(len(digests)), "train-0.tar", "train", [sample], {}, "plain")
        digests.append((shard.tar.sha256, shard.index.sha256))
    assert digests[0] == digests[1]
    assert empty == Sample("a")


def test_a_type_that_cannot_be_stored_is_an_error_that_names_the_tensor(tmp_path):
    with pytest.raises(ValueError, match="'waves' is complex128"):
        publish(tmp_path, [Row(tensors={"waves": np.ones(2, complex)})])


@pytest.mark.parametrize(("task", "layout"), KINDS)
def test_tensors_that_are_not_the_listed_ones_or_not_finite_are_problems(tmp_path, task, layout):
    wrong = {
        "`dino` is float64, but the manifest says float32": {"dino": np.ones(3)},
        "`dino` is not finite": {"dino": np.array([0, np.inf], np.float32)},
        "`depth`, which the manifest does not list": DINO | {"depth": np.ones(1)},
        "in place of": {},
    }
    rows = [Row(tensors=tensors) for tensors in (DINO, *wrong.values())]
    path = publish(tmp_path, rows, task=task, layout=layout)
    for number, (expected, problem) in enumerate(zip(wrong, verify(path).problems, strict=True), 1):
        assert f"'row-{number}'" in problem and expected in problem
    list_tensors(path, Dataset(path).manifest.tensors | {"depth": "float64"})
    assert "'row-0': it lacks the tensor `depth`" in verify(path).problems[0]


@pytest.mark.parametrize("layout", ["nemo", "plain"])
def test_a_text_embedding_of_another_type_than_the_listed_one_is_a_problem(tmp_path, layout):
    path = publish(tmp_path, 1, layout=layout)
    list_tensors(path, {"text": "float32", "latent": "bfloat16"})
    [problem] = verify(path).problems
    assert "`text` is float16, but the manifest says float32" in problem


def test_a_latent_that_is_not_saved_as_bf16_is_a_problem(tmp_path, monkeypatch):
    def as_floats(bits):
        torch.save(torch.zeros(bits.shape), file := io.BytesIO())
        return file.getvalue()

    monkeypatch.setattr("mm_assets.shards.layouts.dump_bfloat16", as_floats)
    [problem] = verify(publish(tmp_path, 1)).problems
    assert "`latent` is float32, but the manifest says bfloat16" in problem


def test_pictures_without_the_hints_of_their_recipe_are_problems(tmp_path):
    path = Path(publish(tmp_path, 1, task="clip"))
    manifest = json.loads((path / "manifest.json").read_text())
    manifest["recipe"]["source"]["hint"] = "hint"
    (path / "manifest.json").write_text(json.dumps(manifest))
    assert "in place of jpg, json, png, txt" in verify(path).problems[0]


@pytest.mark.parametrize(("task", "layout"), KINDS)
def test_a_manifest_without_the_list_of_tensors_opens_alike(tmp_path, task, layout):
    path = publish(tmp_path, [Row(captions=["one", "two"])], task=task, layout=layout)
    listed = Dataset(path).manifest
    list_tensors(path, None)
    assert Dataset(path).manifest == listed
    assert verify(path).problems == []
