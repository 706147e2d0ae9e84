"""Write the archive, `fingerprints.json` and `interface.json`, in a checkout of the release that has this folder:

    git worktree add ../release 6e73698 && cp -r tests/release ../release/tests/
    cd ../release && PYTHONPATH=. python -m tests.release.record

Then copy the three files back. Recording a later commit would hide what that commit broke, so it is refused.
"""

import csv
import json
import os
import re
import socket
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

import mm_assets
import mm_assets.training
from tests.cli.running import run
from tests.models import save_t5
from tests.projects import clip, picture
from tests.release import fingerprints, interface, stored

RELEASE = "6e73698"
CHECKOUT = stored.HERE.parent.parent
DOCUMENTED = [
    "mm_assets.definitions:defs",
    "mm_assets.encoders.models:CustomVideoModel",
    "mm_assets.grid:Grid",
    "mm_assets.training.conversation:Template",
    "mm_assets.training.energon:DiffusionTaskEncoder",
    "mm_assets.training.lightning:DataModule",
]
SOURCES = {
    "nemo": {"path": "rows.csv"},
    "plain": {"path": "rows.jsonl", "key": "id"},
    "clip": {"path": "rows.parquet", "key": "id"},
    "control": {"path": "rows.csv", "hint": "hint"},
    "conversation": {"path": "rows.json"},
}
DAMAGED = 5


def rows_of(task, count):
    """Rows whose media cells are pairs of a name and its bytes. Every fourth is a video, where the task takes one."""
    rows = []
    for number in range(count):
        moving = task in ("diffusion", "conversation") and number % 4 == 3
        file = (f"{number}.mp4", clip(number, 13)) if moving else (f"{number}.jpg", picture(number, kind="JPEG"))
        if number == DAMAGED:
            file = (file[0], b"not a picture")
        row, text = {"id": f"row-{number}", "score": number / 2}, f"a photo of cat {number:02}"
        if task == "conversation":
            kind = "video" if moving else "image"
            turns = [{"from": "human", "value": f"<{kind}>\nWhat is it?"}, {"from": "gpt", "value": text}]
            row |= {kind: file, "conversations": turns}
        else:
            row |= {"media": file, "caption": text, "other": f"a small dog {number:02}"}
        if task == "control":
            row["hint"] = (f"{number}-hint.png", picture(100 + number, (16, 12), "PNG"))
        rows.append(row)
    return rows


def write_table(path, rows):
    """Parquet holds the media's bytes. Any other table names files beside it."""
    path.parent.mkdir(exist_ok=True)

    def cell(value):
        if not isinstance(value, tuple):
            return value
        if path.suffix == ".parquet":
            return value[1]
        (path.parent / "media").mkdir(exist_ok=True)
        (path.parent / "media" / value[0]).write_bytes(value[1])
        return f"media/{value[0]}"

    rows = [{name: cell(value) for name, value in row.items()} for row in rows]
    if path.suffix == ".parquet":
        columns = dict.fromkeys(name for row in rows for name in row)
        pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in columns}), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "".join(json.dumps(row) + "\n" for row in rows))


def make_project(project, task):
    recipe = {
        "name": project.name,
        "task": task,
        "source": SOURCES[project.name] | {"keep": ["score"]},
        "output": "out",
        "samples_per_shard": 6,
        "validation": 0.25,
        "media": {"short_side": 32, "frames": 5},
        "filters": {"columns": {"score": [0.25, None]}, "min_side": 16},
    }
    if task == "diffusion":
        recipe |= {"layout": project.name, "text_encoder": {"model": "../t5"}}
    if project.name == "plain":
        recipe["source"]["caption"] = ["caption", "other"]
        recipe["media"]["clips"] = True
    write_table(project / recipe["source"]["path"], rows_of(task, 14))
    (project / "recipe.yaml").write_text(yaml.safe_dump(recipe))

    mm_assets.build(project / "recipe.yaml")
    assert run(project, "pin", "out/current").status == 0
    loader = stored.open_loader(task, project, seed=7)
    batches = iter(loader)
    next(batches), next(batches)
    state = loader.state_dict()
    state["datasets"][0]["path"] = "out/versions/1"
    batches.close()
    following = stored.passes(loader, 2)
    assert 0 < len(following[0]) < len(following[1])

    stored.replace_text(project, "a photo of cat 01", "a picture of a bird")
    result = mm_assets.build(project / "recipe.yaml")
    assert result.version == 2 and result.shards >= 3 and set(result.rejected_by_reason) == {"filtered", "unreadable"}
    samples = {version: stored.contents(project / "out/versions" / version) for version in "12"}
    assert all(splits["train"] and splits["val"] for splits in samples.values())
    (project / "expected.json").write_text(json.dumps({"state": state, "following": following, "samples": samples}))


