import io
import json

import numpy as np
import pytest
import torch
import webdataset
from PIL import Image
from skimage import data

from mm_assets.errors import DatasetError, UsageError
from mm_assets.training import clip_loader, control_loader, zero_shot_image_loader, zero_shot_text_loader
from mm_assets.training.pixels import OPENAI_MEAN, OPENAI_STD, random_box, resized_crop
from tests.published import Row, encoded, picture_of, publish
from tests.training.conversations import BERT, GPT2, T5, tokenizer

PHOTO = Image.fromarray(data.astronaut())


def clip_processor(side):
    from transformers import CLIPImageProcessorPil

    return CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size=side)


def by_key(loader, field):
    return {key: value for batch in loader for key, value in zip(batch["keys"], batch[field], strict=True)}


def write_as_img2dataset(folder, count):
    with webdataset.TarWriter(str(folder / "00000.tar")) as tar:
        for number in range(count):
            key, caption = f"{number:09}", f"café {number}"
            info = {"caption": caption, "url": f"http://x/{number}", "key": key, "status": "success", "exif": "{}"}
            tar.write({"__key__": key, "jpg": encoded(picture_of(key)), "txt": caption, "json": json.dumps(info)})
    (folder / "00000_stats.json").write_text("{}")
    (folder / "00000.parquet").touch()


def test_evaluation_pixels_equal_those_of_transformers(tmp_path):
    sizes = [(512, 512), (499, 333), (301, 450), (97, 60), (225, 224)]
    pictures = [encoded(PHOTO.resize(size)) for size in sizes] + [encoded(PHOTO.convert("L"))]
    publish(tmp_path, [Row(picture=picture) for picture in pictures], task="clip", val=len(pictures))
    (batch,) = clip_loader(tmp_path, 8, split="val")
    expected = clip_processor(224)([Image.open(io.BytesIO(jpeg)) for jpeg in pictures], return_tensors="pt")
    torch.testing.assert_close(batch["images"], expected["pixel_values"], atol=1e-5, rtol=0)


def test_a_thin_strip_is_within_a_level_of_transformers(tmp_path):
    strip = encoded(PHOTO.resize((500, 20)))
    publish(tmp_path, [Row(picture=strip)], task="clip")
    (batch,) = clip_loader(tmp_path, 1, image_size=64, training=False)
    expected = clip_processor(64)(Image.open(io.BytesIO(strip)), return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(batch["images"], expected, atol=1.01 / 255 / min(OPENAI_STD), rtol=0)


@pytest.mark.parametrize("training", [True, False])
def test_the_size_may_be_a_pair_and_the_statistics_are_openais(tmp_path, training):
    publish(tmp_path, [Row(picture=Image.new("RGB", (90, 70), "white"))], task="clip")
    (batch,) = clip_loader(tmp_path, 1, image_size=(16, 40), training=training)
    white = (1 - torch.tensor(OPENAI_MEAN)) / torch.tensor(OPENAI_STD)
    torch.testing.assert_close(batch["images"], white[None, :, None, None].expand(1, 3, 16, 40))
    assert batch["captions"] == ["caption of row-0"]


def test_a_training_crop_takes_nine_tenths_or_more():
    rng = np.random.default_rng(0)
    boxes = np.array([random_box(400, 400, (224, 224), (0.9, 1.0), rng) for _ in range(300)])
    shares = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]) / 400**2
    assert boxes.min() == 0 and boxes.max() == 400
    assert 0.895 < shares.min() < 0.91 and np.median(shares) < 0.95 < shares.max()
    assert random_box(900, 300, (224, 224), (0.9, 1.0), rng) == (250, 0, 650, 300)


@pytest.mark.parametrize("size", [(224, 224), (600, 300)])
def test_the_training_resize_is_pillows_bicubic_within_two_levels(size):
    box = (10, 20, 500, 490)
    expected = np.asarray(PHOTO.crop(box).resize(size[::-1], Image.Resampling.BICUBIC)).astype(int)
    assert np.abs(resized_crop(PHOTO, box, size).numpy() - expected).max() <= 2


def test_crops_and_captions_follow_the_seed_the_sample_and_the_epoch(tmp_path):
    rows = [Row(picture=PHOTO.resize((96, 96)), captions=["one", "two", "three"]) for _ in range(8)]
    publish(tmp_path, rows, task="clip")

    def epoch(loader):
        fields = [(batch["keys"], batch["images"].sum((1, 2, 3)).tolist(), batch["captions"]) for batch in loader]
        return {key: (round(total, 1), text) for batch in fields for key, total, text in zip(*batch, strict=True)}

    loader = clip_loader(tmp_path, 4, image_size=32, tokenizer=None)
    first, second = epoch(loader), epoch(loader)
    assert len({total for total, _ in first.values()}) > 4
    assert {text for _, text in [*first.values(), *second.values()]} == {"one", "two", "three"}
    assert first != second
    assert first != epoch(clip_loader(tmp_path, 4, image_size=32, seed=1))
    assert second == epoch(clip_loader(tmp_path, 4, image_size=32, consumed_samples=8))
    ranks = [clip_loader(tmp_path, 2, image_size=32, rank=rank, world_size=2, num_workers=rank) for rank in (0, 1)]
    assert first == epoch(ranks[0]) | epoch(ranks[1])
    assert set(by_key(clip_loader(tmp_path, 4, image_size=32, training=False), "captions").values()) == {"one"}


