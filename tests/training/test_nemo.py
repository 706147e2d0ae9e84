"""NeMo 2.4.0's own task encoder, on Energon 5.2.0, as the judge of the shards and of our batches."""

from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
from einops import rearrange

from mm_assets.shards.dataset import Dataset
from mm_assets.training import diffusion_loader, unpatchify
from tests.oracles import run_on_energon_5
from tests.published import Row, latent_of, publish
from tests.training import families
from tests.training.energon_reader import one_pass, task_encoder

pytestmark = pytest.mark.filterwarnings("ignore")

PICTURE, ODD_CLIP, EVEN_CLIP = (16, 1, 4, 214), (16, 3, 4, 4), (16, 4, 4, 4)
SHAPES = {"picture": PICTURE, "odd": ODD_CLIP, "even": EVEN_CLIP}
EXACT = ["video", "t5_text_embeddings", "loss_mask", "seq_len_q", "seq_len_kv", "pos_ids", "latent_shape"]
ROUNDED = ["image_size", "fps", "num_frames"]
OUR_MODES = {"padded": {"seq_length": 256}, "packed": {"max_seq_length": 256}, "bucketed": {}}
PIPELINES = {
    "wan_i2v": {"video_encoder": {"log_variance": True}},
    "qwen_image": {},
    "flux": families.BRIDGE["flux"],
}


@pytest.fixture(scope="module")
def built(demo_dataset):
    return Dataset(demo_dataset)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    rows = [Row(key=key, shape=shape, tokens=5, captions=["first", "second"]) for key, shape in SHAPES.items()]
    return {layout: publish(tmp_path_factory.mktemp(layout), rows, layout=layout) for layout in ("nemo", "plain")}


@pytest.fixture(scope="module")
def read(built, awkward, tmp_path_factory):
    """Batches by job, from one process on Energon 5.2.0."""
    longest = built.manifest.longest_sequence

    def job(path=awkward["nemo"], whose="nemo", energon=None, **encoder):
        return {"path": path, "whose": whose, "encoder": encoder, "energon": energon or {}}

    packing = {"packing_buffer_size": 100}
    jobs = {split: job(built.path, seq_length=longest, energon={"split": split}) for split in built.manifest.splits}
    jobs |= {
        "as it is": job(seq_length=256),
        "one pack": job(max_seq_length=256, energon=packing),
        "max_frames": job(max_frames=2),
        "patch_temporal": job(seq_length=256, patch_temporal=2),
        "two packs": job(max_seq_length=214, energon=packing | {"batch_size": 2}),
    }
    for layout, path in awkward.items():
        for mode, options in OUR_MODES.items():
            energon = packing if mode == "packed" else {"auto_decode": mode == "padded"}
            jobs[layout, mode] = job(path, "ours", energon, training=False, **options)
    for name, settings in PIPELINES.items():
        path = families.built(name, **settings)
        for decodes in (True, False):
            jobs[name, decodes] = job(path, "ours", {"auto_decode": decodes}, dataset=path, training=False)
    folder = tmp_path_factory.mktemp("jobs")
    torch.save(jobs, folder / "jobs.pt")
    run_on_energon_5(Path(__file__).with_name("energon_reader.py"), folder / "jobs.pt", folder / "batches.pt")
    return torch.load(folder / "batches.pt", weights_only=False)


def ours(path, **options):
    """Our batches of one sample each, by key, in the shards' order."""
    return {batch["keys"][0]: batch for batch in diffusion_loader(path, training=False, **options)}


def by_key(batches):
    """NeMo's batches carry no key, but here each sample has a shape of its own."""
    keys = {shape: key for key, shape in SHAPES.items()}
    return {keys[tuple(batch["latent_shape"][0].tolist())]: batch for batch in batches}


def assert_equal(mine, theirs, names):
    for name in names:
        torch.testing.assert_close(mine[name], theirs[name], rtol=0, atol=0, msg=name)


