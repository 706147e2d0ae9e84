"""Tensors that columns make, in samples and in the batches of every loader."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset

from mm_assets.errors import DatasetError, UsageError
from mm_assets.recipe import make_recipe
from mm_assets.shards.dataset import Dataset
from mm_assets.shards.names import taken_names
from mm_assets.shards.verify import verify
from mm_assets.training import clip_loader, control_loader, conversation_loader, diffusion_loader, open_dataset
from mm_assets.training.lightning import DataModule
from tests.oracles import run_on_energon_5
from tests.published import KINDS, Row, assorted_arrays, publish
from tests.training.conversations import GPT2, tokenizer
from tests.training.energon_reader import one_pass, task_encoder
from tests.training.test_built_tasks import READ_WITH_NEMO
from tests.training.test_lightning_tasks import Recorder, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore")

MODES = {"padded": {"seq_length": 16}, "packed": {"max_seq_length": 8}, "bucketed": {}}
WAYS = {
    "diffusion": [(diffusion_loader, options) for options in MODES.values()],
    "clip": [(clip_loader, {"image_size": 16})],
    "control": [(control_loader, {"image_size": 16}), (clip_loader, {"image_size": 16})],
    "conversation": [(conversation_loader, {"image_size": 16, "packed": packed}) for packed in (False, True)],
}
ARRAYS = {
    f"row-{n}": assorted_arrays() | {"dino": np.full((2, 3), n, np.float32), "boxes": np.full((n, 4), n, np.int16)}
    for n in range(4)
}
ROWS = [Row(tensors=arrays) for arrays in ARRAYS.values()]


def ways(task):
    words = {"tokenizer": tokenizer(GPT2)} if task == "conversation" else {}
    return [(loader, options | words) for loader, options in WAYS[task]]


def described(array):
    return str(array.dtype).removeprefix("torch.") if torch.is_tensor(array) else array.dtype.name, array.shape


def assert_holds(tensor, array):
    assert torch.is_tensor(tensor) and described(tensor) == described(array) and tensor.tolist() == array.tolist()


def assert_carries_all(batches):
    assert sorted(key for batch in batches for key in batch["keys"]) == list(ARRAYS)
    for batch in batches:
        assert len(batch["keys"]) > 1
        for name in ARRAYS["row-0"]:
            assert isinstance(batch[name], list if name == "boxes" else torch.Tensor)
            for key, tensor in zip(batch["keys"], batch[name], strict=True):
                assert_holds(tensor, ARRAYS[key][name])


@pytest.mark.parametrize(("task", "layout"), KINDS)
def test_a_sample_has_each_tensor_under_its_name(tmp_path, task, layout):
    sample = open_dataset(publish(tmp_path / "with", ROWS, task=task, layout=layout))["row-2"]
    for name, array in ARRAYS["row-2"].items():
        assert_holds(sample.pop(name), array)
    assert sample.keys() == open_dataset(publish(tmp_path / "without", 1, task=task, layout=layout))[0].keys()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("task", "layout"), KINDS)
def test_a_batch_has_one_entry_for_each_key_and_its_other_fields_are_the_same(tmp_path, task, layout, workers):
    path = publish(tmp_path / "with", ROWS, task=task, layout=layout)
    bare = publish(tmp_path / "without", len(ROWS), task=task, layout=layout)
    for loader, options in ways(task):
        batches = list(loader(path, 2, num_workers=workers, **options))
        assert_carries_all(batches)
        for batch, expected in zip(batches, loader(bare, 2, **options), strict=True):
            assert all(torch.equal(batch[name], value) for name, value in expected.items() if torch.is_tensor(value))


def test_a_sample_whose_caption_is_dropped_keeps_its_tensors(tmp_path):
    assert_carries_all(list(diffusion_loader(publish(tmp_path, ROWS), 2, caption_dropout=1)))


def test_without_encoders_tensors_may_be_named_latent_and_text(tmp_path):
    arrays = {"latent": np.ones((4, 1, 2, 2), np.uint16), "text": np.ones((3, 8), np.float16)}
    path = publish(tmp_path, [Row(tensors=arrays)], task="clip")
    [batch] = clip_loader(path, 1, image_size=16)
    for name, array in arrays.items():
        assert_holds(batch[name][0], array)
        assert_holds(open_dataset(path)[0][name], array)
    assert verify(path).problems == []


@pytest.mark.parametrize("layout", ["nemo", "plain"])
@pytest.mark.parametrize("mode", MODES)
def test_the_energon_task_encoder_carries_them(tmp_path, layout, mode):
    encoder, buffer = task_encoder("ours", **MODES[mode]), 100 if mode == "packed" else None
    assert_carries_all(list(one_pass(publish(tmp_path, ROWS, layout=layout), encoder, 2, packing_buffer_size=buffer)))


def test_on_energon_5_nemo_reads_every_sample_and_our_task_encoder_carries_them(tmp_path):
    paths = {layout: publish(tmp_path / layout, ROWS, layout=layout) for layout in ("nemo", "plain")}
    jobs = {"theirs": {"path": paths["nemo"], "whose": "nemo", "encoder": {"seq_length": 16}}}
    for layout, path in paths.items():
        for decode in (True, False):
            energon = {"batch_size": 2, "auto_decode": decode}
            jobs[layout, decode] = {"path": path, "whose": "ours", "encoder": {}, "energon": energon}
    torch.save(jobs, tmp_path / "jobs.pt")
    run_on_energon_5(Path(__file__).with_name("energon_reader.py"), tmp_path / "jobs.pt", tmp_path / "batches.pt")
    read = torch.load(tmp_path / "batches.pt", weights_only=False)
    ours = diffusion_loader(paths["nemo"], seq_length=16, training=False)
    for theirs, mine in zip(read.pop("theirs"), ours, strict=True):
        assert torch.equal(theirs["video"], mine["video"])
    for batches in read.values():
        assert_carries_all(batches)


def test_nemos_raw_image_task_encoder_reads_every_sample(tmp_path):
    read = json.loads(run_on_energon_5(READ_WITH_NEMO, publish(tmp_path, ROWS, task="control")).splitlines()[-1])
    assert [text for text, _, _ in read] == [f"caption of {key}" for key in ARRAYS]


def test_lightning_carries_them(tmp_path):
    batches = []

    class Keeper(Recorder):
        def training_step(self, batch):
            batches.append(batch)
            return self.weight**2

    make_trainer(max_epochs=1).fit(Keeper(), DataModule(diffusion_loader, publish(tmp_path, ROWS), 2, num_workers=1))
    assert_carries_all(batches)


@pytest.mark.parametrize("task", WAYS)
def test_only_datasets_with_the_same_tensors_are_blended(tmp_path, task):
    kinds = {"one": {"dino": np.ones(2)}, "longer": {"dino": np.ones(3)}, "whole": {"dino": np.ones(2, int)}, "no": {}}
    paths = {name: publish(tmp_path / name, [Row(tensors=tensors)], task=task) for name, tensors in kinds.items()}
    loader, options = ways(task)[0]
    [batch] = loader([paths["one"], paths["longer"]], 2, **options)
    assert sorted(map(len, batch["dino"])) == [2, 3]
    for first, second in (("one", "no"), ("no", "one"), ("one", "whole")):
        with pytest.raises(UsageError, match=f"`dino` is .* in {paths[first]}, but .* in {paths[second]}"):
            loader([paths[first], paths[second]], 2, **options)


def test_a_sample_without_a_listed_tensor_is_an_error_that_names_it(tmp_path):
    path = publish(tmp_path, [Row(tensors={"dino": np.ones(2)}), Row()])
    with pytest.raises(DatasetError, match=r"'row-1'.*dino"):
        list(diffusion_loader(path, 2))
    encoder = task_encoder("ours")
    samples = open_dataset(path)
    keys = {"__key__": "a", "__restore_key__": (), "__subflavor__": None, "__subflavors__": {}, "__sources__": ()}
    with pytest.raises(UsageError, match="`dino` is float64 in sample 'row-0', but missing in sample 'row-1'"):
        encode = type(encoder).encode_sample.__wrapped__
        encoder.batch([encode(encoder, keys | {"files": samples.files(n)}) for n in range(2)])


def test_a_member_of_others_tars_is_not_taken_for_such_tensors(tmp_path):
    files = open_dataset(publish(tmp_path / "out", ROWS, task="clip")).files(0)
    with webdataset.TarWriter(str(tmp_path / "theirs.tar"), encoder=False) as tar:
        tar.write({"__key__": "a", "jpg": files["jpg"], "txt": b"a", "more_tensors.safetensors": b"anything"})
    [batch] = clip_loader(tmp_path / "theirs.tar", 1, image_size=16)
    assert batch.keys() == {"images", "captions", "keys", "consumed_samples"}


@pytest.mark.parametrize(("task", "layout"), KINDS)
def test_every_name_in_a_sample_the_index_or_a_batch_is_taken(tmp_path, task, layout):
    path = publish(tmp_path, [Row(captions=["one", "two"])] * 2, task=task, layout=layout)
    dataset, samples = Dataset(path), open_dataset(path)
    used = {*samples[0], *samples[0]["json"], *dataset.columns(), *dataset.manifest.tensors}
    used |= {suffix.partition(".")[0] for suffix in samples.files(0)}
    for loader, options in ways(task):
        used |= next(iter(loader(path, 2, **options))).keys()
    if task == "diffusion":
        used |= next(iter(one_pass(path, task_encoder("ours")))).keys()
    assert used - taken_names(make_recipe(dataset.manifest.recipe, tmp_path)) <= {"aesthetic_score"}
    assert not {"aesthetic_score", "dino", "motion"} & taken_names(make_recipe(dataset.manifest.recipe, tmp_path))
