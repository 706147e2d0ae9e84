import runpy
from pathlib import Path
from statistics import mean

import pytest
import torch
from diffusers import AutoModel

from tests.families.builds import sliding, write_trial
from tests.families.oracle import Oracle

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "finetune.py"))


@pytest.mark.parametrize("name", ["wan_i2v", "flux"])
def test_the_loss_falls_and_the_tuned_transformer_is_saved(tmp_path, name):
    losses = EXAMPLE["finetune"](write_trial(name, tmp_path), 40, 0.003, tmp_path / "tuned")
    assert mean(losses[-10:]) < 0.85 * mean(losses[:10])
    before, after = (AutoModel.from_pretrained(f"{tmp_path}/{folder}") for folder in ("pipeline/transformer", "tuned"))
    assert not torch.equal(before.proj_out.weight, after.proj_out.weight)


@pytest.mark.parametrize(("name", "length", "time_unit"), [("wan_i2v", 5, 1000), ("flux", 1, 1)])
def test_the_example_calls_the_transformer_as_its_pipeline_does(name, length, time_unit):
    oracle, frames = Oracle(name), sliding("coffee.png", length)
    batch, noisy = oracle.tensors([""], frames), torch.randn_like(oracle.mode(frames))
    time = oracle.call([""], frames)["timestep"] / time_unit
    velocity = EXAMPLE["VELOCITY"][type(oracle.denoiser)](oracle.denoiser, noisy, time, batch)
    torch.testing.assert_close(oracle.laid_out(velocity), oracle.predict(noisy, batch, frames), atol=1e-4, rtol=0)
