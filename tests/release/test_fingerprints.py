"""A fingerprint that changes makes every user encode again. Do not record new values to make these tests pass."""

import pytest

from tests.release.fingerprints import build_fixed, hub_model_fingerprint, stored_fingerprints, video_model_fingerprint
from tests.release.stored import HERE, read_json, taken_away

RELEASED = read_json(HERE / "fingerprints.json")


@pytest.mark.parametrize("name", RELEASED["builds"])
def test_a_build_of_fixed_input_stores_the_released_fingerprints(shared, name):
    assert taken_away(RELEASED["builds"][name], stored_fingerprints(build_fixed(shared, name))) == {}


@pytest.mark.parametrize("model", RELEASED["video models"])
def test_each_kind_of_video_model_keeps_its_fingerprint(shared, model):
    assert video_model_fingerprint(shared, model) == RELEASED["video models"][model]


def test_a_model_on_the_hub_keeps_its_fingerprint(shared):
    assert hub_model_fingerprint(shared) == RELEASED["hub model"]
