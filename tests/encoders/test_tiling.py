import math

import numpy as np
import pytest
import torch

from mm_assets.encoders import tiling, video
from mm_assets.errors import BuildError
from mm_assets.grid import Grid
from tests.encoders.samples import Pooling, loaded, panning, relative_error, video_model, wrapped


class Local(Pooling):
    """Each cell also sees three neighbours to each side and two latent frames of the past."""

    grid = Grid(spatial=2, temporal=4, channels=3)
    room = math.inf

    def encode(self, pixels):
        self.seen.append(pixels.shape[2:])
        if pixels[0, 0].numel() > self.room:
            raise torch.OutOfMemoryError
        cells = torch.nn.functional.pad(pixels[:, :, ::4, ::2, ::2], (3, 3, 3, 3, 2, 0))
        return cells[:, :, 2:, 3:-3, 3:-3] + cells[:, :, :-2, 6:, :-6] / 2 + cells[:, :, 1:-1, :-6, 6:] / 4

    def decode(self, latents):
        if latents[0, 0].numel() * 16 > self.room * 1.1:
            raise torch.OutOfMemoryError
        return torch.nn.functional.interpolate(latents, scale_factor=(4, 2, 2))[:, :, 3:]


def test_a_clip_that_does_not_fit_is_tiled_in_space_and_time_without_a_seam(caplog):
    clip, network = panning(77, 132, 188), Local()
    network.room = 500_000
    [expected] = (roomy := wrapped(Local())).encode([clip])
    [found] = (encoder := wrapped(network)).encode([clip])
    assert np.array_equal(found.bits, expected.bits) and "encoded in tiles" in caplog.text
    assert found.tiled and not expected.tiled
    assert np.array_equal(encoder.decode(found), roomy.decode(expected))

    network.seen.clear()
    encoder.encode([clip])
    assert all(frames < 77 and height < 132 and width < 188 for frames, height, width in network.seen)
    assert all(math.prod(shape) <= network.room for shape in network.seen)


def test_on_a_cpu_a_clip_is_tiled_before_the_system_would_kill_the_process(monkeypatch):
    monkeypatch.setattr(video, "host_memory", lambda: 20_000_000)
    wrapped(network := Local()).encode([panning(1, 400, 400)])
    assert len(network.seen) > 1 and all(math.prod(shape) * 64 * 4 <= 10_000_000 for shape in network.seen)


def test_any_tile_covers_any_clip_on_the_grid():
    generator = np.random.default_rng(0)
    grid = Grid(spatial=1, temporal=4, channels=3)
    for _ in range(20):
        whole = tile = tuple(int(size) for size in generator.integers(1, [20, 30, 30]) * [1, 2, 2])
        clip = generator.integers(0, 256, (*tiling.pixel_shape(whole, grid), 3), np.uint8)

        def encode(piece):
            assert len(piece) % 4 == 1 and piece.shape[1] % 2 == piece.shape[2] % 2 == 0
            return piece[::4].transpose(3, 0, 1, 2)

        while tile:
            assert np.array_equal(tiling.encode_in_tiles(encode, clip, grid, tile), encode(clip))
            tile = tiling.smaller_tile(tile, whole, in_time=True, in_space=True)


@pytest.mark.parametrize(
    ("name", "shape", "tolerance"),
    [
        ("wan", (5, 32, 448), 0.05),
        ("cosmos4", (5, 32, 448), 0.05),
        ("cosmos4", (57, 16, 16), 0.05),
        ("kl", (13, 16, 16), 0),
    ],
)
def test_the_smallest_tiles_keep_a_real_architecture_within_the_stated_tolerance(
    zoo, tmp_path, monkeypatch, caplog, name, shape, tolerance
):
    encoder = loaded(video_model(tmp_path, str(zoo / name), precision="fp32", normalize=False))
    [whole] = encoder.encode([panning(*shape)])
    monkeypatch.setattr(video, "host_memory", lambda: 0)
    [tiled] = encoder.encode([panning(*shape)])
    assert "in tiles" in caplog.text
    assert relative_error(tiled.floats(), whole.floats()) <= tolerance


@pytest.mark.parametrize(("name", "shape"), [("wan", (57, 16, 16)), ("kl", (1, 16, 448))])
def test_a_model_is_not_cut_along_an_axis_that_would_change_its_latents(zoo, tmp_path, monkeypatch, name, shape):
    encoder, asked = loaded(video_model(tmp_path, str(zoo / name), precision="fp32")), []

    def exhausted(network, clips):
        asked.append(clips[0].shape[:3])
        raise MemoryError

    monkeypatch.setattr(encoder, "_run", exhausted)
    with pytest.raises(BuildError, match="Out of memory"):
        encoder.encode([panning(*shape)])
    assert asked == [shape]
