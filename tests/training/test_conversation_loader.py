import json
import logging
import pickle
import tarfile
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from mm_assets.errors import DatasetError, UsageError
from mm_assets.training import conversation_loader
from mm_assets.training.conversation.collation import EndOfDocument, pack_batch
from tests.oracles import import_nemo
from tests.published import Row, chat, encoded, publish
from tests.training.builds import grey_video, write_conversations
from tests.training.conversations import BERT, GPT2, SMOL, T5, record, tokenizer

RECORDS = [
    record("<image>\nWhat is this?", "A small café, seen from above.", image="wide.png"),
    record("Describe it.\n<image>", "It is tall (12 m).", image="tall.png"),
    record("<image> or <image>?", "The first one.", "Why?", "It is wider!", image=["wide.png", "tall.png"]),
    record("What is two and two?", "Four", "And twice that?", "Eight."),
]


def load(path, batch_size=4, name=GPT2, **options):
    return conversation_loader(path, batch_size, tokenizer=tokenizer(name), **({"image_size": 28} | options))


def clip_processor(side=28):
    from transformers import CLIPImageProcessorPil

    return CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size=side)


@pytest.fixture(scope="module")
def nemo():
    """NeMo's NeVA dataset. Its packing and masks are its own too; only Megatron's container class is stood in for."""
    from transformers import CLIPImageProcessorPil

    stubs = {
        "nemo.lightning.pytorch.plugins": {"MegatronDataSampler": None},
        "nemo.collections.common.tokenizers.huggingface.auto_tokenizer": {"AutoTokenizer": type("Unused", (), {})},
        "nemo.utils": {"logging": logging, "logging_mode": None},
        "megatron.core.packed_seq_params": {"PackedSeqParams": SimpleNamespace},
    }
    import_nemo("nemo.collections.nlp.modules.common.megatron.utils", stubs)
    preloaded = import_nemo("nemo.collections.vlm.neva.data.preloaded")
    preloaded.CLIPImageProcessor = preloaded.SiglipImageProcessor = CLIPImageProcessorPil

    def batch(source, count, name, packed=False, **settings):
        config = preloaded.ImageDataConfig(image_folder=str(source.parent), **settings)
        dataset = preloaded.NevaDataset(str(source), config, tokenizer(name), clip_processor(), packed)
        return dataset.collate_fn([dataset[number] for number in range(count)])

    return batch


def assert_same_fields(ours, theirs):
    for field in ("tokens", "labels", "attention_mask", "loss_mask", "position_ids", "media"):
        torch.testing.assert_close(ours[field], theirs[field], atol=1e-5, rtol=0, check_dtype=field != "position_ids")


@pytest.mark.parametrize("name", [GPT2, T5, SMOL, BERT])
@pytest.mark.parametrize(("template", "count"), [("v1", 4), ("plain", 2)])
def test_v1_and_plain_batches_equal_nemos(tmp_path, nemo, template, count, name):
    source = write_conversations(tmp_path, RECORDS[:count])
    (ours,) = load(source, name=name, template=template, training=False)
    assert_same_fields(ours, nemo(source, count, name, conv_template=template))


@pytest.mark.parametrize("option", ["reset_position_ids", "reset_attention_mask", "eod_mask_loss"])
def test_the_end_of_document_options_equal_nemos(tmp_path, nemo, option):
    source = write_conversations(tmp_path, RECORDS)
    (ours,) = load(source, name=T5, training=False, **{option: True})
    assert (ours["tokens"] == tokenizer(T5).eos_token_id).any()
    assert_same_fields(ours, nemo(source, 4, T5, **{option: True}))


def test_masking_the_loss_at_the_end_token_removes_a_label(tmp_path):
    source = write_conversations(tmp_path, [record("Q", "One. Two")])
    (batch,) = load(source, eod_mask_loss=True, eod_token=tokenizer(GPT2).convert_tokens_to_ids("."))
    assert tokenizer(GPT2).decode(batch["labels"][batch["loss_mask"] == 1]) == " One.</s>"


def test_a_packed_batch_equals_nemos(tmp_path, nemo):
    source = write_conversations(tmp_path, RECORDS)
    (ours,) = load(source, packed=True, training=False, num_workers=1)
    theirs = nemo(source, 4, GPT2, packed=True)
    assert_same_fields(ours, theirs)
    for field, value in vars(theirs["packed_seq_params"]).items():
        mine = getattr(ours["packed_seq_params"], field)
        assert torch.equal(mine, value) and mine.dtype == value.dtype if torch.is_tensor(value) else mine == value


