import copy
import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from mm_assets.encoders import cosmos, devices, video
from mm_assets.encoders.folding import fold_convolutions
from mm_assets.encoders.normalization import Statistics
from mm_assets.errors import RecipeError
from mm_assets.grid import Grid
from tests import models
from tests.encoders.samples import COSMOS_JIT, as_input, loaded, panning, relative_error, video_model

# Rounding to bf16 alone gives about 0.002.
STORED = 0.004

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def stock(folder):
    name = json.loads((folder / "config.json").read_text())["_class_name"]
    return getattr(diffusers, name).from_pretrained(folder)


def stock_latent(vae, clip):
    if isinstance(vae, diffusers.AutoencoderKL):
        return vae.encode(as_input(clip)[0].transpose(0, 1)).latent_dist.mode().transpose(0, 1)
    return vae.encode(as_input(clip)).latent_dist.mode()[0]


def stock_frames(vae, latent):
    if isinstance(vae, diffusers.AutoencoderKL):
        pixels = vae.decode(latent.transpose(0, 1)).sample.permute(0, 2, 3, 1)
    else:
        pixels = vae.decode(latent[None]).sample[0].permute(1, 2, 3, 0)
    return ((pixels + 1) * 127.5).clamp(0, 255).numpy()


def as_trainers_scale(name, config, latent):
    if name == "kl":
        return (latent - config.shift_factor) * config.scaling_factor
    if name == "cosmos4":
        return latent
    mean, std = (torch.tensor(config[key]).view(16, -1, 1, 1) for key in ("latents_mean", "latents_std"))
    return (latent - mean[:, : latent.shape[1]]) / std[:, : latent.shape[1]]


@pytest.mark.parametrize("frames", [1, 9])
@pytest.mark.parametrize(
    ("name", "grid"),
    [("wan", Grid(8, 4, 16)), ("cosmos4", Grid(8, 4, 16)), ("cosmos8", Grid(8, 8, 16)), ("kl", Grid(8, 1, 4))],
)
def test_latents_are_diffusers_mode_scaled_as_trainers_expect_and_decode_undoes_that(zoo, name, grid, frames):
    model, vae = video_model(zoo, name, precision="fp32"), stock(zoo / name)
    identity = model.identify(None)
    assert identity.grid == grid and identity.details["normalized"] == (name != "cosmos4")
    clips = [panning(frames, 32, 48, start) for start in (0, 200)]
    for clip, latent in zip(clips, model.load(identity).encode(clips), strict=True):
        raw = stock_latent(vae, clip)
        assert relative_error(latent.floats(), as_trainers_scale(name, vae.config, raw)) < STORED
    assert np.abs(model.load(identity).decode(latent) - stock_frames(vae, raw)).mean() < 1.5


@pytest.mark.parametrize(
    ("name", "normalize", "scaled_like"), [("wan", False, "cosmos4"), ("cosmos4", True, "cosmos8")]
)
def test_normalize_overrides_the_custom(zoo, name, normalize, scaled_like):
    clip, vae = panning(5, 16, 16), stock(zoo / name)
    [latent] = loaded(video_model(zoo, name, normalize=normalize, precision="fp32")).encode([clip])
    assert relative_error(latent.floats(), as_trainers_scale(scaled_like, vae.config, stock_latent(vae, clip))) < STORED


def test_frames_beyond_a_table_of_statistics_take_its_last_column():
    assert Statistics.of([1, 2], [1, 2], 1).apply(np.zeros((1, 3, 1, 1), "f4") + 4).ravel().tolist() == [3, 1, 1]
    with pytest.raises(RecipeError, match="normalize to false"):
        Statistics.of([0] * 16, [1] * 16, 48)


WAN_2_2 = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}


def test_wan_with_patches_has_a_coarser_grid(tmp_path):
    vae, clip = stock(models.save_wan_vae(tmp_path / "vae", **WAN_2_2)), panning(5, 32, 32)
    encoder = loaded(video_model(tmp_path, "vae", normalize=False, precision="fp32"))
    assert encoder.grid == Grid(16, 4, 16)
    assert relative_error(encoder.encode([clip])[0].floats(), stock_latent(vae, clip)) < STORED


@pytest.mark.parametrize(("make", "share"), [(models.wan_vae, 0.45), (models.cosmos_vae, 0.98)])
def test_folding_saves_work_on_a_picture_and_changes_no_result(make, share):
    vae = make()
    for name, weight in vae.named_parameters():
        if name.endswith("gamma"):
            weight += 0.3 * torch.randn_like(weight)
    folded = copy.deepcopy(vae)
    fold_convolutions(folded)
    for clip in (panning(1, 32, 48), panning(9, 32, 48)):
        assert relative_error(stock_latent(folded, clip).numpy(), stock_latent(vae, clip)) < 1e-5
        with torch.no_grad():
            ours, theirs = (
                model.decode(vae.encode(as_input(clip)).latent_dist.mode()).sample for model in (folded, vae)
            )
        assert relative_error(ours.numpy(), theirs) < 1e-4
    work = []
    for model in (folded, vae):
        with FlopCounterMode(display=False) as counter:
            stock_latent(model.requires_grad_(False), panning(1, 32, 48))
        work.append(counter.get_total_flops())
    assert work[0] < share * work[1]


