import runpy
from pathlib import Path
from statistics import mean

import pytest
import torch

from mm_assets.training import diffusion_loader
from tests.published import publish


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
def test_the_dits_loss_falls_and_a_stopped_run_resumes_to_the_same_losses(demo_dataset, tmp_path, packed):
    train = example("tiny_dit")["train"]
    whole = train(demo_dataset, 60, packed)
    assert mean(whole[-20:]) < 0.92 * mean(whole[:10])
    assert train(demo_dataset, 5, packed, tmp_path / "dit.pt") == whole[:5]
    assert train(demo_dataset, 20, packed, tmp_path / "dit.pt") == whole[:20]


def test_the_dit_gives_a_sample_the_same_output_packed_as_padded(tmp_path):
    path = publish(tmp_path, [(16, 1, 4, 6), (16, 3, 4, 4), (16, 2, 4, 4)])
    model = example("tiny_dit")["TinyDiT"](64, 8)

    def outputs(**options):
        [batch] = diffusion_loader(path, 3, text_embedding_padding_size=6, **options)
        velocity = model(batch["video"].float(), torch.full((*batch["loss_mask"].shape, 1), 0.5), batch)
        parts = velocity[batch["loss_mask"].bool()].split(batch["seq_len_q"].tolist())
        return dict(zip(batch["keys"], parts, strict=True))

    torch.testing.assert_close(outputs(max_seq_length=20), outputs(seq_length=12))


def test_wan_takes_steps_on_pictures_and_clips(demo_dataset, capsys):
    losses = example("tiny_wan")["train"](demo_dataset, 30)
    assert mean(losses[-10:]) < mean(losses[:10])
    frames = {line.split(", ")[2] for line in capsys.readouterr().out.splitlines()}
    assert "1" in frames
    assert len(frames) > 1
