"""`${NAME}` in a recipe's paths."""

import os
import pickle
import shutil
from functools import reduce

import pytest
import yaml

from mm_assets.errors import RecipeError
from mm_assets.recipe import Recipe, load_recipe
from mm_assets.sources.files import find_files
from mm_assets.starters.init import write_recipe
from tests.projects import Project, picture, samples_of
from tests.s3 import objects, s3  # noqa: F401

KEYS = """
    source.path source.root output exclude model compute.address text_encoder.model text_encoder.tokenizer
    text_encoder.subfolder video_encoder.model video_encoder.subfolder
"""


@pytest.fixture(autouse=True)
def unset(monkeypatch):
    monkeypatch.delenv("PLACE", raising=False)


@pytest.fixture
def load(tmp_path):
    def load(**keys):
        data = {"name": "mine", "source": {"path": "rows.csv"}, "output": "out"}
        for key, value in keys.items():
            *sections, name = key.split(".")
            reduce(lambda section, inner: section.setdefault(inner, {}), sections, data)[name] = value
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(data))
        return load_recipe(tmp_path / "recipe.yaml")

    return load


@pytest.mark.parametrize("key", KEYS.split())
def test_a_path_takes_a_variable_and_is_refused_without_it(load, monkeypatch, key):
    with pytest.raises(RecipeError, match=f"`{key}` needs .* PLACE, which is not set. Run `export PLACE="):
        load(**{key: "${PLACE}/a"})
    monkeypatch.setenv("PLACE", "")
    with pytest.raises(RecipeError, match="PLACE, which is empty"):
        load(**{key: "${PLACE}/a"})
    monkeypatch.setenv("PLACE", r"/data/\1")
    assert reduce(getattr, key.split("."), load(**{key: "${PLACE}/a"})) == r"/data/\1/a"


def test_so_do_reused_outputs_and_a_built_in_columns_model_and_endpoint_but_no_text(load, monkeypatch):
    monkeypatch.setenv("PLACE", "http://localhost:1")
    options = {"model": "${PLACE}", "endpoint": "${PLACE}/v1", "prompt": "${PLACE}"}
    columns = {"said": {"use": "caption", "options": options}, "own": {"use": "mine:own", "options": options}}
    recipe = load(reuse=["a", "${PLACE}/b"], columns=columns, captions={"prefix": "${PLACE}", "template": "${price}"})
    assert recipe.reuse == ("a", "http://localhost:1/b") and load(reuse="${PLACE}").reuse == ("http://localhost:1",)
    assert recipe.columns["said"].options == options | {
        "model": "http://localhost:1",
        "endpoint": "http://localhost:1/v1",
    }
    assert recipe.columns["own"].options == options
    assert (recipe.captions.prefix, recipe.captions.template) == ("${PLACE}", "${price}")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("$PLACE/a$$b", "$PLACE/a$$b"),
        ("$${PLACE}/${PLACE}${PLACE}", "${PLACE}/xx"),
        ("$$${PLACE}", "$${PLACE}"),
        ("${a,b}-${1..3}", "${a,b}-${1..3}"),
        ("{${PLACE},b}", "{x,b}"),
    ],
)
def test_only_a_name_in_braces_is_a_variable(load, monkeypatch, typed, meant):
    monkeypatch.setenv("PLACE", "x")
    assert load(output=typed).output == meant


@pytest.mark.parametrize("typed", ["${PLACE:-../out}", "${oc.env:PLACE}", "${PLACE/out", "${}", "${my-place}"])
def test_another_form_makes_no_folder_of_its_name(load, typed):
    with pytest.raises(RecipeError, match=r"`output` has a `\$\{` that is not of the form"):
        load(output=typed)


@pytest.mark.parametrize("keys", [{"source": "x"}, {"output": ["a"]}, {"columns": ["a"]}, {"reuse": [{"a": "b"}]}])
def test_a_value_of_the_wrong_kind_is_still_explained(load, keys):
    with pytest.raises(RecipeError, match="is not a valid recipe"):
        load(**keys)


