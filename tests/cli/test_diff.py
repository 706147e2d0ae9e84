import hashlib
import html
import random
import re
import shutil
from collections import Counter

import numpy as np
import pytest

from mm_assets.shards.dataset import Dataset
from mm_assets.shards.version import Reject
from tests.cli.running import run
from tests.columns import ALL, edit_code, with_columns
from tests.projects import TASKS, Project, clip, picture, tiny_t5
from tests.published import Row, chat, latent_of, publish
from tests.report.tables import Table
from tests.s3 import s3  # noqa: F401


def diff(old, new, *flags):
    ended = run(".", "diff", getattr(old, "path", old), getattr(new, "path", new), *flags)
    assert ended.status == 0, ended.stderr
    return ended.json() if flags else ended.stdout


def changes(old, new):
    """By key, each change as its `what`, `name`, `old` and `new`."""
    rows = diff(old, new, "--json")["changed"]
    return {row["key"]: [tuple(change.values()) for change in row["changes"]] for row in rows}


def whats(old, new):
    return {key: {" ".join(filter(None, c[:2])) for c in found} for key, found in changes(old, new).items()}


def reported(result):
    """The counts in the report's section on changes, by their labels."""
    page = Dataset(result.path).storage.read("report.html").decode()
    section = page.partition('<section id="changes">')[2].partition("</section>")[0]
    tiles = re.findall(r'<span class="quiet">([^<]*)</span><b>(\d+)</b>', section)
    groups = re.findall(r'<h3 class="text">([^<]*?)\s*<span class="quiet">\((?:\d+ of )?(\d+)\)', section)
    return {html.unescape(label): int(count) for label, count in [*groups, *tiles] if int(count)}


@pytest.mark.parametrize(("seed", "task"), list(enumerate(TASKS)))
def test_after_random_edits_diff_and_the_report_name_exactly_the_edited_rows(tmp_path, seed, task):
    draw, talks = random.Random(seed), task == "conversation"
    project = Project(tmp_path / "p", task, rows=14, keyed=True, source={"keep": ["score"]}, max_rejected=1)
    before, hidden = project.build(), {}
    edits = {
        "conversation" if talks else "caption": lambda n: project.set_text(n, f"text {draw.random()}"),
        "media": project.replace_file,
        "media name": project.rename_file,
        "column": lambda n: project.rows[n].update(score=draw.random()),
    }
    if task == "control":
        edits["hint"] = lambda n: project.replace_file(n, picture(draw.randrange(10**9), kind="PNG"), "hint")
    for _ in range(4):
        known = {row["id"] for row in project.rows}
        back = {key: hidden.pop(key) for key in list(hidden) if draw.random() < 0.6}
        usable = [row for row in project.rows if row["id"] not in {*hidden, *back}]
        gone, lost, *edited = draw.sample(usable, 2 + draw.randrange(5))
        expected = {row["id"]: set(draw.sample(sorted(edits), draw.choice([1, 1, 2, 3]))) for row in edited}
        for row in edited:
            for name in sorted(expected[row["id"]]):
                edits[name](project.rows.index(row))
        for file, content in back.values():
            file.write_bytes(content)
        hidden[lost["id"]] = project.file(lost), project.file(lost).read_bytes()
        project.file(lost).unlink()
        project.rows.remove(gone)
        draw.shuffle(project.rows)
        project.set(samples_per_shard=draw.choice([4, 4, 5]))
        project.add_rows(draw.randrange(1, 4))
        now = project.build()

        found = diff(before, now, "--json")
        assert {row["key"]: {change["what"] for change in row["changes"]} for row in found["changed"]} == expected
        assert sorted(found["added"]) == sorted({row["id"] for row in project.rows} - known | set(back))
        assert sorted(found["removed"]) == sorted([gone["id"], lost["id"]])
        assert (found["set_aside"], sorted(found["came_back"])) == ([lost["id"]], sorted(back))
        old, new = ({r["key"]: r["shard"] for r in Dataset(built.path).index().to_pylist()} for built in (before, now))
        moved = {key for key in old.keys() & new.keys() if old[key] != new[key]} - set(expected)
        assert {move["key"]: (move["old"], move["new"]) for move in found["moved"]} == {
            key: (old[key], new[key]) for key in moved
        }
        said = reported(now)
        kinds = Counter(name.replace("column", "column score") for names in expected.values() for name in names)
        assert {label[9:]: count for label, count in said.items() if label.startswith("Changed: ")} == kinds
        totals = [said.get(label, 0) for label in ("Added", "Removed", "Changed", "Only moved")]
        assert totals == [len(found["added"]), 2, len(expected), len(moved)]
        before = now