def test_nemo_reads_every_sample_of_a_build_and_our_fields_equal_its_fields(built, read):
    assert {shape[1] > 1 for shape in built.index(["latent_shape"])["latent_shape"].to_pylist()} == {True, False}
    for split, count in built.manifest.splits.items():
        batches = diffusion_loader(built.path, split=split, training=False, seq_length=built.manifest.longest_sequence)
        assert len(read[split]) == len(batches) == count
        for mine, theirs in zip(batches, read[split], strict=True):
            assert set(theirs) <= set(mine)
            assert_equal(mine, theirs, EXACT)
            assert_equal({name: mine[name].bfloat16() for name in ROUNDED}, theirs, ROUNDED)
            assert torch.equal(mine["t5_text_mask"][:, : theirs["t5_text_mask"].shape[1]], theirs["t5_text_mask"])
            assert mine["t5_text_mask"].sum(dtype=torch.int64) == theirs["t5_text_mask"].numel()
            assert (mine["padding_mask"], theirs["padding_mask"]) == (None, [None])


def test_a_pack_equals_nemos(awkward, read):
    [theirs], [mine] = read["one pack"], diffusion_loader(awkward["nemo"], max_seq_length=256, training=False)
    assert_equal(mine, theirs, EXACT)


def test_max_frames_also_changes_the_lengths_and_positions(awkward, read):
    theirs = by_key(read["max_frames"])["even"]
    assert (theirs["video"].shape[1], theirs["seq_len_q"].item()) == (8, 16)
    mine = ours(awkward["nemo"], seq_length=256, max_frames=2)["even"]
    assert torch.equal(mine["video"][:, :8], theirs["video"])
    assert (mine["seq_len_q"].item(), mine["loss_mask"].sum(), mine["num_frames"].item()) == (8, 8, 5)
    assert mine["latent_shape"].tolist() == [[16, 2, 4, 4]]
    assert mine["pos_ids"][0, :9].tolist() == [[t, h, w] for t in (0, 1) for h in (0, 1) for w in (0, 1)] + [[0, 0, 0]]


def test_the_text_mask_is_as_long_as_the_embeddings(awkward, read):
    theirs = by_key(read["as it is"])["odd"]
    assert (theirs["t5_text_mask"].shape[1], theirs["t5_text_embeddings"].shape[1]) == (5, 512)
    assert ours(awkward["nemo"], seq_length=256)["odd"]["t5_text_mask"].tolist() == [[1] * 5 + [0] * 507]
    cut = ours(awkward["nemo"], seq_length=256, text_embedding_padding_size=3)["odd"]
    assert cut["t5_text_mask"].tolist() == [[1] * 3]
    assert torch.equal(cut["t5_text_embeddings"], theirs["t5_text_embeddings"][:, :3])


def test_sizes_and_rates_are_not_rounded(tmp_path, awkward, read):
    assert by_key(read["as it is"])["odd"]["fps"].item() == 30
    assert ours(awkward["nemo"], seq_length=256)["odd"]["fps"].item() == pytest.approx(29.97, abs=1e-5)
    with webdataset.TarWriter(str(tmp_path / "wide.tar")) as tar:
        tensors = {".pth": torch.zeros(PICTURE), ".pickle": np.ones((3, 8), np.float16)}
        tar.write({"__key__": "wide", ".json": {"image_height": 480, "image_width": 854}} | tensors)
    [batch] = diffusion_loader(tmp_path / "wide.tar")
    assert batch["image_size"].tolist() == [[[480, 854, 480, 854]]]


