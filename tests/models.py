"""Tiny models of the real architectures, with random weights, saved the way a user's are; and a hub to serve them.

Each `save_*` takes the folder to fill and returns it. Equal seeds give equal files.
"""

import hashlib
import json
import os
import re
import string
import threading
import warnings
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

WORDS = "a an the of on in and with red green blue small large cat dog bird butterfly photo picture video clip".split()  # noqa: SIM905


def save_tokenizer(folder):
    from transformers import T5Tokenizer

    pieces = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("▁", -2.0)]
    pieces += [(f"▁{word}", -3.0) for word in WORDS]
    pieces += [(letter, -6.0) for letter in string.ascii_letters + string.digits + string.punctuation]
    T5Tokenizer(vocab=pieces, extra_ids=0).save_pretrained(folder)
    return Path(folder)


def save_t5(folder, *, seed=0, family="T5", tokenizer=True, weights="safetensors", whole=False, **config):
    """`family` is T5, MT5 or UMT5. `weights` is safetensors, sharded or bin. `whole` adds the decoder."""
    import torch
    import transformers

    folder = Path(folder)
    sizes = {"vocab_size": 128, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 2, "num_layers": 2}
    torch.manual_seed(seed)
    architecture = getattr(transformers, family + ("ForConditionalGeneration" if whole else "EncoderModel"))
    model = architecture(getattr(transformers, f"{family}Config")(**{**sizes, **config}))
    for name, weight in model.named_parameters():
        # As initialised, norms are all ones and positions barely count, so a mistake in either would not show.
        if "layer_norm" in name or "relative_attention_bias" in name:
            weight.data += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size="20KB" if weights == "sharded" else "1GB")
    if weights == "bin":
        (folder / "model.safetensors").unlink()
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return save_tokenizer(folder) if tokenizer else folder


def save_umt5(folder, **options):
    return save_t5(folder, family="UMT5", **options)


def cosmos_vae(*, seed=0, temporal=4, **config):
    import torch
    from diffusers import AutoencoderKLCosmos

    torch.manual_seed(seed)
    sizes = {"encoder_block_out_channels": (8, 8, 8, 8), "decode_block_out_channels": (8, 8, 8, 8), "num_layers": 1}
    return AutoencoderKLCosmos(**{**sizes, "temporal_compression_ratio": temporal, **config}).eval()


def wan_vae(*, seed=0, **config):
    import torch
    from diffusers import AutoencoderKLWan

    torch.manual_seed(seed)
    return AutoencoderKLWan(**{"base_dim": 4, "dim_mult": [1, 2, 2, 2], "num_res_blocks": 1, **config}).eval()


def kl_vae(*, seed=0, **config):
    import torch
    from diffusers import AutoencoderKL

    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return AutoencoderKL(**{**blocks, "block_out_channels": [8] * 4, "norm_num_groups": 2, **config}).eval()


def wan22_vae(*, seed=0, **config):
    """Wan 2.2's TI2V VAE: 16×16×4, with 48 channels."""
    layers = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    statistics = {"latents_mean": [n / 100 - 0.2 for n in range(48)], "latents_std": [n / 50 + 0.4 for n in range(48)]}
    return wan_vae(seed=seed, **{**layers, **statistics, "z_dim": 48, **config})


def _vae(name, seed, **config):
    import diffusers
    import torch

    torch.manual_seed(seed)
    return getattr(diffusers, name)(**config).eval()


def cogvideox_vae(*, seed=0, **config):
    """8×8×4, with 16 channels."""
    sizes = {"block_out_channels": (8, 8, 8, 8), "layers_per_block": 1, "norm_num_groups": 2}
    return _vae("AutoencoderKLCogVideoX", seed, **{**sizes, **config})


def hunyuan_video_vae(*, seed=0, **config):
    """8×8×4, with 16 channels."""
    sizes = {"block_out_channels": (8, 8, 8, 8), "layers_per_block": 1, "norm_num_groups": 2}
    return _vae("AutoencoderKLHunyuanVideo", seed, **{**sizes, **config})


