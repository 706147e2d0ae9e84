"""Each row of the table of VAEs, against diffusers' own modules and the scaling that its pipelines apply."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers import LTXPipeline

from mm_assets.encoders import video
from mm_assets.encoders.architectures import ARCHITECTURES, has_posterior, takes_only_pictures
from mm_assets.encoders.identity import Identity
from mm_assets.encoders.normalization import raw_latent
from mm_assets.errors import BuildError, RecipeError, UsageError
from mm_assets.grid import Grid
from mm_assets.media.geometry import check_settings
from mm_assets.recipe.model import Media
from tests import models
from tests.encoders.samples import COSMOS_JIT, as_input, loaded, panning, relative_error, text_model, video_model

# Rounding to bf16 alone gives about 0.002.
STORED = 0.004


def by_factor(vae, latents):
    return latents * vae.config.scaling_factor


def by_config(vae, latents):
    mean, std = (torch.tensor(vae.config[key]).view(1, -1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
    return (latents - mean) / std * vae.config.get("scaling_factor", 1)


def as_ltx(vae, latents):
    return LTXPipeline._normalize_latents(latents, vae.latents_mean, vae.latents_std, vae.config.scaling_factor)


# The model, its grid, how its pipeline scales, and a length that takes its way for long clips.
VAES = {
    "cogvideox": (lambda: models.cogvideox_vae(invert_scale_latents=True), Grid(8, 4, 16), by_factor, 17),
    "hunyuan": (models.hunyuan_video_vae, Grid(8, 4, 16), by_factor, 21),
    "ltx": (lambda: models.ltx_vae(scaling_factor=0.7), Grid(32, 8, 8, patch=1), as_ltx, 9),
    "ltx095": (models.ltx095_vae, Grid(32, 8, 8, patch=1), as_ltx, 9),
    "mochi": (lambda: models.mochi_vae(scaling_factor=0.7), Grid(8, 6, 12), by_config, 7),
    "dc": (models.dc_vae, Grid(32, 1, 8, patch=1), by_factor, 2),
    "qwen": (models.qwen_image_vae, Grid(8, 1, 16), by_config, 2),
    "wan22": (models.wan22_vae, Grid(16, 4, 48), by_config, 5),
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("vaes")


@pytest.fixture(scope="module")
def stock(folder):
    vaes = {name: make() for name, (make, *_) in VAES.items()}
    for name, vae in vaes.items():
        vae.save_pretrained(folder / name)
    return vaes


def frame_by_frame(name, run, clips):
    """`run` on `[1, C, T, H, W]`, which a picture model gets as a batch of T pictures."""
    if name == "dc":
        return run(clips[0].transpose(0, 1)).transpose(0, 1)[None]
    return run(clips.transpose(0, 2)).transpose(0, 2) if name == "qwen" else run(clips)


@pytest.mark.parametrize("name", VAES)
def test_latents_are_what_the_pipeline_denoises_and_decode_again(folder, stock, name):
    vae, (_, grid, scale, length) = stock[name], VAES[name]
    model = video_model(folder, name, precision="fp32")
    identity = model.identify(None)
    assert identity.grid == grid and identity.details["architecture"] == type(vae).__name__
    assert (takes_only_pictures(identity), has_posterior(identity)) == (name in ("dc", "qwen"), name != "dc")
    encoder, timestep = model.load(identity), [torch.zeros(1)] * (name == "ltx095")
    for frames in (1, length):
        clip = panning(frames, grid.side_multiple, 2 * grid.side_multiple, start=100)
        [latent] = encoder.encode([clip])
        raw = frame_by_frame(
            name, lambda x: vae.encode(x).latent if name == "dc" else vae.encode(x).latent_dist.mode(), as_input(clip)
        )
        assert relative_error(latent.floats(), scale(vae, raw)[0]) < STORED and latent.log_variance is None
        pixels = frame_by_frame(name, lambda z: vae.decode(z, *timestep).sample, raw)[0].permute(1, 2, 3, 0)
        assert np.abs(encoder.decode(latent) - ((pixels + 1) * 127.5).clamp(0, 255).numpy()).mean() < 1.5


def test_cogvideox_decodes_an_even_number_of_latent_frames_to_the_clip_s_length(folder, stock):
    encoder, clip = loaded(video_model(folder, "cogvideox", precision="fp32")), panning(5, 16, 16)
    assert encoder.decode(encoder.encode([clip])[0]).shape == clip.shape


def test_an_ltx_decoder_that_adds_noise_decodes_the_same_each_time(tmp_path):
    vae = models.ltx_vae(decoder_inject_noise=(True,) * 5)
    for name, weight in vae.named_parameters():
        weight += "per_channel_scale" in name
    vae.save_pretrained(tmp_path / "vae")
    encoder = loaded(video_model(tmp_path, "vae", precision="fp32"))
    [latent] = encoder.encode([panning(1, 32, 32)])
    assert np.array_equal(encoder.decode(latent), encoder.decode(latent))


def test_every_architecture_is_identified_without_torch(zoo, folder, stock):
    places = [str(folder / name) for name in VAES] + [str(zoo / name) for name in ("kl", "cosmos8")]
    program = """
