"""The built-in `caption`: the real SmolVLM, and an endpoint on loopback that also fails and stalls."""

import re
from pathlib import Path

import pytest
import skimage.data

from mm_assets.errors import BuildError
from mm_assets.recipe import load_recipe
from tests.cli.running import run
from tests.footage.films import Folder, endpoint, film, index_of, saved, shot
from tests.projects import picture, rejects_of

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
KEY = "sk-only-for-the-server"


def pictures(tmp_path, server, count=6, **options):
    files = {f"{number}.bmp": picture(number) for number in range(count)}
    return Folder(tmp_path, files, "clip", columns={"caption": server.column(**options)}, samples_per_shard=100)


def test_smolvlm_names_what_is_in_photographs_and_shots(tmp_path):
    shots = [
        [photo[:256, 20 + step :][:, :384] for step in range(9)]
        for photo in (skimage.data.chelsea(), skimage.data.coffee()[60:, 80:])
    ]
    files = {"astronaut.png": saved(skimage.data.astronaut()), "film.mp4": film(*shots)}
    column = {"use": "caption", "frames": 2, "options": {"model": SMOLVLM, "max_tokens": 32}}
    result = Folder(tmp_path, files, columns={"caption": column}, media={"scenes": True, "frames": 9}).build()
    for row, words in zip(index_of(result), ("astronaut|space|helmet", r"\bcat", "cup|coffee"), strict=True):
        assert re.search(words, row["caption"].lower()), row["caption"]
        assert row["caption_origin"] == f"model-labelled by {SMOLVLM}"


def test_an_endpoint_is_asked_greedily_with_bounded_concurrency_and_its_captions_are_marked(tmp_path, server):
    project = pictures(tmp_path, server, 12, concurrency=3, prompt="What is it?", max_tokens=50)
    project.put("0.txt", b"typed by hand")
    project.put("a.mp4", film(20))
    result = project.build()
    assert (len(server.requests), server.most_busy, result.computed) == (12, 3, {"caption": 12})
    for request in server.requests:
        *images, text = request["messages"][0]["content"]
        assert (request["path"], request["model"], request["temperature"]) == ("/v1/chat/completions", "org/served", 0)
        assert (text["text"], request["max_tokens"], len(images) in (1, 4)) == ("What is it?", 50, True)
    typed, *made = index_of(result)
    assert (typed["caption"], typed["caption_origin"]) == ("typed by hand", "source")
    assert sorted(row["caption"] for row in made) == sorted(server.answered)
    assert {row["caption_origin"] for row in made} == {"model-labelled by org/served"}
    for page in ("README.md", "report.html"):
        assert re.search(r"model-labelled.{0,12}org/served", Path(result.path, page).read_text())


def test_a_caption_is_kept_when_the_server_moves_and_made_again_for_another_prompt(tmp_path, server):
    project = pictures(tmp_path, server, 2)
    project.build()
    with endpoint() as moved:
        project.set(columns={"caption": moved.column(concurrency=2, timeout=5, retries=1)})
        assert project.status().up_to_date
        project.set(columns={"caption": moved.column(prompt="Briefly.")})
        assert (project.build().computed, len(moved.requests)) == ({"caption": 2}, 2)


def test_passing_faults_are_retried(tmp_path, server):
    server.behave = [503, "drop", "stall", 429, {"message": None}, *[None] * 20].__getitem__
    result = pictures(tmp_path, server, timeout=1).build()
    assert (result.packed, len(server.requests), result.warnings) == (6, 11, [])


@pytest.mark.parametrize(
    ("fault", "said"),
    [(503, "HTTP 503"), ("stall", "no answer within 0.5 s"), ("drop", "cannot be reached"), (302, "HTTP 302")],
)
def test_an_outage_fails_the_step_and_loses_no_finished_caption(tmp_path, server, fault, said):
    project = pictures(tmp_path, server, 20, concurrency=2, timeout=0.5, retries=1)
    server.behave = lambda number: fault if number >= 11 else None
    with pytest.raises(BuildError, match=said):
        project.build()
    assert len(server.answered) == 11 and len(server.requests) <= 15 and not (project.out / "current").exists()
    server.behave = lambda number: None
    assert project.build().computed == {"caption": 9} and len(server.answered) == 20


def test_the_key_reaches_the_server_and_no_file_or_log(tmp_path, server, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path / "home"))
    project = pictures(tmp_path, server, 2, key_variable="MY_KEY")
    server.behave = lambda number: 401
    refused = run(project.folder, "build", "recipe.yaml")
    assert refused.status == 1 and "environment variable MY_KEY" in refused.stderr
    server.behave = lambda number: None
    built = run(project.folder, "build", "recipe.yaml")
    assert built.status == 0 and {request["authorization"] for request in server.requests} == {f"Bearer {KEY}"}
    assert KEY not in refused.stderr + refused.stdout + built.stderr + built.stdout
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert any(file.suffix == ".db" for file in files)
    assert [file for file in files if KEY.encode() in file.read_bytes()] == []


def test_a_refusal_costs_its_row_and_a_cut_answer_its_last_words(tmp_path, server):
    cut = {"message": {"content": "A dog runs at 3.5 m/s. Behind it is"}, "finish_reason": "length"}
    server.behave = [cut, {"message": {"content": ""}, "finish_reason": "content_filter"}].__getitem__
    result = pictures(tmp_path, server, 2, concurrency=1).build()
    assert [row["caption"] for row in index_of(result)] == ["A dog runs at 3.5 m/s."]
    assert list(rejects_of(result.path).values()) == ["filtered"]


def test_no_caption_is_made_for_what_a_cheaper_filter_or_a_copy_drops(tmp_path, server):
    columns = {"caption": server.column(), "words": {"use": "mine:words", "needs": ["caption"], "frames": 0}}
    filters = {"columns": {"words": [1, None], "brightness": [20, None]}}
    files = {
        "a.bmp": picture(1),
        "copy.png": picture(1, (48, 36), "PNG"),
        "black.png": saved(skimage.data.coffee() * 0),
    }
    project = Folder(
        tmp_path, files, "clip", columns=columns | {"brightness": "brightness"}, filters=filters, duplicates="near"
    )
    (project.folder / "mine.py").write_text(
        "def words(items):\n    return [len(i.columns['caption']) for i in items]\n"
    )
    assert (project.build().packed, len(server.requests)) == (1, 1)


def test_init_writes_the_recipe_for_uncaptioned_footage(tmp_path, server):
    project = Folder(tmp_path, {"a.mp4": film(shot(1, 30), shot(2, 30))})
    said = run(project.folder, "init", "media", "--force")
    assert said.status == 0 and "a model will write the captions" in said.stdout and "set aside" not in said.stdout
    recipe = load_recipe(project.path)
    assert recipe.media.scenes and recipe.duplicates == "near" and recipe.columns["caption"].options["model"] == SMOLVLM

    text = project.path.read_text().replace("# endpoint: http://localhost:8000/v1", f"endpoint: {server.url}")
    project.path.write_text(text.replace("short_side: 512", "short_side: 32"))
    rows = index_of(project.build())
    assert [row["start"] for row in rows] == [0, 1.2] and {"motion", "sharpness", "borders"} <= rows[0].keys()
