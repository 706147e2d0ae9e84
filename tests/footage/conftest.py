import pytest

from tests.footage.films import endpoint


@pytest.fixture
def server():
    with endpoint() as serving:
        yield serving
