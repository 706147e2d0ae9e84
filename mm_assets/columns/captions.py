"""The built-in column `caption` on a local model, and what it shares with that on an endpoint."""

from __future__ import annotations

import re

from PIL import Image

from mm_assets.items import Item, Reject

_OF_PICTURE = "Describe this picture in detail, in one paragraph. Begin with its subject, with no preface."
_OF_CLIP = (
    "These are frames of one video, in order. Describe the video in detail, in one paragraph: its subject, the "
    "setting, and what happens. Begin with the subject, with no preface."
)
NO_PICTURE = Reject("it has no picture")


def prompt_for(item: Item, prompt: str | None) -> str:
    return prompt or (_OF_CLIP if len(item.frames) > 1 else _OF_PICTURE)


def as_caption(answer: str, is_cut: bool) -> str | Reject:
    """An answer that reached `max_tokens` loses its unfinished sentence, unless that is its only one."""
    whole = re.match(r".*(?:[.!?](?=\s|$)|[。！？])", answer, re.DOTALL) if is_cut else None
    return (whole[0] if whole else answer).strip() or Reject("the model gave no caption")


class LocalCaption:
    """A transformers vision-language model. It takes one item at a time, so a caption does not depend on its batch."""

    def __init__(self, model: str, revision: str | None, prompt: str | None, max_tokens: int, device: str) -> None:
        import torch
        from transformers import AutoModelForImageTextToText, AutoProcessor

        place = {"revision": revision, "trust_remote_code": False}
        dtype = torch.bfloat16 if device.startswith("cuda") and torch.cuda.is_bf16_supported() else torch.float32
        # The frames are small already, and a processor that splits them would enlarge them first.
        self._processor = AutoProcessor.from_pretrained(model, do_image_splitting=False, **place)
        network, loaded = AutoModelForImageTextToText.from_pretrained(
            model, dtype=dtype, output_loading_info=True, **place
        )
        if lacking := sorted(loaded["missing_keys"]):
            raise ValueError(f"the model lacks weights such as {lacking[0]}")
        self._model, self._prompt, self._max_tokens = network.to(device).eval(), prompt, max_tokens

    def __call__(self, items: list[Item]) -> list[str | Reject]:
        return [self._of(item) if len(item.frames) else NO_PICTURE for item in items]

    def _of(self, item: Item) -> str | Reject:
        content = [{"type": "image", "image": Image.fromarray(frame)} for frame in item.frames]
        message = {"role": "user", "content": [*content, {"type": "text", "text": prompt_for(item, self._prompt)}]}
        inputs = self._processor.apply_chat_template(
            [message], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        ).to(self._model.device, self._model.dtype)
        tokens = self._model.generate(**inputs, do_sample=False, num_beams=1, max_new_tokens=self._max_tokens)[0]
        answer = tokens if self._model.config.is_encoder_decoder else tokens[inputs["input_ids"].shape[1] :]
        return as_caption(self._processor.decode(answer, skip_special_tokens=True), len(answer) >= self._max_tokens)
