import csv
import gzip
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mm_assets.errors import RecipeError
from mm_assets.sources import text
from tests.sources.reading import pairs, rows_from, rows_of

CLEAN = 'media,caption\na.jpg,"Café, crème"\nb.jpg,„Gruß“\n'
EXPECTED = [("a.jpg", "Café, crème"), ("b.jpg", "„Gruß“")]
SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "semicolons": "media;caption\na.jpg;Café, crème\nb.jpg;„Gruß“\n",
    "tabs": "media\tcaption\na.jpg\tCafé, crème\nb.jpg\t„Gruß“\n",
    "sep line": "sep=|\nmedia|caption\na.jpg|Café, crème\nb.jpg|„Gruß“\n",
    "spaces after commas": 'media, caption\na.jpg, "Café, crème"\nb.jpg, „Gruß“\n',
    "blank rows": "\n" + CLEAN.replace("\nb", "\n\n,\n  \nb") + ",\n",
    "title": "My photos, 2024\n\n" + CLEAN,
    "padded title": "My photos,\n,\n" + CLEAN,
    "padded names": CLEAN.replace("media,caption", "MEDIA, Caption "),
    "empty last column": CLEAN.replace("\n", ",\n"),
    "joined with cat": CLEAN.replace("\nb", "\nmedia,caption\nb"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_alike_however_it_was_saved(tmp_path, form):
    assert pairs(rows_from(tmp_path, "t.csv", SAVED[form])) == EXPECTED


def test_cells_stay_as_typed(tmp_path):
    typed = ["NA", "null", "None", "007", "7", "1e5", "nan"]
    rows = rows_from(tmp_path, "t.csv", "id,media,caption\n" + "".join(f"{t},a.jpg,{t}\n" for t in typed), key="id")
    assert [(row.key, *row.texts) for row in rows] == [(t, t) for t in typed]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    captions=st.lists(st.text('é ,;\t"\r\n\0\u2028x', min_size=1, max_size=12), min_size=1, max_size=8),
    delimiter=st.sampled_from(",;\t"),
    block=st.integers(8, 40),
)
def test_what_the_csv_module_writes_comes_back_wherever_blocks_end(tmp_path_factory, captions, delimiter, block):
    expected = [(f"{number}.jpg", caption) for number, caption in enumerate(captions)]
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows([("media", "caption"), *expected * 20])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "BLOCK_BYTES", block)
        rows = rows_from(tmp_path_factory.getbasetemp(), "any.csv", content.getvalue(), encoding="utf-8")
    assert pairs(rows) == expected * 20


def test_windows_1252_is_found_when_its_first_accent_comes_late(tmp_path):
    content = "media,caption\n" + f"a.jpg,{'x' * 1000}\n" * 2500 + "z.jpg,café\n"
    assert rows_from(tmp_path, "t.csv", content.encode("cp1252"))[-1].texts == ["café"]


def test_a_windows_row_pasted_into_utf_8_is_shown(tmp_path):
    with pytest.raises(RecipeError, match=r"not text in utf-8, at .*c\.jpg,caf\\xe9"):
        rows_from(tmp_path, "t.csv", CLEAN.encode() + "c.jpg,café\n".encode("cp1252"), encoding="utf-8")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_wide_text_that_cannot_be_told_asks_for_its_encoding(tmp_path, encoding):
    with pytest.raises(RecipeError, match=r"source\.encoding"):
        rows_from(tmp_path, "t.csv", CLEAN.encode(encoding))
    assert pairs(rows_of(tmp_path, "t.csv", encoding=encoding)) == EXPECTED


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_table_too_large_for_a_guess_has_to_be_utf_8(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(text, "MAX_GUESSED_BYTES", 20)
    assert pairs(rows_from(tmp_path, "t.csv", pack(CLEAN.encode()))) == EXPECTED
    with pytest.raises(RecipeError, match=r"not text in utf-8.*source\.encoding"):
        rows_from(tmp_path, "t.csv", pack(CLEAN.encode("cp1252")))


def test_a_row_with_too_many_cells_is_set_aside_and_a_short_one_is_padded(tmp_path):
    long, short, whole = rows_from(tmp_path, "t.csv", "media,caption\na.jpg,red, round\nb.jpg\nc.jpg,fine\n")
    assert "Line 2 of the table has 3 cells" in long.fault.detail
    assert (short.texts, short.fault, whole.texts) == ([], None, ["fine"])


@pytest.mark.parametrize("later", ["plain", '"quoted"', 'a nail of 5"'])
def test_an_unclosed_quote_never_swallows_rows(tmp_path, later):
    with pytest.raises(RecipeError, match="line 3: a quote is not closed"):
        rows_from(tmp_path, "t.csv", f'media,caption\na.jpg,x\nb.jpg,"open\nc.jpg,y\nd.jpg,{later}\ne.jpg,z\n')


def test_quotes_in_a_tsv_that_was_never_quoted_are_text(tmp_path):
    captions = ['"Hello" she said', '"never closed', "plain", 'a nail of 5"']
    rows = rows_from(tmp_path, "t.tsv", "media\tcaption\n" + "".join(f"a.jpg\t{caption}\n" for caption in captions))
    assert [row.texts[0] for row in rows] == captions


def test_a_semicolon_table_may_have_decimal_commas(tmp_path):
    (row,) = rows_from(tmp_path, "t.csv", "media;caption;score\na.jpg;1,5;5,25\n", keep=["score"])
    assert (row.texts, row.columns) == (["1,5"], {"score": "5.25"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no rows"),
        ("media,caption\n", "has no rows"),
        ("Title\nmedia,captoin,n\na.jpg,x,1\n", "did you mean 'captoin'.*columns are: 'media', 'captoin', 'n'"),
        ("media,caption,caption\na.jpg,x,y\n", "2 columns named 'caption'"),
        (b"PK\x03\x04", "Save it as CSV"),
        ("<!DOCTYPE html><html>", "web page"),
        (gzip.compress(CLEAN.encode())[:-12], "cut short"),
    ],
)
def test_a_file_that_is_no_usable_table_says_why(tmp_path, content, message):
    with pytest.raises(RecipeError, match=message):
        rows_from(tmp_path, "t.csv", content)


def test_a_row_wider_than_the_others_is_set_aside_though_its_last_cell_is_blank(tmp_path):
    for end in ("", ","):
        lines = ["a.jpg,red, round,", "b.jpg,blue,x", "c.jpg,green,", "d.jpg,grey,"]
        shifted, *rest = rows_from(tmp_path, "t.csv", "media,caption,note\n" + f"{end}\n".join([*lines, ""]))
        assert "Line 2 of the table has" in shifted.fault.detail
        assert [(row.texts, row.fault) for row in rest] == [(["blue"], None), (["green"], None), (["grey"], None)]
    assert rows_from(tmp_path, "t.csv", "media,caption,note\na.jpg,red, round,\n")[0].fault.reason == "unreadable"


@pytest.mark.parametrize("url", ["https://x.org/p", "https://x.org/p.jpg"])
def test_a_line_of_a_caption_may_start_with_a_url_unless_the_media_are_urls(tmp_path, url):
    caption = f"Source:\n{url}, CC-BY"
    table = f'media,caption\na.jpg,"{caption}"\n'
    assert pairs(rows_from(tmp_path, "t.csv", table)) == [("a.jpg", caption)]
    with pytest.raises(RecipeError, match="line 2: a quote is not closed"):
        rows_from(tmp_path, "t.csv", table + "https://x.org/b,plain\n")
