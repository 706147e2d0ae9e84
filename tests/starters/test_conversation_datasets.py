"""Small imitations of public conversation datasets, through `init` and a build."""

import base64
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mm_assets.recipe import load_recipe
from mm_assets.shards.dataset import Dataset
from mm_assets.shards.verify import verify
from mm_assets.training import open_dataset
from tests.cli.running import run
from tests.driving import drive
from tests.published import picture_of
from tests.training.builds import grey_video

PICTURES, QUESTIONS = range(8), ("What?", "Where?")
TALKS = [(number, question) for number in PICTURES for question in QUESTIONS]


def png(number):
    picture_of(f"picture {number}").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def built(folder, source):
    ended = run(folder, "init", source)
    assert ended.status == 0, ended.stderr
    recipe = load_recipe(folder / "recipe.yaml")
    assert recipe.task == "conversation"
    path = drive(recipe).path
    assert verify(path).problems == []
    return path


def found_in(path):
    """By its last answer, each sample's key, split, turns and media files."""
    found = {}
    for split in Dataset(path).manifest.splits:
        samples = open_dataset(path, split)
        for number, sample in enumerate(samples):
            turns = [
                (message["role"], *(part.get("text", part["type"]) for part in message["content"]))
                for message in sample["messages"]
            ]
            media = [samples.files(number)[name] for name in sample["json"]["files"]]
            found[turns[-1][-1]] = {"key": sample["key"], "split": split, "turns": turns, "media": media, **sample}
    return found


def check_talks(found, before=()):
    for number, question in TALKS:
        talk = found[f"{question} {number}"]
        assert talk["turns"] == [*before, ("user", "image", question), ("assistant", f"{question} {number}")]
        assert talk["media"] == [png(number)]
        assert talk["split"] == found[f"What? {number}"]["split"]
    assert len({talk["key"] for talk in found.values()}) == len(found)


def test_llama_factory(tmp_path):
    (tmp_path / "mllm_demo_data").mkdir()
    (tmp_path / "mllm_demo_data/1.mp4").write_bytes(grey_video())
    rows = []
    for number, question in TALKS:
        (tmp_path / f"mllm_demo_data/{number}.png").write_bytes(png(number))
        # Half of the rows leave the placeholder out.
        messages = [said("user", "<image>" * (number % 2) + question), said("assistant", f"{question} {number}")]
        rows.append({"messages": messages, "images": [f"mllm_demo_data/{number}.png"]})
    messages = [said("user", "<video>Why?"), said("assistant", "Dawn.")]
    rows.append({"messages": messages, "videos": ["mllm_demo_data/1.mp4"]})
    rows.append({"messages": messages[:1], "chosen": messages[1], "rejected": said("assistant", "Dusk.")})
    (tmp_path / "mllm_demo.json").write_text(json.dumps(rows, indent=2))

    found = found_in(path := built(tmp_path, "mllm_demo.json"))
    check_talks(found)
    assert len(found) == len(TALKS) + 1 and {talk["split"] for talk in found.values()} == {"train", "val"}
    assert (found["Dawn."]["turns"][0], found["Dawn."]["media"]) == (("user", "video", "Why?"), [grey_video()])
    assert "assistant</b> Wh" in (Path(path) / "report.html").read_text()
    (pair,) = Dataset(path).rejects().to_pylist()
    assert pair["row"] == len(rows) - 1 and "preference pair" in pair["detail"]


def test_openai_messages(tmp_path, monkeypatch):
    import datasets

    rows = []
    for number, question in TALKS:
        url = f"data:image/png;base64,{base64.b64encode(png(number)).decode()}"
        parts = [{"type": "image_url", "image_url": {"url": url, "detail": "low"}}, {"type": "text", "text": question}]
        messages = [said("developer", "Be brief."), said("user", parts), said("assistant", f"{question} {number}")]
        rows.append({"messages": messages})
    call = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": '{"at": "sky"}'}}
    messages = [said("user", "Rain?"), said("assistant", "Yes.", weight=0), said("user", "Look.")]
    messages += [said("assistant", None, tool_calls=[call]), said("tool", "dry", tool_call_id="c1")]
    tools = [{"type": "function", "function": {"name": "look"}}]
    rows.append({"messages": [*messages, said("assistant", "No.")], "tools": tools, "parallel_tool_calls": False})
    (tmp_path / "chats.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))

    found = found_in(path := built(tmp_path, "chats.jsonl"))
    check_talks(found, [("system", "Be brief.")])
    assert len(found) == len(rows) and {talk["split"] for talk in found.values()} == {"train", "val"}
    _, wrong, _, calling, result, _ = found["No."]["messages"]
    assert (wrong["weight"], result["role"], result["tool_call_id"], found["No."]["tools"]) == (0, "tool", "c1", tools)
    assert calling["tool_calls"] == [call | {"function": {"name": "look", "arguments": {"at": "sky"}}}]

    told = run(tmp_path, "show", "out", found["No."]["key"]).stdout
    assert all(words in told for words in ("assistant (weight 0): Yes.", 'look({"at": "sky"})', "tool: dry", "tools:"))

    # `datasets` keeps only the fields that the card declares, also in a card that `forget` wrote.
    assert run(tmp_path, "forget", "recipe.yaml", found["What? 0"]["key"]).status == 0
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    splits = datasets.load_dataset(str(path), cache_dir=str(tmp_path / "cache")).values()
    (read,) = (info["conversation"] for split in splits for info in split["json"] if info["caption"] == "Rain?")
    assert (read["turns"][1]["weight"], read["turns"][3]["tool_calls"][0]["name"]) == (0, "look")


@pytest.mark.parametrize("ratings", [{}, {"source": "vqa", "relevance_ratings": [5]}], ids=["cauldron", "finevision"])
def test_the_cauldron(tmp_path, ratings):
    def row(numbers, *exchanges):
        texts = [{"user": user, "assistant": answer, "source": "VQA"} for user, answer in exchanges]
        return {"images": [{"bytes": png(number), "path": None} for number in numbers], "texts": texts, **ratings}

    rows = [row([number], (question, f"{question} {number}")) for number, question in TALKS]
    rows += [row([8, 9], ("Alike?", "No."), ("Why?", "Colour.")), row([], ("Two and two?", "Four."))]
    (tmp_path / "vqa").mkdir()
    for number, part in enumerate((rows[:9], rows[9:])):
        pq.write_table(pa.Table.from_pylist(part), tmp_path / f"vqa/train-0000{number}-of-00002.parquet")

    found = found_in(built(tmp_path, "vqa"))
    check_talks(found)
    assert len(found) == len(rows) and {talk["split"] for talk in found.values()} == {"train", "val"}
    assert found["Colour."]["turns"][:3] == [
        ("user", "image", "image", "Alike?"),
        ("assistant", "No."),
        ("user", "Why?"),
    ]
    assert (found["Colour."]["media"], found["Four."]["media"]) == ([png(8), png(9)], [])