@pytest.mark.parametrize("task", ["diffusion", "clip"])
def test_a_later_caption_counts_and_the_rows_that_only_gain_its_fields_do_not(tmp_path, task):
    rows = [{"id": key, "media": "0.bmp", "caption": ["a cat"]} for key in "abc"]
    project = Table(tmp_path / "p", rows, {"0.bmp": picture(0)}, task)
    before = project.build()
    for old, new in [(["a cat"], ["a cat", "cat 1"]), (["a cat", "cat 1"], ["a cat", "cat 2"])]:
        project.rows[1]["caption"] = new
        project.save()
        now = project.build()
        assert changes(before, now) == {"b": [("caption", None, old, new)]}
        assert reported(now) == {"Changed": 1, "Changed: caption": 1}
        before = now


def test_each_turn_the_system_prompt_and_each_file_of_a_conversation_count(tmp_path):
    def version(*texts, system="", second=b"two"):
        row = Row("a", conversation=chat(*texts, system=system), media=[("jpg", b"one"), ("png", second)])
        return publish(tmp_path, [row, Row("b")], task="conversation")

    first = version("<image><image>", "Cats.", "Sure?", "Yes.")
    assert changes(first, version("<image><image>?", "Cats.", "Sure?", "No.", system="Be brief.")) == {
        "a": [
            ("conversation", "turn 1", "<image><image>", "<image><image>?"),
            ("conversation", "turn 4", "Yes.", "No."),
            ("conversation", "system", "", "Be brief."),
        ]
    }
    assert whats(first, version("<image><image>", "Cats.")) == {"a": {"conversation turn 3", "conversation turn 4"}}
    digests = (hashlib.sha256(content).hexdigest() for content in (b"two", b"2"))
    other_file = version("<image><image>", "Cats.", "Sure?", "Yes.", second=b"2")
    assert changes(first, other_file) == {"a": [("media", "1.png", *digests)]}


def test_settings_and_models_name_the_rows_that_they_reach(tmp_path):
    files = {"still.bmp": picture(0), "video.mp4": clip(1, frames=12)}
    project = Table.of_files(tmp_path / "p", files)
    before = project.build()
    for settings, name, still, video in [
        ({"media": {"clips": True}}, "media.clips", None, {"clips", "re-encoded media"}),
        ({"media": {"short_side": 48}}, "media.short_side", {"re-encoded media"}, {"re-encoded media"}),
        ({"text_encoder": {"model": str(tiny_t5(1))}}, "models.text", {"re-encoded text"}, {"re-encoded text"}),
        ({"layout": "plain"}, "layout", {"layout"}, {"layout"}),
        ({"validation": 1}, "validation", {"split"}, {"split"}),
    ]:
        project.set(**settings)
        now = project.build()
        assert whats(before, now) == {"video": video} | ({"still": still} if still else {})
        assert name in [setting["name"] for setting in diff(before, now, "--json")["settings"]]
        assert all(reported(now)[f"Changed: {kind}"] == 1 + bool(still) for kind in video)
        assert str(tiny_t5(1).parent) not in Dataset(now.path).storage.read("report.html").decode()
        before = now


def test_a_hint_is_told_from_a_new_quality(tmp_path):
    project = Project(tmp_path / "p", "control", rows=2, keyed=True)
    before = project.build()
    project.replace_file(0, picture(99, kind="PNG"), "hint")
    project.set(media={"quality": 50})
    assert whats(before, project.build()) == {"row-0": {"hint", "re-encoded media"}, "row-1": {"re-encoded media"}}


