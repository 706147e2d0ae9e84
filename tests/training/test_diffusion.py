import logging
import pickle
import shutil
import subprocess
import sys
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
import webdataset
from einops import rearrange

from mm_assets.errors import DatasetError, UsageError
from mm_assets.training import diffusion_loader, patchify, unpatchify
from mm_assets.training.samples import Samples
from tests.published import Row, latent_of, publish, text_of

SHAPES = [(16, 1, 4, 6), (16, 3, 4, 4), (16, 1, 6, 4), (16, 2, 4, 4)] * 4  # 6, 12, 6 and 8 tokens
MODES = {"padded": {"seq_length": 12}, "packed": {"max_seq_length": 26}, "bucketed": {}}
each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("mixed"), SHAPES)


def latent(key):
    return torch.from_numpy(latent_of(key, SHAPES[int(key[4:])])).bfloat16()


def text(caption):
    return torch.from_numpy(text_of(caption)).bfloat16()


def keys(batches):
    return [key for batch in batches for key in batch["keys"]]


def assert_same(first, second):
    assert len(first) == len(second)
    for one, other in zip(first, second, strict=True):
        assert one.keys() == other.keys()
        for name, value in one.items():
            assert torch.equal(value, other[name]) if torch.is_tensor(value) else value == other[name], name


@pytest.mark.parametrize("layout", ["nemo", "plain"])
def test_a_padded_row_is_a_samples_patches_and_then_zeros(tmp_path, layout):
    [batch] = diffusion_loader(publish(tmp_path, SHAPES[:4], layout=layout), 4, seq_length=13, pad_to_multiple_of=8)
    assert batch["video"].shape == (4, 16, 64)
    for row, key in enumerate(batch["keys"]):
        patches = rearrange(latent(key), "c t (h ph) (w pw) -> (t h w) (ph pw c)", ph=2, pw=2)
        assert batch["seq_len_q"][row] == len(patches)
        assert torch.equal(batch["video"][row], torch.cat([patches, torch.zeros(16 - len(patches), 64)]))
        assert batch["loss_mask"][row].tolist() == [1] * len(patches) + [0] * (16 - len(patches))
        assert torch.equal(unpatchify(batch["video"][row], batch["latent_shape"][row]), latent(key))
        assert torch.equal(batch["t5_text_embeddings"][row, :4], text(f"caption of {key}"))
        assert batch["captions"][row] == f"caption of {key}"


@pytest.mark.parametrize("multiple", [None, 8])
def test_the_boundaries_of_packs_find_every_sample(mixed, multiple):
    batches = list(diffusion_loader(mixed, 2, max_seq_length=32, pad_to_multiple_of=multiple))
    assert len(set(keys(batches))) == 16
    for batch in batches:
        video, words = batch["video"].flatten(0, 1), batch["t5_text_embeddings"].flatten(0, 1)
        unpadded = batch["video"][batch["loss_mask"].bool()].tensor_split(batch["cu_seqlens"][1:-1].long())
        unpadded_words = words[batch["t5_text_mask"].flatten().bool()].tensor_split(batch["cu_seqlens_kv"][1:-1].long())
        assert batch["cu_seqlens_padded"][-1] == len(video)
        assert batch["max_seqlen"] == max(map(len, unpadded))
        assert batch["samples_per_pack"].sum() == len(batch["keys"])
        for number, key in enumerate(batch["keys"]):
            start, shape = batch["cu_seqlens_padded"][number], batch["latent_shape"][number]
            assert start % (multiple or 1) == 0
            assert torch.equal(unpatchify(video[start:], shape), latent(key))
            assert torch.equal(unpadded[number], patchify(latent(key)))
            assert torch.equal(batch["video"][batch["segment_ids"] == number + 1], unpadded[number])
            embedding = text(f"caption of {key}")
            assert torch.equal(unpadded_words[number], embedding)
            assert torch.equal(words[batch["cu_seqlens_kv_padded"][number] :][:4], embedding)
            assert torch.equal(batch["t5_text_embeddings"][batch["text_segment_ids"] == number + 1], embedding)


def test_buckets_give_unpatched_latents_of_one_shape(mixed):
    batches = list(diffusion_loader(mixed, 3))
    assert sorted(len(batch["keys"]) for batch in batches) == [1] * 4 + [3] * 4
    for batch in batches:
        assert torch.equal(batch["latents"], torch.stack([latent(key) for key in batch["keys"]]))


@pytest.mark.parametrize("patch", [(1, 1), (2, 2), (4, 3)])
def test_unpatchify_undoes_patchify_for_any_shape(patch):
    for shape in [(3, 1, 4, 6), (3, 5, 7, 2), (1, 6, 8, 8)]:
        original = torch.randn(shape)
        assert torch.equal(unpatchify(patchify(original, *patch), shape, *patch), original)


