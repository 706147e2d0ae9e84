"""A tiny diffusers pipeline of each family, saved as the published one is laid out.

    folder = tiny_pipeline("wan_i2v")                   # shared by the process: do not change it
    folder = save_pipeline("flux", tmp_path / "flux")   # a test's own
    pipeline = load_pipeline("flux", folder)

Every T5 is the real google-t5/t5-small, since padding and masks make little difference to random weights. With
`real_t5=False` it is a random one, which is far quicker and needs no download. All else is random, and the VAEs have
the published channels and compression. Equal arguments give equal files.
"""

import atexit
import json
import shutil
import tempfile
from functools import cache, partial
from pathlib import Path

import diffusers
import torch

from tests import models
from tests import pipeline_parts as parts
from tests.pipeline_parts import CLIP_WIDTH, LANGUAGE_WIDTH, VISION_WIDTH

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
ROPE = (4, 6, 6)
# The names that transformers 4 wrote into the published indexes.
PUBLISHED_NAMES = {
    "LlamaTokenizer": "LlamaTokenizerFast",
    "GemmaTokenizer": "GemmaTokenizerFast",
    "CLIPImageProcessorPil": "CLIPImageProcessor",
}


class OpenGuardrail(torch.nn.Module):
    """Stands in for Cosmos's guardrail, which is a package and models of its own."""

    device, dtype = torch.device("cpu"), torch.float32

    def check_text_safety(self, prompt):
        return True

    def check_video_safety(self, frames):
        return frames


# Each of these takes the width of the T5, and gives the components other than the T5 and its tokenizer.


def wan(width, *, channels=16, condition=0, vision=False, experts=1, **settings):
    sizes = {"in_channels": channels + condition, "out_channels": channels, "freq_dim": 16, "ffn_dim": 64, **HEADS}
    sizes |= {"image_dim": VISION_WIDTH, "added_kv_proj_dim": 32} if vision else {}
    components = {"vae": models.wan_vae() if channels == 16 else parts.wan22_vae()}
    for name in ["transformer", "transformer_2"][:experts]:
        components[name] = diffusers.WanTransformer3DModel(text_dim=width, **sizes)
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
    components["scheduler"] = diffusers.UniPCMultistepScheduler(**flow)
    return components | (parts.clip_vision() if vision else {}) | settings


def cosmos_transformer(width, **config):
    # The published ones take a padding mask, which diffusers resizes with torchvision.
    sizes = {"adaln_lora_dim": 8, "max_size": (16, 32, 32), "concat_padding_mask": False, **HEADS}
    return diffusers.CosmosTransformer3DModel(text_embed_dim=width, **sizes, **config)


def cosmos(width, in_channels=16):
    transformer = cosmos_transformer(width, in_channels=in_channels)
    scheduler = diffusers.EDMEulerScheduler(sigma_data=0.5, final_sigmas_type="sigma_min")
    return {"transformer": transformer, "vae": parts.cosmos_vae(), "scheduler": scheduler}


def cosmos2(width, in_channels=16):
    transformer = cosmos_transformer(width, in_channels=in_channels, extra_pos_embed_type=None)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_karras_sigmas=True)
    return {"transformer": transformer, "vae": models.wan_vae(), "scheduler": scheduler}


def cogvideox(width, *, vae=None, **config):
    sizes = {"time_embed_dim": 8, "use_rotary_positional_embeddings": True, **HEADS}
    return {
        "transformer": diffusers.CogVideoXTransformer3DModel(text_embed_dim=width, **sizes, **config),
        "vae": parts.cogvideox_vae(scaling_factor=0.7, **vae or {}),
        "scheduler": diffusers.CogVideoXDDIMScheduler(prediction_type="v_prediction", clip_sample=False),
    }


def ltx(width, vae=parts.ltx_vae):
    transformer = diffusers.LTXVideoTransformer3DModel(caption_channels=width, cross_attention_dim=32, **HEADS)
    # LTX's and Mochi's `scaling_factor` is 1 by default, which would hide whether and how it is applied.
    return {"transformer": transformer, "vae": vae(scaling_factor=0.8)}


