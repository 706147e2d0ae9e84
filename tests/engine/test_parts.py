import errno

import pytest

from mm_assets.engine.parts import Entry, PartWriter
from mm_assets.storage import open_storage
from mm_assets.storage.files import RecordingStream


@pytest.fixture
def full_disk(tmp_path, monkeypatch):
    def write(stream, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(RecordingStream, "write", write)
    yield open_storage(str(tmp_path))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("size", [10, 3 * 1024**2], ids=["buffered", "written at once"])
def test_a_full_disk_is_raised_as_it_is_and_leaves_no_part(full_disk, size):
    with pytest.raises(OSError) as raised, PartWriter(full_disk, "part.arrow") as writer:
        writer.add(Entry("a", data=bytes(size)))
        writer.finish()
    assert raised.value.errno == errno.ENOSPC


def test_a_part_that_is_given_up_does_not_hide_why(full_disk):
    with pytest.raises(KeyboardInterrupt), PartWriter(full_disk, "part.arrow") as writer:
        writer.add(Entry("a", data=b"data"))
        raise KeyboardInterrupt