def test_patterns_work_around_a_variable_within_its_value_and_after_a_literal(load, monkeypatch, tmp_path):
    (tmp_path / "${x}").mkdir()
    for name in "abc":
        (tmp_path / "${x}" / f"{name}.csv").touch()
    for value, typed in [("a", "$${x}/{${PLACE},b}.csv"), ("${x}/{a,b}", "${PLACE}.csv")]:
        monkeypatch.setenv("PLACE", value)
        assert [file.name for file in find_files(load(**{"source.path": typed}))[0]] == ["a.csv", "b.csv"]


def test_a_value_is_expanded_once(load, monkeypatch):
    monkeypatch.setenv("PLACE", "${HOME}/$${a}")
    recipe = load(output="${PLACE}")
    for copy in (recipe, pickle.loads(pickle.dumps(recipe)), Recipe.model_validate(recipe.public())):
        assert (copy.output, copy.trial(1).output) == ("${HOME}/$${a}", "${HOME}/$${a}-trial")


def test_a_secret_from_the_environment_is_in_no_message_and_no_file(tmp_path, monkeypatch, load):
    monkeypatch.setenv("PLACE", "https://me:hunter2@127.0.0.1:1/media?token=hunter2")
    endpoint = {"said": {"use": "caption", "options": {"model": "m", "endpoint": "${PLACE}"}}}
    for keys in ({"columns": endpoint}, {"output": "${PLACE}/${UNSET_PLACE}"}, {"output": "${PLACE}\0"}):
        with pytest.raises(RecipeError) as raised:
            load(**keys)
        assert "hunter2" not in str(raised.value)
    project = Project(tmp_path / "p", "clip", rows=2, cells="bytes", source={"root": "${PLACE}"})
    assert "hunter2" in project.recipe.source.root and len(samples_of(project.build().path)) == 2
    assert not [file for file in project.out.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]


def test_an_output_under_the_variables_own_name_is_never_built_again_elsewhere(tmp_path, monkeypatch, caplog):
    project = Project(tmp_path / "p", "clip", rows=2, output="$${PLACE}/out")
    project.build()
    project.set(output="${PLACE}/out")
    assert project.build().path == str(project.folder / "${PLACE}/out/versions/1")
    assert "`output` is taken as typed" in caplog.text

    monkeypatch.setenv("PLACE", str(tmp_path))
    with pytest.raises(RecipeError, match=r"could mean the environment variable PLACE, or .*/\$\{PLACE\}/out"):
        project.build()
    shutil.move(project.out, tmp_path / "out")
    assert project.build().path == str(tmp_path / "out/versions/1")


def test_nor_is_one_in_a_bucket(tmp_path, monkeypatch, s3):  # noqa: F811
    project = Project(tmp_path / "p", "clip", rows=2, output=s3 + "/$${PLACE}")
    project.build()
    monkeypatch.setenv("PLACE", "run")
    project.set(output=s3 + "/${PLACE}")
    with pytest.raises(RecipeError, match=r"there is a dataset at s3://.*/\$\{PLACE\}"):
        project.build()
    assert not objects(f"{s3}/run")
    project.set(output=s3 + "/new/${PLACE}")
    assert project.build().path == f"{s3}/new/run/versions/1"


def test_init_spells_a_path_so_that_it_is_read_as_given(tmp_path, monkeypatch):
    monkeypatch.setenv("PLACE", "elsewhere")
    (folder := tmp_path / "${PLACE}").mkdir()
    (folder / "images").mkdir()
    (folder / "images/a.bmp").write_bytes(picture(0))
    (folder / "rows.csv").write_text("media,caption\na.bmp,a cat\n")
    written = write_recipe(str(folder / "rows.csv"), tmp_path / "${PLACE}.yaml", "clip")
    recipe = load_recipe(written.path)
    assert (recipe.source.path, recipe.output) == (str(folder / "rows.csv"), "${PLACE}-out")
    assert os.path.samefile(recipe.resolve(recipe.source.root), folder / "images")
