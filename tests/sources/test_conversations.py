import json
import tracemalloc

import numpy as np
import pytest

import mm_assets
from mm_assets.errors import BadSample
from mm_assets.sources import chunks, conversations, text
from tests.sources.reading import recipe_for


def parse_conversation(row, img_tags=True):
    return conversations.parse_conversation(row, img_tags)


def record(*texts, roles=("human", "gpt"), **columns):
    return {"conversations": [{"from": roles[n % 2], "value": text} for n, text in enumerate(texts)], **columns}


def test_a_llava_record_keeps_its_text_as_typed():
    conversation, media = parse_conversation(record("<image>\nWhat? ", " NA", id=7, image="coco/1.jpg"))
    assert media == ["coco/1.jpg"]
    assert conversation == {
        "system": "",
        "turns": [
            {"role": "user", "text": "<image>\nWhat? ", "label": ""},
            {"role": "assistant", "text": " NA", "label": ""},
        ],
        "media": ["image"],
    }


@pytest.mark.parametrize("roles", [("human", "gpt"), ("User", "Assistant"), ("Frage", "Antwort"), ("user", "llava")])
def test_role_names_may_vary(roles):
    conversation, _ = parse_conversation(record("a", "b", "c", "d", roles=roles))
    assert [turn["role"] for turn in conversation["turns"]] == ["user", "assistant"] * 2


@pytest.mark.parametrize("absent", [None, float("nan"), "", []])
def test_a_row_without_media_is_text_only(absent):
    conversation, media = parse_conversation(record("Two and two?", 4, image=absent, video=absent, system=None))
    assert (media, conversation["media"], conversation["turns"][1]["text"]) == ([], [], "4")


def test_media_come_in_the_order_of_their_placeholders():
    row = record("<image> or <video>?", "Both.", "And <image>?", "No.", image=["a.jpg", "b.jpg"], video="c.mp4")
    conversation, media = parse_conversation(row)
    assert media == ["a.jpg", "c.mp4", "b.jpg"]
    assert conversation["media"] == ["image", "video", "image"]
    assert row["image"] == ["a.jpg", "b.jpg"]


def test_steerlm_pictures_are_found_by_their_base_name():
    row = record('<img src="/lustre/x/a.jpg"> <img src="C:\\x\\b.png"/>', "Two.", system="Be brief.")
    row["conversations"][1]["label"] = {"quality": 4, "humor": 0}
    conversation, media = parse_conversation(row)
    assert media == ["a.jpg", "b.png"]
    assert conversation["system"] == "Be brief."
    assert conversation["turns"][0]["text"] == "<image> <image>"
    assert conversation["turns"][1]["label"] == "quality:4,humor:0"


def test_html_in_an_answer_or_in_a_llava_file_stays_text():
    tag = '<img src="logo.png">'
    assert parse_conversation(record("How do I show a logo?", tag))[0]["turns"][1]["text"] == tag
    conversation, media = parse_conversation(record(tag, "That is HTML."), img_tags=False)
    assert (conversation["turns"][0]["text"], media) == (tag, [])


def test_cells_of_parquet_and_csv_tables_are_understood():
    turns = [
        {"role": "system", "content": "S"},
        {"role": "user", "content": "<image>"},
        {"role": "bot", "content": "A"},
    ]
    parquet = parse_conversation({"messages": np.array(turns), "image": np.array([{"bytes": b"x", "path": "a.jpg"}])})
    csv = parse_conversation({"messages": json.dumps(turns), "image": '["a.jpg"]'})
    assert (parquet[1], csv[1]) == ([b"x"], ["a.jpg"])
    assert parquet[0] == csv[0]
    assert csv[0]["system"] == "S"


@pytest.mark.parametrize(
    ("row", "detail"),
    [
        (record("Anyone?"), "no answer"),
        (record("Q", " \n"), "turn 2 is empty"),
        (record("Q", "A", "Q", ""), "turn 4 is empty"),
        (record("Q", "<image>", image="a.jpg"), "turn 2 is empty"),
        (record("Q", None), "text of turn 2"),
        (record("<image>", "A"), "1 <image> placeholder.* 0 image"),
        (record("Q", "A", image="a.jpg"), "0 <image> placeholder.* 1 image"),
        (record("<image><image>", "A", image="a.jpg"), "2 <image> placeholder.* 1 image"),
        (record("<video>", "A", image="a.jpg"), "placeholder"),
        (record("Q", "A", system="<image>"), "system prompt"),
        (record("<image>", "A", image=7), "should be a path"),
        (record("A", "Q", roles=("gpt", "human")), "Turn 1 is from 'gpt'"),
        (record("Q", "Q", roles=("human", "human")), "Turn 2 is from 'human'"),
        (record("Q", "Q", roles=("someone", "someone")), "Turn 2 is from 'someone'"),
        (record("Q", "\ud83d"), "not valid Unicode"),
        (record(), "no `conversations`"),
        ({"conversations": "hello"}, "no `conversations`"),
        ({"conversations": ["hello", "there"]}, "Turn 1 is not an object"),
        (["Q", "A"], "not an object"),
    ],
)
def test_a_bad_conversation_is_set_aside_with_its_cause(row, detail):
    with pytest.raises(BadSample, match=detail) as fault:
        parse_conversation(row)
    assert fault.value.reason == "bad_conversation"


def test_planning_does_not_hold_the_rows_of_a_json_file(tmp_path, monkeypatch):
    # Small buffers, so that both files are many times their size.
    monkeypatch.setattr(text, "BLOCK_BYTES", 2**16)
    monkeypatch.setattr(text, "MAX_GUESSED_BYTES", 2**16)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 2**18)
    recipe = recipe_for(tmp_path, "t.json", top={"task": "conversation", "samples_per_shard": 20})
    answer = "word " * 4000

    def peak(rows):
        (tmp_path / "t.json").write_text(json.dumps([record(f"Question {n}", answer) for n in range(rows)]))
        tracemalloc.start()
        try:
            assert mm_assets.status(recipe).rows == rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    (tmp_path / "t.json").write_text(json.dumps([record("Imports", "are not counted.")]))
    mm_assets.status(recipe)
    small, large = peak(100), peak(500)
    assert large - small < 400 * len(answer) / 5