def test_made_columns_and_arrays_count_when_added_changed_and_removed(tmp_path):
    project = with_columns(tmp_path, {}, rows=2)
    plain = project.build()
    project.set(columns=ALL)
    made = project.build()
    added = {"column added brightness", "column added tint", "tensor added colour"}
    assert whats(plain, made) == {"row-0": added, "row-1": added}
    assert whats(made, plain)["row-0"] == {name.replace("added", "removed") for name in added}
    edit_code(project, "* scale", "* scale * 2")
    doubled = project.build()
    assert whats(made, doubled) == {"row-0": {"tensor colour"}, "row-1": {"tensor colour"}}
    assert reported(doubled) == {"Changed": 2, "Changed: tensor colour": 2}


@pytest.mark.parametrize(("old", "new"), [(None, 0.0), (0, 0.0), (-1, -2), (0.1, 0.1 + 2**-56), ("", None), (False, 0)])
def test_kept_values_that_look_alike_differ(tmp_path, old, new):
    first, second = (publish(tmp_path, [Row("a", kept={"x": value})], task="clip") for value in (old, new))
    assert changes(first, second) == {"a": [("column", "x", old, new)]}


@pytest.mark.parametrize("layout", ["nemo", "plain"])
def test_other_bytes_from_the_same_inputs_count_in_any_clip(tmp_path, layout):
    latent = latent_of("a", (16, 1, 4, 4))
    first, second = (
        publish(tmp_path, [Row("a"), Row("a", clip=1, latent=latent + error), Row("b")], layout=layout)
        for error in (0, 1 / 32)
    )
    assert whats(first, second) == {"a": {"re-encoded media"}}


def test_rejects_count_also_where_they_share_a_key(tmp_path):
    def version(*rejects):
        return publish(tmp_path, 1, task="clip", rejects=[Reject(*reject, "why") for reject in rejects])

    old = version(("a", 1, "missing"), ("b", 2, "missing"), ("c", 3, "missing"), ("row-0", 4, "duplicate_key"))
    new = version(("a", 1, "excluded"), ("c", 2, "missing"), *(("row-0", row, "duplicate_key") for row in (4, 5)))
    found = diff(old, new, "--json")
    assert (found["added"], found["removed"], found["changed"]) == ([], [], [])
    assert {how: [reject["key"] for reject in rejects] for how, rejects in found["rejects"].items()} == {
        "added": ["row-0"],
        "removed": ["b"],
        "changed": ["a"],
        "renumbered": ["c"],
    }
    assert "a: missing: why → excluded: why" in diff(old, new)


def test_any_form_of_a_dataset_will_do_and_equal_tars_are_not_read(tmp_path, s3):  # noqa: F811
    rows = [Row(f"row-{number}", tensors={"dino": np.zeros(2)}) for number in range(8)]
    publish(tmp_path / "out", rows, task="clip")
    assert diff(tmp_path / "out", tmp_path / "out/current").endswith("\nNo difference.\n")
    rows[7].tensors = {"dino": np.ones(2)}
    publish(f"{s3}/out", rows, task="clip")
    shutil.copytree(tmp_path / "out/current", tmp_path / "copy", ignore=shutil.ignore_patterns("train-00000.tar"))
    assert whats(tmp_path / "copy", f"{s3}/out/current") == {"row-7": {"tensor dino"}}

    (tmp_path / "copy/train-00001.tar").write_bytes(b"cut")
    ended = run(tmp_path, "diff", "copy", f"{s3}/out", "--json")
    assert ended.status == 1 and "copy/train-00001.tar" in ended.json()["error"]
    ended = run(tmp_path, "diff", "out", "nowhere")
    assert ended.status == 2 and "no published dataset" in ended.stderr


def test_the_text_is_short_shows_where_a_long_caption_differs_and_cannot_steer_the_terminal(tmp_path):
    key, long = "a\x1b[2J\nremoved: 9", "word " * 200
    old = publish(tmp_path, [Row(key, captions=[f"{long}cat"])], task="clip")
    new = publish(tmp_path, [Row(key, captions=[f"{long}dog\x1b[1m"]), *[Row()] * 25], task="clip")
    text = diff(old, new)
    assert "added: 25\n" in text and "and 5 more" in text and "changed: 1 (caption 1)\n" in text
    assert re.search("caption: ….*word cat → ….*word dog", text)
    assert "\x1b" not in text and "\nremoved" not in text
    assert list(changes(old, new)) == [key]
