"""Real builds of the `clip`, `control` and `conversation` tasks, read by those who train on them."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
import webdataset
from PIL import Image

from mm_assets.training import clip_loader, conversation_loader
from tests.oracles import run_on_energon_5
from tests.training.builds import COLOURS, build, build_pictures, write_conversations
from tests.training.conversations import GPT2, record, tokenizer

READ_WITH_NEMO = """
import json, sys
from megatron.energon import WorkerConfig, get_loader, get_val_dataset
from tests.oracles import import_nemo

nemo = import_nemo("nemo.collections.diffusion.data.diffusion_taskencoder")
dataset = get_val_dataset(
    sys.argv[1],
    split_part="train",
    batch_size=3,
    task_encoder=nemo.RawImageDiffusionTaskEncoder(),
    worker_config=WorkerConfig(rank=0, world_size=1, num_workers=0),
)
rows = (row for batch in get_loader(dataset) for row in zip(batch["txt"], batch["images"], batch["hint"]))
print(json.dumps([(text, list(image.shape), (hint * 255).round().tolist()) for text, image, hint in rows]))
"""


def test_nemos_raw_image_task_encoder_reads_every_control_sample(tmp_path):
    path = build_pictures(tmp_path, "control", samples_per_shard=5)
    read = json.loads(run_on_energon_5(READ_WITH_NEMO, path).splitlines()[-1])
    assert sorted(text for text, _, _ in read) == sorted(f"a {colour} café" for colour in COLOURS)
    for text, shape, hint in read:
        assert shape == [3, 32, 48]
        np.testing.assert_array_equal(np.transpose(hint, (1, 2, 0)), Image.open(tmp_path / f"{text.split()[1]}.png"))


def test_plain_webdataset_reads_every_clip_sample_as_clip_loader_does(tmp_path):
    path = build_pictures(tmp_path, "clip", samples_per_shard=5)
    tars = sorted(map(str, Path(path).glob("*.tar")))
    read = list(webdataset.WebDataset(tars, shardshuffle=False).decode("torchrgb").to_tuple("jpg", "txt", "json"))
    assert sorted(info["key"] for _, _, info in read) == sorted(COLOURS)
    (batch,) = clip_loader(path, 8, image_size=(32, 48), mean=0, std=1, training=False)
    assert batch["captions"] == [text for _, text, _ in read] == [f"a {key} café" for key in batch["keys"]]
    torch.testing.assert_close(batch["images"], torch.stack([pixels for pixels, _, _ in read]))


def test_a_build_and_its_source_read_directly_give_the_same_samples_and_rejects(tmp_path):
    # As in LLaVA-665k, ids and pictures repeat, and some rows have no picture.
    good = [record(f"<image>\nQuestion {n}", "Answer", id=1, image=("wide.png", "tall.png")[n % 2]) for n in range(4)]
    good += [record(f"Text {n}", "Only", id=1) for n in range(8)]
    good += [record("<video> or <image>", "Both", video="grey.mp4", image="wide.png")]
    good += [record('Is <img src="logo.png"> HTML?', "Yes")]
    bad = [
        (record("No answer"), "bad_conversation"),
        (record("An empty answer", " "), "bad_conversation"),
        (record("<image> and no picture", "A"), "bad_conversation"),
        (record("A picture and no placeholder", "A", image="wide.png"), "bad_conversation"),
        (record("<image> that is a video", "A", image="grey.mp4"), "bad_conversation"),
        (record("<image>", "A", image="gone.png"), "missing"),
        (record("<image>", "A", image="page.jpg"), "unreadable"),
        (good[0], "duplicate_key"),
    ]
    source = write_conversations(tmp_path, good + [row for row, _ in bad])
    (tmp_path / "page.jpg").write_text("<html></html>")
    path = build(tmp_path, "conversation", {"path": source.name}, validation=0.4, max_rejected=0.5)
    rejects = pq.read_table(Path(path) / "rejects.parquet").sort_by("row").to_pylist()
    assert [(row["row"], row["reason"]) for row in rejects] == list(enumerate((why for _, why in bad), len(good)))

    left_out, keys = Counter(), []
    for split in ("train", "val"):
        options = {"tokenizer": tokenizer(GPT2), "image_size": 16, "split": split, "training": False}
        direct = conversation_loader(source, 1, validation=0.4, **options)
        built = {batch["keys"][0]: batch for batch in conversation_loader(path, 1, **options)}
        assert len(built) == len(direct) > 0
        for batch in direct:
            for field in ("tokens", "labels", "media"):
                assert torch.equal(batch[field], built[batch["keys"][0]][field])
        left_out.update(direct.left_out)
        keys += built
    assert len(set(keys)) == len(good)
    assert left_out == Counter(why for _, why in bad)
