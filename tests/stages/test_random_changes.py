import os
import random

import pytest

from tests.projects import TASKS, Project
from tests.stages.steps import assert_sound, build_with, cut_short, files_in, work_of


class Stopped(Exception):
    pass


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
        if files := sorted(name for name in files_in(project.out) if name.startswith("work/")):
            how(project.out / draw.choice(files))

    def stop():
        raise Stopped

    def stopped_build():
        with pytest.raises(Stopped):
            build_with(project, draw.choice(["plan", "raw_parquet", "packed_shards"]), stop)

    changes = {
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
            "delete": project.file(row).unlink,
        }
    else:
        changes |= {"appear": lambda: (project.file(row).touch(), project.replace_file(number))}
    name = draw.choice(sorted(changes))
    changes[name]()
    return name


@pytest.mark.parametrize("seed", range(int(os.environ.get("MM_ASSETS_TEST_SEEDS", 8))))
def test_any_changes_give_the_samples_of_a_build_from_nothing(tmp_path, seed):
    draw = random.Random(seed)
    project = Project(tmp_path / "p", TASKS[seed % 4], keyed=seed % 8 >= 4, max_rejected=1.0)
    project.build()
    for _ in range(4):
        print([change(project, draw) for _ in range(draw.randint(1, 4))])
        status, result = project.status(), project.build()
        assert_sound(project, result)
        # The dry run takes a file that it has not decoded to be good.
        assert result.texts_encoded == status.texts_to_encode
        assert 0 <= status.media_to_encode - result.media_encoded <= result.rejected_by_reason.get("unreadable", 0)
        again = project.build()
        assert (work_of(again), again.version) == ((0, 0, 0), result.version)
