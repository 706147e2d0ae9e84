import gzip
import json
import tracemalloc

import pandas as pd
import pytest

from mm_assets.errors import RecipeError
from mm_assets.sources import chunks, json_document, text
from mm_assets.sources.rows import read_rows
from tests.sources.reading import pairs, recipe_for, rows_from

RECORDS = [{"media": f"{n}.jpg", "caption": f'é 🦋 "{n}"', "score": n + 0.125, "ok": True} for n in range(12)]
EXPECTED = [(record["media"], record["caption"]) for record in RECORDS]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
FRAME = pd.DataFrame(RECORDS)
SHAPES = {
    "list": json.dumps(RECORDS, indent=2),
    "lines": LINES,
    "indented records": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped": json.dumps({"version": 1.25, "tags": ["a"], "data": RECORDS, "count": 12}),
    "wrapped twice": json.dumps({"result": {"items": RECORDS}}),
    "lists by column": json.dumps(FRAME.to_dict("list")),
    "captions by file": json.dumps(dict(EXPECTED)),
    "records by file": json.dumps({media: {"caption": caption} for media, caption in EXPECTED}),
    **{orient: FRAME.to_json(orient=orient) for orient in ("columns", "index", "records", "split", "table")},
}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_usual_shape_gives_the_same_rows(tmp_path, monkeypatch, shape, streamed):
    if streamed:
        monkeypatch.setattr(text, "BLOCK_BYTES", 7)
        monkeypatch.setattr(json_document, "WHOLE_CHARACTERS", 20)
    assert pairs(rows_from(tmp_path, "t.json", SHAPES[shape])) == EXPECTED


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.replace("\n", "\r\n\r\n"),
        SHAPES["list"],
        "# v2\n" + LINES,
    ],
    ids=["bom", "utf-16", "blank lines", "a list", "a comment"],
)
def test_json_lines_read_alike_however_they_were_saved(tmp_path, content):
    assert pairs(rows_from(tmp_path, "t.jsonl", content)) == EXPECTED


def test_gzip_is_unpacked(tmp_path):
    assert pairs(rows_from(tmp_path, "t.jsonl.gz", gzip.compress(LINES.encode()))) == EXPECTED


@pytest.mark.parametrize("name", ["t.json", "t.jsonl"])
def test_numbers_as_captions_and_keys_stay_as_typed(tmp_path, name):
    typed = ["1e5", "1.50", "7", "123456789012345678901234567890", "true"]
    rows = rows_from(tmp_path, name, "\n".join(f'{{"id":{t},"media":"a","caption":{t}}}' for t in typed), key="id")
    assert [(row.key, *row.texts) for row in rows] == [(t, t) for t in typed]


@pytest.mark.parametrize("name", ["t.json", "t.jsonl"])
def test_lone_surrogates_nuls_and_nan_do_not_stop_the_reading(tmp_path, name):
    content = r'{"media": "a.jpg", "caption": "a\ud83d b\u0000 \ud83e\udd8b", "x": [NaN, "\udc00"]}'
    (row,) = rows_from(tmp_path, name, content, keep=["x"])
    assert (row.texts, row.columns) == (["a\ufffd b\0 🦋"], {"x": [None, "\ufffd"]})


def test_a_damaged_line_costs_only_its_row(tmp_path):
    rows = rows_from(tmp_path, "t.jsonl", LINES + '{"media": "cut\n5\n' + LINES)
    assert [row.fault.detail[:7] for row in rows if row.fault] == ["Line 13", "Line 14"]
    assert pairs(row for row in rows if not row.fault) == EXPECTED * 2


def test_a_field_may_first_appear_in_a_late_row(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 4)
    rows = rows_from(tmp_path, "t.jsonl", LINES + '{"media": "z.jpg", "Caption": "z", "late": 1}', keep=["late"])
    assert [row.columns["late"] for row in rows] == [None] * 12 + [1]
    assert rows[-1].texts == ["z"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[]", "has no rows"),
        (json.dumps(RECORDS)[:-1], "ends too early"),
        (SHAPES["list"].replace('"1.jpg"', "1.jpg"), "line 9, is not valid JSON"),
        (FRAME.to_json(orient="values"), "no column names"),
        (json.dumps({"images": [{"id": 1}], "annotations": [{"id": 2}]}), "several lists of records"),
        ('[{"image": "a.jpg", "text": "x"}]', "columns are: 'image', 'text'"),
        ("[" * 100_000, "nests too deeply"),
    ],
    ids=range(7),
)
def test_json_that_is_no_table_says_why_before_it_gives_a_row(tmp_path, content, message):
    (tmp_path / "t.json").write_text(content)
    with pytest.raises(RecipeError, match=message):
        next(read_rows(recipe_for(tmp_path, "t.json")))


@pytest.mark.parametrize("form", ["[%s]", '{"data": [%s]}'])
def test_a_long_list_is_never_held_whole(tmp_path, monkeypatch, form):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 2**19)
    monkeypatch.setattr(json_document, "WHOLE_CHARACTERS", 2**19)
    (tmp_path / "t.json").write_text(form % ",".join([json.dumps({"media": "a", "caption": "x" * 20_000})] * 2000))
    tracemalloc.start()
    try:
        count = sum(map(len, read_rows(recipe_for(tmp_path, "t.json", encoding="utf-8"))))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 2000
    assert peak < (tmp_path / "t.json").stat().st_size / 4


def test_a_reader_that_stops_at_the_limit_still_learns_of_a_missing_column(tmp_path):
    records = [{"media": f"{number}.jpg"} for number in range(5000)]
    recipe = recipe_for(tmp_path, "rows.json", limit=3)
    (tmp_path / "rows.json").write_text(json.dumps(records))
    with pytest.raises(RecipeError, match="no column 'caption'"):
        next(read_rows(recipe))
    (tmp_path / "rows.json").write_text(json.dumps([*records, {"caption": "at last"}]))
    assert pairs(next(read_rows(recipe))[:3]) == [("0.jpg",), ("1.jpg",), ("2.jpg",)]
