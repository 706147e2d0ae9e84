import base64
import json
import os
import subprocess
import sys
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset

from mm_assets.errors import RecipeError
from mm_assets.sources import parquet
from mm_assets.sources.rows import read_rows, source_signature
from tests.sources.reading import pairs, recipe_for, rows_from, rows_of, write_files, write_tar

TABLE = "id,media,caption\n1,a.jpg,ant\n2,b.jpg,bee\n"
CONVERSATION = {"top": {"task": "conversation"}}


def test_parquet_cells_become_media_captions_keys_and_columns(tmp_path):
    table = {
        "id": [7.0, 8.5, None, 9.0],
        "media": [{"bytes": b"JPEG", "path": "a.jpg"}, {"bytes": None, "path": "b.jpg"}, {"path": "c.jpg"}, None],
        "caption": [["one", None, "two"], [], None, ["x"]],
        "alt": ["three", None, "", None],
        "score": [5.5, float("nan"), None, 1.0],
    }
    pq.write_table(pa.table(table), tmp_path / "t.parquet")
    rows = rows_of(tmp_path, "t.parquet", key="id", caption=["caption", "alt"], keep=["score"])
    assert [row.key for row in rows] == ["7", "8.5", None, "9"]
    assert pairs(rows) == [(b"JPEG", "one", "two", "three"), ("b.jpg",), ("c.jpg", ""), ("x",)]
    assert [row.columns["score"] for row in rows] == [5.5, None, None, 1.0]
    assert [row.fault and row.fault.reason for row in rows] == [None, None, "missing", "missing"]


def test_embedded_media_come_a_few_at_a_time_from_one_large_row_group(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "CHUNK_BYTES", 100_000)
    media = [os.urandom(10_000) for _ in range(100)]
    pq.write_table(pa.table({"media": media, "caption": ["x"] * 100}), tmp_path / "t.parquet")
    read = list(read_rows(recipe_for(tmp_path, "t.parquet")))
    assert max(map(len, read)) <= 10
    assert [row.media[0] for chunk in read for row in chunk] == media


def test_a_large_file_that_many_rows_repeat_comes_a_few_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_MOST_BYTES", 100_000)
    media = [os.urandom(30_000)] * 100 + [b"%d" % number for number in range(500)]
    pq.write_table(pa.table({"media": media, "caption": ["x"] * 600}), tmp_path / "t.parquet")
    read = list(read_rows(recipe_for(tmp_path, "t.parquet")))
    assert max(sum(len(row.media[0]) for row in chunk) for chunk in read) < 200_000
    assert max(map(len, read)) == 256
    assert [row.media[0] for chunk in read for row in chunk] == media


def test_a_column_that_is_not_needed_is_not_read(tmp_path):
    file = tmp_path / "t.parquet"
    pq.write_table(pa.table({"unused": [b"x" * 100], "media": ["a.jpg"], "caption": ["ant"]}), file)
    content = file.read_bytes()
    file.write_bytes(content[:8] + b"\xff" * 40 + content[48:])
    assert pairs(rows_of(tmp_path, file)) == [("a.jpg", "ant")]
    with pytest.raises(RecipeError, match=r"t\.parquet"):
        rows_of(tmp_path, file, keep=["unused"])


