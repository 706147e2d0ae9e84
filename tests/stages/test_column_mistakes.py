"""A mistake in a column gets a message that names the column, and nothing is published."""

import pytest

from mm_assets.errors import MMAssetsError
from tests.cli.running import run
from tests.columns import ALL, BRIGHTNESS, counts, edit_code, values, with_columns


def refusal(project, command="build"):
    ended = run(project.folder, command, "recipe.yaml")
    assert ended.status and "Traceback" not in ended.stderr and not (project.out / "current").exists()
    return ended.stderr


@pytest.mark.parametrize(
    ("columns", "said"),
    [
        ({"shine": "glow"}, ["shine", "module:"]),
        ({"shine": "nowhere:brightness"}, ["`shine`", "nowhere"]),
        ({"shine": "mine:brightnes"}, ["`shine`", "no function or class 'brightnes'"]),
        ({"shine": {"uses": "mine:brightness"}}, ["shine", "use"]),
        ({"shine": {"use": "mine:tint", "needs": ["color"]}}, ["shine", "color"]),
        ({"a": {"use": "mine:tint", "needs": ["b"]}, "b": {"use": "mine:tint", "needs": ["a"]}}, ["`b` needs `a`"]),
        ({"a": {"use": "mine:tint", "needs": ["a"]}}, ["`a` needs `a`"]),
        ({"../up": "mine:brightness"}, ["../up", "letter"]),
        ({"shine": "mine:colour", "Shine": "mine:colour"}, ["hine`", "spelling"]),
        *(
            ({name: "mine:brightness"}, [f"`{name}` has the name of"])
            for name in ("width", "latent", "id", "captions", "plan")
        ),
    ],
)
def test_a_wrong_recipe_is_refused_before_anything_is_written(tmp_path, columns, said):
    project = with_columns(tmp_path, columns, "diffusion", rows=2)
    for command in ("plan", "build"):
        message = refusal(project, command)
        assert all(words in message for words in said), message
    assert not project.out.exists()


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("[1.0]", "gave 1 results for 4 items"),
        ("1.0", "gave one float for 4 items"),
        ("__import__('pandas').DataFrame(np.eye(4))", "gave one DataFrame for 4 items"),
        ("'text'", "gave one str for 4 items"),
        ("[None for i in items]", "gave None for the row 'row-"),
        ("[[1, 2] for i in items]", "gave a list for the row"),
        ("[np.array(['a']) for i in items]", "gave an array of <U1"),
        ("[2**70 for i in items]", "beyond 64"),
        ("[score(i) or 'none' for i in items]", "and text in the row 'row-0'"),
        ("[score(i) or False for i in items]", "has bools in the row 'row-0', and floats"),
        ("[np.zeros(2, 'f4' if score(i) else 'f8') for i in items]", "arrays of float64 in the row 'row-0'"),
        ("[1 / (score(i) - 1) for i in items]", "failed on the row 'row-2', at mine.py, line"),
        ("[0.0] if len(items) == 1 else 1 / 0", "on none of them alone"),
    ],
)
def test_wrong_results_fail_the_step(tmp_path, body, said):
    code = f"\ndef score(item):\n    return item.columns['score']\n\ndef wrong(items):\n    return {body}\n"
    project = with_columns(tmp_path, {"odd": {"use": "mine:wrong", "needs": ["score"]}}, code=code, rows=4)
    with pytest.raises(MMAssetsError, match="The column `odd`") as raised:
        project.build()
    assert said in str(raised.value) and not (project.out / "current").exists()


@pytest.mark.parametrize("name", ["image", "video", "conversations"])
def test_a_conversations_own_columns_are_taken(tmp_path, name):
    assert f"`{name}` has the name of" in refusal(with_columns(tmp_path, {name: "mine:tint"}, "conversation", rows=1))


def test_a_failure_says_when_one_dirty_cell_has_made_a_needed_column_text(tmp_path):
    code = "\ndef high(items):\n    return [i.columns['score'] > 1 for i in items]\n"
    project = with_columns(tmp_path, {"high": {"use": "mine:high", "needs": ["score"]}}, code=code, rows=2)
    project.rows[0]["score"], project.rows[1]["score"] = "2.5", "#DIV/0!"
    project.save()
    assert "`score` is given as text, since not all its cells are plain numbers" in refusal(project)


def test_a_type_that_changes_between_shards_is_not_published(tmp_path):
    code = "\ndef wrong(items):\n    return [i.columns['score'] or 'none' for i in items]\n"
    columns = {"odd": {"use": "mine:wrong", "needs": ["score"]}}
    project = with_columns(tmp_path, columns, code=code, rows=2, samples_per_shard=1)
    assert "The column `odd` has floats in the shard" in refusal(project)


@pytest.mark.parametrize("size", [1, 4])
def test_zero_stands_for_a_float_among_floats(tmp_path, size):
    code = "\ndef kept(items) -> list[float]:\n    return [max(0, i.columns['score']) for i in items]\n"
    columns = {"kept": {"use": "mine:kept", "needs": ["score"]}}
    project = with_columns(tmp_path, columns, code=code, rows=3, samples_per_shard=size)
    assert list(map(repr, sorted(values(project.build(), "kept").values()))) == ["0.0", "0.5", "1.0"]


@pytest.mark.parametrize(
    ("settings", "code", "said"),
    [
        ({"filters": {"columns": {"tint": [0, 1]}}}, "", "`tint` gives text, and filters.columns takes numbers"),
        ({"filters": {"columns": {"colour": [0, 1]}}}, "", "`colour` gives arrays"),
        ({"captions": {"template": "{caption} {colour}"}}, "", "`colour` gives arrays, which cannot be part of"),
        ({"columns": {"tint": {"options": {"size": 1}}}}, "", "`tint` cannot be used. mine:tint does not fit"),
        ({}, "\nimport no_such_package\n", "no_such_package"),
        ({}, "\ndef broken(:\n", "is not valid Python"),
    ],
)
def test_a_column_that_does_not_fit_its_use_is_named(tmp_path, settings, code, said):
    project = with_columns(tmp_path, ALL, code=code, rows=2)
    project.set(**settings)
    assert said in refusal(project)


def test_a_passing_failure_keeps_the_shards_that_were_finished(tmp_path):
    code = """
def flaky(items):
    if (Path(__file__).parent.parent / "calls").exists() and (Path(__file__).parent / "outage").exists():
        raise ConnectionError("no answer")
    return brightness(items)
"""
    project = with_columns(tmp_path, {"brightness": "mine:flaky"}, code=code, rows=8)
    (project.folder / "outage").touch()
    assert "ConnectionError: no answer" in refusal(project)
    (project.folder / "outage").unlink()
    assert project.build().computed == {"brightness": 4}
    assert counts(project) == {"brightness": 8}


def test_code_that_is_edited_during_a_build_stores_nothing_under_the_old_digest(tmp_path):
    from tests.stages.steps import build_with

    project = with_columns(tmp_path, BRIGHTNESS, rows=2)
    with pytest.raises(MMAssetsError, match="`brightness` has changed since the plan"):
        build_with(project, "raw_parquet", lambda: edit_code(project, "frames.mean()", "frames.max()"))
    assert not counts(project)
