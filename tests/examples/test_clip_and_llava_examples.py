import runpy
from pathlib import Path
from statistics import mean

import torch

from mm_assets.training import conversation_loader
from tests.training.builds import build, build_pictures, write_conversations
from tests.training.conversations import T5, record, tokenizer

RECORDS = [
    record("<image>\nWhat shape is it?", "It is wide.", image="wide.png"),
    record("<image> or <image>?", "The second.", "Why?", "It is tall.", image=["wide.png", "tall.png"]),
    record("What happens in <video>?", "It gets lighter.", video="grey.mp4"),
    record("What is two and two?", "Four."),
]


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


def test_the_tiny_clips_loss_falls(tmp_path):
    losses = example("tiny_clip")["train"](build_pictures(tmp_path, "clip"), 30)
    assert mean(losses[-3:]) < 0.5 * mean(losses[:3])


def test_the_tiny_llavas_loss_falls(tmp_path):
    path = build(tmp_path, "conversation", {"path": write_conversations(tmp_path, RECORDS).name})
    losses = example("tiny_llava")["train"](path, 25)
    assert losses[-1] < 0.6 * losses[0]


def test_the_tiny_llava_has_the_same_loss_packed_as_padded(tmp_path):
    source, llava = write_conversations(tmp_path, RECORDS), example("tiny_llava")
    torch.manual_seed(0)
    model = llava["TinyLlava"](len(tokenizer(T5)))
    options = {"image_size": llava["IMAGE_SIZE"], "num_image_embeddings": llava["IMAGE_EMBEDDINGS"], "frames": 2}
    (padded,) = conversation_loader(source, 4, tokenizer=tokenizer(T5), **options)
    (packed,) = conversation_loader(source, 4, tokenizer=tokenizer(T5), packed=True, **options)
    torch.testing.assert_close(model(packed), model(padded))


def test_the_real_smolvlms_loss_falls(tmp_path):
    losses = example("smolvlm")["train"](str(write_conversations(tmp_path, RECORDS[::3])), steps=3)
    assert losses[2] < losses[1] < losses[0] < 10
