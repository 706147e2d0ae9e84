"""Small imitations of public datasets of pictures and videos, through `init` and a build."""

import hashlib
import io
import json
import zipfile

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image

from mm_assets.recipe import load_recipe
from mm_assets.shards.dataset import Dataset
from mm_assets.training import open_dataset
from tests.cli.running import run
from tests.driving import drive
from tests.projects import clip, picture
from tests.serving import serve
from tests.sources.reading import write_files

SPLITS = ("train", "train", "restval", "val", "test", "test")


def jpeg(number):
    return picture(number, kind="JPEG")


def two_captions(number):
    return [f"A dog, number {number}.", f"The dog's {number}th day"]


class Built:
    """`samples` has each key's split, captions and the SHA-256 of its media."""

    def __init__(self, folder, source, *options):
        ended = run(folder, "init", source, "--json", *options)
        assert ended.status == 0, ended.stderr
        self.said, self.recipe = ended.json()["warnings"], load_recipe(folder / "recipe.yaml")
        self.result = drive(self.recipe)
        dataset = Dataset(self.result.path)
        assert dataset.rejects().to_pylist() == []
        self.index = {row["key"]: row for row in dataset.index().to_pylist()}
        self.info = {
            sample["key"]: sample["json"]
            for split in dataset.manifest.splits
            for sample in open_dataset(self.result.path, split)
        }

    def check(self, expected):
        """`expected` has each key's split or None, its captions and its media."""
        assert self.index.keys() == expected.keys()
        for key, (split, captions, media) in expected.items():
            row, info = self.index[key], self.info[key]
            assert split in (None, row["split"])
            assert info.get("captions", [row["caption"]]) == captions
            assert hashlib.sha256(media).hexdigest().startswith(row["media_digest"])


def test_coco(tmp_path):
    expected = {}
    for split, numbers in ("train", range(4)), ("val", range(4, 6)):
        names = {number: f"{number:012d}.jpg" for number in numbers}
        images = [
            {"license": 1, "file_name": name, "coco_url": f"http://127.0.0.1:9/{name}", "id": n}
            for n, name in names.items()
        ]
        notes = [
            {"image_id": number, "id": 100 + 2 * number + which, "caption": two_captions(number)[which]}
            for which in (0, 1)
            for number in reversed(numbers)
        ]
        head = {"info": {"year": 2017}, "licenses": [{"id": 1, "name": "CC"}], "images": images}
        boxes = [{"image_id": number, "id": number, "bbox": [0, 0, 1, 1]} for number in numbers]
        write_files(
            tmp_path / "coco/annotations", {f"captions_{split}2017.json": json.dumps(head | {"annotations": notes})}
        )
        write_files(
            tmp_path / "coco/annotations", {f"instances_{split}2017.json": json.dumps(head | {"annotations": boxes})}
        )
        write_files(tmp_path / f"coco/{split}2017", {name: jpeg(number) for number, name in names.items()})
        expected |= {str(number): (split, two_captions(number), jpeg(number)) for number in numbers}
    Built(tmp_path, "coco").check(expected)


def test_karpathy(tmp_path):
    images = []
    for number, split in enumerate(SPLITS):
        folder, name = ("train2014", "val2014")[split != "train"], f"COCO_{number}.jpg"
        write_files(tmp_path / folder, {name: jpeg(number)})
        sentences = [
            {"tokens": text.split(), "raw": text, "imgid": number, "sentid": 0} for text in two_captions(number)
        ]
        images.append({"filepath": folder, "filename": name, "imgid": number, "split": split, "sentences": sentences})
    (tmp_path / "dataset_coco.json").write_text(json.dumps({"images": images, "dataset": "coco"}))
    Built(tmp_path, "dataset_coco.json").check(
        {
            f"{image['filepath']}/{image['filename']}": (split.replace("restval", "train"), two_captions(n), jpeg(n))
            for n, (image, split) in enumerate(zip(images, SPLITS, strict=True))
        }
    )


def test_cc3m(tmp_path):
    write_files(tmp_path / "web", {f"{number}.jpg": jpeg(number) for number in range(5)})
    with serve(tmp_path / "web") as server:
        lines = [f'a "good" dog , number {number}\t{server.address}/{number}.jpg\n' for number in range(5)]
        tables = {
            "Train_GCC-training.tsv": "".join(lines[:3]),
            "Validation_GCC-1.1.0-Validation.tsv": "".join(lines[3:]),
        }
        write_files(tmp_path / "cc3m", tables)
        built = Built(tmp_path, "cc3m", "--task", "clip")
    built.check(
        {
            f"{server.address}/{n}.jpg": ("train" if n < 3 else "val", [f'a "good" dog , number {n}'], jpeg(n))
            for n in range(5)
        }
    )


