import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mm_assets.errors import RecipeError
from mm_assets.sources.guess import guess_source
from tests.sources.reading import write_files, write_tar


def guessed(folder, name, content):
    write_files(folder, {name: content})
    return guess_source(str(folder / name))


def test_columns_are_known_by_their_names(tmp_path):
    content = "Export\nID;page_url;URL;text_length;TEXT;AESTHETIC_SCORE\n1;http://h/p;http://h/1;5;a cat;5,5\n"
    guess = guessed(tmp_path, "t.csv", content)
    assert (
        guess.source.get("media"),
        guess.source.get("caption"),
        guess.source.get("key"),
        guess.source.get("keep"),
    ) == ("URL", "TEXT", "ID", ("AESTHETIC_SCORE",))
    assert (guess.task, guess.rows, guess.examples[0].texts) == ("diffusion", 1, ["a cat"])


def test_columns_are_known_by_their_content(tmp_path):
    guess = guessed(tmp_path, "t.csv", "n,ort,bild,satz\n1,Bonn,a.jpg,eine Katze im Gras\n")
    assert (
        guess.source.get("media"),
        guess.source.get("caption"),
        guess.source.get("key"),
        guess.source.get("keep"),
    ) == ("bild", "satz", None, None)


def test_embedded_pictures_are_preferred_to_their_urls(tmp_path):
    table = {"image_url": ["http://h/a.jpg"], "image": [{"bytes": b"J", "path": None}], "name": ["Papilio"]}
    pq.write_table(pa.table(table), tmp_path / "t.parquet")
    guess = guess_source(str(tmp_path / "t.parquet"))
    assert (guess.source.get("media"), guess.source.get("caption")) == ("image", "name")


def test_a_key_must_be_unique_and_filled_to_the_last_row(tmp_path):
    body = "".join(f"{n},{n},{n},a.jpg,x\n" for n in range(9000))
    guess = guessed(tmp_path, "t.csv", f"id,key,photo_id,media,caption\n{body}0,,last,a.jpg,x\n")
    assert (guess.source.get("key"), guess.rows, len(guess.examples)) == ("photo_id", 9001, 20)


def test_conversations_are_recognised(tmp_path):
    record = {"id": 1, "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}
    guess = guessed(tmp_path, "t.json", json.dumps([record, record]))
    assert (guess.task, guess.source.get("key"), guess.rows) == ("conversation", None, 2)


def test_folders_and_tars_need_no_columns(tmp_path):
    write_files(tmp_path, {"photos/a.jpg": "J"})
    write_tar(tmp_path / "t.tar", {"a.jpg": b"J", "a.txt": b"ant"})
    for name in ("photos", "t.tar"):
        guess = guess_source(str(tmp_path / name))
        assert (guess.source.get("media"), guess.source.get("caption"), guess.rows) == ("media", "caption", 1)


def test_a_table_without_media_lists_its_columns(tmp_path):
    with pytest.raises(RecipeError, match="columns are: 'a', 'b'"):
        guessed(tmp_path, "t.csv", "a,b\n1,two\n")
