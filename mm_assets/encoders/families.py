"""The diffusers pipelines that a recipe's `model` may name. A family's text rules stay in its own `encode_prompt`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

STATES, POOLED, MASK = "prompt_embeds", "pooled_prompt_embeds", "prompt_attention_mask"


@dataclass(frozen=True)
class Family:
    name: str
    max_tokens: int
    """The default `max_sequence_length` of the pipeline's `__call__`."""
    returns: tuple[str | None, ...] = ()
    """The names of what `encode_prompt` returns, with None for what is not stored. Empty where the states are those
    of our own, faster T5, padded with zeros."""
    clean: Literal["wan", "none"] = "none"
    """Cleaning that our own T5 needs done beforehand. `encode_prompt` does its own."""
    encoders: tuple[str, ...] = ("text_encoder",)
    """Those whose states make up the width of `prompt_embeds`. The first one's tokenizer cuts at `max_tokens`."""
    dtype: Literal["float16", "bfloat16"] = "float16"
    """Of the stored states. Those of a decoder language model can overflow fp16."""
    is_padded: bool = True
    """To a fixed length, and not to the longest prompt of a batch."""
    needs: tuple[str, ...] = ()
    """Modules without which the pipeline cleans a prompt in another way."""
    condition: Literal["masked clip", "first frame"] | None = None
    takes_hint: bool = False
    """Its transformer is given a second picture to edit."""
    uses_sigma_data: bool = False
    """The pipeline multiplies latents by its scheduler's `sigma_data`."""
    size: tuple[int, int] = (1024, 1024)
    """With `frames` and `fps`, what `init` writes."""
    frames: int | tuple[int, ...] = 1
    """1 for a model of pictures."""
    fps: int | None = None


_WAN = Family("Wan", 512, clean="wan", size=(832, 480), frames=81, fps=16)
_COSMOS = Family("Cosmos", 512, uses_sigma_data=True, size=(1280, 704), frames=121, fps=24)
_COSMOS_2 = Family("Cosmos-Predict2", 512, size=(1280, 704), frames=93, fps=16)
_COGVIDEOX = Family("CogVideoX", 226, (STATES, None), size=(720, 480), frames=49, fps=8)
COGVIDEOX_15 = replace(_COGVIDEOX, size=(1360, 768), frames=(45, 77), fps=16)
"""It has the classes of CogVideoX 1.0, and is told from that by its transformer's patches of two latent frames."""
_LTX = Family("LTX-Video", 128, (STATES, MASK, None, None), size=(704, 480), frames=161, fps=25)
_FLUX = Family("FLUX", 512, (STATES, POOLED, None), encoders=("text_encoder_2",))

FAMILIES = {
    "WanPipeline": _WAN,
    "WanImageToVideoPipeline": replace(_WAN, condition="masked clip"),
    "CosmosTextToWorldPipeline": _COSMOS,
    "CosmosVideoToWorldPipeline": _COSMOS,
    "Cosmos2VideoToWorldPipeline": _COSMOS_2,
    "Cosmos2TextToImagePipeline": replace(_COSMOS_2, size=(1360, 768), frames=1, fps=None),
    "CogVideoXPipeline": _COGVIDEOX,
    "CogVideoXImageToVideoPipeline": replace(_COGVIDEOX, condition="first frame"),
    "LTXPipeline": _LTX,
    "LTXConditionPipeline": replace(_LTX, max_tokens=256),
    "HunyuanVideoPipeline": Family(
        "HunyuanVideo", 256, (STATES, POOLED, MASK), dtype="bfloat16", size=(1280, 720), frames=129, fps=24
    ),
    "MochiPipeline": Family("Mochi", 256, (STATES, MASK, None, None), size=(848, 480), frames=85, fps=30),
    "FluxPipeline": _FLUX,
    "FluxKontextPipeline": replace(_FLUX, takes_hint=True),
    "StableDiffusion3Pipeline": Family("SD3", 256, (STATES, None, POOLED, None), encoders=("text_encoder_3",)),
    "StableDiffusionXLPipeline": Family(
        "SDXL", 77, (STATES, None, POOLED, None), encoders=("text_encoder", "text_encoder_2")
    ),
    "PixArtSigmaPipeline": Family("PixArt-Σ", 300, (STATES, MASK, None, None), needs=("bs4",)),
    "SanaPipeline": Family("Sana", 300, (STATES, MASK, None, None), dtype="bfloat16"),
    "QwenImagePipeline": Family("Qwen-Image", 512, (STATES, "prompt_embeds_mask"), dtype="bfloat16", is_padded=False),
}
