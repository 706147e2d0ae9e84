import copy
import hashlib
import os
import random
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from mm_assets.errors import BuildError, DatasetError
from mm_assets.publishing.rollback import roll_back
from mm_assets.shards.dataset import Dataset
from mm_assets.stages import conversations, pictures, text_embeddings, video_latents
from tests.columns import ALL, counts, edit_code, with_columns
from tests.projects import TASKS, Project
from tests.stages.steps import assert_sound, build_with, cut_short, files_in, work_of


class Stopped(Exception):
    pass


def column_changes(project, draw):
    def colour(**keys):
        return lambda: project.set(columns={"colour": {"use": "mine:colour", **keys}})

    def other_code():
        before, after = (
            re.search(r"frames\.mean\(\)[ +\d]*", (project.folder / "mine.py").read_text())[0],
            draw.randrange(30),
        )
        edit_code(project, before, f"frames.mean() + {after}")

    bounds = draw.choice([None, [draw.randrange(95, 125), None], [None, draw.randrange(140, 170)]])
    return {
        "bound": lambda: project.set(filters={"columns": {"brightness": bounds}}),
        "code": other_code,
        "options": colour(options={"scale": draw.choice([1, -1])}),
        "store": colour(store=draw.random() < 0.5),
        "frames": colour(short_side=draw.choice([16, 224])),
        "template": lambda: project.set(captions={"template": draw.choice([None, "{caption}, {tint}"])}),
        "another column": lambda: project.set(columns={"more": draw.choice([None, "mine:colour"])}),
    }


def change(project, draw):
    """Make one change, and return its name."""
    number = draw.randrange(len(project.rows))
    row, other = project.rows[number], draw.choice(project.rows)
    there = project.file(row).exists()

    def add_copy(**cells):
        project.rows.insert(number, row | cells)
        project.save()

    def rename():
        old = row["file"]
        project.rename_file(number)
        for twin in project.rows:
            twin["file"] = row["file"] if twin["file"] == old else twin["file"]
        project.save()

    def damage(how):
        if files := sorted(name for name in files_in(project.out) if name.startswith(("work/", "catalog/"))):
            how(project.out / draw.choice(files))

    def stop():
        raise Stopped

    def stopped_build():
        with pytest.raises(Stopped):
            build_with(project, draw.choice(["plan", "raw_parquet", "packed_shards"]), stop)

    def edit_during_build():
        with suppress(BuildError):
            build_with(project, draw.choice(["plan", "raw_parquet"]), lambda: project.replace_file(number))

    def exclude():
        keys = Dataset(project.out).index(["key"])["key"].to_pylist()
        (project.folder / "bad.txt").write_text("\n".join(draw.sample(keys, min(draw.randint(0, 2), len(keys) - 1))))
        project.set(exclude="bad.txt")

    def undo():
        project.rows, project.settings, files = copy.deepcopy(draw.choice(project.history))
        for file, content in files.items():
            file.write_bytes(content)
        project.save()
        project.set()

    def rollback():
        with suppress(DatasetError):
            roll_back(str(project.out), draw.choice(sorted(int(path.name) for path in project.out.glob("versions/*"))))

    changes = {
        "undo": undo,
        "undo too": undo,
        "delete work": lambda: shutil.rmtree(project.out / "work", ignore_errors=True),
        "rollback": rollback,
        "exclude": exclude,
        "caption": lambda: project.set_text(number, f"a bird {draw.randrange(1000)}"),
        "another row's caption": lambda: project.set_text(number, other["text"]),
        "blank caption": lambda: project.set_text(number, " "),
        "add": lambda: project.add_rows(draw.randint(1, 4), at=number),
        "remove": lambda: project.remove_row(number),
        "same row again": add_copy,
        "same file again": lambda: add_copy(id=f"copy-{draw.random()}", text=f"a dog {draw.randrange(1000)}"),
        "reorder": lambda: (draw.shuffle(project.rows), project.save()),
        "validation": lambda: project.set(validation=draw.choice([0, 0.3, 0.6])),
        "shard size": lambda: project.set(samples_per_shard=draw.choice([3, 4, 7])),
        "short side": lambda: project.set(media={"short_side": draw.choice([16, 32])}),
        "layout": lambda: project.set(layout=draw.choice(["nemo", "plain"])),
        "keep": lambda: project.set(source={"keep": draw.choice([[], ["score"]])}),
        "filter": lambda: project.set(filters={"columns": {"score": draw.choice([None, [1, None]])}}),
        "lose": lambda: damage(os.remove),
        "cut": lambda: damage(cut_short),
        "lose tar": lambda: [tar.unlink() for tar in sorted(project.out.glob("current/*.tar"))[:1]],
        "stopped build": stopped_build,
    }
    if there:
        changes |= {
            "touch": lambda: os.utime(project.file(row)),
            "replace": lambda: project.replace_file(number),
            "spoil": lambda: project.replace_file(number, b"<html>Not found</html>"),
            "rename": rename,
            "edit during a build": edit_during_build,
            "delete": project.file(row).unlink,
        }
    else:
        changes |= {"appear": lambda: (project.file(row).touch(), project.replace_file(number))}
    if (project.folder / "mine.py").exists() and draw.random() < 0.5:
        changes = column_changes(project, draw)
    name = draw.choice(sorted(changes))
    changes[name]()
    return name


