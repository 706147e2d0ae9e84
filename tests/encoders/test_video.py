import numpy as np
import pytest
import torch

from mm_assets.errors import BuildError, RecipeError
from mm_assets.grid import Grid
from tests.encoders.samples import Pooling, loaded, panning, video_model, wrapped

FACTORY = """
import torch
from mm_assets.grid import Grid

class Thumbnail:
    grid = Grid(spatial=8, temporal=1, channels=3)

    def encode(self, pixels):
        return torch.nn.functional.avg_pool3d(pixels, (1, 8, 8)), "anything else"

def make():
    return Thumbnail()

def broken():
    raise FileNotFoundError("weights.pt")
"""


def flat(*levels):
    return [np.full((1, 16, 16, 3), level, np.uint8) for level in levels]


def outcomes(results):
    return [getattr(result, "reason", None) or round(float(result.floats().mean()), 1) for result in results]


def test_a_factory_gets_rgb_from_minus_one_to_one(tmp_path):
    (tmp_path / "mine.py").write_text(FACTORY)
    encoder = loaded(video_model(tmp_path, "mine:make"))
    [latent] = encoder.encode([np.broadcast_to(np.uint8([255, 0, 51]), (2, 16, 32, 3))])
    assert encoder.grid == Grid(8, 1, 3) and latent.bits.shape == (3, 2, 2, 4)
    np.testing.assert_allclose(latent.floats()[:, 0, 0, 0], [1, -1, -0.6], atol=0.002)
    assert encoder.decode(latent) is None and encoder.encode([]) == []
    with pytest.raises(RecipeError, match=r"mine:broken\(\) failed: FileNotFoundError: weights.pt"):
        loaded(video_model(tmp_path, "mine:broken"))


def test_decode_gives_the_frames_back():
    encoder, clip = wrapped(Pooling()), np.broadcast_to(np.uint8([255, 0, 51]), (5, 16, 32, 3))
    assert np.array_equal(encoder.decode(encoder.encode([clip])[0]), clip)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"grid": (8, 4, 3)}, "Set it to a mm_assets.grid.Grid"),
        ({"encode": None}, "no `encode` method"),
        ({"grid": Grid(8, 4, 16)}, r"\[1, 3, 1, 16, 16\] into \[1, 3, 1, 2, 2\].*\[1, 16, 1, 2, 2\]"),
        ({"encode": lambda self, pixels: {"latent": pixels}}, "into a dict"),
        ({"decode": lambda self, latents: latents}, "`decode` of mine"),
    ],
)
def test_a_factory_that_breaks_the_protocol_is_told_how(attributes, message):
    with pytest.raises(RecipeError, match=message):
        encoder = wrapped(type("Wrong", (Pooling,), attributes)())
        encoder.decode(encoder.encode(flat(0))[0])


@pytest.mark.parametrize(
    ("value", "reason"), [(torch.nan, "non_finite"), (torch.inf, "non_finite"), (-1001, "out_of_range")]
)
def test_a_bad_latent_costs_only_its_own_sample(value, reason):
    class Faulty(Pooling):
        def encode(self, pixels):
            latents = super().encode(pixels)
            return latents.masked_fill(latents == 1, value)

    assert outcomes(wrapped(Faulty()).encode(flat(0, 255, 51))) == [-1, reason, -0.6]


def test_a_model_that_spreads_a_nan_over_its_batch_is_run_again_sample_by_sample():
    class Mixing(Pooling):
        def encode(self, pixels):
            return super().encode(pixels) + 0 * torch.log(0.9 - pixels).mean()

    assert outcomes(wrapped(Mixing()).encode(flat(0, 255, 51))) == [-1, "non_finite", -0.6]


