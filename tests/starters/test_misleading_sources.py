"""Sources that look like one form and are another: `init` finds the right one, or says that it cannot."""

import json

import pytest

from mm_assets.recipe import load_recipe
from mm_assets.sources.rows import read_rows
from tests.cli.running import run
from tests.projects import clip
from tests.sources.reading import pairs, rows_from, rows_of, write_files
from tests.starters.test_public_datasets import Built, jpeg


def initialised(folder, source, *options):
    """The warnings of `init`, and the rows of its recipe."""
    ended = run(folder, "init", source, "--json", *options)
    assert ended.status == 0, ended.stderr
    rows = [row for chunk in read_rows(load_recipe(folder / "recipe.yaml")) for row in chunk]
    return " ".join(ended.json()["warnings"]), rows


def refusal(folder, source, *options):
    ended = run(folder, "init", source, *options)
    assert ended.status == 2 and not (folder / "recipe.yaml").exists()
    return ended.stderr


def talk(*images):
    turns = [{"role": "user", "content": "What is it?"}, {"role": "assistant", "content": "A dog."}]
    return {"messages": turns, "images": list(images)}


@pytest.mark.parametrize(
    ("table", "folder"),
    [
        ("{}/metadata.csv", "{}/images"),
        ("{}.csv", "{}"),
        ("{}.csv", "{}_images"),
        ("annotations/{}.csv", "images/{}"),
    ],
)
def test_each_table_gets_its_own_pictures_where_their_names_collide(tmp_path, table, folder):
    for split, count in ("train", 3), ("val", 2):
        rows = "".join(f"{number}.jpg,{split} {number}\n" for number in range(count))
        files = {f"{folder.format(split)}/{number}.jpg": f"{split} {number}" for number in range(count)}
        write_files(tmp_path / "set", files | {table.format(split): f"image,caption\n{rows}"})
    _, rows = initialised(tmp_path, "set", "--task", "clip")
    assert [row.split for row in rows] == ["train"] * 3 + ["val"] * 2
    assert all((tmp_path / "set" / file).read_text() == caption for file, caption in pairs(rows))


def test_a_table_whose_pictures_are_not_there_does_not_get_anothers(tmp_path):
    table = "image,caption\n0.jpg,a dog\n"
    write_files(tmp_path / "set", {"a/metadata.csv": table, "a/images/0.jpg": "x", "b/metadata.csv": table})
    said, rows = initialised(tmp_path, "set", "--task", "clip")
    assert [row.media for row in rows] == [["a/images/0.jpg"], ["b/images/0.jpg"]]
    assert "1 of 2 rows will be set aside as missing" in said


@pytest.mark.parametrize(
    ("name", "table", "other"),
    [("t.csv", "image,caption\n0.jpg,a dog\n", "photos"), ("t.json", json.dumps([talk("0.jpg")]), "images")],
)
def test_tables_whose_media_no_one_rule_finds_are_refused(tmp_path, name, table, other):
    files = {f"a/{name}": table, "a/images/0.jpg": "x", f"b/{name}": table, f"b/{other}/0.jpg": "y"}
    write_files(tmp_path / "set", files)
    assert "one table at a time" in refusal(tmp_path, "set")


@pytest.mark.parametrize(
    ("head", "cells", "warns"),
    [
        ("label,comment", "0,a dog", False),
        ("label,remark", "dog,a dog that runs on the grass today", True),
        ("negative_prompt,positive_prompt", "ugly and blurry and dark and small,a dog", False),
    ],
)
def test_a_class_or_a_negative_prompt_is_not_taken_for_the_caption(tmp_path, head, cells, warns):
    write_files(tmp_path, {"rows.csv": f"image,{head}\n0.jpg,{cells}\n", "0.jpg": "x"})
    said, (row,) = initialised(tmp_path, "rows.csv", "--task", "clip")
    assert row.texts == cells.split(",")[1:]
    assert ("No column is named like a caption" in said) == warns


