"""Files that are not there yet, or that need more than Pillow's defaults, through a whole build."""

import io
import sys
from unittest.mock import Mock

import numpy as np
import pillow_heif
import pytest
from PIL import Image, PngImagePlugin

from mm_assets.engine.shard import ShardRun
from mm_assets.errors import BadSample
from mm_assets.shards.dataset import Dataset
from mm_assets.shards.verify import verify
from mm_assets.training import open_dataset
from tests.media.files import ffmpeg, photo, saved
from tests.projects import Project, samples_of

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9270\n"
ANNEX = b"/annex/objects/SHA256E-s9270--" + b"0" * 64 + b".bmp\n"


def details_of(result):
    return [reject["detail"] for reject in Dataset(result.path).rejects().to_pylist()]


@pytest.mark.parametrize(
    ("task", "column", "pointer", "fix", "immutable"),
    [
        ("clip", "file", LFS, "git lfs pull", False),
        ("clip", "file", ANNEX, "git annex get", True),
        ("control", "hint", LFS, "git lfs pull", False),
        ("conversation", "file", LFS, "git lfs pull", False),
        ("diffusion", "file", LFS, "git lfs pull", False),
    ],
    ids=["picture", "immutable", "hint", "conversation", "video"],
)
def test_a_pointer_is_named_and_its_file_is_packed_once_it_is_there(tmp_path, task, column, pointer, fix, immutable):
    project = Project(tmp_path / "p", task, rows=4, keyed=True, source={"immutable": immutable})
    content = project.file(3, column).read_bytes()
    project.replace_file(3, pointer, column)
    (detail,) = details_of(project.build())
    assert "pointer" in detail and fix in detail and detail.startswith("The hint") == (column == "hint")
    project.replace_file(3, content, column)
    result = project.build(retry=immutable)
    assert (result.rejected, result.media_encoded, len(samples_of(result.path))) == (0, 1, 4)


def test_a_picture_that_was_refused_for_good_is_packed_after_a_retry_and_its_extra(tmp_path, monkeypatch):
    project = Project(tmp_path / "p", "clip", rows=4, keyed=True)
    pillow_heif.from_pillow(photo(64, 48)).save(project.file(0))

    def decode_here(run, function, jobs):
        """In this process, where the plug-in can be hidden."""
        for number, job in enumerate(jobs):
            try:
                yield number, next(function(job))
            except BadSample as fault:
                yield number, fault

    with monkeypatch.context() as patch:
        patch.setattr(ShardRun, "decode", decode_here)
        with monkeypatch.context() as earlier_release:
            earlier_release.setattr("mm_assets.picture_formats._HEIF_BRANDS", ())
            earlier_release.setattr("mm_assets.media.opening.Video", Mock(side_effect=BadSample("unreadable", "No.")))
            assert details_of(project.build()) == ["No."]
        patch.setitem(sys.modules, "pillow_heif", None)
        assert "pip install pillow-heif" in details_of(project.build(retry=True))[0]
    result = project.build()
    assert (result.rejected, result.media_encoded) == (0, 1)


def test_a_conversation_keeps_heic_jpeg_xl_and_a_png_with_much_text_as_they_are(tmp_path):
    project, image = Project(tmp_path / "p", "conversation", rows=3, keyed=True), photo(64, 48)
    pillow_heif.from_pillow(image).save(heic := io.BytesIO())
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", " " * 1_200_000, zip=True)
    files = {
        "heic": heic.getvalue(),
        "jxl": ffmpeg("-i", "-", "-c:v", "libjxl", "-f", "image2pipe", "-", data=saved(image, "PNG")),
        "png": saved(image, "PNG", pnginfo=text),
    }
    for number, content in enumerate(files.values()):
        project.replace_file(number, content)
    path = project.build().path
    members = [member for sample in samples_of(path).values() for member in sample["files"].items()]
    assert {name.rpartition(".")[2]: content for name, content in members if name != "json"} == files
    assert verify(path).problems == []
    values = [value for sample in open_dataset(path, split=None) for value in sample.values()]
    assert any(isinstance(value, Image.Image) and np.array_equal(value, image) for value in values)