import json, pathlib, sys
from mm_assets.encoders.models import VideoModel
from mm_assets.recipe.model import VideoEncoderSettings
found = [VideoModel(VideoEncoderSettings(model=place), pathlib.Path()).identify() for place in sys.argv[1:]]
print(json.dumps(["torch" in sys.modules, sorted({one.details["architecture"] for one in found})]))
"""
    printed = subprocess.run([sys.executable, "-c", program, *places], capture_output=True, check=True).stdout
    assert json.loads(printed) == [False, sorted(ARCHITECTURES)]


def test_ltx_takes_an_odd_number_of_cells_and_only_its_manifest_names_a_patch(folder, stock):
    ltx, wan = (video_model(folder, name).identify() for name in ("ltx", "wan22"))
    check_settings(Media(size=(704, 480)), ltx.grid)
    with pytest.raises(RecipeError):
        check_settings(Media(size=(704, 480)), replace(ltx.grid, patch=2))
    assert Identity.from_json(ltx.to_json()) == ltx
    assert wan.public()["grid"] == {"spatial": 16, "temporal": 4, "channels": 48}


@pytest.mark.parametrize("name", ["cosmos4", "cosmos8", COSMOS_JIT, "ltx"])
def test_a_scale_multiplies_the_stored_latent_and_decode_undoes_it(zoo, folder, stock, name):
    plain = video_model(folder if name in VAES else zoo, name, precision="fp32")
    halved, clips = replace(plain, scale=0.5), [panning(1, 32, 32)]
    assert halved.identify().fingerprint != plain.identify().fingerprint and "scale" not in plain.identify().details
    first, second = loaded(plain), loaded(halved)
    [whole], [half] = first.encode(clips), second.encode(clips)
    assert np.array_equal(half.floats(), whole.floats() / 2)
    assert np.array_equal(second.decode(half), first.decode(whole))


def test_a_scale_is_not_applied_to_raw_latents_and_dct_refuses_it(zoo):
    raw = video_model(zoo, "cosmos8", normalize=False)
    assert replace(raw, scale=0.5).identify() == raw.identify()
    with pytest.raises(RecipeError, match=r"multiplies its latents by 0\.5"):
        replace(video_model(zoo, "dct"), scale=0.5).identify()


def test_the_manifest_alone_undoes_wan_s_scaling(folder, stock):
    model, clip = replace(video_model(folder, "wan22", precision="fp32"), scale=0.5), panning(5, 32, 32)
    details, [latent] = json.loads(json.dumps(model.identify().public()))["details"], loaded(model).encode([clip])
    raw = stock["wan22"].encode(as_input(clip)).latent_dist.mode()[0]
    assert relative_error(raw_latent(details, latent.floats()), raw) < STORED
    with pytest.raises(UsageError, match="normalize: false"):
        raw_latent(video_model(folder, "ltx").identify().details, latent.floats())


def assert_samples_the_posterior(latent, vae, scale, clip, bound):
    posterior = vae.encode(as_input(clip)).latent_dist
    deviation = scale(vae, posterior.mean + posterior.std) - scale(vae, posterior.mean)
    assert latent.log_variance.dtype == np.float16 and latent.log_variance.shape == latent.bits.shape
    assert relative_error(latent.floats(), scale(vae, posterior.mean)[0]) < bound
    assert relative_error(np.exp(latent.log_variance.astype("f4") / 2), deviation[0]) < bound


@pytest.mark.parametrize("name", ["ltx", "qwen", "wan22"])
def test_the_log_variance_is_that_of_the_scaled_posterior_and_no_part_of_the_identity(folder, stock, name):
    model = video_model(folder, name, precision="fp32", log_variance=True)
    assert model.identify() == video_model(folder, name, precision="fp32").identify()
    clips = [panning(1, 32, 64, start) for start in (0, 200)]
    for clip, latent in zip(clips, loaded(model).encode(clips), strict=True):
        assert_samples_the_posterior(latent, stock[name], VAES[name][2], clip, STORED)


@pytest.mark.parametrize(
    ("name", "shape", "tolerance"),
    [("ltx", (113, 32, 32), 0.05), ("ltx", (1, 32, 1792), 0.05), ("dc", (13, 32, 32), 0), ("qwen", (13, 16, 16), 0)],
)
def test_the_smallest_tiles_stay_within_the_stated_tolerance(folder, stock, monkeypatch, name, shape, tolerance):
    encoder, (frames, height, width) = loaded(video_model(folder, name, precision="fp32", normalize=False)), shape
    clip = np.concatenate([panning(frames, height, min(width, 256), 30 * n) for n in range(-(-width // 256))], axis=2)
    [whole] = encoder.encode([clip])
    monkeypatch.setattr(video, "host_memory", lambda: 0)
    [tiled] = encoder.encode([clip])
    assert tiled.tiled and relative_error(tiled.floats(), whole.floats()) <= tolerance


@pytest.mark.parametrize("name", ["cogvideox", "hunyuan", "mochi"])
def test_a_vae_whose_group_norms_need_the_whole_frame_fails_and_is_not_tiled(folder, stock, monkeypatch, name):
    encoder, vae = loaded(video_model(folder, name, precision="fp32")), type(stock[name])
    encode = vae.encode

    def cramped(self, pixels, **options):
        return encode(self, pixels, **options) if pixels.shape[-1] < 448 else torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(vae, "encode", cramped)
    with pytest.raises(BuildError, match=r"Out of memory.*1 × 448×16.*short_side"):
        encoder.encode([panning(1, 16, 448)])


def test_tiles_keep_the_log_variance(folder, stock, monkeypatch):
    encoder, clip = loaded(video_model(folder, "qwen", precision="fp32", log_variance=True)), panning(1, 16, 400)
    monkeypatch.setattr(video, "host_memory", lambda: 1)
    [latent] = encoder.encode([clip])
    assert latent.tiled
    assert_samples_the_posterior(latent, stock["qwen"], by_config, clip, 0.05)


def test_a_log_variance_that_is_not_finite_is_retried_in_fp32_and_then_set_aside(tmp_path):
    vae, clip = models.qwen_image_vae(), panning(1, 16, 16)
    # Both weights are infinite in fp16, and their terms cancel in fp32. The mean's weights are sound.
    vae.encoder.conv_out.weight[1], vae.encoder.conv_out.bias[1] = 0, 2**-20
    vae.encoder.conv_out.weight[2], vae.encoder.conv_out.bias[2] = 0, 2**-20
    vae.quant_conv.weight[16, 1], vae.quant_conv.weight[16, 2] = 2.0**20, -(2.0**20)
    vae.save_pretrained(tmp_path / "overflows")
    [latent] = loaded(video_model(tmp_path, "overflows", precision="fp16", log_variance=True)).encode([clip])
    assert_samples_the_posterior(latent, vae, by_config, clip, STORED)
    vae.quant_conv.bias[16] = torch.nan
    vae.save_pretrained(tmp_path / "nan")
    [fault] = loaded(video_model(tmp_path, "nan", precision="fp32", log_variance=True)).encode([clip])
    assert fault.reason == "non_finite"


@pytest.mark.parametrize("name", ["dct", "cosmos8", COSMOS_JIT, "dc"])
def test_the_log_variance_of_a_model_without_a_posterior_is_refused(zoo, folder, stock, name):
    with pytest.raises(RecipeError, match="log_variance to false"):
        video_model(folder if name in VAES else zoo, name, log_variance=True).identify()


def test_a_float16_clip_can_hold_the_level_that_is_zero_to_the_model(folder, stock):
    clip = np.full((5, 32, 32, 3), 127.5, np.float16)
    clip[0] = panning(1, 32, 32)[0]
    pixels = torch.cat([as_input(panning(1, 32, 32)), torch.zeros(1, 3, 4, 32, 32)], dim=2)
    [latent] = loaded(video_model(folder, "wan22", precision="fp32", normalize=False)).encode([clip])
    assert (
        np.mean(latent.floats() == stock["wan22"].encode(pixels).latent_dist.mode()[0].bfloat16().float().numpy())
        > 0.99
    )
    assert not loaded(video_model(folder, "dct")).encode([clip])[0].floats()[:, 1].round(4).any()


def test_parts_are_the_files_that_shape_the_result(zoo):
    identity, [part] = video_model(zoo, "pipeline").parts(None)
    assert part.files == ("vae/config.json", "vae/diffusion_pytorch_model.safetensors")
    assert identity == video_model(zoo, "pipeline").identify() and video_model(zoo, "dct").parts(None)[1] == []
    assert [part.subfolder for part in text_model(zoo, "pipeline").parts(None)[1]] == ["text_encoder", "tokenizer"]
