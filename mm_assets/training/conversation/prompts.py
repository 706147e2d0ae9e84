"""A conversation as the prompt that a processor's chat template makes of it, with the place of each answer."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
from jinja2 import TemplateError

from mm_assets.errors import UsageError
from mm_assets.training.conversation.labelling import Ids
from mm_assets.training.messages import Message, as_messages, with_calls_as_text, with_results_as_questions

logger = logging.getLogger(__name__)

_MEDIA_TOKENS = ("image_token", "video_token", "audio_token")


@dataclass(frozen=True)
class Prompt:
    """The prompt before the processor has expanded its media tokens, and its tokens."""

    text: str
    ids: Ids  # [L]
    wanted: Ids  # [L]: `ids`, with the ordinary tokens that spell a typed special token in place of its fillers
    turns: Ids  # [L]: the message that a labelled token belongs to, and -1 for other tokens
    ends: Ids  # [L]: where each token ends in `text`
    media: list[int]  # for each message, how many pictures and videos it has


class Prompter:
    """Called with a conversation, it gives its `Prompt`.

    A processor would take a special token that is typed in a turn for markup. So the prompt has in its place as many
    fillers as that text has ordinary tokens, and the batch gets those tokens once the processor is done.
    """

    def __init__(self, processor: Any) -> None:
        self.processor, self.tokenizer = processor, processor.tokenizer
        markup, added = str(processor.chat_template), self.tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special}
        special |= {str(token) for name in _MEDIA_TOKENS if (token := getattr(processor, name, None))}
        self.special, self.added = _any_of(special), set(self.tokenizer.added_tokens_decoder)
        self.controls = _any_of(special | {token.content for token in added if token.content in markup})
        self.knows_calls = "tool_calls" in markup and bool(re.search(r"\btools\b", markup))

        question, answer = _message("user", "Q"), _message("assistant", "<answer>")
        self.ending = self._render([question, answer]).rpartition("<answer>")[2]
        results = [_message("tool", "<result>")] * 2
        self.knows_results = self._tried([question, answer, *results, answer]).count("<result>") == 2
        video = question | {"content": [{"type": "video"}, *question["content"]]}
        self.knows_videos = getattr(processor, "video_processor", None) is not None and (
            self._tried([video]) not in ("", self._tried([question]))
        )
        self.image_token = str(getattr(processor, "image_token", None))
        picture = question | {"content": [{"type": "image"}, *question["content"]]}
        self.tokens_per_picture = self._tried([picture]).count(self.image_token)
        if not self.ending.strip():
            logger.warning(
                "The processor's chat template puts no stop after an answer, so the model will not learn to end one. "
                "Add {{ eos_token }} after the assistant's text in processor.chat_template."
            )

    def __call__(self, conversation: Mapping[str, Any], frames: list[int] | None) -> Prompt:
        """With `frames`, each video is that many pictures."""
        if not self.knows_calls:
            conversation = with_calls_as_text(conversation)
        if not (self.knows_calls or self.knows_results):
            conversation = with_results_as_questions(conversation)
        messages, tools = as_messages(conversation, repeat(None)), json.loads(conversation.get("tools", "null"))
        media = [sum(part["type"] != "text" for part in message["content"]) for message in messages]
        if frames is not None:
            _replace_videos(messages, iter(frames))

        unused = _unused_characters(json.dumps([messages, tools], ensure_ascii=False))
        fence, spelled = next(unused), dict[str, int]()

        def spell(match: re.Match[str]) -> str:
            stand_ins = {next(unused): number for number in self._as_text(match[0])}
            spelled.update(stand_ins)
            return "".join(stand_ins)

        messages, tools = _mapped([messages, tools], lambda text: self.special.sub(spell, text))
        text = self._render(messages, tools)
        pictures = sum(part["type"] == "image" for message in messages for part in message["content"])
        if text.count(self.image_token) != pictures * self.tokens_per_picture:
            raise UsageError(
                "The processor's chat template drops a picture. Set processor.chat_template to one that shows "
                "pictures in every role's turns."
            )
        answers, stops = self._answers(text, messages, tools, fence)
        return self._tokenized(text, answers, stops, spelled, media)

    def cut(self, prompt: Prompt, fits: Any) -> Prompt | None:
        """A shorter prompt, which ends at the last labelled token that `fits` and is of a message without media."""
        is_text = (prompt.turns >= 0) & (np.take(prompt.media, prompt.turns) == 0)
        for token in np.flatnonzero((fits & is_text)[:-1])[::-1]:
            ids, wanted, turns, ends = (x[: token + 1] for x in (prompt.ids, prompt.wanted, prompt.turns, prompt.ends))
            text = prompt.text[: ends[-1]]
            # Several tokens can share one character, and then only the last of them can end a text.
            if self.tokenizer.encode(text, add_special_tokens=False, verbose=False) == ids.tolist():
                return Prompt(text, ids, wanted, turns, ends, prompt.media[: turns[-1] + 1])
        return None

    def _answers(self, text: str, messages: list[Message], tools: Any, fence: str) -> tuple[Ids, Ids]:
        """For each character, the message whose answer it is part of, and the message whose stop; else -1."""
        answers, stops = np.full((2, len(text)), -1, np.int64)
        end = 0
        for number, (message, spans) in enumerate(
            zip(messages, self._spans(text, messages, tools, fence), strict=True)
        ):
            previous, end = end, spans[-1][1] if spans else end
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            if "tool_calls" in message:
                spans = [self._call_span(text, messages[: number + 1], tools, previous)]
            for first, last in spans:
                answers[first:last] = number
            first, last = spans[0][0], spans[-1][1]
            if first > previous and text[first - 1] == " ":
                # At inference the prompt ends before this space.
                stops[first - 1] = number
            if message["content"] and message["content"][-1]["type"] != "text":
                last = max(text.find(self.ending.strip(), last), last)
            stops[last : last + len(self._stop(text[last:]))] = number
        return answers, stops

    def _spans(self, text: str, messages: list[Message], tools: Any, fence: str) -> Iterator[list[tuple[int, int]]]:
        """Where each message's texts are. The prompt is rendered once more, with each text between two fences."""

        def fenced(part: dict[str, Any]) -> dict[str, Any]:
            # White space stays outside the fences, where a template that trims its turns can reach it.
            core = part.get("text", "").strip()
            return part | {"text": part["text"].replace(core, f"{fence}{core}{fence}", 1)} if core else part

        marked = [message | {"content": [*map(fenced, message["content"])]} for message in messages]
        pieces = self._render(marked, tools).split(fence)
        texts = [[part["text"] for part in each["content"] if part.get("text", "").strip()] for each in messages]
        if "".join(pieces) != text or pieces[1::2] != [typed.strip() for each in texts for typed in each]:
            raise UsageError(
                "The processor's chat template drops, repeats or rewrites the text of a turn or of the system prompt. "
                "Set processor.chat_template to one that keeps it."
            )
        edges = iter(np.cumsum([len(piece) for piece in pieces]).tolist())
        for each in texts:
            spans = []
            for typed in each:
                first, last = next(edges), next(edges)
                head, tail = typed[: -len(typed.lstrip())], typed[len(typed.rstrip()) :]
                is_whole = text.endswith(head, 0, first) and text.startswith(tail, last)
                spans.append((first - len(head), last + len(tail)) if is_whole else (first, last))
            yield spans

    def _call_span(self, text: str, messages: list[Message], tools: Any, previous: int) -> tuple[int, int]:
        """The template itself writes the last message's calls, from where a model would begin until its stop."""
        asked = self._render(messages[:-1], tools, add_generation_prompt=True)
        first = next((n for n, (a, b) in enumerate(zip(text, asked, strict=False)) if a != b), len(asked))
        whole = self._render(messages, tools).rstrip()
        stop = self._stop(self.ending).strip()
        last = len(whole.removesuffix(stop)) if text.startswith(whole) else text.find(stop, first)
        if not previous <= first < last:
            raise UsageError(
                "The processor's chat template rewrites earlier turns, so a tool call cannot be found in the prompt. "
                "Set processor.chat_template to one that only appends."
            )
        return first, last

    def _stop(self, after: str) -> str:
        """The special token just after an answer, or else the ordinary text that ends a conversation."""
        control = self.controls.search(after)
        if self.ending.strip() and control and not after[: control.start()].strip():
            return after[: control.end()]
        return self.ending.rstrip() if after.startswith(self.ending.rstrip()) else ""

    def _tokenized(self, text: str, answers: Ids, stops: Ids, spelled: dict[str, int], media: list[int]) -> Prompt:
        filler, fillers = self.tokenizer.pad_token, dict[int, int]()
        if spelled:
            widths = np.array([len(filler) if character in spelled else 1 for character in text])
            places = zip(np.cumsum(widths).tolist(), text, strict=True)
            fillers = {end - 1: spelled[character] for end, character in places if character in spelled}
            answers, stops = answers.repeat(widths), stops.repeat(widths)
            text = text.translate(dict.fromkeys(map(ord, spelled), filler))
        found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, (firsts, lasts) = np.array(found["input_ids"], np.int64), np.array(found["offset_mapping"], np.int64).T
        # A token that is only a space may come with an empty span, just after that space.
        firsts = np.minimum(firsts, np.maximum(lasts - 1, 0))
        turns, wanted = np.full_like(ids, -1), ids.copy()
        for token in np.flatnonzero(_overlaps(np.maximum(answers, stops) >= 0, firsts, lasts)):
            span = slice(firsts[token], lasts[token])
            # An ordinary token that runs on into the next turn is no stop. A special one may swallow white space.
            stop = stops[span].max() if ids[token] in self.added else stops[span].min()
            turns[token] = max(answers[span].max(), stop)
        for place, number in fillers.items():
            wanted[np.searchsorted(lasts, place, side="right")] = number
        return Prompt(text, ids, wanted, turns, lasts, media)

    def _as_text(self, special: str) -> list[int]:
        """The ordinary tokens that spell a special one."""
        ids: list[int] = self.tokenizer.encode(special, add_special_tokens=False, split_special_tokens=True)
        # T5's vocabulary has its special tokens as ordinary pieces too.
        if self.tokenizer.convert_tokens_to_ids(special) in ids:
            ids = [
                n for half in (special[0], special[1:]) for n in self.tokenizer.encode(half, add_special_tokens=False)
            ]
        return ids

    def _render(self, messages: list[Message], tools: Any = None, **options: bool) -> str:
        try:
            text: str = self.processor.apply_chat_template(messages, tools=tools, tokenize=False, **options)
        except (TemplateError, TypeError) as error:
            raise UsageError(
                f"The processor's chat template refuses typed messages ({error}). Set processor.chat_template."
            ) from None
        return text

    def _tried(self, messages: list[Message]) -> str:
        try:
            return self._render(messages)
        except UsageError:
            return ""


def _overlaps(marked: Any, firsts: Ids, lasts: Ids) -> Any:
    before = np.concatenate([[0], np.cumsum(marked)])
    return before[lasts] > before[firsts]


def _replace_videos(messages: list[Message], frames: Iterator[int]) -> None:
    for message in messages:
        groups = (
            [{"type": "image"}] * next(frames) if part["type"] == "video" else [part] for part in message["content"]
        )
        message["content"] = [part for group in groups for part in group]


def _message(role: str, text: str) -> Message:
    return {"role": role, "content": [{"type": "text", "text": text}]}


def _any_of(tokens: set[str]) -> re.Pattern[str]:
    longest_first = sorted((token for token in tokens if len(token.strip()) > 1), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _unused_characters(text: str) -> Iterator[str]:
    used = set(text)
    return (chr(code) for code in range(0xF0000, 0x110000) if chr(code) not in used)


def _mapped(data: Any, change: Callable[[str], str]) -> Any:
    """JSON data with each of its texts changed."""
    if isinstance(data, dict):
        return {change(name): _mapped(value, change) for name, value in data.items()}
    if isinstance(data, list):
        return [_mapped(value, change) for value in data]
    return change(data) if isinstance(data, str) else data