def test_a_nan_in_half_precision_is_retried_once_with_unrounded_weights():
    calls = []

    class Delicate(Pooling):
        def __init__(self):
            super().__init__()
            self.gain.data += 1e-4

        def encode(self, pixels):
            calls.append((len(pixels), pixels.dtype))
            latents = super().encode(pixels)
            # White needs the digits of the gain that bf16 drops. Black never works.
            return torch.where(latents > 0.9, 1e-4 / (self.gain - 1), latents).masked_fill(latents < -0.9, torch.nan)

    assert outcomes(wrapped(Delicate(), precision="bf16").encode(flat(51, 255, 0))) == [-0.6, 1, "non_finite"]
    assert calls == [(3, torch.bfloat16), (1, torch.float32), (1, torch.float32)]


NO_ENGINE = "GET was unable to find an engine to execute this computation"


def raise_(error):
    raise error


@pytest.mark.parametrize(
    "exhaust",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: np.empty(2**60, np.uint8),
        lambda: raise_(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")),
        lambda: raise_(RuntimeError(NO_ENGINE)),
    ],
    ids=["torch", "numpy", "cuda", "cudnn"],
)
def test_out_of_memory_halves_the_batch_until_it_is_forgotten(exhaust):
    class Hungry(Pooling):
        def encode(self, pixels):
            latents = super().encode(pixels)
            return exhaust() if len(pixels) > 2 else latents

    encoder = wrapped(network := Hungry(), batch_size=8)
    clips = flat(*range(0, 240, 30))
    assert outcomes(encoder.encode(clips)) == outcomes(wrapped(Pooling()).encode(clips))
    assert [shape[0] for shape, _ in network.seen] == [8, 4, 2, 2, 2, 2]
    assert (encoder.batch_size((1, 16, 16)), encoder.batch_size((1, 16, 32))) == (2, 8)
    encoder.forget_shortages()
    assert encoder.batch_size((1, 16, 16)) == 8


@pytest.mark.parametrize(("error", "raised"), [(MemoryError(), BuildError), (RuntimeError("a bug"), RuntimeError)])
def test_no_memory_at_all_or_a_bug_fails_the_step_and_blames_no_sample(error, raised):
    class Failing(Pooling):
        def encode(self, pixels):
            raise error

    with pytest.raises(raised, match=r"Out of memory.*short_side|a bug"):
        wrapped(Failing()).encode([panning(5, 400, 400)] * 2)


def test_the_final_error_keeps_cudnn_s_own_words():
    class Failing(Pooling):
        def encode(self, pixels):
            raise RuntimeError(f"Traceback of TorchScript:\n  conv3d\nRuntimeError: {NO_ENGINE}\n")

    with pytest.raises(BuildError, match=f"Out of memory.*{NO_ENGINE}$"):
        wrapped(Failing()).encode(flat(0, 1))


@pytest.mark.parametrize("newer_switch", [False, True])
def test_tf32_is_off_while_the_model_runs_and_then_as_it_was(monkeypatch, newer_switch):
    cudnn, seen = torch.backends.cudnn, []
    if newer_switch:
        if not hasattr(cudnn, "conv"):
            pytest.skip("needs torch 2.9")
        monkeypatch.setattr(cudnn.rnn, "fp32_precision", "ieee")

    def allowed():
        return cudnn.conv.fp32_precision == "tf32" if newer_switch else cudnn.allow_tf32

    class Noting(Pooling):
        def encode(self, pixels):
            seen.append(allowed())
            return super().encode(pixels)

    wrapped(Noting()).encode(flat(0))
    assert seen == [False] and allowed()


def test_a_model_that_reuses_its_output_does_not_spoil_the_batch_before():
    output = torch.empty(2, 3, 1, 2, 2)

    class Thrifty(Pooling):
        def encode(self, pixels):
            return output.copy_(super().encode(pixels))

    encoder = wrapped(Thrifty())
    first = encoder.start(flat(0, 51))()
    encoder.start(flat(255, 255))
    assert outcomes(first) == [-1, -0.6]


def test_a_cpu_batches_small_pictures_and_takes_large_ones_alone():
    encoder = wrapped(Pooling())
    assert [encoder.batch_size(shape) for shape in [(1, 64, 64), (1, 256, 256), (33, 512, 512)]] == [16, 4, 1]