def hunyuan_video(_):
    sizes = {"num_single_layers": 1, "num_refiner_layers": 1, "rope_axes_dim": ROPE, **HEADS}
    widths = {"text_embed_dim": LANGUAGE_WIDTH, "pooled_projection_dim": CLIP_WIDTH}
    transformer = diffusers.HunyuanVideoTransformer3DModel(**sizes, **widths)
    return {"transformer": transformer, "vae": parts.hunyuan_vae(), **parts.llama(), **clip("_2")}


def mochi(width):
    sizes = {"pooled_projection_dim": 16, "time_embed_dim": 8, **HEADS, "num_layers": 2}
    return {
        "transformer": diffusers.MochiTransformer3DModel(text_embed_dim=width, **sizes),
        "vae": parts.mochi_vae(scaling_factor=0.8),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(invert_sigmas=True),
    }


def clip(suffix="", *, projection=False, **options):
    tokenizer = parts.clip_tokenizer(**options)
    encoder = parts.clip_text(tokenizer, projection=projection)
    return {f"text_encoder{suffix}": encoder, f"tokenizer{suffix}": tokenizer}


def flux(width):
    sizes = {"num_single_layers": 1, "axes_dims_rope": ROPE, "pooled_projection_dim": CLIP_WIDTH, **HEADS}
    transformer = diffusers.FluxTransformer2DModel(joint_attention_dim=width, guidance_embeds=True, **sizes)
    return {"transformer": transformer, "vae": parts.flux_vae(), **clip()}


def sd3(width):
    sizes = {"caption_projection_dim": 32, "pooled_projection_dim": 2 * CLIP_WIDTH, "pos_embed_max_size": 16, **HEADS}
    transformer = diffusers.SD3Transformer2DModel(joint_attention_dim=width, **sizes)
    encoders = clip(projection=True) | clip("_2", projection=True, pad="!")
    return {"transformer": transformer, "vae": parts.flux_vae(1.5305, 0.0609), **encoders}


def sdxl(_):
    unet = diffusers.UNet2DConditionModel(
        sample_size=128,
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
        cross_attention_dim=2 * CLIP_WIDTH,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + CLIP_WIDTH,
    )
    components = {"vae": models.kl_vae(scaling_factor=0.13025), "scheduler": diffusers.EulerDiscreteScheduler()}
    return {"unet": unet, **components, **clip(), **clip("_2", projection=True, pad="!")}


def pixart_sigma(width):
    sizes = {"cross_attention_dim": 32, "use_additional_conditions": False, **HEADS}
    return {
        "transformer": diffusers.PixArtTransformer2DModel(caption_channels=width, **sizes),
        "vae": models.kl_vae(scaling_factor=0.13025),
        "scheduler": diffusers.DPMSolverMultistepScheduler(),
    }


def sana(_):
    sizes = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16, "cross_attention_dim": 32, **HEADS}
    return {
        "transformer": diffusers.SanaTransformer2DModel(caption_channels=LANGUAGE_WIDTH, **sizes),
        "vae": parts.sana_vae(),
        "scheduler": diffusers.DPMSolverMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
        **parts.gemma(),
    }


def qwen_image(_):
    sizes = {"joint_attention_dim": LANGUAGE_WIDTH, "axes_dims_rope": ROPE, **HEADS}
    return {"transformer": diffusers.QwenImageTransformer2DModel(**sizes), "vae": parts.qwen_vae(), **parts.qwen()}