def test_patch_temporal_2_keeps_pictures_and_odd_clips(awkward, read):
    theirs, mine = by_key(read["patch_temporal"]), ours(awkward["nemo"], seq_length=256, patch_temporal=2)
    assert list(theirs) == ["even"]
    assert_equal(mine["even"], theirs["even"], EXACT)
    for key in ("picture", "odd"):
        latent = torch.from_numpy(latent_of(key, SHAPES[key])).bfloat16()
        even = torch.cat([latent, latent[:, -1:]], dim=1)
        patches = rearrange(even, "C (T pt) (H ph) (W pw) -> (T H W) (ph pw pt C)", pt=2, ph=2, pw=2)
        assert torch.equal(mine[key]["video"][mine[key]["loss_mask"].bool()], patches)
        assert torch.equal(unpatchify(mine[key]["video"][0], mine[key]["latent_shape"][0], 2, 2), latent)


def test_a_packed_batch_keeps_all_its_packs(awkward, read):
    [theirs], [mine] = read["two packs"], diffusion_loader(awkward["nemo"], 2, max_seq_length=214)
    assert len(theirs["video"]) == 1
    assert sorted(mine["loss_mask"].sum(1).tolist()) == [28, 214]


@pytest.mark.parametrize("layout", ["nemo", "plain"])
@pytest.mark.parametrize("mode", OUR_MODES)
@pytest.mark.parametrize("version", [5, 7])
def test_our_task_encoder_gives_our_loaders_batches_on_either_energon(awkward, read, layout, mode, version):
    batches = read[layout, mode]
    if version == 7:
        encoder = task_encoder("ours", training=False, **OUR_MODES[mode])
        batches = list(one_pass(awkward[layout], encoder, packing_buffer_size=100 if mode == "packed" else None))
    assert sorted(key for batch in batches for key in batch["keys"]) == sorted(SHAPES)
    if mode == "packed":
        [batch] = batches
        for key, start in zip(batch["keys"], batch["cu_seqlens"], strict=False):
            latent = torch.from_numpy(latent_of(key, SHAPES[key]))
            assert torch.equal(unpatchify(batch["video"][0, start:], SHAPES[key]), latent)
        return
    expected = ours(awkward[layout], **OUR_MODES[mode])
    for batch in batches:
        mine = expected[batch["keys"][0]]
        assert_equal(mine, batch, [name for name, value in mine.items() if torch.is_tensor(value)])


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("auto_decode", [True, False])
def test_our_task_encoder_gives_a_pipelines_tensors_on_energon_5(read, name, auto_decode):
    expected = ours(families.built(name, **PIPELINES[name]))
    assert sorted(batch["keys"][0] for batch in read[name, auto_decode]) == families.KEYS
    for batch in read[name, auto_decode]:
        mine = expected[batch["keys"][0]]
        assert_equal(mine, batch, ["prompt_embeds", *(name for name, value in mine.items() if torch.is_tensor(value))])


@pytest.mark.parametrize("mode", [{"seq_length": 8}, {"max_seq_length": 8}], ids=["padded", "packed"])
def test_energon_restores_its_state_through_our_task_encoder(tmp_path, mode):
    from megatron.energon import WorkerConfig, get_savable_loader, get_train_dataset

    path = publish(tmp_path, [Row(captions=["a", "b", "c"])] * 8 + [ODD_CLIP])
    encoder = task_encoder("ours", caption_dropout=0.3, empty_prompt=Dataset(path).empty_prompt(), **mode)

    def loader():
        options = {"shuffle_buffer_size": 4, "max_samples_per_sequence": 2, "batch_size": 2, "task_encoder": encoder}
        options["packing_buffer_size"] = 5 if "max_seq_length" in mode else None
        config = WorkerConfig(rank=0, world_size=1, num_workers=0)
        return get_savable_loader(get_train_dataset(path, worker_config=config, **options))

    def take(batches):
        return [(batch["keys"], batch["captions"]) for _, batch in zip(range(20), batches, strict=False)]

    first = loader()
    batches = iter(first)
    take(batches)
    state = first.save_state_rank()
    expected = take(batches)
    second = loader()
    second.restore_state_rank(state)
    assert take(second) == expected
    assert {caption for _, captions in expected for caption in captions} == {"", "a", "b", "c"}
    assert list(encoder.left_out) == ["too_long"]