def ltx_vae(*, seed=0, **config):
    """32×32×8, with 8 channels where the real one has 128."""
    sizes = {"block_out_channels": (8,) * 4, "decoder_block_out_channels": (8,) * 4, "latent_channels": 8}
    depths = {"layers_per_block": (1,) * 5, "decoder_layers_per_block": (1,) * 5}
    vae = _vae("AutoencoderKLLTXVideo", seed, **{**sizes, **depths, **config})
    vae.latents_mean.normal_(0, 0.3)
    vae.latents_std.uniform_(0.2, 0.8)
    return vae


# LTX-Video 0.9.5's layers: levels that halve only space or only time, and a decoder that takes a timestep.
LTX095 = {
    "block_out_channels": (8, 16, 32, 64, 128),
    "down_block_types": ("LTXVideo095DownBlock3D",) * 4,
    "spatio_temporal_scaling": (True,) * 4,
    "downsample_type": ("spatial", "temporal", "spatiotemporal", "spatiotemporal"),
    "decoder_block_out_channels": (8, 16, 32),
    "decoder_layers_per_block": (1,) * 4,
    "decoder_spatio_temporal_scaling": (True,) * 3,
    "decoder_inject_noise": (False,) * 4,
    "upsample_residual": (True,) * 3,
    "upsample_factor": (2,) * 3,
    "timestep_conditioning": True,
    "spatial_compression_ratio": 32,
    "temporal_compression_ratio": 8,
}


def ltx095_vae(*, seed=0, **config):
    return ltx_vae(seed=seed, **{**LTX095, **config})


def mochi_vae(*, seed=0, **config):
    """8×8×6, with 12 channels. Its norms have 32 groups, so it can be no narrower."""
    sizes = {"encoder_block_out_channels": (32,) * 4, "decoder_block_out_channels": (32,) * 4}
    return _vae("AutoencoderKLMochi", seed, **{**sizes, "layers_per_block": (1,) * 5, **config})


def dc_vae(*, seed=0, **config):
    """Sana's: 32×32, with 8 channels where the real one has 32."""
    levels = {
        "block_types": ("ResBlock",) * 5 + ("EfficientViTBlock",),
        "block_out_channels": (8,) * 6,
        "layers_per_block": (1,) * 6,
        "qkv_multiscales": ((),) * 5 + ((5,),),
    }
    sizes = {f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in levels.items()}
    sizes |= {"downsample_block_type": "Conv", "upsample_block_type": "interpolate", "attention_head_dim": 4}
    return _vae("AutoencoderDC", seed, **{**sizes, "latent_channels": 8, "scaling_factor": 0.41407, **config})


def qwen_image_vae(*, seed=0, **config):
    """8×8, with 16 channels."""
    sizes = {"base_dim": 4, "dim_mult": [1, 2, 2, 2], "num_res_blocks": 1}
    return _vae("AutoencoderKLQwenImage", seed, **{**sizes, **config})


def save_cosmos_vae(folder, **options):
    cosmos_vae(**options).save_pretrained(folder)
    return Path(folder)


def save_wan_vae(folder, **options):
    wan_vae(**options).save_pretrained(folder)
    return Path(folder)


def save_kl_vae(folder, **options):
    kl_vae(**options).save_pretrained(folder)
    return Path(folder)


def save_wan_pipeline(folder, *, seed=0):
    """The layout of Wan-AI/Wan2.1-T2V-1.3B-Diffusers. Its transformer is a file that no encoder may fetch."""
    folder = Path(folder)
    save_umt5(folder / "text_encoder", seed=seed, tokenizer=False, weights="sharded")
    save_tokenizer(folder / "tokenizer")
    save_wan_vae(folder / "vae", seed=seed)
    (folder / "transformer").mkdir(exist_ok=True)
    (folder / "transformer" / "diffusion_pytorch_model.safetensors").write_bytes(b"not needed for encoding")
    index = {
        "_class_name": "WanPipeline",
        "text_encoder": ["transformers", "UMT5EncoderModel"],
        "tokenizer": ["transformers", "T5TokenizerFast"],
        "transformer": ["diffusers", "WanTransformer3DModel"],
        "vae": ["diffusers", "AutoencoderKLWan"],
    }
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


