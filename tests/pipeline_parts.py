"""The text encoders, tokenizers and VAEs of `tests.pipelines`: tiny, random, and of the published classes."""

import inspect
import json
import re
import string
from functools import cache
from itertools import product
from pathlib import Path

import diffusers
import torch
import transformers
from huggingface_hub import hf_hub_download
from tokenizers.pre_tokenizers import ByteLevel

from tests import models

CLIP_WIDTH, LANGUAGE_WIDTH, VISION_WIDTH = 32, 48, 24
LAYERS = {"intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 3}
CHAT = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|im_start|>", "<|im_end|>"]


def varied(model):
    """As initialised, norms are all ones and each layer adds little, so the wrong layer's states would pass."""
    for name, weight in model.named_parameters():
        if weight.ndim == 1 or "embed" in name:
            weight.data += 0.3 * torch.randn_like(weight)
        else:
            weight.data = torch.randn_like(weight) / weight[0].numel() ** 0.5
    return model.eval()


def responsive(vae):
    """As initialised, biases make most of some VAEs' output, so the latent of other pixels would pass."""
    torch.manual_seed(0)
    for layer in vae.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d | torch.nn.Linear):
            torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
            if layer.bias is not None:
                torch.nn.init.normal_(layer.bias, std=0.02)
    return vae


def numbered(pieces):
    return {piece: number for number, piece in enumerate(dict.fromkeys(pieces))}


def clip_tokenizer(pad="<|endoftext|>"):
    """Any two letters are a token. The second tokenizer of SDXL and of SD3 pads with `!`."""
    letters, endings = sorted(ByteLevel.alphabet()), ["", "</w>"]
    merges = [(first, second + end) for first, second, end in product(*[string.ascii_lowercase] * 2, endings)]
    pieces = [*(letter + end for end, letter in product(endings, letters)), *map("".join, merges)]
    vocabulary = numbered([*pieces, "<|startoftext|>", "<|endoftext|>"])
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=merges, pad_token=pad, model_max_length=77)


def clip_text(tokenizer, *, projection=False):
    # The published configurations have an `eos_token_id` of 2, with which the highest token is the one that is pooled.
    sizes = {"vocab_size": len(tokenizer), "hidden_size": CLIP_WIDTH, "projection_dim": CLIP_WIDTH, **LAYERS}
    config = transformers.CLIPTextConfig(bos_token_id=0, pad_token_id=1, eos_token_id=2, **sizes)
    return varied((transformers.CLIPTextModelWithProjection if projection else transformers.CLIPTextModel)(config))


def clip_vision():
    """Wan 2.1's `image_encoder` and `image_processor`: 257 tokens of a picture that is squeezed into a square."""
    config = transformers.CLIPVisionConfig(hidden_size=VISION_WIDTH, projection_dim=16, patch_size=14, **LAYERS)
    processor = transformers.CLIPImageProcessorPil(size={"height": 224, "width": 224}, do_center_crop=False)
    return {"image_encoder": varied(transformers.CLIPVisionModelWithProjection(config)), "image_processor": processor}


def word_tokenizer(kind, template, **options):
    """A language model's tokenizer, in which each word of `template` is about one token, as in the published one.

    Pipelines cut their template off by a fixed count, so with a token for each letter the caption would not fit.
    """
    if kind is transformers.Qwen2Tokenizer:
        space, letters = "Ġ", ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    else:
        space, letters = "▁", ["<pad>", "<unk>", "▁", *(f"<0x{byte:02X}>" for byte in range(256)), *string.printable]
    words = [*re.findall("[A-Za-z]+", template), *models.WORDS]
    spellings = [*(space + word for word in words), *words]
    merges = list(dict.fromkeys((word[:end], word[end]) for word in spellings for end in range(1, len(word))))
    tokenizer = kind(vocab=numbered([*letters, *map("".join, merges)]), merges=merges, **options)
    tokenizer.add_tokens([token for token in CHAT if token in template], special_tokens=True)
    return tokenizer


def default_of(pipeline, parameter):
    return inspect.signature(pipeline.__call__).parameters[parameter].default


def language_sizes(tokenizer):
    tokens = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    return {"vocab_size": len(tokenizer), "hidden_size": LANGUAGE_WIDTH, "num_key_value_heads": 1, **LAYERS, **tokens}


def llama():
    template = default_of(diffusers.HunyuanVideoPipeline, "prompt_template")["template"]
    options = {"pad_token": "<pad>", "padding_side": "right", "add_bos_token": True}
    tokenizer = word_tokenizer(transformers.LlamaTokenizer, template, **options)
    # HunyuanVideo skips the last two layers.
    config = transformers.LlamaConfig(**language_sizes(tokenizer) | {"num_hidden_layers": 4})
    return {"text_encoder": varied(transformers.LlamaModel(config)), "tokenizer": tokenizer}