def test_panda_70m(tmp_path):
    videos = {f"vid-{number}": clip(number, frames=50) for number in range(4)}
    write_files(tmp_path, {f"{name}.mp4": video for name, video in videos.items()})
    times = [["0:00:00.000", "0:00:00.800"], ["0:00:01.000", "0:00:01.800"]]
    rows = [
        {"videoID": name, "url": f"https://www.youtube.com/watch?v={name}", "timestamp": times}
        | {"caption": two_captions(number), "matching_score": [0.4, 0.5]}
        for number, name in enumerate(videos)
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "panda70m_training_2m.csv", index=False)
    built = Built(tmp_path, "panda70m_training_2m.csv")

    found = sorted((row["media"], row["start"], row["caption"]) for row in built.index.values())
    assert found == [
        (f"{name}.mp4", start, caption)
        for number, name in enumerate(videos)
        for start, caption in zip((0, 1), two_captions(number), strict=True)
    ]
    assert all(key.startswith(row["media"]) and row["num_frames"] <= 20 for key, row in built.index.items())
    homes = {(row["media"], row["split"]) for row in built.index.values()}
    assert len(homes) == len(videos) and {split for _, split in homes} == {"train", "val"}


def test_openvid(tmp_path):
    write_files(tmp_path / "video", {f"clip_{number}.mp4": clip(number) for number in range(4)})
    head = "video,caption,aesthetic score,motion score,camera motion,frame,fps,seconds\n"
    lines = [f'clip_{n}.mp4,"In the video, dog {n} runs.",{4 + n}.0,1.5,static,9,25.0,0.36\n' for n in range(4)]
    write_files(tmp_path / "data/train", {"OpenVid-1M.csv": head + "".join(lines)})
    built = Built(tmp_path, "data/train/OpenVid-1M.csv")
    built.check({f"clip_{n}.mp4": (None, [f"In the video, dog {n} runs."], clip(n)) for n in range(4)})
    assert [built.info[f"clip_{number}.mp4"]["aesthetic_score"] for number in range(4)] == [4, 5, 6, 7]
    assert {row["split"] for row in built.index.values()} == {"train", "val"}


@pytest.mark.parametrize("table", ["metadata.jsonl", "metadata.csv"])
def test_imagefolder(tmp_path, table):
    expected = {}
    for folder, split, numbers in ("train", "train", (0, 1, 2)), ("validation", "val", (3,)), ("test", "test", (4, 5)):
        # Each split numbers its files from 0.
        names = {number: f"{place}.jpg" for place, number in enumerate(numbers)}
        write_files(tmp_path / "set" / folder, {name: jpeg(number) for number, name in names.items()})
        rows = pd.DataFrame({"file_name": names.values(), "text": [f"dog {number}" for number in numbers]})
        path = tmp_path / "set" / folder / table
        rows.to_csv(path, index=False) if table.endswith("csv") else rows.to_json(path, orient="records", lines=True)
        expected |= {f"{folder}/{name}": (split, [f"dog {number}"], jpeg(number)) for number, name in names.items()}
    built = Built(tmp_path, "set", "--task", "clip")
    built.check(expected)
    assert built.said == built.result.warnings == []


def test_class_folders(tmp_path):
    places = ["train/tabby cat", "train/tabby cat", "train/test_tube", "val/test_tube", "test/tabby cat"]
    write_files(tmp_path / "set", {f"{place}/{number}.jpg": jpeg(number) for number, place in enumerate(places)})
    built = Built(tmp_path, "set", "--task", "clip")
    built.check(
        {f"{place}/{n}.jpg": (place.split("/")[0], [place.split("/")[1]], jpeg(n)) for n, place in enumerate(places)}
    )
    assert "each caption is the name of its file's folder" in built.said[0]


def test_a_dataset_saved_to_disk_has_its_splits_and_the_names_of_its_classes(tmp_path):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    parts = {
        split: datasets.Dataset.from_dict({"image": [{"bytes": jpeg(n)} for n in numbers], "label": [0, 1]}, features)
        for split, numbers in {"train": (0, 1), "test": (2, 3)}.items()
    }
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "saved")
    Built(tmp_path, "saved", "--task", "clip").check(
        {
            hashlib.sha256(jpeg(n)).hexdigest()[:32]: (("train", "test")[n > 1], [("cat", "dog")[n % 2]], jpeg(n))
            for n in range(4)
        }
    )


