"""From a conversation to `tokens` and `labels`. Answers are found by character offsets, never by counting tokens."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mm_assets.errors import UsageError
from mm_assets.sources.conversations import PLACEHOLDER
from mm_assets.training.conversation.templates import TEMPLATES, Piece, Template, lay_out, lay_out_chat
from mm_assets.training.messages import with_calls_as_text, with_results_as_questions

IGNORE = -100
MEDIA_TOKENS = {"image": -200, "video": -300}

# A noncharacter, put into a placeholder that is only text until the media have been found.
_BREAK = "\U0010ffff"

Ids = NDArray[np.int64]
# A token's id, and whether it gets a label.
Token = tuple[int, bool]


class Span(NamedTuple):
    """A token and its characters. A `control` token is a special one, spelled out there."""

    id: int
    first: int
    last: int
    control: bool


class Labeller:
    """Called with a conversation, it gives `tokens` and `labels`, both `[L]`. The labels are shifted by one."""

    def __init__(self, tokenizer: Any, template: str | Template = "v1", add_bos: bool = False) -> None:
        self.tokenizer = tokenizer
        self.template = _find_template(template, tokenizer)
        if add_bos and tokenizer.bos_token_id is None:
            raise UsageError("add_bos=True, but this tokenizer has no start token.")
        self.bos: int | None = tokenizer.bos_token_id if add_bos else None
        markup = self.template.markup if self.template else str(tokenizer.chat_template)
        self.controls: dict[int, str] = {
            number: token.content
            for number, token in tokenizer.added_tokens_decoder.items()
            if len(token.content.strip()) > 1 and (token.special or token.content in markup)
        }
        longest_first = sorted(self.controls.values(), key=len, reverse=True)
        self.control_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def __call__(self, conversation: Mapping[str, Any]) -> tuple[Ids, Ids]:
        conversation = _as_plain_turns(conversation)
        if self.template:
            pieces = lay_out(conversation, self.template)
        else:
            pieces = lay_out_chat(conversation, self.tokenizer, self.control_pattern)
        encoded: list[Token] = []
        for part in _between_media(pieces):
            encoded += [(part, False)] if isinstance(part, int) else self._encode(part)
        if self.bos is not None and not (encoded and encoded[0][0] == self.bos):
            encoded.insert(0, (self.bos, False))
        if not encoded or encoded[-1][0] < 0:
            # The shift drops the last token, and that must not be a media token.
            encoded.append((0, False))
        ids, learned = np.array(encoded, dtype=np.int64).T
        return ids[:-1].copy(), np.where(learned, ids, IGNORE)[1:]

    def _encode(self, pieces: Sequence[Piece]) -> list[Token]:
        text = "".join(piece.text for piece in pieces)
        if not getattr(self.tokenizer, "is_fast", False):
            # There are no offsets, so each piece is encoded apart.
            return [
                (number, piece.learned)
                for piece in pieces
                for number in self.tokenizer.encode(
                    piece.text, add_special_tokens=False, split_special_tokens=piece.typed
                )
            ]
        # One byte for each character, so that `in` searches a token's span.
        typed = b"".join(bytes([piece.typed]) * len(piece.text) for piece in pieces)
        learned = b"".join(bytes([piece.learned]) * len(piece.text) for piece in pieces)
        encoded: list[Token] = []
        start = 0
        while start < len(text):
            tokens, start = self._encode_from(text, start, typed, learned)
            encoded += tokens
        return encoded

    def _encode_from(self, text: str, start: int, typed: bytes, learned: bytes) -> tuple[list[Token], int]:
        """The tokens from `start` up to the first place where the text has to be cut, and that place.

        The text is encoded whole, as it is at inference, unless a token would hold both an answer and something else,
        or a special token would be made of characters that the data holds. Most texts need no cut.
        """
        end, literal = len(text), False
        while True:
            spans = list(self._spans(text, start, end, literal))
            cut = end
            for span in spans:
                if not span.control:
                    cut = _edge(learned, span.first, span.last) or end
                elif 1 in typed[span.first : span.last]:
                    ours = [other for other in spans if other.control and 1 not in typed[other.first : other.last]]
                    if ours:
                        # Part the data's text from the template's special tokens, which have to stay special.
                        cut = ours[0].first if ours[0].first > start else ours[0].last
                    elif literal:
                        # T5's vocabulary has its special tokens as ordinary pieces too.
                        cut = span.first + 1
                    else:
                        literal = True
                        break
                if cut < end:
                    end = cut
                    break
            else:
                return [(span.id, 1 in learned[span.first : span.last]) for span in spans], end

    def _spans(self, text: str, start: int, end: int, literal: bool) -> Iterator[Span]:
        result = self.tokenizer(
            text[start:end],
            add_special_tokens=False,
            split_special_tokens=literal,
            return_offsets_mapping=True,
            verbose=False,
        )
        for number, (first, last) in zip(result["input_ids"], result["offset_mapping"], strict=True):
            # A token that is only a space may come with an empty span, just after that space.
            first, last = start + min(first, max(last - 1, 0)), start + last
            control = self.controls.get(number, "")
            at = text.find(control, first, last) if control else -1
            # A special token may have swallowed the white space around it, which says nothing of where it belongs.
            yield Span(number, at, at + len(control), True) if at >= 0 else Span(number, first, last, False)


def _as_plain_turns(conversation: Mapping[str, Any]) -> dict[str, Any]:
    """With a `text` in each turn, and with no placeholder but those of the media."""

    def broken(text: str) -> str:
        return PLACEHOLDER.sub(rf"<{_BREAK}\1>", text)

    def plain(turn: dict[str, Any]) -> dict[str, Any]:
        parts = turn.get("parts", ())
        text = "".join(broken(part["text"]) if "text" in part else f"<{part['type']}>" for part in parts)
        return turn if "text" in turn and _BREAK not in text else turn | {"text": text}

    found = with_results_as_questions(with_calls_as_text(conversation))
    return found | {"system": broken(found["system"]), "turns": [plain(turn) for turn in found["turns"]]}


def _edge(learned: bytes, first: int, last: int) -> int | None:
    """Where an answer begins or ends inside a span."""
    if first >= last:
        return None
    at = learned.find(1 - learned[first], first, last)
    return at if at >= 0 else None


def _between_media(pieces: Sequence[Piece]) -> Iterator[list[Piece] | int]:
    """Runs of text, and the media tokens between them."""
    run: list[Piece] = []
    for piece in pieces:
        for number, part in enumerate(PLACEHOLDER.split(piece.text) if piece.typed else [piece.text]):
            if number % 2:
                yield run
                yield MEDIA_TOKENS[part]
                run = []
            elif part:
                run.append(piece._replace(text=part.replace(f"<{_BREAK}", "<")))
    yield run


def _find_template(template: str | Template, tokenizer: Any) -> Template | None:
    if isinstance(template, Template):
        return template
    if template == "tokenizer":
        if not getattr(tokenizer, "chat_template", None):
            raise UsageError(f"This tokenizer has no chat template. Use one of {', '.join(TEMPLATES)}.")
        return None
    if template not in TEMPLATES:
        raise UsageError(f"There is no template {template!r}. Use one of {', '.join(TEMPLATES)} or tokenizer.")
    return TEMPLATES[template]