def gemma():
    instruction = "\n".join(default_of(diffusers.SanaPipeline, "complex_human_instruction"))
    tokenizer = word_tokenizer(transformers.GemmaTokenizer, instruction, add_bos_token=True)
    config = transformers.Gemma2Config(head_dim=16, query_pre_attn_scalar=16, **language_sizes(tokenizer))
    return {"text_encoder": varied(transformers.Gemma2Model(config)), "tokenizer": tokenizer}


def qwen():
    template = diffusers.QwenImagePipeline(None, None, None, None, None).prompt_template_encode
    tokenizer = word_tokenizer(transformers.Qwen2Tokenizer, template)
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 4, 4]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": LANGUAGE_WIDTH}
    text = language_sizes(tokenizer) | {"rope_parameters": rope}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    return {"text_encoder": varied(transformers.Qwen2_5_VLForConditionalGeneration(config)), "tokenizer": tokenizer}


@cache
def t5_small(file):
    return Path(hf_hub_download("google-t5/t5-small", file))


def link_t5_small(encoder, tokenizer):
    """Fill the two folders with google-t5/t5-small. Its large files are links into the hub's cache."""
    for folder, file in [(encoder, "model.safetensors"), (tokenizer, "tokenizer.json")]:
        folder.mkdir()
        (folder / file).symlink_to(t5_small(file))
    config = json.loads(t5_small("config.json").read_text()) | {"architectures": ["T5EncoderModel"]}
    (encoder / "config.json").write_text(json.dumps(config))
    settings = {"tokenizer_class": "T5Tokenizer", "model_max_length": 512}
    (tokenizer / "tokenizer_config.json").write_text(json.dumps(settings))


def statistics(count):
    mean, std = 0.3 * torch.randn(count), 0.5 + 2 * torch.rand(count)
    return {"latents_mean": mean.tolist(), "latents_std": std.tolist()}


def wan22_vae():
    shape = {"z_dim": 48, "in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
    return models.wan_vae(decoder_base_dim=4, is_residual=True, **shape, **statistics(48))


def cosmos_vae():
    """CV8x8x8 has statistics for each channel of each of 16 latent frames."""
    return models.cosmos_vae(temporal=8, **statistics(16 * 16))


def flux_vae(scaling_factor=0.3611, shift_factor=0.1159):
    plain = {"use_quant_conv": False, "use_post_quant_conv": False}
    return models.kl_vae(latent_channels=16, scaling_factor=scaling_factor, shift_factor=shift_factor, **plain)


def cogvideox_vae(**config):
    sizes = {"block_out_channels": (8, 8, 8, 8), "layers_per_block": 1, "norm_num_groups": 2}
    return diffusers.AutoencoderKLCogVideoX(**sizes, **config)


def ltx_vae(**config):
    sizes = {"block_out_channels": (8, 8, 8, 8), "layers_per_block": (1, 1, 1, 1, 1)}
    sizes |= {f"decoder_{name}": value for name, value in sizes.items()}
    vae = diffusers.AutoencoderKLLTXVideo(**sizes | config)
    # LTX keeps its statistics among the weights.
    for name, values in statistics(128).items():
        getattr(vae, name).copy_(torch.tensor(values))
    return vae


def ltx095_vae(**config):
    return ltx_vae(**models.LTX095 | {"decoder_block_out_channels": (16, 32, 64)}, **config)


def hunyuan_vae():
    return diffusers.AutoencoderKLHunyuanVideo(block_out_channels=(8, 8, 8, 8), layers_per_block=1, norm_num_groups=2)


def mochi_vae(**config):
    widths = {"encoder_block_out_channels": (32,) * 4, "decoder_block_out_channels": (32,) * 4}
    return diffusers.AutoencoderKLMochi(layers_per_block=(1,) * 5, **widths, **config)


def sana_vae():
    sizes = {"block_out_channels": (8, 8, 8, 16, 32, 32), "layers_per_block": (1,) * 6}
    sizes = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in sizes.items()}
    blocks = {"downsample_block_type": "Conv", "upsample_block_type": "interpolate"}
    return diffusers.AutoencoderDC(scaling_factor=0.41407, **sizes, **blocks)


def qwen_vae():
    return diffusers.AutoencoderKLQwenImage(base_dim=4, dim_mult=[1, 2, 2, 2], num_res_blocks=1)
