"""Tables, folders and archives in the forms in which datasets are published."""

import datetime
import io
import json
import tarfile
import zipfile

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from mm_assets.errors import RecipeError
from mm_assets.sources.notes import Notes
from mm_assets.sources.rows import read_rows
from tests.cli.running import run
from tests.projects import Project, picture, samples_of
from tests.sources.reading import pairs, recipe_for, rows_from, rows_of, write_files

TWO = [("a.jpg", "a dog"), ("b.jpg", "a cat")]
TABLE = {"media": ["a.jpg", "b.jpg"], "caption": ["a dog", "a cat"]}


def read(folder, path, **source):
    """The rows, and the warnings as one text."""
    notes = Notes()
    rows = [row for chunk in read_rows(recipe_for(folder, path, **source), notes) for row in chunk]
    return rows, "\n".join(notes.warnings.values())


def tar_of(*members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("shift_jis", "公園で走る犬"), ("gbk", "公园里的狗"), ("cp1251", "собака"), ("cp1250", "Łódź")],
)
@pytest.mark.parametrize("source", ["rows.csv", "rows.jsonl", "folder", "rows.tar"])
def test_a_code_page_is_read_by_its_name_and_warned_of_without(tmp_path, source, encoding, text):
    files = {
        "rows.csv": f"media,caption\na.jpg,{text}\n".encode(encoding),
        "rows.jsonl": f'{{"media": "a.jpg", "caption": "{text}"}}\n'.encode(encoding),
        "rows.tar": tar_of(("a.jpg", b"x"), ("a.txt", text.encode(encoding))),
    }
    write_files(tmp_path, files | {"folder/a.jpg": b"x", "folder/a.txt": text.encode(encoding)})
    (row,), warned = read(tmp_path, source, encoding=encoding)
    assert (row.texts, warned) == ([text], "")
    (row,), warned = read(tmp_path, source)
    assert row.texts != [text] and row.texts[0][:3] in warned and "source.encoding" in warned


def test_a_caption_file_that_is_not_in_the_named_encoding_costs_only_its_row(tmp_path):
    write_files(tmp_path / "set", {"a.jpg": b"x", "a.txt": "café".encode("cp1252"), "b.jpg": b"x", "b.txt": "café"})
    bad, good = rows_of(tmp_path, "set", encoding="utf-8")
    assert "a.txt is not text in utf-8" in bad.fault.detail and good.texts == ["café"]


def test_a_file_with_a_caption_is_a_row_whatever_its_suffix_and_the_others_are_counted(tmp_path):
    names = ["a.jpg", "b.jxl", "c.jp2", "d.ts", "e.unheard-of", "f"]
    write_files(tmp_path / "set", dict.fromkeys(names, b"x") | {f"{name[0]}.txt": name for name in names})
    write_files(tmp_path / "set", {"a.npz": b"x", "README.md": "x", "stray.psd": b"x", "orphan.txt": "x"})
    rows, warned = read(tmp_path, "set")
    assert pairs(rows) == [(name, name) for name in names]
    assert "Passed over 2 files" in warned and "stray.psd" in warned and "orphan.txt" in warned


@pytest.mark.parametrize("name", ["a.caption", "a.jpg.caption"])
def test_a_caption_file_is_read_as_a_txt_is(tmp_path, name):
    write_files(tmp_path / "set", {"a.jpg": b"x", name: "a dog\n"})
    assert pairs(rows_of(tmp_path, "set")) == pairs(rows_of(tmp_path, "set/*.jpg")) == TWO[:1]


@pytest.mark.parametrize("delimiter", ["\t", ",", ";"])
def test_a_table_without_a_header_keeps_its_first_row(tmp_path, delimiter):
    (tmp_path / "rows.tsv").write_text("".join(f"{caption}{delimiter}{media}\n" for media, caption in TWO))
    assert pairs(rows_of(tmp_path, "rows.tsv", header=["caption", "media"])) == TWO
    with pytest.raises(RecipeError, match=r"source\.header"):
        rows_of(tmp_path, "rows.tsv")
    assert "source.header" in read(tmp_path, "rows.tsv", media="a.jpg", caption="a dog")[1]


@pytest.mark.parametrize(
    "spell", [repr, json.dumps, lambda texts: str(np.array(texts))], ids=["pandas", "json", "numpy"]
)
def test_a_list_that_a_cell_spells_out_is_several_captions(tmp_path, spell):
    captions = ["a dog, running", 'the dog\'s "ball"', "un café"]
    pd.DataFrame({"media": ["a.jpg"], "caption": [spell(captions)]}).to_csv(tmp_path / "rows.csv")
    assert rows_of(tmp_path, "rows.csv")[0].texts == captions