def test_the_packed_example_holds(tmp_path):
    # Under `plain` these are 5 tokens with one image, and 3 tokens.
    rows = [record("<image>", "a b c d", image="wide.png"), record("a", "b")]
    (batch,) = load(write_conversations(tmp_path, rows), template="plain", packed=True, training=False)
    params = batch["packed_seq_params"]
    assert batch["tokens"].shape == (1, 129)
    assert params.cu_seqlens_q.tolist() == [0, 580, 583]
    assert params.cu_seqlens_q_padded.tolist() == [0, 640, 704]
    assert params.max_seqlen_q == 640


def test_packed_positions_restart_with_each_sample_and_document():
    rows = [torch.tensor([5, 9, 5]), torch.tensor([5, 5])]
    batch = pack_batch(rows, rows, [3, 2], EndOfDocument(9, reset_position_ids=True), multiple=1)
    assert batch["position_ids"].tolist() == [[0, 1, 0, 0, 1]]


@pytest.mark.parametrize("processor", [False, True])
@pytest.mark.parametrize("mode", ["square", "pad", "keep"])
@pytest.mark.parametrize("row", [0, 1])
def test_image_modes_equal_nemos(tmp_path, nemo, mode, row, processor):
    source = write_conversations(tmp_path, [RECORDS[row]])
    options = {"image_processor": clip_processor(), "image_size": 99} if processor else {}
    (batch,) = load(source, image_mode=mode, **options)
    expected = nemo(source, 1, GPT2, image_process_mode=mode)["media"][0]
    torch.testing.assert_close(batch["media"][0], expected, atol=1e-5, rtol=0)


def test_kept_pictures_are_a_list_of_at_most_448_by_224(tmp_path):
    Image.new("RGB", (2, 2000)).save(tmp_path / "strip.png")
    source = write_conversations(tmp_path, [*RECORDS[2:], record("<image>", "A line.", image="strip.png")])
    (batch,) = load(source, image_mode="keep", training=False)
    assert [picture.shape for picture in batch["media"]] == [(3, 179, 447), (3, 307, 224), (3, 448, 1)]


def test_bars_have_the_mean_colour(tmp_path):
    (batch,) = load(write_conversations(tmp_path, RECORDS[:1]), mean=(0.2, 0.5, 0.9), std=1)
    assert batch["media"][0, :, 0].abs().max() < 1 / 255 < batch["media"][0, :, 14].abs().max()


def test_a_function_may_be_the_image_processor_and_may_make_tiles(tmp_path):
    source = write_conversations(tmp_path, RECORDS[2:])
    options = {"packed": True, "num_image_embeddings": 10, "training": False}
    both, text = load(source, 1, image_processor=lambda picture: torch.full((3, 3, 8, 8), picture.width), **options)
    assert both["media"][:, 0, 0, 0].tolist() == [150] * 3 + [51] * 3
    assert both["num_media_tiles"].tolist() == [3, 3]
    assert both["packed_seq_params"].cu_seqlens_q_padded[-1] == both["tokens"].shape[1] + 2 * 29
    assert text["media"].shape == (0, 3, 8, 8)


@pytest.mark.parametrize("decoder", ["pyav", "decord"])
@pytest.mark.parametrize(
    ("frames", "expected"),
    [("first", [0]), ("middle", [2]), ("last", [4]), (3, [0, 2, 4]), (7, [0, 1, 2, 3, 4, 4, 4]), ("all", range(5))],
)
def test_a_video_is_one_token_and_its_frames(tmp_path, frames, expected, decoder):
    media = [("mp4", grey_video()), ("jpg", encoded(Image.new("RGB", (8, 8), (240, 240, 240))))]
    publish(tmp_path, [Row(conversation=chat("<video> <image>", "Grey."), media=media)], task="conversation")
    (batch,) = load(tmp_path, frames=frames, decoder=decoder, image_mode="square", mean=0, std=1, packed=True)
    assert batch["tokens"][batch["tokens"] < 0].tolist() == [-300, -200]
    assert (batch["media"].mean((1, 2, 3)) * 255 / 40).round().tolist() == [*expected, 6]
    assert batch["num_media_tiles"].tolist() == [len(expected), 1]
    padded = batch["packed_seq_params"].cu_seqlens_q_padded[-1]
    assert padded == batch["tokens"].shape[1] - 2 + 576 * (len(expected) + 1)


