"""SmolVLM's processor, and two unlike it that are put together from transformers' classes."""

import copy
from functools import cache

import numpy as np
import transformers
from transformers import AutoProcessor

from tests.training.conversations import SMOL, T5, tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CHATML = """
{%- if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}{{ '\\n' }}
{%- for part in message.content %}
{%- if part.type == 'text' %}{{ part.text }}
{%- else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}
{%- endfor %}
{%- for call in message.tool_calls %}CALL {{ call.function | tojson }}{% endfor %}<|im_end|>{{ '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"""
# As llava-1.5's, it moves a turn's pictures to its start.
VICUNA = """
{%- for message in messages %}
{%- if message.role not in ('system', 'user', 'assistant') %}{{ raise_exception('unknown role') }}{% endif %}
{{- message.role | upper }}: {% for part in message.content if part.type == 'image' %}<image> {% endfor %}
{%- for part in message.content if part.type == 'text' %}{{ part.text | trim }}{% endfor %}
{{- eos_token if message.role == 'assistant' else ' ' }}
{%- endfor %}"""


@cache
def smolvlm():
    """Its tiles are small, so that a picture is split into a few and costs little."""
    return AutoProcessor.from_pretrained(
        SMOLVLM, size={"longest_edge": 64}, max_image_size={"longest_edge": 32}, image_seq_len=4
    )


class PairsOfFrames:
    """Stands in for Qwen2-VL's video processor, which needs torchvision."""

    merge_size, model_input_names = 2, ("pixel_values_videos", "video_grid_thw")

    def __call__(self, videos, video_metadata=None, **options):
        clips = [clip for row in videos for clip in row]
        self.metadata = video_metadata
        return {
            "pixel_values_videos": np.concatenate(clips),
            "video_grid_thw": np.array([[len(clip) // 2, 2, 4] for clip in clips]),
        }


class Qwen(transformers.Qwen2VLProcessor):
    def check_argument_for_proper_class(self, name, argument):
        return type(argument)


def with_tokens(name, *special):
    own = copy.deepcopy(tokenizer(name))
    own.add_tokens(list(special), special_tokens=True)
    return own


@cache
def qwen():
    words = with_tokens(SMOL, "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
    words.padding_side = "left"
    pictures = transformers.Qwen2VLImageProcessorPil(min_pixels=28 * 28, max_pixels=112 * 112)
    return Qwen(pictures, words, PairsOfFrames(), chat_template=CHATML)


def llava(template=VICUNA, name=T5):
    """T5's tokenizer adds an end token of its own, and joins a space to the next word."""
    pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size=28)
    return transformers.LlavaProcessor(pictures, with_tokens(name, "<image>"), patch_size=14, chat_template=template)