@each_mode
def test_a_resume_reads_nothing_before_it_and_workers_change_nothing(mixed, mode, monkeypatch):
    options = mode | {"caption_dropout": 0.5, "text_embedding_padding_size": 8, "seed": 2}
    loader = diffusion_loader(mixed, 2, **options)
    first, second = list(loader), list(loader)
    options["consumed_samples"] = first[1]["consumed_samples"]
    resumed = diffusion_loader(mixed, 2, num_workers=2, persistent_workers=True, **options)
    assert_same([*resumed, *resumed], first[2:] + second)

    read, files = [], Samples.files
    monkeypatch.setattr(Samples, "files", lambda self, i: read.append(self.key(i)) or files(self, i))
    assert keys(diffusion_loader(mixed, 2, **options)) == read == keys(first[2:])


def test_spawned_workers_give_the_same_batches(mixed):
    spawned = diffusion_loader(mixed, 8, seq_length=12, num_workers=1, multiprocessing_context="spawn")
    assert_same(list(spawned), list(diffusion_loader(mixed, 8, seq_length=12)))


def test_a_state_resumes_on_its_own_version_after_current_has_moved(tmp_path):
    old = publish(tmp_path, 8)
    loader = diffusion_loader(tmp_path / "current", 2, seq_length=4)
    next(iter(loader))
    state = loader.state_dict()
    assert [(dataset["path"], dataset["version"]) for dataset in state["datasets"]] == [(old, 1)]
    publish(tmp_path, [Row(key=f"new-{n}") for n in range(5)])

    running = diffusion_loader(tmp_path / "current", 2, seq_length=4, num_workers=1, persistent_workers=True)
    assert keys(islice(running, 1))[0].startswith("new")
    running.load_state_dict(state)
    rest = list(loader)
    assert_same(list(running), rest)
    assert_same(list(diffusion_loader(tmp_path / "current", 2, seq_length=4, state=state)), rest)

    shutil.rmtree(old)
    with pytest.raises((DatasetError, UsageError), match=r"versions/1.*mm-assets pin"):
        diffusion_loader(tmp_path / "current", 2, seq_length=4, state=state)


def test_long_and_low_scoring_samples_are_left_out_and_reported(tmp_path, caplog):
    cases = [(1, 5.1), (1, 5.0), (3, 6.0), (3, 7.0), (2, 9.0)]
    path = publish(tmp_path, [Row(shape=(16, t, 4, 4), kept={"aesthetic_score": score}) for t, score in cases])
    with caplog.at_level(logging.WARNING):
        loader = diffusion_loader(path, seq_length=8, aesthetic_score=5.1)
    assert loader.left_out == {"low_score": 1, "too_long": 2}
    assert "1 low_score, 2 too_long" in caplog.text
    assert len(loader) == 2
    assert sorted(keys(loader)) == ["row-0", "row-4"]
    assert diffusion_loader(path, seq_length=8, max_frames=2).left_out == {}
    assert diffusion_loader(path, seq_length=8, max_seq_length=64).left_out == {"too_long": 2}
    with pytest.raises(UsageError, match="5 too_long"):
        diffusion_loader(path, seq_length=3)


def test_unsound_samples_of_others_shards_are_left_out_before_the_epoch(tmp_path):
    with webdataset.TarWriter(str(tmp_path / "theirs.tar")) as tar:
        for name, value in {"good": 1.0, "nan": float("nan"), "inf": float("inf"), "large": -2e3}.items():
            pth, states = torch.full((16, 1, 4, 4), value), pickle.dumps(np.ones((3, 8), np.float16))
            tar.write({"__key__": name, "pth": pth, "pickle": states, "json": {"height": 32, "width": 32}})
    loader = diffusion_loader(tmp_path / "theirs.tar", seq_length=4)
    assert (len(loader), loader.left_out) == (1, {"non_finite": 2, "out_of_range": 1})
    [batch] = loader
    assert (batch["keys"], batch["image_size"].tolist()) == (["good"], [[[32] * 4]])

    with pytest.raises(UsageError, match="pass it as `empty_prompt`"):
        diffusion_loader(tmp_path / "theirs.tar", caption_dropout=0.1)
    [batch] = diffusion_loader(tmp_path / "theirs.tar", caption_dropout=1, empty_prompt=torch.full((1, 8), 7))
    assert batch["t5_text_embeddings"].sum() == 56


def test_dropout_swaps_in_the_stored_empty_prompt_in_training_only(tmp_path):
    path = publish(tmp_path, 44, val=4, samples_per_shard=40)
    loader = diffusion_loader(path, 40, caption_dropout=0.25, text_embedding_padding_size=4)
    batches = [batch for _ in range(10) for batch in loader]
    dropped = torch.cat([batch["caption_dropped"] for batch in batches])
    assert 70 < dropped.sum() < 130
    states = torch.cat([batch["t5_text_embeddings"] for batch in batches])
    masks = torch.cat([batch["t5_text_mask"] for batch in batches])
    assert (states[dropped] == torch.cat([text(""), torch.zeros(3, 8)])).all()
    assert masks.sum(1).tolist() == [1 if each else 4 for each in dropped]
    [validation] = diffusion_loader(path, 4, split="val", caption_dropout=1.0)
    assert not validation["caption_dropped"].any()


