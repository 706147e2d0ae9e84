"""Each mistake gets exit status 2 and a short message, and leaves no trace."""

import os

import pytest
import yaml

from tests.cli.running import run, write_pictures
from tests.models import fake_hub, save_t5

HOOKS = """
import sys
def fails(frame): return frame["absent"]
def forgets(frame): pass
def leaves(frame): sys.exit(0)
"""


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return str(save_t5(tmp_path_factory.mktemp("t5")))


@pytest.fixture(scope="module", autouse=True)
def empty_hub(tmp_path_factory):
    with fake_hub(tmp_path_factory.mktemp("hub")):
        yield


@pytest.fixture
def folder(tmp_path):
    write_pictures(tmp_path)
    (tmp_path / "mine.py").write_text(HOOKS)
    (tmp_path / "empty.csv").write_text("media,caption\n")
    (tmp_path / "unmounted").symlink_to("nowhere")
    (tmp_path / "ring").symlink_to("ring")
    return tmp_path


def write_recipe(folder, t5, changes):
    recipe = {"name": "mine", "source": {"path": "rows.csv"}, "output": "out", "text_encoder": {"model": t5}}
    for place, value in changes.items():
        section, _, key = place.rpartition(".")
        (recipe.setdefault(section, {}) if section else recipe)[key] = value
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))


def assert_refused(folder, arguments, words):
    before = sorted(os.listdir(folder))
    ended = run(folder, *arguments, "--json")
    assert ended.status == 2, ended.stderr
    assert words in ended.stderr and words in ended.json()["error"]
    assert len(ended.stderr.splitlines()) <= 5 and "Traceback" not in ended.stderr
    assert sorted(set(os.listdir(folder)) - {"__pycache__"}) == before


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"media.shortside": 256}, "Did you mean `media.short_side`?"),
        ({"task": "difusion"}, "should be 'diffusion', 'clip'"),
        ({"media.size": [100, 100]}, "use [96, 96]"),
        ({"source.path": "gone.csv"}, "gone.csv is not there"),
        ({"source.path": "empty.csv"}, "has no rows"),
        ({"source.caption": "text"}, "Its columns are: 'media', 'caption'"),
        ({"source.keep": ["score"]}, "no column 'score' for source.keep"),
        ({"source.root": "elsewhere"}, "source.root"),
        ({"source.asset": ["my table"]}, "source.asset: should be made of letters"),
        ({"source.transform": "mine.py"}, "module:function"),
        ({"source.transform": "yours:tidy"}, "Put yours.py in"),
        ({"source.transform": "mine:tidy"}, "has no function 'tidy'"),
        ({"source.transform": "mine:fails"}, "mine.py, line 3: KeyError"),
        ({"source.transform": "mine:forgets"}, "should return a DataFrame"),
        ({"source.transform": "mine:leaves"}, "SystemExit"),
        ({"text_encoder.model": "team/absent"}, "team/absent is no folder"),
        ({"text_encoder.model": "./models/t5"}, "There is no folder"),
        ({"video_encoder.model": "dtc"}, "dtc is no folder"),
        ({"video_encoder.model": "mine:make"}, "has no function 'make'"),
        ({"output": "rows.csv"}, "rows.csv is a file. Set `output`"),
        ({"output": "rows.csv/out"}, "rows.csv is a file. Set `output`"),
        ({"output": "unmounted/out"}, "is a link to nowhere"),
        ({"output": "ring"}, "Set `output`"),
        ({"output": "o" * 300}, "Set `output`"),
        ({"output": "ftpx://bucket/out"}, "no file system"),
    ],
    ids=lambda value: str(value)[:40] if isinstance(value, dict) else "",
)
def test_a_wrong_recipe_is_refused_before_the_output_is_touched(folder, t5, changes, words):
    write_recipe(folder, t5, changes)
    assert_refused(folder, ["build", "recipe.yaml"], words)


def test_an_output_that_the_user_may_not_write_to_is_refused(folder, t5, monkeypatch):
    (folder / "theirs").mkdir(0o555)
    if os.geteuid() == 0:
        # No mode stops root.
        monkeypatch.setattr(os, "access", lambda path, mode, **_: bool(os.stat(path).st_mode & 0o200))
    write_recipe(folder, t5, {"output": "theirs/out"})
    assert_refused(folder, ["build", "recipe.yaml"], "may not write to")
    assert not os.listdir(folder / "theirs")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("build", "Missing argument"),
        ("bild recipe.yaml", "No such command"),
        ("build absent.yaml", "`mm-assets init SOURCE` writes one"),
        ("build absent.yaml --limit 0", "--limit"),
        ("build rows.csv", "`mm-assets init SOURCE` writes one"),
        ("plan 0.jpg", "not UTF-8 text"),
        ("plan .", "Is a directory"),
        ("verify absent", "no published dataset"),
        ("pin rows.csv", "no published dataset"),
        ("init absent.csv", "is not there"),
        ("init rows.csv --output mine.py", "--force"),
        ("init rows.csv --output . --force", "is a folder"),
        ("init rows.csv --output mine.py/recipe.yaml", "mine.py is a file"),
        ("init rows.csv --task conversation", "no column 'conversations'"),
        ("demo rows.csv", "rows.csv is a file"),
        ("demo --task audio", "'conversation'"),
    ],
)
def test_a_wrong_call_is_refused(folder, call, words):
    assert_refused(folder, call.split(), words)


def test_without_json_a_mistake_leaves_standard_output_empty(folder):
    ended = run(folder, "build", "absent.yaml")
    assert (ended.status, ended.stdout) == (2, "")
    assert ended.stderr.startswith("error: Cannot read the recipe absent.yaml")
