import pytest

from tests import models


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """A folder with one model of each kind. Tests copy what they mean to change."""
    folder = tmp_path_factory.mktemp("zoo")
    models.save_t5(folder / "t5", whole=True)
    models.save_wan_pipeline(folder / "pipeline")
    models.save_wan_vae(folder / "wan")
    models.save_cosmos_vae(folder / "cosmos4")
    models.save_cosmos_vae(folder / "cosmos8", temporal=8)
    models.save_kl_vae(folder / "kl", scaling_factor=0.5, shift_factor=0.1)
    models.save_cosmos_jit(folder / "Cosmos-0.1-Tokenizer-CV4x8x8")
    return folder


@pytest.fixture
def hub(tmp_path):
    with models.fake_hub(tmp_path / "hub-cache") as hub:
        yield hub
