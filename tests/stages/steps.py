"""Builds that are checked, or taken one stage at a time."""

import hashlib
import os
from pathlib import Path

from mm_assets.engine.running import StageCall, output_of, run_shard
from mm_assets.planning.plan import make_plan
from mm_assets.publishing.dataset import publish
from mm_assets.shards.dataset import Dataset
from mm_assets.shards.verify import verify
from tests.projects import assert_same_samples

_BUILT = {}


def work_of(result):
    return result.texts_encoded, result.media_encoded, result.shards_written


def assert_sound(project, result):
    """The version verifies, has each row once, and holds what a build from nothing does."""
    assert verify(result.path).problems == []
    dataset = Dataset(result.path)
    packed, rejected = set(dataset.index(["key"])["key"].to_pylist()), dataset.rejects()["row"].to_pylist()
    assert len(packed) + len(set(rejected)) == len(packed) + len(rejected) == len(project.rows) == result.rows
    assert_same_samples(result.path, _from_nothing(project))


def _from_nothing(project):
    """Built once for each content of the project's files, since many tests change only the output or an mtime."""
    digest = hashlib.sha256(os.fsencode(project.folder))
    for entry in sorted(set(project.folder.iterdir()) - {project.out}):
        for file in sorted(entry.rglob("*")) if entry.is_dir() else [entry]:
            digest.update(os.fsencode(file) + (file.read_bytes() if file.is_file() else b""))
    if digest.digest() not in _BUILT:
        _BUILT[digest.digest()] = project.from_nothing()
    return _BUILT[digest.digest()]


def files_in(folder):
    """Each file's size and mtime, by relative path."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {path.relative_to(folder).as_posix(): (path.stat().st_size, path.stat().st_mtime_ns) for path in paths}


def size_of(folder):
    """Hard links count once."""
    return sum({(folder / name).stat().st_ino: size for name, (size, _) in files_in(folder).items()}.values())


def cut_short(file):
    os.truncate(file, file.stat().st_size // 2)


def flip_bit(file, mark, distance):
    """As a disk does it: the size and the mtime stay. The bit is `distance` bytes from the first `mark`."""
    before, content = file.stat(), bytearray(file.read_bytes())
    content[content.index(mark) + distance] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def build_with(project, after, disturb):
    """One build, in which `disturb` is called once the stage `after` is done. Returns the version's path."""
    pipeline = project.pipeline
    plan = make_plan(pipeline, pipeline.models()).plan
    if after == "plan":
        disturb()
    for stage in pipeline:
        for shard in plan.by_name:
            run_shard(StageCall(pipeline, plan, stage.name, stage.model()), shard)
        if after == stage.name:
            disturb()
    return publish(pipeline, output_of(project.recipe)).path
