import errno
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

from mm_assets.encoders.models import CustomVideoModel
from mm_assets.errors import BuildError
from mm_assets.recipe.model import VideoEncoderSettings
from mm_assets.shards.verify import verify
from mm_assets.stages import pictures
from tests.driving import drive
from tests.projects import Project, assert_same_samples, rejects_of, samples_of
from tests.stages.decoders import treacherous
from tests.stages.networks import Cramped, Overflowing, Pooling
from tests.stages.steps import assert_sound


def video_model(network, **settings):
    return {"video": CustomVideoModel(network, "network", VideoEncoderSettings(**settings))}


def test_a_full_disk_fails_the_build_and_spoils_nothing(tmp_path):
    mounting = ["unshare", "-rm", "mount", "-t", "tmpfs", "tmpfs", tmp_path]
    if not shutil.which("unshare") or subprocess.run(mounting, capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    command = ["unshare", "-rm", sys.executable, "-m", "tests.stages.full_disk", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_write_that_fails_is_no_bad_row(tmp_path):
    project = Project(tmp_path / "p", "conversation")
    project.build()
    project.add_rows(3)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError) as failure:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        try:
            project.build()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (failure.value.errno, verify(project.out).version, verify(project.out).problems) == (errno.EFBIG, 1, [])
    assert_sound(project, project.build())


def test_a_decoder_that_hangs_or_keeps_dying_costs_only_its_row(tmp_path, monkeypatch):
    project = Project(tmp_path / "p", "clip", rows=8, keyed=True, limits={"decode_seconds": 2})
    for row, order in zip(project.rows, ["hang", "crash", "once"], strict=False):
        row["file"] = project.file(row).rename(project.folder / f"{order}-.bmp").name
    project.save()
    with monkeypatch.context() as patch:
        patch.setattr(pictures, "picture_of", treacherous)
        result = project.build()
    assert (project.folder / "once-.seen").exists()
    assert rejects_of(result.path) == {"row-0": "unreadable", "row-1": "unreadable"}
    samples, expected = samples_of(result.path), samples_of(project.from_nothing())
    assert (len(samples), samples) == (6, {name: expected[name] for name in samples})
    # Neither a stall nor a kill from outside is the file's fault, so the next build tries both again.
    assert samples_of(project.build().path) == expected


def test_builds_of_unlike_recipes_into_one_output_never_publish_a_mixture(tmp_path):
    """These take no turns, as runs that people launch from the UI do not."""
    project, expected = Project(tmp_path / "p", "clip"), {}
    recipes = []
    for side in (16, 32):
        project.set(media={"short_side": side})
        recipes.append(project.recipe)
        expected[side] = samples_of(project.from_nothing())

    def build(recipe):
        for _ in range(4):
            try:
                drive(recipe)
            except BuildError:
                continue

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(build, recipes))
    assert_sound(project, project.build())
    for version in (project.out / "versions").iterdir():
        assert verify(version).problems == []
        assert samples_of(version) in expected.values()


def test_out_of_memory_halves_the_batch_and_never_blames_a_row(tmp_path):
    project = Project(tmp_path / "p", rows=10, samples_per_shard=10)
    with pytest.raises(BuildError, match="Out of memory"):
        project.build(video_model(Cramped(room=0), batch_size=8))
    assert not (project.out / "current").exists()
    network = Cramped(room=2)
    result = project.build(video_model(network, batch_size=8))
    assert (result.packed, [size for size in network.batches if size > 2]) == (10, [8, 4])
    assert_same_samples(result.path, project.from_nothing(video_model(Pooling())))


def test_a_nan_in_half_precision_is_retried_and_no_nan_is_published(tmp_path):
    project = Project(tmp_path / "p", rows=8, keyed=True, samples_per_shard=8)
    for number, colour in enumerate(["white", "black", "red"]):
        Image.new("RGB", (64, 48), colour).save(project.file(number))
    result = project.build(video_model(Overflowing(), precision="fp16"))
    assert rejects_of(result.path) == {"row-1": "non_finite", "row-2": "out_of_range"}
    assert (samples_of(result.path)["row-0", 0]["tensors"][0] == 1).all()
    assert verify(result.path).problems == []
