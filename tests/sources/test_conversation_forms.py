"""The forms in which conversations are published, read from files."""

import base64
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mm_assets.sources.guess import guess_source
from tests.sources.reading import rows_from, rows_of, write_tar

TASK = {"top": {"task": "conversation"}}
CALL = {"name": "weather", "arguments": {"city": "Köln"}}
STORED_CALL = {"name": "weather", "arguments": '{"city": "Köln"}'}
TOOL = {"name": "weather", "parameters": {"type": "object"}}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def chat(question="Colour?", answer="Red.", **columns):
    return {"messages": [said("user", question), said("assistant", answer)], **columns}


def text(words):
    return {"type": "text", "text": words}


def sharegpt(*turns, **columns):
    return {"conversations": [{"from": role, "value": value} for role, value in turns], **columns}


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def read(folder, record, form="jsonl", **source):
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist([record]), folder / "t.parquet")
        return rows_of(folder, "t.parquet", **TASK, **source)[0]
    return rows_from(folder, "t.jsonl", json.dumps(record), **TASK, **source)[0]


def texts(row):
    assert row.fault is None, row.fault.detail
    return [turn["text"] for turn in row.conversation["turns"]]


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("record", "question", "media"),
    [
        (chat("<image>Colour?", images=["a.jpg"]), "<image>Colour?", ["a.jpg"]),
        (chat(images=["a.jpg"]), "<image>\nColour?", ["a.jpg"]),
        (chat(image="a.jpg"), "<image>\nColour?", ["a.jpg"]),
        (chat(videos=["a.mp4"], images=[]), "<video>\nColour?", ["a.mp4"]),
        (chat("Like <image>?", images=["a.jpg", "b.jpg"]), "<image>\nLike <image>?", ["a.jpg", "b.jpg"]),
        (chat("<video><image>", images=["a.jpg"], videos=["b.mp4"]), "<video><image>", ["b.mp4", "a.jpg"]),
        (chat("<image>", image="a.jpg", images=["a.jpg"]), "<image>", ["a.jpg"]),
        (chat("<image>", images=[data_url(b"P")]), "<image>", [b"P"]),
        (sharegpt(("human", "Colour?"), ("gpt", "Red."), images=["a.jpg"]), "<image>\nColour?", ["a.jpg"]),
        (
            {"instruction": "Colour?", "input": "Of it.", "output": "Red.", "images": ["a.jpg"]},
            "<image>\nColour?\nOf it.",
            ["a.jpg"],
        ),
        ({"texts": [{"user": "Colour?", "assistant": "Red."}], "images": ["a.jpg"]}, "<image>\nColour?", ["a.jpg"]),
        ({"texts": [{"user": "Of <image>?", "assistant": "Red."}], "images": ["a.jpg"]}, "Of <image>?", ["a.jpg"]),
    ],
)
def test_the_rows_media_stand_at_their_placeholders_or_go_first(tmp_path, form, record, question, media):
    row = read(tmp_path, record, form)
    assert (texts(row), row.media) == ([question, "Red."], media)


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("parts", "columns", "question", "media"),
    [
        ([text("Hm?"), {"type": "image_url", "image_url": {"url": data_url(b"P")}}], {}, "Hm?<image>", [b"P"]),
        ([{"type": "input_image", "image_url": "a.jpg"}, text("Hm?")], {}, "<image>Hm?", ["a.jpg"]),
        ([{"type": "video", "video": "a.mp4"}, {"image": "b.jpg"}], {}, "<video><image>", ["a.mp4", "b.jpg"]),
        ([{"type": "image"}, text("Hm?")], {"images": ["a.jpg"]}, "<image>Hm?", ["a.jpg"]),
        ([{"type": "image", "path": "a.jpg"}], {"images": ["a.jpg"]}, "<image>", ["a.jpg"]),
        ([{"type": "image", "index": n} for n in (1, 0)], {"images": ["a", "b"]}, "<image><image>", ["b", "a"]),
        ([text("Of <image>?")], {"images": ["a.jpg"]}, "Of <image>?", ["a.jpg"]),
        ([text("What is SVG's <image>?")], {}, "What is SVG's <image>?", []),
        ([text('<img src="a.jpg">')], {}, '<img src="a.jpg">', []),
    ],
)
def test_typed_parts_give_their_text_and_media_in_order(tmp_path, form, parts, columns, question, media):
    row = read(tmp_path, chat(parts, [text("Red.")], **columns), form)
    assert (texts(row), row.media, len(row.conversation["media"])) == ([question, "Red."], media, len(media))


