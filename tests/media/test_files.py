import errno
import io
import itertools

import pytest
from PIL import Image

from mm_assets.media import files
from mm_assets.media.probe import check_decodes
from mm_assets.recipe.model import Limits
from tests.projects import clip, picture


@pytest.mark.parametrize("kind", ["JPEG2000", "TIFF", "PNG", "MP4"])
def test_a_read_that_fails_once_is_never_taken_for_damage(tmp_path, monkeypatch, kind):
    file = tmp_path / "a"
    if kind == "MP4":
        file.write_bytes(clip(0))
    else:
        Image.open(io.BytesIO(picture(0, (640, 480)))).save(file, kind, compression="tiff_lzw")

    class Disk(io.FileIO):
        def readinto(self, buffer):
            if next(reads) == failing:
                raise OSError(errno.EIO, "Input/output error")
            return super().readinto(buffer)

    monkeypatch.setattr(files, "open", lambda path, mode, buffering: Disk(path), raising=False)
    reads, failing = itertools.count(), None
    check_decodes(file, Limits())
    total = next(reads)
    assert total
    for failing in range(total):  # noqa: B007
        reads = itertools.count()
        with pytest.raises(OSError, match="Input/output error"):
            check_decodes(file, Limits())
