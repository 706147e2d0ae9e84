"""What a change costs a recipe with columns."""

import statistics

import pytest

from tests.cli.running import run_process
from tests.columns import ALL, BRIGHTNESS, counts, edit_code, pixels, values, with_columns
from tests.projects import picture, rejects_of
from tests.stages.steps import assert_sound, files_in, work_of

NOTHING = dict.fromkeys(ALL, 0)


@pytest.fixture
def project(tmp_path):
    project = with_columns(tmp_path, ALL, "diffusion", keyed=False)
    project.build()
    assert counts(project) == dict.fromkeys(ALL, 10)
    return project


def rebuilt(project):
    """The result, and the work as the user's own code counted it. The dry run must have foreseen no less."""
    counts(project)
    status, result = project.status(), project.build()
    computed = dict.fromkeys(result.computed, 0) | counts(project)
    assert result.computed == computed
    assert all(status.to_compute[name] >= computed[name] for name in computed)
    assert status.at_most or (status.texts_to_encode, status.media_to_encode) == work_of(result)[:2]
    assert_sound(project, result)
    return result, computed


def test_a_filter_saves_the_encoding_and_the_later_columns_and_a_new_bound_computes_nothing(tmp_path):
    # The filtered column is written last, and goes first.
    project = with_columns(tmp_path, {"colour": "mine:colour"} | BRIGHTNESS, rows=10)
    means = {key: still.mean() for key, still in pixels(project).items()}
    middle = statistics.median(means.values())
    project.set(filters={"columns": {"brightness": [float(middle), None]}})
    result, computed = rebuilt(project)
    assert (computed, result.media_encoded) == ({"brightness": 10, "colour": 5}, 5)
    assert rejects_of(result.path) == {key: "filtered" for key, mean in means.items() if mean < middle}

    project.set(filters={"columns": {"brightness": [0, None]}})
    result, computed = rebuilt(project)
    assert (computed, result.media_encoded, result.packed) == ({"brightness": 0, "colour": 5}, 5, 10)
    for bounds in ([None, float(middle)], [float(middle), None]):
        project.set(filters={"columns": {"brightness": bounds}})
        result, computed = rebuilt(project)
        assert (computed, result.packed) == ({"brightness": 0, "colour": 0}, 5)


@pytest.mark.parametrize(
    "change",
    [
        lambda project: project.rename_file(0),
        lambda project: project.set(samples_per_shard=7),
        lambda project: project.set(validation=0.5),
        lambda project: project.set(columns={"colour": {"use": "mine:colour", "batch_size": 2, "store": False}}),
        lambda project: (project.folder / "mine.py").touch(),
        lambda project: [file.unlink() for file in project.out.glob("work/*/*/receipt.json")],
    ],
    ids=["renamed file", "shard size", "split", "batch size and store", "touched code", "lost receipts"],
)
def test_a_change_that_leaves_the_inputs_alone_computes_and_encodes_nothing(project, change):
    change(project)
    result, computed = rebuilt(project)
    assert (computed, work_of(result)[:2]) == (NOTHING, (0, 0))


def test_a_new_caption_or_size_computes_nothing_and_a_new_file_only_its_own_values(project):
    project.set_text(0, "another")
    project.set(media={"short_side": 16})
    assert rebuilt(project)[1] == NOTHING
    project.replace_file(1)
    assert rebuilt(project)[1] == dict.fromkeys(ALL, 1)


def test_rows_with_equal_content_are_computed_once(tmp_path):
    project = with_columns(tmp_path, BRIGHTNESS, rows=4)
    project.replace_file(1, picture(0))
    assert rebuilt(project)[1] == {"brightness": 3}


@pytest.mark.parametrize(
    ("keys", "later"), [({"revision": "2"}, 0), ({"options": {"scale": 2}}, 10), ({"short_side": 16}, 10)]
)
def test_a_columns_own_keys_compute_it_again_and_a_later_one_only_if_its_needs_changed(project, keys, later):
    project.settings["columns"]["colour"] = {"use": "mine:colour", **keys}
    project.set()
    result, computed = rebuilt(project)
    assert (computed, work_of(result)[:2]) == (NOTHING | {"colour": 10, "tint": later}, (0, 0))


def test_edited_code_computes_again_and_encodes_only_what_its_new_values_change(project):
    project.set(captions={"template": "{caption} in {tint}"})
    before, _ = rebuilt(project)
    edit_code(project, "import json", "import json  # for the log")
    result, computed = rebuilt(project)
    assert (computed, work_of(result), result.version) == (dict.fromkeys(ALL, 10), (0, 0, 0), before.version)

    # Of equal length, and within the same second.
    edit_code(project, '"red"', '"tan"')
    reds = list(values(before, "tint").values()).count("red")
    result, computed = rebuilt(project)
    assert 0 < reds < 10 and list(values(result, "tint").values()).count("tan") == reds
    assert (computed, work_of(result)[:2]) == (dict.fromkeys(ALL, 10), (reds, 0))


def test_an_edit_of_a_module_that_the_code_imports_counts_too(tmp_path):
    code = "\nfrom scales import BY\n\ndef scaled(items):\n    return [BY for item in items]\n"
    project = with_columns(tmp_path, {"scaled": "mine:scaled"}, code=code, rows=2)
    for number in (1, 2):
        (project.folder / "scales.py").write_text(f"BY = {number}\n")
        assert set(values(project.build(), "scaled").values()) == {number}


def test_an_edited_source_cell_computes_only_the_row_that_needs_it(tmp_path):
    code = "\ndef length(items):\n    log('length', items)\n    return [len(i.columns['caption']) for i in items]\n"
    project = with_columns(tmp_path, {"length": {"use": "mine:length", "needs": ["caption"]}}, code=code, rows=3)
    project.build()
    project.set_text(1, "four")
    result, computed = rebuilt(project)
    assert (computed, values(result, "length")["row-1"]) == ({"length": 1}, 4)


def test_adding_and_removing_columns_encodes_nothing_and_leaves_none_of_their_files(tmp_path):
    project = with_columns(tmp_path, {}, "diffusion", rows=6)
    project.build()
    folders = {file.name for file in (project.out / "work").iterdir()}
    project.set(columns=ALL)
    assert work_of(rebuilt(project)[0])[:2] == (0, 0)
    assert set(ALL) <= {file.name for file in (project.out / "work").iterdir()}
    project.set(columns=None)
    assert work_of(rebuilt(project)[0])[:2] == (0, 0)
    assert {file.name for file in (project.out / "work").iterdir()} == folders
    assert not [path for path in files_in(project.out / "work") if any(name in path for name in ALL)]


def test_a_build_with_nothing_to_do_imports_neither_the_code_nor_torch(tmp_path):
    project = with_columns(tmp_path, BRIGHTNESS, "diffusion", "\nimport torch\n", rows=2)
    project.build()
    for command in ("plan", "build"):
        ended = run_process(project.folder, command, "recipe.yaml", python=["-X", "importtime"])
        imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
        assert ended.status == 0 and "numpy" in imported and "torch" not in imported