COGVIDEOX15 = {"patch_size_t": 2, "ofs_embed_dim": 8, "vae": {"invert_scale_latents": True}}
# The class, its components, and the suffix of the T5's `text_encoder` and `tokenizer`.
PIPELINES = {
    "wan": ("WanPipeline", wan, ""),
    "wan_i2v": ("WanImageToVideoPipeline", partial(wan, condition=20, vision=True), ""),
    "wan22": ("WanPipeline", partial(wan, experts=2, boundary_ratio=0.875), ""),
    "wan22_i2v": ("WanImageToVideoPipeline", partial(wan, condition=20, experts=2, boundary_ratio=0.9), ""),
    "wan22_ti2v": ("WanPipeline", partial(wan, channels=48, expand_timesteps=True), ""),
    "wan22_ti2v_i2v": ("WanImageToVideoPipeline", partial(wan, channels=48, expand_timesteps=True), ""),
    "cosmos": ("CosmosTextToWorldPipeline", cosmos, ""),
    "cosmos_video": ("CosmosVideoToWorldPipeline", partial(cosmos, in_channels=17), ""),
    "cosmos2": ("Cosmos2TextToImagePipeline", cosmos2, ""),
    "cosmos2_video": ("Cosmos2VideoToWorldPipeline", partial(cosmos2, in_channels=17), ""),
    "cogvideox": ("CogVideoXPipeline", cogvideox, ""),
    "cogvideox_i2v": ("CogVideoXImageToVideoPipeline", partial(cogvideox, in_channels=32), ""),
    "cogvideox15_i2v": ("CogVideoXImageToVideoPipeline", partial(cogvideox, in_channels=32, **COGVIDEOX15), ""),
    "ltx": ("LTXPipeline", ltx, ""),
    "ltx_condition": ("LTXConditionPipeline", partial(ltx, vae=parts.ltx095_vae), ""),
    "hunyuan_video": ("HunyuanVideoPipeline", hunyuan_video, None),
    "mochi": ("MochiPipeline", mochi, ""),
    "flux": ("FluxPipeline", flux, "_2"),
    "flux_kontext": ("FluxKontextPipeline", flux, "_2"),
    "sd3": ("StableDiffusion3Pipeline", sd3, "_3"),
    "sdxl": ("StableDiffusionXLPipeline", sdxl, None),
    "pixart_sigma": ("PixArtSigmaPipeline", pixart_sigma, ""),
    "sana": ("SanaPipeline", sana, None),
    "qwen_image": ("QwenImagePipeline", qwen_image, None),
}
NAMES = tuple(PIPELINES)


def guardrail(name):
    return {"safety_checker": OpenGuardrail()} if name.startswith("cosmos") else {}


def save_pipeline(name, folder, *, real_t5=True):
    """Fill `folder`, and return it. Pipelines of one family have the same VAE and T5 where the published ones do."""
    folder, (kind, make, suffix) = Path(folder), PIPELINES[name]
    encoder, tokenizer = f"text_encoder{suffix}", f"tokenizer{suffix}"
    torch.manual_seed(0)
    components = {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler(), **make(512 if real_t5 else 64)}
    parts.responsive(components["vae"])
    components |= {} if suffix is None else {encoder: None, tokenizer: None}
    pipeline = getattr(diffusers, kind)(**components, **guardrail(name))
    pipeline.register_modules(**dict.fromkeys(guardrail(name)))
    pipeline.save_pretrained(folder)

    index = json.loads((folder / "model_index.json").read_text())
    for entry in index.values():
        if isinstance(entry, list):
            entry[1] = PUBLISHED_NAMES.get(entry[1], entry[1])
    if suffix is not None:
        family = "UMT5" if name.startswith("wan") and not real_t5 else "T5"
        slow = name.startswith(("cogvideox", "ltx", "mochi", "pixart"))
        index[encoder] = ["transformers", f"{family}EncoderModel"]
        index[tokenizer] = ["transformers", "T5Tokenizer" if slow else "T5TokenizerFast"]
        if real_t5:
            parts.link_t5_small(folder / encoder, folder / tokenizer)
        else:
            models.save_t5(folder / encoder, family=family, tokenizer=False, d_model=64)
            models.save_tokenizer(folder / tokenizer)
    (folder / "model_index.json").write_text(json.dumps(index, indent=2))
    return folder


@cache
def tiny_pipeline(name, *, real_t5=True):
    """A folder that all tests of this process share. Use `save_pipeline` for one to change."""
    folder = tempfile.mkdtemp(prefix="tiny-pipeline-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return save_pipeline(name, Path(folder) / name, real_t5=real_t5)


def load_pipeline(name, folder=None, **components):
    """The whole pipeline, as a user loads it. `components` replace the saved ones."""
    folder = folder or tiny_pipeline(name)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, **guardrail(name), **components)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