def test_long_conversations_are_cut_with_their_media_and_a_label(tmp_path):
    source = write_conversations(
        tmp_path, [record("word " * 3000 + "<image>", "So. " * 9, image="wide.png"), RECORDS[2]]
    )
    (batch,) = load(source)
    assert batch["tokens"].shape == (2, 2048)
    (batch,) = load(source, seq_length=12, training=False)
    assert (batch["tokens"] == -200).sum(1).tolist() == [1, 2]
    assert len(batch["media"]) == 3 and batch["loss_mask"].any(1).all()
    (batch,) = load(source, decoder_seq_length=1160, packed=True)
    assert batch["packed_seq_params"].cu_seqlens_q.tolist() == [0, 1160, 2320]
    with pytest.raises(UsageError, match="Raise seq_length or decoder_seq_length"):
        list(load(source, decoder_seq_length=100))


def test_steerlm_with_its_pictures_in_a_tar_is_read_by_workers(tmp_path):
    write_conversations(tmp_path, [])
    with tarfile.open(tmp_path / "pictures.tar", "w") as tar:
        for name in ("wide.png", "tall.png"):
            tar.add(tmp_path / name, f"set/{name}")
    lines = []
    for number in range(12):
        question = {"from": "User", "value": f'<img src="/far/away/{("wide", "tall")[number % 2]}.png"> {number}?'}
        answer = {"from": "Assistant", "value": f"Number {number}", "label": "quality:4"}
        lines.append(json.dumps({"system": "", "mask": "User", "conversations": [question, answer]}))
    (tmp_path / "steerlm.jsonl").write_text("\n".join(lines))
    options = {"name": T5, "template": "nv_steerlm", "training": False}
    loader = load(tmp_path / "steerlm.jsonl", 2, media_root=tmp_path / "pictures.tar", num_workers=2, **options)
    expected = list(load(tmp_path / "steerlm.jsonl", 2, **options))
    for batch, from_folder in zip(loader, expected, strict=True):
        assert_same_fields(batch, from_folder)
    assert "<extra_id_2> quality:4 Number 0" in tokenizer(T5).decode(expected[0]["tokens"][0].clamp(min=0))
    # Workers that are spawned get the dataset by pickle.
    request = next(iter(loader.sampler))
    assert_same_fields(pickle.loads(pickle.dumps(loader.dataset))[request], expected[0])


def test_unchecked_media_fail_by_name_and_missing_ones_are_still_left_out(tmp_path):
    (tmp_path / "page.jpg").write_text("<html>")
    source = write_conversations(tmp_path, [record("<image>", "A", image=name) for name in ("page.jpg", "gone.jpg")])
    loader = load(source, check_media=False)
    assert loader.left_out == {"missing": 1}
    with pytest.raises(DatasetError, match=r"llava\.json"):
        list(loader)


def test_validation_is_other_conversations_than_training(tmp_path):
    source = write_conversations(tmp_path, [record(f"Q{number}", "A") for number in range(40)])
    train, val = (next(iter(load(source, 40, split=split, validation=0.25)))["keys"] for split in ("train", "val"))
    assert len({*train, *val}) == len(train) + len(val) == 40
    assert 4 < len(val) < 16
    with pytest.raises(UsageError, match="Give `validation`"):
        load(source, split="val")


def test_a_build_and_a_source_blend_by_weight_and_resume(tmp_path):
    source = write_conversations(tmp_path, [record(f"Q{number}", "A") for number in range(10)])
    blend = {publish(tmp_path / "out", 10, task="conversation"): 3, source: 1}
    loader = load(blend, seed=5)
    batches = iter(loader)
    keys = next(batches)["keys"]
    state = json.loads(json.dumps(loader.state_dict()))
    rest = [key for batch in batches for key in batch["keys"]]
    assert sum(key.startswith("row-") for key in keys + rest) == 15
    assert [key for batch in load(blend, state=state) for key in batch["keys"]] == rest
    write_conversations(tmp_path, [record(f"Edited {number}", "A") for number in range(10)])
    with pytest.raises(DatasetError, match="has changed"):
        load(blend, state=state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": 0}, "frames"),
        ({"decoder": "opencv"}, "decoder"),
        ({"image_mode": "crop"}, "image_mode"),
        ({"packed": True, "reset_attention_mask": True}, "no attention mask"),
        ({"name": BERT, "eod_mask_loss": True}, "eod_token"),
        ({"validation": 2}, "validation"),
    ],
)
def test_a_wrong_option_is_refused_at_once(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        load(write_conversations(tmp_path, RECORDS), **options)