@pytest.mark.parametrize(
    ("name", "start", "end", "padding"), [(GPT2, [50256], 50256, 50256), (T5, [], 1, 0), (BERT, [101], 102, 0)]
)
def test_captions_are_start_tokens_end_and_padding(tmp_path, name, start, end, padding):
    typed = f"a {tokenizer(name).convert_ids_to_tokens(end)} b"
    publish(tmp_path, [Row(captions=[text]) for text in ("a cat", "word " * 200, typed)], task="clip")
    (batch,) = clip_loader(tmp_path, 3, tokenizer=tokenizer(name), image_size=16, training=False, num_workers=1)
    short, long, with_end = batch["captions"].tolist()
    tokens = [*start, *tokenizer(name).encode("a cat", add_special_tokens=False), end]
    assert short == tokens + [padding] * (77 - len(tokens))
    assert long == [*start, *tokenizer(name).encode("word " * 200, add_special_tokens=False)[: 76 - len(start)], end]
    assert tokenizer(name).decode(with_end[with_end.index(end, 1) - 1]).strip() == "b"


def test_the_output_of_img2dataset_is_read_as_it_is(tmp_path):
    write_as_img2dataset(tmp_path, 5)
    assert by_key(clip_loader(tmp_path, 2, image_size=16), "captions") == {f"{n:09}": f"café {n}" for n in range(5)}
    images = by_key(clip_loader(f"{tmp_path}/{{00000..00000}}.tar", 2, image_size=16, training=False), "images")
    expected = clip_processor(16)(Image.open(io.BytesIO(encoded(picture_of("000000003")))), return_tensors="pt")
    torch.testing.assert_close(images["000000003"], expected["pixel_values"][0], atol=1e-5, rtol=0)


def test_a_damaged_picture_in_others_tars_is_an_error_that_names_it(tmp_path):
    with webdataset.TarWriter(str(tmp_path / "0.tar")) as tar:
        tar.write({"__key__": "half", "jpg": encoded(PHOTO)[:5000], "txt": "x"})
    with pytest.raises(DatasetError, match="'half'"):
        list(clip_loader(tmp_path, 1))


def test_a_wrong_call_says_what_to_change(tmp_path):
    publish(tmp_path / "latents", 2)
    publish(tmp_path / "pairs", 2, task="clip")
    with pytest.raises(UsageError, match="diffusion_loader"):
        clip_loader(tmp_path / "latents", 1)
    with pytest.raises(UsageError, match="clip_loader"):
        control_loader(tmp_path / "pairs", 1)
    for option in ({"image_size": (1, 2, 3)}, {"std": 0}, {"scale": (1, 0.5)}, {"tokenizer": "gpt2"}):
        with pytest.raises(UsageError, match=next(iter(option))):
            clip_loader(tmp_path / "pairs", 1, **option)


def test_zero_shot_pictures_are_labelled_by_their_folder(tmp_path):
    names = ["cat/a.JPEG", "cat/more/b.png", "dog/c.webp", "ant/d.jpg", "ant/.e.jpg", ".cache/f.jpg"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        picture_of(name).save(tmp_path / name)
    (tmp_path / "dog/notes.txt").write_text("not a picture")
    ranks = [zero_shot_image_loader(tmp_path, 3, image_size=16, rank=rank, world_size=3) for rank in range(3)]
    labels = sorted((key, int(label)) for loader in ranks for key, label in by_key(loader, "labels").items())
    assert labels == [("ant/d.jpg", 0), ("cat/a.JPEG", 1), ("cat/more/b.png", 1), ("dog/c.webp", 2)]
    (batch,) = zero_shot_image_loader(tmp_path, 3, image_size=16, classes=["dog", "ant"])
    assert (batch["keys"], batch["labels"].tolist()) == (["dog/c.webp", "ant/d.jpg"], [0, 1])
    expected = clip_processor(16)(Image.open(tmp_path / "dog/c.webp"), return_tensors="pt")["pixel_values"][0]
    torch.testing.assert_close(batch["images"][0], expected, atol=1e-5, rtol=0)
    with pytest.raises(UsageError, match="subfolder for each class"):
        zero_shot_image_loader(tmp_path / "dog", 1)


def test_zero_shot_prompts_come_one_class_to_a_batch():
    templates = ["a photo of a {}.", lambda name: f"{name}, {{close}}"]
    batches = list(zero_shot_text_loader(["cat", "dog"], templates))
    assert [batch["captions"] for batch in batches] == [
        ["a photo of a cat.", "cat, {close}"],
        ["a photo of a dog.", "dog, {close}"],
    ]
    _, dog = zero_shot_text_loader(["cat", "dog"], templates, tokenizer=tokenizer(BERT), context_length=12)
    assert dog["labels"].tolist() == [1, 1]
    assert dog["captions"].tolist() == tokenizer(BERT)(dog["keys"], padding="max_length", max_length=12)["input_ids"]
    with pytest.raises(UsageError, match=r"no \{\}"):
        zero_shot_text_loader(["cat"], ["a photo"])
