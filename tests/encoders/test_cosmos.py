"""Cosmos tokenizers in NVIDIA's own format: real traces that run out of memory, and the files that come with them."""

import gc
import shutil
import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mm_assets.encoders import video
from mm_assets.errors import BuildError, RecipeError
from mm_assets.grid import Grid
from tests.compute.watched import SETTINGS, Letters
from tests.encoders.samples import loaded, panning, relative_error, video_model
from tests.projects import Project, assert_same_samples, picture, samples_of

# Rounding to bf16 alone gives about 0.002.
STORED = 0.004
NAME = "Cosmos-CV4x8x8"

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")


class Tokenizer(torch.nn.Module):
    """4×8×8. Given `room` pixels or more at once, it asks the allocator for more than any machine has."""

    def __init__(self, room=2**40, attends=False):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.room, self.attends = torch.nn.Conv3d(3, 16, (4, 8, 8), (4, 8, 8)), room, attends

    def forward(self, pixels):
        latent = self.blocks(torch.cat([pixels[:, :, :1]] * 3 + [pixels], dim=2))
        count, _, frames, height, width = pixels.shape
        latent = latent + pixels.new_empty(count * frames * height * width // self.room * 2**54)[:0].sum()
        if not self.attends:
            return latent
        cells = latent.transpose(1, 2).flatten(0, 1).flatten(2)
        mixed = torch.bmm(cells, torch.bmm(cells.transpose(1, 2), cells).softmax(1))
        return latent + mixed.view_as(latent.transpose(1, 2)).transpose(1, 2)


def save_trace(folder, network):
    folder.mkdir()
    torch.jit.trace(network, torch.zeros(1, 3, 5, 16, 16), check_trace=False).save(folder / "encoder.jit")
    return folder


def traced(folder, network, **settings):
    return loaded(video_model(folder, str(save_trace(folder / NAME, network)), precision="fp32", **settings))


def plain_latents(folder, clips):
    encoder = loaded(video_model(folder, str(save_trace(folder / "plain", Tokenizer())), precision="fp32"))
    return [latent.floats() for latent in encoder.encode(clips)]


class Convolutions(TorchDispatchMode):
    """Notes the largest tensor, and for each convolution how many results of earlier ones are still alive."""

    def __init__(self):
        super().__init__()
        self.largest, self.alive, self._results = 0, [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.nbytes)
        if func is torch.ops.aten._convolution.default:
            self.alive.append(sum(earlier() is not None for earlier in self._results))
            self._results += [weakref.ref(result), weakref.ref(args[0])]
        return result


def test_out_of_memory_inside_a_trace_halves_the_batch_and_frees_the_failed_one(tmp_path):
    clips = [panning(5, 64, 64, start) for start in range(0, 160, 20)]
    encoder = traced(tmp_path, Tokenizer(room=80_000), batch_size=8)
    gc.disable()
    try:
        with Convolutions() as seen:
            latents = encoder.encode(clips)
    finally:
        gc.enable()
    assert encoder.batch_size((5, 64, 64)) == 2 and seen.alive == [0] * 6
    for latent, expected in zip(latents, plain_latents(tmp_path, clips), strict=True):
        assert not latent.tiled and relative_error(latent.floats(), expected) < STORED


def test_out_of_memory_inside_a_trace_tiles_a_single_clip(tmp_path):
    clips = [panning(9, 32, 448)]
    [latent] = traced(tmp_path, Tokenizer(room=120_000)).encode(clips)
    assert latent.tiled and relative_error(latent.floats(), plain_latents(tmp_path, clips)[0]) < STORED


def test_without_tiling_a_clip_that_does_not_fit_fails_with_the_allocator_s_words(tmp_path):
    encoder = traced(tmp_path, Tokenizer(room=120_000), tiling=False)
    with pytest.raises(BuildError, match=r"9 × 448×32 does not fit.*video_encoder\.tiling is false.*can't allocate"):
        encoder.encode([panning(9, 32, 448)])
    assert not encoder.encode([panning(5, 32, 448)])[0].tiled


def test_any_other_error_inside_a_trace_keeps_its_words(tmp_path):
    class OfOneShape(Tokenizer):
        def forward(self, pixels):
            return super().forward(pixels.view(1, 3, 5, 16, 16))

    with pytest.raises(RecipeError, match=r"cannot be loaded: shape '\[1, 3, 5, 16, 16\]' is invalid"):
        traced(tmp_path, OfOneShape())


def test_a_frame_is_tiled_if_the_scores_of_its_attention_would_not_fit(tmp_path, monkeypatch):
    # All else that this frame needs is put at 1.6 GB. Whole, its scores take 1.07 GB, and their softmax as much.
    monkeypatch.setattr(video, "host_memory", lambda: 3_300_000_000)
    encoder = traced(tmp_path, Tokenizer(attends=True))
    with Convolutions() as seen:
        [latent] = encoder.encode([np.zeros((1, 1024, 1024, 3), np.uint8)])
    assert latent.tiled and seen.largest == 4 * (80 * 80) ** 2


@pytest.mark.parametrize("config", ['{"architectures": ["CosmosTokenizer-CV8x16x16"],}', '["CV8x16x16"]'])
def test_a_config_that_is_no_json_object_still_tells_the_name_and_is_fetched_once(tmp_path, hub, config):
    (folder := tmp_path / "weights").mkdir()
    (folder / "encoder.jit").write_bytes(b"weights")
    (folder / "config.json").write_text(config)
    hub.publish("org/tokenizer", folder)
    model = video_model(tmp_path, "org/tokenizer")
    pinned = model.identify()
    assert pinned.grid == video_model(tmp_path, "weights").identify().grid == Grid(16, 8, 16)
    hub.stop()
    shutil.rmtree(hub.cache)
    assert model.identify(pinned) == pinned


def save_statistics(file, columns, seed):
    """Returns the mean and the deviation as `[C, columns, 1, 1]`."""
    generator = torch.Generator().manual_seed(seed)
    tables = [(torch.rand(16 * columns, generator=generator) + offset).bfloat16() for offset in (-0.5, 0.5)]
    torch.save(tuple(tables), file)
    return [table.float().view(16, columns, 1, 1).numpy() for table in tables]


def test_a_still_is_scaled_by_the_statistics_of_images_and_a_clip_by_those_of_videos(zoo, tmp_path):
    folder = shutil.copytree(zoo / "Cosmos-0.1-Tokenizer-CV4x8x8", tmp_path / NAME)
    tables = {1: save_statistics(folder / "image_mean_std.pt", 1, 0), 5: save_statistics(folder / "mean_std.pt", 2, 1)}
    raw, scaled = (loaded(video_model(tmp_path, NAME, precision="fp32", normalize=on)) for on in (False, "auto"))
    for frames, (mean, std) in tables.items():
        [plain], [latent] = (encoder.encode([panning(frames, 16, 16)]) for encoder in (raw, scaled))
        assert relative_error(latent.floats(), (plain.floats() - mean) / std) < STORED
        assert np.abs(scaled.decode(latent).astype(int) - raw.decode(plain)).mean() < 1


def test_a_picture_tokenizer_is_scaled_by_the_statistics_of_images_in_every_frame(tmp_path):
    (folder := tmp_path / "CI8x8").mkdir()
    torch.jit.trace(torch.nn.Conv2d(3, 16, 8, stride=8), torch.zeros(1, 3, 16, 16)).save(folder / "encoder.jit")
    mean, std = save_statistics(folder / "image_mean_std.pt", 1, 0)
    [plain], [latent] = (
        loaded(video_model(tmp_path, "CI8x8", precision="fp32", normalize=on)).encode([panning(2, 16, 16)])
        for on in (False, "auto")
    )
    assert relative_error(latent.floats(), (plain.floats() - mean) / std) < STORED


def project_with(folder, network, rows):
    project = Project(folder, rows=rows, **SETTINGS | {"video_encoder": {"model": NAME, "precision": "fp32"}})
    return project, save_trace(folder / NAME, network)


def test_statistics_of_images_make_only_the_stills_stale(tmp_path):
    (project, model), text = project_with(tmp_path / "p", Tokenizer(), rows=4), {"text": Letters()}
    save_statistics(model / "mean_std.pt", 2, 1)
    before = samples_of(project.build(text).path)
    for seed in (0, 2):
        save_statistics(model / "image_mean_std.pt", 1, seed)
        result = project.build(text)
        assert result.media_encoded == 3
    assert_same_samples(result.path, project.from_nothing(text))
    for name, sample in samples_of(result.path).items():
        assert np.array_equal(sample["tensors"][0], before[name]["tensors"][0]) == (sample["index"]["num_frames"] > 1)

    for private in ("work", "catalog"):
        shutil.rmtree(project.out / private)
    assert project.build(text).media_encoded == 0


def test_forbidding_tiles_keeps_whole_latents_and_no_tiled_one(tmp_path, monkeypatch):
    (project, _), text = project_with(tmp_path / "p", Tokenizer(attends=True), rows=3), {"text": Letters()}
    project.replace_file(0, picture(0, (512, 32)))
    with monkeypatch.context() as small:
        small.setattr(video, "host_memory", lambda: 40_000_000)
        assert project.build(text).tiled == 1
        project.set(video_encoder={"tiling": False})
        with pytest.raises(BuildError, match=r"1 × 512×32 does not fit.*tiling is false.*would need about"):
            project.build(text)
    result = project.build(text)
    assert (result.media_encoded, result.tiled) == (1, 0) and not any("tiles" in line for line in result.warnings)
    assert not (project.out / "current" / "tiled.json").exists()