def test_reading_imports_nothing_heavy(tmp_path):
    taken = pa.array([10**18 + 1], pa.timestamp("ns", "UTC"))
    pq.write_table(pa.table({"media": ["a.jpg"], "caption": ["ant"], "taken": taken}), tmp_path / "t.parquet")
    script = f"""
import pathlib, sys
from mm_assets.sources.locator import Locator
from tests.sources.reading import recipe_for, rows_of
folder = pathlib.Path({str(tmp_path)!r})
print(rows_of(folder, "t.parquet", keep=["taken"])[0].columns["taken"][:10])
print(Locator(recipe_for(folder, "t.parquet")).signature("a.jpg"))
print([name for name in ("pandas", "torch", "aiohttp", "fsspec") if name in sys.modules])
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", script], text=True, cwd=os.path.dirname(__file__) + "/../.."
    )
    assert printed.split() == ["2001-09-09", "missing", "[]"]


def test_a_data_url_is_its_bytes(tmp_path):
    record = {"media": "data:image/png;base64," + base64.b64encode(b"PNG").decode(), "caption": "x"}
    assert rows_from(tmp_path, "t.json", json.dumps([record]))[0].media == [b"PNG"]


def test_spans_are_seconds_or_clock_times(tmp_path):
    times = ["1.5,2", "00:01:02.500,1:00:00", ",3", "4,", ",", "5,5", "soon,6", "-1,6"]
    content = "media,caption,from,to\n" + "".join(f"a.mp4,x,{pair}\n" for pair in times)
    rows = rows_from(tmp_path, "t.csv", content, start="from", end="to")
    assert [row.span for row in rows[:5]] == [(1.5, 2), (62.5, 3600), (0, 3), (4, None), None]
    assert [row.fault.reason for row in rows[5:]] == ["too_short", "unreadable", "unreadable"]


def test_the_hint_and_the_columns_of_filters_and_templates_are_read(tmp_path):
    top = {"task": "control", "filters": {"columns": {"id": [1, 2]}}, "captions": {"template": "{caption} by {by}"}}
    (row,) = rows_from(tmp_path, "t.csv", "id,media,edge,caption,by\n1,a.jpg,a.png,x,me\n", top=top, hint="edge")
    assert (row.media, row.columns) == (["a.jpg", "a.png"], {"id": "1", "by": "me"})


@pytest.mark.parametrize("path", ["data [1]", "data [[]1]/*/*", "data [[]1]/**/part-*", "file://{}/data [1]"])
def test_several_tables_are_read_in_order_each_with_its_own_folder(tmp_path, path):
    files = {"b/part-1.jsonl": '{"media": "/c.jpg", "caption": "cat"}', "a/part-0.csv": TABLE, "a/.part-0.csv": "x"}
    write_files(tmp_path / "data [1]", files | {"dataset_info.json": "{}"})
    rows = rows_of(tmp_path, path.format(tmp_path))
    assert [row.texts[0] for row in rows] == ["ant", "bee", "cat"]
    assert rows[0].media[0].endswith("a/a.jpg")
    assert rows[2].media == ["/c.jpg"]


@pytest.mark.parametrize("path", ["gone.csv", "*.tsv", "empty", "t-{0..1}.csv", "pipe.csv"])
def test_a_source_that_is_gone_or_empty_is_an_error(tmp_path, path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "t-0.csv").write_text(TABLE)
    os.mkfifo(tmp_path / "pipe.csv")
    with pytest.raises(RecipeError, match="The source"):
        rows_of(tmp_path, path)


def test_a_folder_of_media_gives_each_file_its_sidecar(tmp_path):
    decomposed = unicodedata.normalize("NFD", "é.png")
    files = {"b.JPG": "", "b.txt": "bee\n".encode("utf-16"), "sub/a.mp4": "", "sub/a.mp4.txt": "ant", "c.png": ""}
    files |= {decomposed: "", "é.txt": "café".encode("cp1252"), "notes.csv": TABLE}
    write_files(tmp_path, files | {"._b.jpg": "", ".cache/x.jpg": "", "out/work/x.jpg": "", "out/x.tar": ""})
    (tmp_path / "sub/up").symlink_to(tmp_path)
    assert pairs(rows_of(tmp_path, ".")) == [("b.JPG", "bee"), ("c.png",), (decomposed, "café"), ("sub/a.mp4", "ant")]
    assert pairs(rows_of(tmp_path, "*.JPG")) == [("b.JPG", "bee")]


def test_a_table_beside_pictures_without_sidecars_is_the_source(tmp_path):
    write_files(tmp_path, {"metadata.csv": TABLE, "a.jpg": "", "a.json": "{}"})
    assert pairs(rows_of(tmp_path, ".")) == [("a.jpg", "ant"), ("b.jpg", "bee")]


def test_the_tars_of_img2dataset_win_over_the_files_beside_them(tmp_path):
    with (tmp_path / "00000.tar").open("wb") as file, webdataset.TarWriter(file) as writer:
        for number in range(2):
            fields = {"url": f"u{number}", "caption": "old", "width": 256}
            writer.write({"__key__": f"00{number}", "jpg": b"J%d" % number, "txt": f"é{number}", "json": fields})
    write_files(tmp_path, {"00000.parquet": "x", "00000_stats.json": "{}"})
    rows = rows_of(tmp_path, ".", keep=["width"], key="url")
    assert pairs(rows) == [(b"J0", "é0"), (b"J1", "é1")]
    assert (rows[1].name, rows[1].key, rows[1].columns) == ("001", "u1", {"width": 256})


def test_a_tar_member_is_a_column_by_its_suffix(tmp_path):
    write_tar(tmp_path / "t.tar.gz", {"./d/a.png": b"HINT", "./d/a.jpg": b"J", "./d/a.txt": b"ant"}, "w:gz")
    (row,) = rows_of(tmp_path, "t.tar.gz", top={"task": "control"}, hint="png")
    assert (row.name, row.media) == ("d/a", [b"J", b"HINT"])


@pytest.mark.parametrize("length", [700, 2048, 2100])
def test_a_tar_that_is_cut_short_is_an_error(tmp_path, length):
    write_tar(tmp_path / "t.tar", {"a.jpg": bytes(400), "a.txt": b"ant", "b.jpg": b"J", "b.txt": b"bee"})
    os.truncate(tmp_path / "t.tar", length)
    with pytest.raises(RecipeError, match="cut short"):
        rows_of(tmp_path, "t.tar")


def _chat(question, names=("human", "gpt"), **fields):
    return {"conversations": [{"from": names[0], "value": question}, {"from": names[1], "value": "Yes."}], **fields}


def test_conversations_have_any_number_of_media(tmp_path):
    records = [_chat("<image>", image="a.jpg"), _chat('Is <img src="x.png"> HTML?'), _chat("<image>")]
    rows = rows_from(tmp_path, "t.json", json.dumps(records), **CONVERSATION)
    assert [(row.media, row.fault and row.fault.reason) for row in rows] == [
        (["a.jpg"], None),
        ([], None),
        ([], "bad_conversation"),
    ]
    steerlm = json.dumps(_chat('<img src="/far/x.png">', ("User", "Assistant")))
    for name in ("one.jsonl", "one.json"):
        assert rows_from(tmp_path, name, steerlm, **CONVERSATION)[0].media == ["x.png"]


def test_a_conversation_in_a_tar_takes_its_members(tmp_path):
    write_tar(tmp_path / "t.tar", {"a.jpg": b"J", "a.json": json.dumps(_chat("<image>", image="a.jpg")).encode()})
    assert rows_of(tmp_path, "t.tar", **CONVERSATION)[0].media == [b"J"]


def test_a_transform_may_add_drop_and_rename(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def tidy(frame):\n"
        "    frame = frame[frame.file != 'b'].explode('texts').rename(columns={'texts': 'caption'})\n"
        "    return frame.assign(media=frame.file + '.jpg').drop(columns='file').set_index('id')\n"
    )
    records = [{"id": 2**60 + 1, "file": "a", "texts": ["x", "y"]}, {"file": "b"}, {"file": "c", "texts": []}]
    content = "\n".join(map(json.dumps, records)) + "\n{broken"
    rows = rows_from(tmp_path, "t.jsonl", content, transform="mine:tidy", keep=["id"])
    assert pairs(rows[:3]) == [("a.jpg", "x"), ("a.jpg", "y"), ("c.jpg",)]
    assert [row.columns["id"] for row in rows[:3]] == [2**60 + 1, 2**60 + 1, None]
    assert rows[3].fault.reason == "unreadable"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("frame['nope']", r"mine\.py, line 2: KeyError: 'nope'\nIt was given the columns id"),
        ("None", "returned NoneType"),
        ("frame[['media']]", "after source.transform, has no column 'caption'"),
        ("frame[:0]", "after source.transform, has no rows"),
    ],
)
def test_a_transform_that_goes_wrong_says_where(tmp_path, body, message):
    (tmp_path / "mine.py").write_text(f"def tidy(frame):\n    return {body}\n")
    with pytest.raises(RecipeError, match=message):
        rows_from(tmp_path, "t.csv", TABLE, transform="mine:tidy")


@pytest.mark.parametrize(
    ("path", "written", "changes"),
    [
        ("t.csv", "t.csv", True),
        ("t.csv", "mine.py", True),
        ("*.csv", "u.csv", True),
        (".", "a.txt", True),
        (".", "new.jpg", True),
        (".", "out/work/x.jpg", False),
    ],
)
def test_the_signature_follows_the_files_of_the_source(tmp_path, path, written, changes):
    write_files(tmp_path, {"t.csv": TABLE, "mine.py": "", "a.jpg": "", "a.txt": "ant"})
    recipe = recipe_for(tmp_path, path, transform="mine:tidy")
    before = source_signature(recipe)
    write_files(tmp_path, {written: "changed"})
    assert (source_signature(recipe) != before) == changes