@pytest.mark.parametrize(
    "text", ["[laughs]", "[1]", "[a dog, a cat]", "['a dog'] and ['a cat']", "[ ] to do [x]", "{dog}"]
)
def test_text_that_only_has_brackets_stays_as_typed(tmp_path, text):
    assert rows_from(tmp_path, "rows.tsv", f"media\tcaption\na.jpg\t{text}\n")[0].texts == [text]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet", "rows.csv"])
def test_a_dotted_name_leads_into_objects_and_lists(tmp_path, name):
    record = {"file": {"name": "a.jpg"}, "sentences": [{"raw": "a dog"}, {"raw": "a pup"}], "a.b": "dots"}
    frame = pd.DataFrame([record])
    frame.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "rows.parquet")
    frame.to_csv(tmp_path / "rows.csv")
    for caption, texts in {
        "sentences.raw": ("a dog", "a pup"),
        "sentences.1.raw": ("a pup",),
        "a.b": ("dots",),
    }.items():
        assert pairs(rows_of(tmp_path, name, media="file.name", caption=caption)) == [("a.jpg", *texts)]
    (row,) = rows_of(tmp_path, name, media="file.name", caption="sentences")
    assert row.fault.reason == "no_caption" and "`sentences.raw`" in row.fault.detail
    with pytest.raises(RecipeError, match=r"no column 'sentences\.text'"):
        rows_of(tmp_path, name, media="file.name", caption="sentences.text")


@pytest.mark.parametrize(
    ("media", "key", "captions", "reference"),
    [("images", "id", "annotations", "image_id"), ("videos", "video_id", "sentences", "video_id")],
    ids=["coco", "msr-vtt"],
)
def test_media_and_captions_that_are_listed_apart_are_joined(tmp_path, media, key, captions, reference):
    notes = [{reference: number, "caption": f"{which} of {number}"} for which in "ab" for number in (2, 1, 3)]
    document = {captions: notes, "info": {}, media: [{key: 1, "media": "a.jpg"}, {key: 2, "media": "b.jpg"}]}
    *rows, lost = rows_from(tmp_path, "rows.json", json.dumps(document))
    assert pairs(rows) == [("a.jpg", "a of 1", "b of 1"), ("b.jpg", "a of 2", "b of 2")]
    assert f"lacks the {reference} 3" in lost.fault.detail


def test_lists_of_unequal_length_cost_only_their_row(tmp_path):
    records = [{"media": "a.mp4", "caption": ["x", "y"], "t": times} for times in ([[0, 1], [1, 2]], [[0, 1]])]
    text = "\n".join(map(json.dumps, records))
    *good, bad = rows_from(tmp_path, "rows.jsonl", text, explode=["caption", "t"], start="t.0", end="t.1")
    assert [(row.texts, row.span) for row in good] == [(["x"], (0, 1)), (["y"], (1, 2))]
    assert "2 in 'caption', 1 in 't'" in bad.fault.detail


@pytest.mark.parametrize("name", ["aesthetic score", "AESTHETIC_SCORE", "aesthetic"])
def test_the_aesthetic_score_is_stored_however_its_column_is_spelled(tmp_path, name):
    project = Project(tmp_path / "p", rows=2, source={"path": "rows.csv", "keep": [name]})
    (project.folder / "rows.csv").write_text(f"media,caption,{name}\nmedia/0.bmp,a,6\nmedia/1.bmp,b,4.0\n")
    samples = samples_of(project.build().path)
    assert [samples[key]["json"]["aesthetic_score"] for key in sorted(samples)] == [6.0, 4.0]


@pytest.mark.parametrize("index", [range(2), range(10, 30, 10), [5, 3]], ids=str)
@pytest.mark.parametrize("name", ["rows.parquet", "rows.feather"])
def test_the_index_of_a_dataframe_is_a_column(tmp_path, name, index):
    frame = pd.DataFrame(TABLE, pd.Index(index, name="id"))
    frame.to_parquet(tmp_path / "rows.parquet", row_group_size=1)
    pyarrow.feather.write_feather(frame, tmp_path / "rows.feather", chunksize=1)
    assert [row.key for row in rows_of(tmp_path, name, key="id")] == [str(number) for number in index]


@pytest.mark.parametrize(
    "kind", [pa.timestamp("ms"), pa.list_(pa.timestamp("ms")), pa.struct({"at": pa.timestamp("ms")})], ids=str
)
def test_a_date_beyond_the_year_9999_does_not_stop_init(tmp_path, kind):
    far = 2**48
    cell = [far] if pa.types.is_list(kind) else {"at": far} if pa.types.is_struct(kind) else far
    pq.write_table(pa.table(TABLE | {"taken": pa.array([cell] * 2, kind)}), tmp_path / "rows.parquet")
    write_files(tmp_path, {"a.jpg": picture(0), "b.jpg": picture(1)})
    assert run(tmp_path, "init", "rows.parquet", "--task", "clip", "--json").json()["rows"] == 2