@pytest.mark.parametrize("name", ["wan", "cosmos8", "kl", COSMOS_JIT])
def test_bf16_runs_on_a_cpu_and_stays_near_fp32(zoo, name):
    clips = [panning(9, 16, 32, start=100)]
    [fine] = loaded(video_model(zoo, name, precision="fp32")).encode(clips)
    encoder = loaded(video_model(zoo, name, precision="bf16"))
    [rough] = encoder.encode(clips)
    assert 0 < relative_error(rough.floats(), fine.floats()) < 0.05
    assert encoder.decode(rough).shape == (9, 16, 32, 3)


@pytest.mark.parametrize(
    ("native", "tolerance", "dtype"),
    [(True, 0.03, torch.bfloat16), (True, 1e-6, torch.float32), (False, 1, torch.float32)],
)
def test_auto_takes_bf16_where_it_is_native_and_accurate(zoo, tmp_path, monkeypatch, native, tolerance, dtype):
    monkeypatch.setattr(devices, "has_native_bf16", lambda device: native)
    monkeypatch.setattr(video, "BF16_TOLERANCE", tolerance)
    assert loaded(video_model(tmp_path, str(zoo / "cosmos4"))).dtype == dtype


def test_auto_stays_in_fp32_if_only_clips_suffer_in_bf16(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "has_native_bf16", lambda device: True)
    vae = models.cosmos_vae()
    # The two time slices cancel on a still, where they are summed before the cast. In a clip each is rounded.
    weight = next(layer.weight for layer in vae.encoder.modules() if getattr(layer, "kernel_size", ()) == (3, 1, 1))
    offset = 1000 * torch.randn_like(weight[:, :, 0])
    weight[:, :, 0] += offset
    weight[:, :, 1] -= offset
    vae.save_pretrained(tmp_path / "vae")
    half, auto = (loaded(video_model(tmp_path, "vae", precision=name)) for name in ("bf16", "auto"))
    still, clip = (
        relative_error(*(encoder.encode([panning(frames, 64, 64)])[0].floats() for encoder in (half, auto)))
        for frames in (1, 5)
    )
    assert auto.dtype == torch.float32 and still < video.BF16_TOLERANCE < clip


def test_auto_runs_wan_in_fp32_as_diffusers_does(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "has_native_bf16", lambda device: True)
    monkeypatch.setattr(video, "BF16_TOLERANCE", 1)
    assert loaded(video_model(tmp_path, str(zoo / "wan"))).dtype == torch.float32


@pytest.mark.parametrize("frames", [1, 9])
def test_a_traced_cosmos_gives_what_its_source_gives(zoo, frames):
    encoder, vae = loaded(video_model(zoo, COSMOS_JIT, precision="fp32")), stock(zoo / "cosmos4")
    clips = [panning(frames, 32, 48, start) for start in (0, 200)]
    for clip, latent in zip(clips, encoder.encode(clips), strict=True):
        assert relative_error(latent.floats(), stock_latent(vae, clip)) < 0.01
    assert np.abs(encoder.decode(latent) - stock_frames(vae, torch.tensor(latent.floats()))).mean() < 1.5


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_trace_made_on_a_cpu_runs_on_another_device():
    def layer(pixels):
        return pixels + torch.ones(2).to(pixels) + torch.ones(2, device=pixels.device)

    traced = torch.jit.trace(layer, torch.zeros(2, dtype=torch.bfloat16))
    with torch.inference_mode():
        assert cosmos._script(traced, torch.zeros(2, dtype=torch.bfloat16, device="meta")).is_meta


def test_a_trace_s_own_leave_to_use_tf32_is_withdrawn_in_fp32(zoo):
    allowed = set()

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._convolution.default:
                names = [argument.name for argument in func._schema.arguments]
                allowed.add(args[names.index("allow_tf32")])
            return func(*args, **(kwargs or {}))

    encoder = loaded(video_model(zoo, COSMOS_JIT, precision="fp32"))
    with Noting():
        encoder.encode([panning(1, 16, 16)])
    assert allowed == {False}


def test_a_cpu_takes_wans_clips_one_at_a_time_and_its_pictures_together(zoo):
    encoder = loaded(video_model(zoo, "wan", precision="fp32"))
    encoder._network.module._config["base_dim"] = 96  # Wan 2.1's width, for the estimate alone.
    assert [encoder.batch_size((frames, 128, 128)) for frames in (1, 5)] == [8, 1]