def save_cosmos_jit(folder, *, seed=0, temporal=4, decoder=True, statistics=False):
    """`cosmos_vae` traced in bf16, as NVIDIA's files are. `statistics` adds the mean_std.pt of CV8x8x8."""
    import torch

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(vae.encoder, vae.quant_conv)

        def forward(self, pixels):
            latent = self.layers(pixels)
            return latent, latent.mean()

    def pool(features, **options):
        # Tracing needs a result, which a CPU cannot give in bf16.
        return stock_pool(features.float(), **options).bfloat16()

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    vae = torch.nn.Module.to(cosmos_vae(seed=seed, temporal=temporal), torch.bfloat16).requires_grad_(False)
    stock_pool = torch.nn.functional.avg_pool3d
    with warnings.catch_warnings(action="ignore"), mock.patch("torch.nn.functional.avg_pool3d", pool):
        clip = torch.zeros(1, 3, temporal + 1, 16, 16, dtype=torch.bfloat16)
        torch.jit.trace(Encoder(), clip, check_trace=False).save(folder / "encoder.jit")
        if decoder:
            layers = torch.nn.Sequential(vae.post_quant_conv, vae.decoder)
            latent = torch.zeros(1, 16, 2, 2, 2, dtype=torch.bfloat16)
            torch.jit.trace(layers, latent, check_trace=False).save(folder / "decoder.jit")
    if statistics:
        torch.save((torch.randn(16 * 16), torch.rand(16 * 16) + 0.5), folder / "mean_std.pt")
    return folder


class FakeHub:
    """What huggingface_hub asks of the hub, served on loopback.

    `env` points a subprocess at it. `requests` lists (method, path), and `downloads` the files that were sent.
    """

    def __init__(self, cache):
        self.commits, self.refs, self.gated = {}, {}, set()
        self.requests, self.downloads = [], []
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), _HubHandler)
        self.server.hub = self
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        self.cache = Path(cache)
        self.env = {"HF_ENDPOINT": self.url, "HF_HUB_CACHE": str(cache), "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, name, folder, *, revision="main", gated=False):
        """Commit the folder's present files, and return the commit."""
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(b"".join(file.encode() + data for file, data in files.items())).hexdigest()
        self.commits[name, commit] = files
        self.refs[name, revision] = self.refs[name, commit] = commit
        if gated:
            self.gated.add(name)
        return commit

    def stop(self):
        """From now on, connections are refused."""
        self.server.shutdown()
        self.server.server_close()


class _HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        match = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?()", path)
        match = match or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        name, revision, file = match.groups() if match else (None, None, None)
        commit = hub.refs.get((name, revision or "main"))
        if commit is None:
            known = any(name == other for other, _ in hub.refs)
            return self.answer(404, {"X-Error-Code": "RevisionNotFound" if known else "RepoNotFound"})
        files = hub.commits[name, commit]
        if not file:
            siblings = [{"rfilename": file} for file in files]
            info = {"id": name, "sha": commit, "gated": name in hub.gated and "auto", "siblings": siblings}
            return self.answer(200, {"Content-Type": "application/json"}, json.dumps(info).encode())
        if name in hub.gated:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if file not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            hub.downloads.append(file)
        etag = f'"{hashlib.sha256(files[file]).hexdigest()}"'
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": etag}, files[file])

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def fake_hub(cache):
    """A hub of no models yet, with `cache` as its local cache, for this process and those that it starts."""
    from huggingface_hub import constants

    hub = FakeHub(cache)
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
    try:
        with (
            mock.patch.dict(os.environ, hub.env),
            mock.patch.multiple(constants, HF_HUB_DISABLE_IMPLICIT_TOKEN=True, **settings),
        ):
            yield hub
    finally:
        hub.stop()