def test_alpacas_history_comes_before_its_question(tmp_path):
    row = read(tmp_path, {"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]], "system": "S"})
    assert (texts(row), row.conversation["system"]) == (["a", "b", "c", "d"], "S")


@pytest.mark.parametrize("unlearned", [{"weight": 0}, {"weight": 0.0}, {"loss": False}, {"train": False}])
def test_an_answer_that_is_not_to_be_learned_has_weight_0(tmp_path, unlearned):
    turns = [said("user", "a"), said("assistant", "b", **unlearned), said("user", "c"), said("assistant", "d")]
    stored = read(tmp_path, {"messages": turns}).conversation["turns"]
    assert [turn.get("weight") for turn in stored] == [None, 0, None, None]


def test_fields_that_change_nothing_are_not_stored(tmp_path):
    """Default keys are digests of the stored form."""
    turns = [said("user", "a", weight=0, name="Ann"), said("assistant", "b", weight=1, tool_calls=[], audio=None)]
    row = read(tmp_path, {"messages": turns, "tools": "[]", "images": [], "chosen": turns, "rejected": turns[:1]})
    assert row.conversation == {
        "system": "",
        "turns": [{"role": "user", "text": "a", "label": ""}, {"role": "assistant", "text": "b", "label": ""}],
        "media": [],
    }


def test_openais_and_llama_factorys_tools_are_stored_alike(tmp_path):
    call = {"id": "c1", "type": "function", "function": CALL | {"arguments": json.dumps(CALL["arguments"])}}
    turns = [said("developer", "S"), said("user", "Rain?"), said("assistant", None, tool_calls=[call])]
    turns += [said("tool", "dry", tool_call_id="c1"), said("assistant", "No.")]
    openai = read(tmp_path, {"messages": turns, "tools": [{"type": "function", "function": TOOL}]}).conversation
    turns = [("human", "Rain?"), ("function_call", json.dumps(CALL)), ("observation", "dry"), ("gpt", "No.")]
    factory = read(tmp_path, sharegpt(*turns, system="S", tools=json.dumps([TOOL]))).conversation
    for found, name in ((openai, "c1"), (factory, "")):
        assert [(turn["role"], turn["text"]) for turn in found["turns"]] == [
            ("user", "Rain?"),
            ("assistant", ""),
            ("tool", "dry"),
            ("assistant", "No."),
        ]
        assert found["turns"][1]["tool_calls"] == [{"id": name, **STORED_CALL}]
        assert (found["system"], json.loads(found["tools"])) == ("S", [{"type": "function", "function": TOOL}])
    assert openai["turns"][2]["tool_call_id"] == "c1"


@pytest.mark.parametrize(
    ("record", "detail"),
    [
        (chat([{"type": "input_audio", "input_audio": {"data": "AA=="}}]), "type 'input_audio'"),
        (chat([{"type": "file", "file": {"file_id": "f"}}]), "type 'file'"),
        (chat("<audio>Who?", audios=["a.wav"]), "`audios`"),
        (chat([{"type": "video", "video": ["1.jpg", "2.jpg"]}]), "one file for each"),
        (chat([{"type": "video", "video": "a.mp4", "video_start": 2}]), "`video_start`"),
        (chat([{"type": "image"}]), "1 <image> placeholder(s), but the row has 0"),
        (chat([{"type": "image", "url": "a.jpg"}], images=["b.jpg"]), "but the row has 1 image"),
        (chat([{"type": "image", "index": 3}], images=["a.jpg"]), "`index`"),
        (chat("<image>", image="a.jpg", images=["b.jpg"]), "different files"),
        ({"messages": [said("user", "Q", images=["a.jpg"]), said("assistant", "A")]}, "Turn 1 has `images`"),
        ({"messages": [said("user", "Q"), said("assistant", "A", reasoning_content="Hm")]}, "`reasoning_content`"),
        ({"messages": [said("user", "Q"), said("assistant", "A", weight=0)]}, "nothing to learn"),
        ({"messages": [said("user", "Q"), said("assistant", "A", weight=0.5)]}, "0 or 1"),
        ({"messages": [said("user", "Q"), said("tool", "dry"), said("assistant", "A")]}, "from 'tool'"),
        (sharegpt(("human", "Q"), ("function_call", "weather(1)")), "tool call in turn 2"),
        (sharegpt(("human", "Q"), ("function_call", json.dumps(CALL)), tools="weather"), "`tools`"),
        (sharegpt(("human", "Q"), chosen={"value": "A"}, rejected={"value": "B"}), "preference pair"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "preference pair"),
        (chat(rejected_response="Blue."), "preference pair"),
        (
            {"preferred_output": [said("assistant", "A")], "non_preferred_output": [said("assistant", "B")]},
            "preference",
        ),
        (chat(kto_tag=False), "preference data"),
        ({"texts": ["a caption"]}, "no `texts` of {user, assistant}"),
    ],
)
def test_what_cannot_be_kept_sets_the_row_aside(tmp_path, record, detail):
    fault = read(tmp_path, record).fault
    assert fault.reason == "bad_conversation" and detail in fault.detail


def test_a_tars_members_stand_in_the_order_of_the_json(tmp_path):
    record = json.dumps(chat("<image> or <image>?", images=["x/a.1.jpg", "x/a.0.jpg"])).encode()
    write_tar(tmp_path / "t.tar", {"a.0.jpg": b"0", "a.1.jpg": b"1", "a.json": record})
    assert rows_of(tmp_path, "t.tar", **TASK)[0].media == [b"1", b"0"]


@pytest.mark.parametrize(
    ("record", "task"),
    [
        ({"images": ["a.jpg"], "texts": [{"user": "Colour?", "assistant": "Red."}]}, "conversation"),
        ({"images": ["a.jpg"], "instruction": "Colour?", "output": "Red."}, "conversation"),
        ({"images": ["a.jpg"], "prompt": "Colour?", "chosen": "Red.", "rejected": "Blue."}, "conversation"),
        ({"image": "a.jpg", "texts": ["a red field", "red"]}, "diffusion"),
        ({"input": "a.jpg", "instruction": "make it blue", "output": "b.jpg"}, "diffusion"),
    ],
)
@pytest.mark.parametrize("name", ["t.jsonl", "t.tar"])
def test_init_tells_conversations_from_captions(tmp_path, name, record, task):
    (tmp_path / "t.jsonl").write_text(f"{json.dumps(record)}\n" * 2)
    write_tar(tmp_path / "t.tar", {"a.jpg": b"J", "a.json": json.dumps(record).encode()})
    assert guess_source(str(tmp_path / name)).task == task