@pytest.mark.parametrize("layout", ["nemo", "plain"])
def test_one_of_several_captions_is_picked_by_seed_and_epoch(tmp_path, layout):
    captions = ["one", "two words", "and three words"]
    path = publish(tmp_path, [Row(captions=captions)] * 13, layout=layout, val=1)

    def picks(*loaders):
        batches = [batch for loader in loaders for batch in loader]
        for batch in batches:
            for states, mask, caption in zip(
                batch["t5_text_embeddings"], batch["t5_text_mask"], batch["captions"], strict=True
            ):
                assert torch.equal(states[mask.bool()], text(caption))
        return {
            key: caption for batch in batches for key, caption in zip(batch["keys"], batch["captions"], strict=True)
        }

    loader = diffusion_loader(path, 4)
    first, second = picks(loader), picks(loader)
    assert set(first.values()) == set(captions)
    assert second != first != picks(diffusion_loader(path, 4, seed=1))
    assert picks(*(diffusion_loader(path, 2, seq_length=4, rank=rank, world_size=3) for rank in range(3))) == first
    assert picks(diffusion_loader(path, split="val")) == {"row-12": "one"}


@each_mode
def test_datasets_blend_by_weight(mixed, tmp_path, mode):
    other = publish(tmp_path, [Row(key=f"other-{n}") for n in range(4)], layout="plain")
    batches = list(diffusion_loader({mixed: 1, other: 3}, 2, **mode))
    sources = [source for batch in batches for source in batch["sources"]]
    assert Counter(zip(sources, (key.split("-")[0] for key in keys(batches)), strict=True)) == {
        (0, "row"): 5,
        (1, "other"): 15,
    }


def test_datasets_from_unlike_encoders_do_not_blend(mixed, tmp_path):
    with pytest.raises(UsageError, match=r"\[4, 16\] channels"):
        diffusion_loader([mixed, publish(tmp_path / "a", [(4, 1, 4, 4)])])
    with pytest.raises(UsageError, match="same encoders"):
        list(diffusion_loader([mixed, publish(tmp_path / "b", 1, text_width=6)], 17, seq_length=12))


@pytest.mark.parametrize(
    "options", [{"seq_length": 0}, {"patch_spatial": 1.5}, {"caption_dropout": 10}, {"pad_to_multiple_of": 8}]
)
def test_a_wrong_option_is_named(mixed, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        diffusion_loader(mixed, **options)


def test_the_loaders_import_no_dagster():
    script = "import sys; from mm_assets.training import *; assert 'dagster' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_state_follows_a_dataset_that_has_moved_and_refuses_other_data(tmp_path):
    publish(tmp_path / "a", 8)
    loader = diffusion_loader(tmp_path / "a", 2)
    next(iter(loader))
    state, rest = loader.state_dict(), keys(loader)
    others = [Row(key=f"new-{n}") for n in range(8)]
    publish(tmp_path / "b", others)
    with pytest.raises(DatasetError, match=r"b/versions/1 holds other data than .*a/versions/1"):
        diffusion_loader(tmp_path / "b", 2, state=state)

    publish(tmp_path / "a", others)
    moved = (tmp_path / "a").rename(tmp_path / "moved")
    for path in (moved, moved / "current", shutil.copytree(moved / "versions/1", tmp_path / "copy")):
        assert keys(diffusion_loader(path, 2, state=state)) == rest
    publish(tmp_path / "a", others)
    with pytest.raises(DatasetError, match="a/versions/1 has changed"):
        diffusion_loader(tmp_path / "a", 2, state=state)


def test_a_state_knows_others_tars_by_name_and_size(tmp_path):
    for folder, width in (("a", 4), ("copy", 4), ("other", 400)):
        (tmp_path / folder).mkdir()
        with webdataset.TarWriter(str(tmp_path / folder / "0.tar")) as tar:
            for key in "xyz":
                states = pickle.dumps(np.ones((3, 8), np.float16))
                tar.write({"__key__": key, "pth": torch.ones(16, 1, 4, width), "pickle": states, "json": {}})
    loader = diffusion_loader(tmp_path / "a")
    next(iter(loader))
    state = loader.state_dict()
    assert keys(diffusion_loader(tmp_path / "copy", state=state)) == keys(loader)
    with pytest.raises(DatasetError, match="other data"):
        diffusion_loader(tmp_path / "other", state=state)


@pytest.mark.parametrize(("most", "row"), [(10, 12), (3, 4)])
def test_padding_a_pack_to_a_multiple_makes_no_room_for_more_tokens(tmp_path, most, row):
    lengths = [min(tokens, most) for tokens in (4, 4, 4, 4, 4, 4, 8, 10, 1)]
    path = publish(tmp_path, [(16, tokens, 2, 2) for tokens in lengths])
    batches = list(diffusion_loader(path, max_seq_length=most, pad_to_multiple_of=4))
    assert len(keys(batches)) == len(lengths)
    assert max(batch["loss_mask"].sum() for batch in batches) == most
    assert {batch["video"].shape[1] for batch in batches} == {row}
