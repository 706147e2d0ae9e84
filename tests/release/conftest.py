import pytest

from tests.release.stored import unpack


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """One unpacked archive. Tests may build new projects in it, and leave the stored ones as they are."""
    return unpack(tmp_path_factory.mktemp("release"))