def remember(project):
    """For `undo`."""
    files = {file: file.read_bytes() for file in (*project.folder.glob("media/*"), *project.folder.glob("mine.py"))}
    project.history = [*getattr(project, "history", []), copy.deepcopy((project.rows, project.settings, files))]


def held_by_versions(project):
    """The captions, and each media's digest with the size that it was made at, of every tar that is whole."""
    held = set()
    for dataset in map(Dataset, project.out.glob("versions/*")):
        tars = {tar.name: hashlib.sha256(tar.read_bytes()).hexdigest() for tar in Path(dataset.path).glob("*.tar")}
        whole = {shard.name for shard in dataset.manifest.shards if tars.get(shard.name) == shard.sha256}
        for row in (row for row in dataset.index().to_pylist() if row["shard"] in whole):
            held |= {row["caption"], (row["media_digest"], dataset.manifest.recipe["media"]["short_side"])}
    return held


@pytest.fixture
def encoded(monkeypatch):
    """What the stages have asked their encoders for, in the form of `held_by_versions`."""
    asked = set()

    def watch(module, name):
        make = getattr(module, name)

        def watched(run, wanted, *more):
            for item in wanted.values():
                ref = item.media[0] if hasattr(item, "media") else item
                asked.add(item if isinstance(item, str) else (ref.digest, run.recipe.media.short_side))
            return make(run, wanted, *more)

        monkeypatch.setattr(module, name, watched)

    for place in (
        (text_embeddings, "_encode"),
        (video_latents, "_encode"),
        (pictures, "_convert"),
        (conversations, "_check"),
    ):
        watch(*place)
    return asked


def changed_and_built(project, draw, encoded):
    """The dry run and the build after a few changes. Nothing that a kept version held was encoded."""
    remember(project)
    print([change(project, draw) for _ in range(draw.randint(1, 4))])
    held, status = held_by_versions(project), project.status()
    encoded.clear(), counts(project)
    result = project.build()
    assert not encoded & held
    assert counts(project).total() == sum(result.computed.values())
    latest = max(int(path.name) for path in project.out.glob("versions/*"))
    assert (result.version != latest) == any("rolled back" in warning for warning in result.warnings)
    assert_sound(project, replace(result, path=str(project.out / f"versions/{latest}"), rows=len(project.rows)))
    again = project.build()
    assert (work_of(again), sum(again.computed.values()), again.version) == ((0, 0, 0), 0, result.version)
    return status, result


# Between them, the two tests have each task with a key column and without. The variable asks for a longer search.
SEEDS = range(int(os.environ.get("MM_ASSETS_TEST_SEEDS", 4)))


@pytest.mark.parametrize("seed", SEEDS)
def test_any_changes_give_the_samples_of_a_build_from_nothing(tmp_path, encoded, seed):
    draw = random.Random(seed)
    project = Project(tmp_path / "p", TASKS[seed % 4], keyed=seed % 8 < 4, max_rejected=1.0)
    project.build()
    assert encoded
    for _ in range(5):
        status, result = changed_and_built(project, draw, encoded)
        # The dry run takes a file that it has not decoded to be good.
        assert result.texts_encoded == status.texts_to_encode
        assert result.media_encoded <= status.media_to_encode <= result.media_encoded + spoiled(project)


def spoiled(project):
    return sum(project.file(row).exists() and project.file(row).stat().st_size < 100 for row in project.rows)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_changes_with_columns_give_the_samples_of_a_build_from_nothing(tmp_path, encoded, seed):
    draw = random.Random(1000 + seed)
    project = with_columns(tmp_path, ALL, TASKS[seed % 4], keyed=seed % 8 >= 4, rows=12, max_rejected=1.0)
    project.build()
    for _ in range(4):
        status, result = changed_and_built(project, draw, encoded)
        assert all(result.computed[name] <= most for name, most in status.to_compute.items())
        assert result.texts_encoded <= status.texts_to_encode and result.media_encoded <= status.media_to_encode