def test_coco_boxes_have_no_caption(tmp_path):
    document = {"images": [{"id": 1, "file_name": "1.jpg"}], "annotations": [{"image_id": 1, "bbox": [0, 0, 1, 1]}]}
    write_files(tmp_path / "set", {"annotations/instances_val2017.json": json.dumps(document), "val2017/1.jpg": "x"})
    assert "looks like captions" in refusal(tmp_path, "set")


def test_splits_are_found_inside_a_folder_that_is_named_like_one(tmp_path):
    files = {
        f"train_test_split/{split}.csv": f"image,caption\n{split}.jpg,a dog\n" for split in ("train", "eval", "test")
    }
    write_files(tmp_path / "set", files)
    _, rows = initialised(tmp_path, "set", "--task", "clip")
    assert [row.split for row in rows] == ["val", "test", "train"]


def test_chance_words_in_some_media_paths_are_no_splits(tmp_path):
    names = ["coco/train2017/0.jpg", "ocr/train_images/steam_train.jpg", "coco/val2014/2.jpg", "gqa/images/3.jpg"]
    write_files(tmp_path, dict.fromkeys(names, "x") | {"mix.json": json.dumps([*map(talk, names), talk()])})
    said, rows = initialised(tmp_path, "mix.json")
    assert [(row.split, row.fault) for row in rows] == [(None, None)] * 5
    assert "set source.split to `paths`" in said


def test_unlabelled_test_pictures_beside_class_folders_are_set_aside(tmp_path):
    write_files(tmp_path / "set", dict.fromkeys(["train/bus/0.jpg", "train/train/1.jpg", "test/2.jpg"], "x"))
    said, rows = initialised(tmp_path, "set", "--task", "clip")
    assert [row.fault.reason if row.fault else row.texts for row in rows] == ["no_caption", ["bus"], ["train"]]
    assert "splits have no `val`" in said


def test_conversations_that_share_any_picture_are_in_one_split(tmp_path):
    rows = [talk(f"{first}.jpg", f"{first // 2}-shared.jpg") | {"id": first} for first in range(24)]
    write_files(tmp_path, {name: jpeg(1) for row in rows for name in row["images"]} | {"t.json": json.dumps(rows)})
    splits = [row["split"] for _, row in sorted(Built(tmp_path, "t.json").index.items(), key=lambda at: int(at[0]))]
    assert splits[::2] == splits[1::2] and set(splits) == {"train", "val"}


@pytest.mark.parametrize(("seconds", "span"), [(1, None), (4, (2, 3))])
def test_times_are_used_unless_the_videos_are_cut_already(tmp_path, seconds, span):
    table = "video,caption,start time,end time\n0.mp4,a dog,2,3\n"
    write_files(tmp_path, {"rows.csv": table, "0.mp4": clip(0, frames=25 * seconds)})
    if span:
        assert "Only `--task diffusion` cuts clips" in refusal(tmp_path, "rows.csv", "--task", "clip")
    said, (row,) = initialised(tmp_path, "rows.csv")
    assert row.span == span and "cut already" in said


@pytest.mark.parametrize("strays", [["prompts.txt", "prompts.bak"], ["0.caption"]])
def test_stray_files_do_not_displace_a_folders_table(tmp_path, strays):
    files = {"metadata.csv": "media,caption\n0.jpg,a dog\n"} | dict.fromkeys(["0.jpg", *strays], "x")
    write_files(tmp_path / "set", files)
    assert pairs(rows_of(tmp_path, "set")) == [("0.jpg", "a dog")]


def test_a_caption_column_may_have_braces_in_its_name(tmp_path):
    rows = rows_from(tmp_path, "rows.csv", "media,caption {en}\n0.jpg,a dog\n", caption="caption {en}")
    assert pairs(rows) == [("0.jpg", "a dog")]