def write_archive(root, private):
    """With no owner and no clock in its headers, and no match of the pattern `private` in its files."""

    def neutral(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    for file in filter(Path.is_file, root.rglob("*")):
        content = file.read_bytes() + (
            str(pq.read_table(file).to_pylist()).encode() if file.suffix == ".parquet" else b""
        )
        assert not (found := re.search(private, content)), f"{file} has {found[0]}"
    with tarfile.open(stored.ARCHIVE, "w:xz", format=tarfile.GNU_FORMAT, preset=9) as archive:
        for folder in sorted(root.iterdir()):
            archive.add(folder, folder.name, filter=neutral)


def record_outputs(root):
    # A short host name occurs in any run of bytes, so it counts only between the marks that text puts around a name.
    host = rf"""["'\s@]{re.escape(socket.gethostname())}["'\s:.]"""
    private = "|".join([host, *(re.escape(str(path)) for path in (root.parent, CHECKOUT, sys.prefix))]).encode()
    save_t5(root / "t5", d_model=16, d_ff=16, num_layers=1)
    for task in interface.TASKS:
        write_table(root / "fixed" / f"{task}.parquet", rows_of(task, 4))
    with mock.patch("socket.gethostname", return_value="builder"):
        for name, task in stored.PROJECTS.items():
            make_project(root / name, task)
    write_archive(root, private)


def record_fingerprints(root):
    builds = {name: fingerprints.build_fixed(root, name) for name in fingerprints.RECIPES}
    models = (*fingerprints.VIDEO_MODELS, "custom")
    return {
        "builds": {name: fingerprints.stored_fingerprints(project) for name, project in builds.items()},
        "video models": {model: fingerprints.video_model_fingerprint(root, model) for model in models},
        "hub model": fingerprints.hub_model_fingerprint(root),
    }


def record_interface(root):
    exported = [f"{module.__name__}:{name}" for module in (mm_assets, mm_assets.training) for name in module.__all__]
    return {
        "imports": {path: interface.callables(path) for path in exported + DOCUMENTED},
        "recipes": {name: interface.recipe_values(root, name) for name in interface.SAMPLE_RECIPES},
        "commands": interface.commands(),
        "dagster": {task: interface.dagster_names(root, task) for task in interface.TASKS},
        "printed": {name: interface.printed_fields(root / name) for name in interface.PRINTED},
        "published": {name: interface.published_fields(root / name) for name in interface.BUILDS},
        "batches": {name: interface.batch_fields(root / name) for name in interface.BUILDS},
    }


def lines(data, depth=3, indent=""):
    """JSON with one entry of each table on a line."""
    if not (depth and data and isinstance(data, dict)):
        return json.dumps(data)
    inner = indent + " "
    entries = (f"{inner}{json.dumps(name)}: {lines(value, depth - 1, inner)}" for name, value in data.items())
    return "{\n" + ",\n".join(entries) + f"\n{indent}}}"


def main():
    changed = subprocess.run(["git", "diff", "--quiet", RELEASE, "--", "mm_assets"], cwd=CHECKOUT).returncode
    if changed or Path(mm_assets.__file__).parent.parent != CHECKOUT:
        sys.exit(f"The mm_assets that is imported is not {RELEASE}'s. Run this in a checkout of that commit.")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"DAGSTER_HOME": scratch, "DAGSTER_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        record_outputs(Path(tempfile.mkdtemp(dir=scratch)))
        root = stored.unpack(Path(scratch, "unpacked"))
        (stored.HERE / "fingerprints.json").write_text(lines(record_fingerprints(root)) + "\n")
        (stored.HERE / "interface.json").write_text(lines(record_interface(root)) + "\n")


if __name__ == "__main__":
    main()