@pytest.mark.parametrize(("name", "sizes"), [(COSMOS_JIT, [64, 32, 8]), ("cosmos4", [64, 32, 8]), ("kl", [64] * 3)])
def test_cosmos_s_automatic_batch_keeps_its_attention_within_what_torch_2_6_takes(zoo, monkeypatch, name, sizes):
    encoder = loaded(video_model(zoo, name, precision="fp32"))
    monkeypatch.setattr(devices, "memory", lambda device: (10**12, 10**12))
    assert [encoder.batch_size((1, side, side)) for side in (128, 256, 512)] == sizes


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("precision", "bound"), [("fp32", 0.001), ("bf16", 0.02)])
@pytest.mark.parametrize("name", ["wan", "cosmos4", "kl"])
def test_the_rest_of_its_batch_changes_a_latent_within_the_stated_bound(zoo, name, precision, bound, device):
    encoder = loaded(video_model(zoo, name, precision=precision, device=device, batch_size=3))
    clips = [panning(5, 32, 32, start) for start in (100, 0, 200)]
    assert relative_error(encoder.encode(clips)[0].floats(), encoder.encode(clips[:1])[0].floats()) <= bound


def test_an_unnamed_cosmos_is_probed_and_scaled_by_channel_and_frame(tmp_path):
    folder = models.save_cosmos_jit(tmp_path / "weights", temporal=8, decoder=False, statistics=True)
    clips = [panning(17, 16, 16)]
    [raw] = loaded(video_model(tmp_path, "weights", normalize=False, precision="fp32")).encode(clips)
    encoder = loaded(video_model(tmp_path, "weights", precision="fp32"))
    [latent] = encoder.encode(clips)
    mean, std = (table.view(16, 16, 1, 1)[:, :3].numpy() for table in torch.load(folder / "mean_std.pt"))
    assert encoder.grid == Grid(8, 8, 16) and encoder.decode(latent) is None
    assert relative_error(latent.floats(), (raw.floats() - mean) / std) < STORED


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_cosmos_picture_tokenizer_goes_frame_by_frame(tmp_path):
    (tmp_path / "CI8x8").mkdir()
    layer, clip = torch.nn.Conv2d(3, 16, 8, stride=8), panning(3, 16, 32)
    torch.jit.trace(layer, torch.zeros(1, 3, 16, 16)).save(tmp_path / "CI8x8" / "encoder.jit")
    [latent] = loaded(video_model(tmp_path, "CI8x8", precision="fp32")).encode([clip])
    assert relative_error(latent.floats(), layer(as_input(clip)[0].transpose(0, 1)).transpose(0, 1)) < STORED


def test_a_cosmos_under_another_s_name_is_refused(zoo, tmp_path):
    shutil.copytree(zoo / COSMOS_JIT, tmp_path / "CV8x8x8")
    with pytest.raises(RecipeError, match=r"temporal=8.*but.*temporal=4"):
        loaded(video_model(tmp_path, "CV8x8x8"))


@pytest.mark.parametrize(
    ("name", "file"), [(COSMOS_JIT, "encoder.jit"), ("wan", "diffusion_pytorch_model.safetensors")]
)
def test_weights_cut_short_get_a_message(zoo, tmp_path, name, file):
    path = shutil.copytree(zoo / name, tmp_path / name) / file
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(RecipeError, match="cannot be loaded"):
        loaded(video_model(tmp_path, name))


@pytest.mark.gpu
@pytest.mark.parametrize("frames", [1, 9])
@pytest.mark.parametrize("name", ["wan", "cosmos8", "kl", COSMOS_JIT])
def test_a_gpu_gives_what_a_cpu_gives(zoo, name, frames):
    clips = [panning(frames, 64, 64, start) for start in (0, 100, 200)]
    expected = loaded(video_model(zoo, name, precision="fp32")).encode(clips)
    encoder = loaded(video_model(zoo, name, device="auto"))
    for ours, theirs in zip(encoder.encode(clips), expected, strict=True):
        assert relative_error(ours.floats(), theirs.floats()) < 0.05
    assert encoder.batch_size((frames, 64, 64)) > 16 and encoder.decode(ours).shape == (frames, 64, 64, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["wan", COSMOS_JIT])
def test_fp32_on_a_gpu_is_fp32(zoo, name):
    clips = [panning(9, 64, 64)]
    ours, theirs = (loaded(video_model(zoo, name, precision="fp32", device=on)).encode(clips) for on in ("cuda", "cpu"))
    # With TF32, about one value in ten rounds to another bf16.
    assert np.mean(ours[0].bits != theirs[0].bits) < 0.02
