import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mm_assets.engine.rows import Row
from mm_assets.errors import RecipeError
from mm_assets.recipe.model import Captions
from mm_assets.shards.layouts import read_diffusion
from mm_assets.stages.captions import captions_of
from tests.projects import assert_same_samples, picture, rejects_of
from tests.report.tables import Table, column_of, json_of, members_of, work_of


def cleaned(text, **options):
    return "".join(captions_of(Row("key", [], [text], {}, None, None), Captions(**options)))


def table(folder, rows, task="diffusion", **options):
    rows = [{"id": key, "media": f"{key}.bmp", **cells} for key, cells in rows.items()]
    return Table(folder / "p", rows, {row["media"]: picture(n) for n, row in enumerate(rows)}, task, **options)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cafe\u0301", "caf\u00e9"),
        ("\ufeff a\x00 \t\r\n cat\x1b\u00a0\u200b", "a cat"),
        ("👩\u200d🚀 می\u200cخواهم", "👩\u200d🚀 می\u200cخواهم"),
        ("\x1b[32ma red field\x1b[0m", "a red field"),
        ("\x1b[2K\x1b[?25l\x1b[1;38:5:9ma\x1b(B\x1b[m \x1b]8;;file:x\x1b\\cat\x1b]8;;\x07", "a cat"),
        ("a [32m] wall, [0m high", "a [32m] wall, [0m high"),
        ("Fish &amp; Chips, ２ m², <b>“NOW”</b>", "Fish &amp; Chips, ２ m², <b>“NOW”</b>"),
    ],
)
def test_safe_cleaning_changes_only_normal_form_control_characters_and_white_space(text, expected):
    assert cleaned(text) == expected


PIECES = ["&amp;", "amp;", "&lt;", "&#10;", "&#28;", "&nbsp;", "<b>", "Ã©", "â€™", "ﬁ", "２", "“", "\x1b[31m", "猫"]


@pytest.fixture(scope="module")
def prompt_clean():
    from diffusers.pipelines.wan.pipeline_wan import prompt_clean

    return prompt_clean


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*PIECES, *" \t\n\x1c\x85\u2028\u3000\u200ba"]) | st.text(max_size=3)).map("".join))
def test_wan_cleaning_is_that_of_wans_pipeline(prompt_clean, text):
    assert cleaned(text, clean="wan") == prompt_clean(text)


def test_another_cleaning_encodes_only_the_captions_that_it_changes(tmp_path):
    typed = {"plain": "a cat", "spaced": " a  dog ", "escaped": "cats &amp; dogs"}
    project = table(tmp_path, {key: {"caption": text} for key, text in typed.items()})
    assert column_of(project.build(), "caption") == typed | {"spaced": "a dog"}
    for clean, expected, texts in [("wan", {"spaced": "a dog", "escaped": "cats & dogs"}, 1), ("none", {}, 1)]:
        project.set(captions={"clean": clean})
        result = project.build()
        assert (column_of(result, "caption"), work_of(result)) == (typed | expected, (texts, 0))


def test_a_caption_that_cleaning_empties_is_no_caption_even_with_a_prefix(tmp_path):
    rows = {"good": {}, "blank": {"caption": " \u200b\x00"}, "null": {"caption": None}}
    project = table(tmp_path, rows, "clip", captions={"prefix": "style: "}, max_rejected=1)
    assert rejects_of(project.build().path) == {"blank": "no_caption", "null": "no_caption"}


def test_a_prefix_and_a_template_encode_texts_and_no_media(tmp_path):
    rows = {"a": {"caption": "a {cat}", "artist": "Monet", "year": 1890}, "b": {"caption": "a dog", "year": 1900}}
    project = table(tmp_path, rows)
    project.build()

    project.set(captions={"prefix": "TOK, "})
    result = project.build()
    assert (column_of(result, "caption"), work_of(result)) == ({"a": "TOK, a {cat}", "b": "TOK, a dog"}, (2, 0))

    project.set(captions={"template": "{caption} {artist} {{{year}}}"})
    result = project.build()
    assert column_of(result, "caption") == {"a": "TOK, a {cat} Monet {1890}", "b": "TOK, a dog {1900}"}
    assert work_of(result) == (2, 0)

    project.rows[1]["artist"] = "Klee"
    project.save()
    result = project.build()
    assert (json_of(result, "b")["caption"], work_of(result)) == ("TOK, a dog Klee {1900}", (1, 0))
    assert_same_samples(result.path, project.from_nothing())


def test_a_template_that_names_no_column_is_refused(tmp_path):
    with pytest.raises(RecipeError, match="painter"):
        table(tmp_path, {"a": {}}, "clip", captions={"template": "{caption} by {painter}"}).build()


@pytest.mark.parametrize("layout", ["nemo", "plain"])
def test_each_of_several_captions_gets_the_embedding_that_it_would_get_alone(tmp_path, layout):
    rows = {
        "many": {"caption": "a cat", "more": ["a dog", None, " ", "a red bird"]},
        "dog": {"caption": "a dog", "more": []},
        "bird": {"caption": "a red bird", "more": None},
    }
    project = table(tmp_path, rows, layout=layout)
    alone = project.build()
    embeddings = [read_diffusion(members_of(alone, key)).texts[0] for key in rows]

    project.set(source={"caption": ["caption", "more"]})
    result = project.build()
    assert work_of(result) == (0, 0)
    assert json_of(result, "many")["captions"] == ["a cat", "a dog", "a red bird"]
    assert column_of(result, "caption")["many"] == "a cat"
    for text, expected in zip(read_diffusion(members_of(result, "many")).texts, embeddings, strict=True):
        np.testing.assert_array_equal(text, expected)

    project.rows[0]["more"][0] = "a horse"
    project.save()
    result = project.build()
    assert work_of(result) == (1, 0)
    assert_same_samples(result.path, project.from_nothing())


def test_the_length_filter_drops_single_captions_and_a_row_only_with_its_last(tmp_path):
    rows = {"some": {"caption": ["cat", "a grey cat", "a cat asleep"]}, "none": {"caption": ["dog", "pup"]}}
    result = table(tmp_path, rows, "clip", filters={"caption_length": [5, None]}).build()
    assert json_of(result, "some")["captions"] == ["a grey cat", "a cat asleep"]
    assert rejects_of(result.path) == {"none": "filtered"}
