"""Cutting a conversation to a length without losing its media or all of its labels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mm_assets.training.conversation.labelling import IGNORE, Ids


def truncate(
    tokens: Ids, labels: Ids, embeddings: Sequence[int], seq_length: int | None, decoder_seq_length: int | None
) -> tuple[Ids, Ids] | None:
    """`tokens` and `labels` within both limits, or None if the first question's media leave no room for a label.

    `seq_length` counts a media token as one position, and `decoder_seq_length` as its entry in `embeddings`.

    Text goes from the end. Where that would leave no label, it goes from the start of the prompt, and the first answer
    gets up to half of the room. Media tokens stay. Only when they alone overflow do the last ones go, and all after.
    """
    media = np.flatnonzero(tokens < 0)
    answer = int(np.argmax(labels != IGNORE))

    def room(count: int) -> int:
        """How many text tokens fit beside the first `count` media."""
        limits = ((seq_length, count), (decoder_seq_length, sum(embeddings[:count])))
        return min((limit - used for limit, used in limits if limit is not None), default=len(tokens))

    # A media token can carry the first label itself.
    needed = int(tokens[answer] >= 0)
    count = len(media)
    while room(count) < needed:
        if not count or media[count - 1] <= answer:
            return None
        count -= 1
        tokens, labels, media = tokens[: media[count]], labels[: media[count]], media[:count]

    text = np.flatnonzero(tokens >= 0)
    space = room(count)
    if len(text) <= space:
        return tokens, labels
    prompt = int(np.searchsorted(text, answer))
    start = 0
    if prompt + needed > space:
        length = int(np.argmin(np.append(labels[answer:], IGNORE) != IGNORE))
        start = prompt + min(length, (space + 1) // 2) - space
    keep = tokens < 0
    keep[text[start : start + space]] = True
    if start + space < len(text):
        # Media that come after the cut have lost what led up to them, so nothing is learned there.
        labels = np.where(np.arange(len(labels)) > max(text[start + space], answer), IGNORE, labels)
    return tokens[keep], labels[keep]