def test_arrow_files_are_read_as_streams_and_as_feather(tmp_path):
    datasets.Dataset.from_dict(TABLE).save_to_disk(tmp_path / "saved", num_shards=2)
    pd.DataFrame(TABLE).to_feather(tmp_path / "rows.arrow")
    assert pairs(rows_of(tmp_path, "saved")) == pairs(rows_of(tmp_path, "rows.arrow")) == TWO
    with pytest.raises(RecipeError, match="not a whole Arrow file"):
        rows_from(tmp_path, "cut.arrow", (tmp_path / "rows.arrow").read_bytes()[:-40])


def test_a_zip_may_hold_a_table(tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.writestr("set/metadata.csv", pd.DataFrame(TABLE).to_csv())
        archive.writestr("set/a.jpg", b"x")
    assert pairs(rows_of(tmp_path, "set.zip")) == [(f"set/{media}", caption) for media, caption in TWO]
    with pytest.raises(RecipeError, match="cut short or is no zip"):
        rows_from(tmp_path, "cut.zip", (tmp_path / "set.zip").read_bytes()[:-30])


def test_a_workbooks_cells_are_read_as_typed_from_each_sheet_of_rows(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["These are my notes."])
    cells = [1984, 0.1, "007", 'two\n"lines"', datetime.date(2024, 2, 1)]
    for name, part in {"train": cells[:3], "test": cells[3:], "old": ["hidden"]}.items():
        sheet = book.create_sheet(name)
        for row in ([None], [None, "Media", "Caption"], *([None, "a.jpg", cell] for cell in part)):
            sheet.append(row)
    book["old"].sheet_state = "hidden"
    book.save(tmp_path / "rows.xlsx")
    assert [(row.split, *row.texts) for row in rows_of(tmp_path, "rows.xlsx", split="paths")] == [
        *(("train", text) for text in ("1984", "0.1", "007")),
        *(("test", text) for text in ('two\n"lines"', "2024-02-01")),
    ]


def test_the_members_of_a_tar_need_not_be_adjacent_on_a_local_disk(tmp_path):
    members = [
        ("a.jpg", b"A"),
        ("b.jpg", b"B"),
        ("b.txt", b"a cat"),
        ("c.txt", b"a cow"),
        ("a.txt", b"a dog"),
        ("c.png", b"C"),
    ]
    rows = rows_from(tmp_path, "rows.tar", tar_of(*members))
    assert pairs(rows) == [(b"A", "a dog"), (b"B", "a cat"), (b"C", "a cow")]


def test_a_tar_that_can_only_be_streamed_says_that_members_are_not_adjacent(tmp_path):
    with tarfile.open(tmp_path / "rows.tar.gz", "w:gz") as archive:
        for name in ("a.jpg", "b.jpg", "b.txt", "a.txt"):
            archive.addfile(tarfile.TarInfo(name))
    assert "'a' are not adjacent" in read(tmp_path, "rows.tar.gz")[1]


@pytest.mark.parametrize("between", [[], [("b.jpg", b"B"), ("b.txt", b"a cat")]], ids=["adjacent", "apart"])
def test_samples_of_one_name_in_a_tar_are_two_rows(tmp_path, between):
    rows = rows_from(
        tmp_path, "rows.tar", tar_of(("a.jpg", b"1"), ("a.txt", b"one"), *between, ("a.jpg", b"2"), ("a.txt", b"two"))
    )
    assert [pair for pair in pairs(rows) if pair[0] != b"B"] == [(b"1", "one"), (b"2", "two")]


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl", "rows.parquet"])
def test_a_column_of_media_that_is_not_used_is_warned_of(tmp_path, name):
    frame = pd.DataFrame(TABLE | {"mask": ["a.png", "b.png"], "url": ["https://example.org/a.jpg"] * 2})
    frame.to_csv(tmp_path / "rows.csv")
    frame.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "rows.parquet")
    warned = read(tmp_path, name)[1]
    assert "'mask' looks like media" in warned and "'url'" not in warned
    assert read(tmp_path, name, ignore=["mask"])[1] == read(tmp_path, name, hint="mask")[1] == ""


def test_braces_name_several_files(tmp_path):
    write_files(tmp_path, {f"{name}.csv": f"media,caption\n{name}.jpg,x\n" for name in ("train", "val", "other")})
    assert [row.media for row in rows_of(tmp_path, "{train,val}.csv")] == [["train.jpg"], ["val.jpg"]]
