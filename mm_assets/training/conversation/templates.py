"""Prompt templates, held as data, and a conversation laid out by one of them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jinja2 import TemplateError

from mm_assets.errors import UsageError
from mm_assets.sources.conversations import PLACEHOLDER


class Piece(NamedTuple):
    """A stretch of a prompt. `typed` text comes from the data, not the template; `learned` text gets labels."""

    text: str
    typed: bool = False
    learned: bool = False


@dataclass(frozen=True)
class Template:
    """What stands around the turns of a conversation:

    `opening` question `after_question` `before_answer` answer `stop` `before_question` question ...
    """

    stop: str
    opening: str = ""  # `{system}` is the conversation's system prompt, or else `system`
    system: str = ""
    bare_opening: str | None = None  # in place of `opening` when there is no system prompt
    before_question: str = ""
    after_question: str = ""
    before_answer: str = ""
    attributes: str = ""  # put before an answer that has SteerLM attributes, which are `{label}`
    strip: bool = False  # take the white space off both ends of each turn
    media_only: bool = False  # a question with media is reduced to its placeholders

    def __post_init__(self) -> None:
        if not self.stop:
            raise UsageError("A template needs a stop string, or a model cannot learn where an answer ends.")

    @property
    def markup(self) -> str:
        return self.opening + self.after_question + self.before_answer + self.stop + self.before_question


_CHAT = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
_NVGPT = Template(
    opening="<extra_id_0>System\n{system}\n\n<extra_id_1>User\n",
    system=_CHAT,
    bare_opening="<extra_id_0>System\n\n<extra_id_1>User\n",
    after_question="\n<extra_id_1>",
    before_answer="Assistant\n",
    stop="\n<extra_id_1>",
    before_question="User\n",
)
TEMPLATES = {
    "plain": Template(stop="\n", media_only=True),
    "v1": Template(
        opening="{system} USER: ",
        system=_CHAT,
        after_question=" ",
        before_answer="ASSISTANT: ",
        stop="</s>",
        before_question="USER: ",
    ),
    "llama_2": Template(
        opening="<s>[INST] <<SYS>>\n{system}\n<</SYS>>\n\n",
        system="You are a helpful, respectful and honest assistant. Always answer as helpfully as possible, while "
        "being safe.  Your answers should not include any harmful, unethical, racist, sexist, toxic, dangerous, or "
        "illegal content. Please ensure that your responses are socially unbiased and positive in nature.\n\n"
        "If a question does not make any sense, or is not factually coherent, explain why instead of answering "
        "something not correct. If you don't know the answer to a question, please don't share false information.",
        after_question=" [/INST]",
        before_answer=" ",
        stop=" </s>",
        before_question="<s>[INST] ",
        strip=True,
    ),
    "llava_llama_3": Template(
        opening="<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n{system}<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\n",
        system="You are a helpful language and vision assistant. You are able to understand the visual content that "
        "the user provides, and assist the user with a variety of tasks using natural language.",
        after_question="<|eot_id|>",
        before_answer="<|start_header_id|>assistant<|end_header_id|>\n\n",
        stop="<|eot_id|>",
        before_question="<|start_header_id|>user<|end_header_id|>\n\n",
        strip=True,
    ),
    "mistral": Template(
        opening="<s>[INST] {system}\n",
        bare_opening="<s>[INST] ",
        after_question=" [/INST]",
        stop="</s>",
        before_question="[INST] ",
    ),
    "nvgpt": _NVGPT,
    "nv_steerlm": replace(_NVGPT, attributes="<extra_id_2>{label}\n"),
    "nv_dpo": replace(_NVGPT, system=""),
}


def lay_out(conversation: Mapping[str, Any], template: Template) -> list[Piece]:
    system = conversation["system"] or template.system
    if not system and template.bare_opening is not None:
        pieces = [Piece(template.bare_opening)]
    else:
        pieces = _filled(template.opening, "{system}", system)
    for number, turn in enumerate(conversation["turns"]):
        text = turn["text"].strip() if template.strip else turn["text"]
        if turn["role"] == "user":
            if template.media_only:
                text = "".join(match[0] for match in PLACEHOLDER.finditer(text)) or text + "\n"
            pieces += [Piece(template.before_question if number else ""), Piece(text, typed=True)]
            pieces.append(Piece(template.after_question))
        else:
            pieces.append(Piece(template.before_answer))
            if turn["label"] and template.attributes:
                pieces += _filled(template.attributes, "{label}", turn["label"])
            learned = turn.get("weight") != 0
            pieces += [_answer(pieces, text, learned), Piece(template.stop, learned=learned)]
    return pieces


def lay_out_chat(conversation: Mapping[str, Any], tokenizer: Any, controls: re.Pattern[str]) -> list[Piece]:
    """The same by the tokenizer's own chat template. `controls` matches the tokenizer's special tokens."""
    turns = [{"role": "system", "text": conversation["system"]}] if conversation["system"] else []
    turns += conversation["turns"]
    parts = _rendered(turns, tokenizer)
    pieces = [Piece(parts[0])]
    for turn, text, after in zip(turns, parts[1::2], parts[2::2], strict=True):
        if turn["role"] != "assistant":
            pieces += [Piece(text, typed=True), Piece(after)]
            continue
        control = controls.search(after)
        if control and not after[: control.start()].strip():
            stop = after[: control.end()]
        else:
            # The turn ends in ordinary text: that which follows an answer when nothing else does.
            ending = _rendered([{"role": role, "text": "x"} for role in ("user", "assistant")], tokenizer)[-1]
            stop = next((end for end in (ending.rstrip(), ending) if end and after.startswith(end)), "")
        learned = turn.get("weight") != 0
        pieces += [_answer(pieces, text, learned), Piece(stop, learned=learned), Piece(after[len(stop) :])]
    return pieces


def _rendered(turns: list[dict[str, str]], tokenizer: Any) -> list[str]:
    """Markup and the turns' texts, alternating. Each text is fenced by a character that the data does not hold."""
    used = set("".join(turn["text"] for turn in turns))
    fence = next(chr(code) for code in range(0xF0000, 0x110000) if chr(code) not in used)
    messages = []
    for turn in turns:
        # White space stays outside the fence, where a template that trims its turns can reach it.
        before, core, after = turn["text"].partition(turn["text"].strip() or turn["text"] or fence)
        messages.append({"role": turn["role"], "content": f"{before}{fence}{core}{fence}{after}"})
    try:
        parts: list[str] = tokenizer.apply_chat_template(messages, tokenize=False).split(fence)
    except TemplateError as error:
        raise UsageError(f"The tokenizer's chat template refuses a conversation ({error}). Name another.") from None
    if len(parts) != 2 * len(turns) + 1:
        raise UsageError("The tokenizer's chat template drops or repeats turns. Name a template, such as 'v1'.")
    for number, turn in enumerate(turns):
        # What the template left of that white space is the turn's own again.
        text, at = turn["text"], 2 * number + 1
        head, tail = text[: len(text) - len(text.lstrip())], text[len(text.rstrip()) :]
        if text.strip() and parts[at - 1].endswith(head) and parts[at + 1].startswith(tail):
            parts[at - 1 : at + 2] = (
                parts[at - 1].removesuffix(head),
                head + parts[at] + tail,
                parts[at + 1].removeprefix(tail),
            )
    return parts


def _answer(pieces: list[Piece], text: str, learned: bool) -> Piece:
    """An answer, which takes over the space before it from `pieces`: tokenizers join a space to the next word."""
    last = pieces[-1]
    if last.text.endswith(" ") and not last.typed:
        pieces[-1] = last._replace(text=last.text[:-1])
        text = " " + text
    return Piece(text, typed=True, learned=learned)


def _filled(markup: str, field: str, text: str) -> list[Piece]:
    before, found, after = markup.partition(field)
    return [Piece(before), Piece(text if found else "", typed=True), Piece(after)]