def test_a_zip_of_pairs_is_built_without_unpacking(tmp_path):
    with zipfile.ZipFile(tmp_path / "pairs.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(3):
            archive.writestr(f"dogs/{number}.jpg", jpeg(number))
            archive.writestr(f"dogs/{number}.txt", f"dog {number}\r\n")
            archive.writestr(f"__MACOSX/dogs/._{number}.jpg", b"\0\5\x16\7")
    built = Built(tmp_path, "pairs.zip", "--task", "clip")
    built.check({f"dogs/{number}.jpg": (None, [f"dog {number}"], jpeg(number)) for number in range(3)})
    first = open_dataset(built.result.path, built.index["dogs/0.jpg"]["split"])
    (stored,) = (first.files(n)["jpg"] for n in range(len(first)) if first.key(n) == "dogs/0.jpg")
    ours, theirs = (np.asarray(Image.open(io.BytesIO(data)), float) for data in (stored, jpeg(0)))
    assert abs(ours - theirs).mean() < 3


def test_a_workbook_gives_the_dataset_of_its_csv(tmp_path):
    write_files(tmp_path, {f"{number}.jpg": jpeg(number) for number in range(3)})
    book = openpyxl.Workbook()
    for row in (
        ["My dogs"],
        [],
        ["ID", "File", "Caption"],
        [7, "0.jpg", "a café"],
        [8, "1.jpg", 1984],
        [9, "2.jpg", "007"],
    ):
        book.active.append(row)
    book.save(tmp_path / "dogs.xlsx")
    Built(tmp_path, "dogs.xlsx", "--task", "clip").check(
        {"7": (None, ["a café"], jpeg(0)), "8": (None, ["1984"], jpeg(1)), "9": (None, ["007"], jpeg(2))}
    )


def test_a_folder_without_captions_is_warned_of_at_once_and_builds_with_a_constant(tmp_path):
    write_files(tmp_path / "photos", {f"{number}.jpg": jpeg(number) for number in range(3)})
    said = run(tmp_path, "init", "photos", "--task", "clip").stdout
    assert "There are no caption files" in said

    path = tmp_path / "recipe.yaml"
    text = path.read_text().partition("\ncolumns:")[0]
    path.write_text(text.replace("# captions:\n#   template", "captions:\n  template"))
    assert Dataset(drive(path).path).index(["caption"])["caption"].to_pylist() == ["a photo of my dog"] * 3


def test_media_that_are_not_there_are_warned_of_at_once(tmp_path):
    write_files(tmp_path, {"rows.csv": "media,caption\n0.jpg,a\n1.jpg,b\n2.jpg,\n", "0.jpg": jpeg(0)})
    said = run(tmp_path, "init", "rows.csv", "--task", "clip").stdout
    assert "1 of 3 rows will be set aside as missing" in said and "1 of 3 rows will be set aside as no_caption" in said
    assert "would publish nothing" in said


@pytest.mark.parametrize(("saved", "written"), [("utf-8", "utf-8"), ("utf-8-sig", "utf-8"), ("utf-16", "utf-16")])
@pytest.mark.parametrize("source", ["rows.csv", "set"])
def test_a_unicode_encoding_is_written_into_the_recipe(tmp_path, saved, written, source):
    write_files(tmp_path, {"rows.csv": "media,caption\nset/0.jpg,公園の犬\n".encode(saved)})
    write_files(tmp_path / "set", {"0.jpg": jpeg(0), "0.txt": "公園の犬".encode(saved)})
    built = Built(tmp_path, source, "--task", "clip")
    assert (built.recipe.source.encoding, built.said) == (written, [])
    assert [row["caption"] for row in built.index.values()] == ["公園の犬"]


def test_another_encoding_is_left_to_the_user_and_warned_of_until_it_is_set(tmp_path):
    write_files(tmp_path, {"rows.csv": "media,caption\n0.jpg,公園の犬\n".encode("shift_jis"), "0.jpg": jpeg(0)})
    built = Built(tmp_path, "rows.csv", "--task", "clip")
    for warnings in built.said, built.result.warnings, drive(built.recipe).warnings:
        assert any("Œö‰€" in warning and "source.encoding" in warning for warning in warnings)

    path = tmp_path / "recipe.yaml"
    path.write_text(path.read_text().replace("# encoding: cp1252", "encoding: shift_jis"))
    result = drive(path)
    assert (Dataset(result.path).index(["caption"])["caption"].to_pylist(), result.warnings) == (["公園の犬"], [])
