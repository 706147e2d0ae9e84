"""Batches for a Hugging Face vision-language model: what its processor gives, and labels."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from mm_assets.errors import BadSample, DatasetError, UsageError
from mm_assets.media.frames import Frames, frame_numbers, sample_frames
from mm_assets.media.opening import Decoder
from mm_assets.training.conversation.labelling import IGNORE, Ids
from mm_assets.training.conversation.prompts import Prompt, Prompter
from mm_assets.training.conversation.reading import Conversations, Stored
from mm_assets.training.loader import Batch, Rows
from mm_assets.training.more_tensors import collate_tensors
from mm_assets.training.pixels import read_picture

logger = logging.getLogger(__name__)


class Video(NamedTuple):
    frames: np.ndarray  # uint8 [T, H, W, 3]
    metadata: dict[str, Any]  # the fields of transformers' VideoMetadata


@dataclass(frozen=True)
class Talk:
    name: str
    prompt: Prompt
    media: list[list[Image.Image] | Video]  # for each placeholder
    is_cut: bool = False


def check_processor(processor: Any) -> None:
    tokenizer = getattr(processor, "tokenizer", None)
    if not (getattr(tokenizer, "is_fast", False) and hasattr(processor, "apply_chat_template")):
        raise UsageError(
            "`processor` should be a vision-language model's, from AutoProcessor.from_pretrained, with a fast "
            "tokenizer. Give a tokenizer alone as `tokenizer`."
        )
    if not processor.chat_template:
        raise UsageError("This processor has no chat template. Set processor.chat_template.")
    if processor.tokenizer.pad_token is None:
        raise UsageError("This processor's tokenizer has no padding token. Set processor.tokenizer.pad_token.")


@dataclass
class ProcessorBatches:
    datasets: Sequence[Conversations]
    prompter: Prompter
    frames: Frames
    decoder: Decoder
    seq_length: int | None
    multiple: int
    has_warned: bool = False

    def __post_init__(self) -> None:
        for source in (dataset.source for dataset in self.datasets):
            if "inputs" in source.tensors:
                raise UsageError(
                    f"{source.path} has an array column `inputs`, which is where a batch holds the processor's fields. "
                    "Rename the column in the recipe and build again."
                )

    def __call__(self, rows: Rows) -> Batch:
        stored = [self.datasets[draw.source].read(draw.sample) for (draw,) in rows]
        paths = [self.datasets[draw.source].source.path for (draw,) in rows]
        names = [f"Conversation {each.key!r} of {path}" for each, path in zip(stored, paths, strict=True)]
        as_pictures = self._videos_as_pictures(stored)
        talks = [self._talk(each, name, as_pictures) for each, name in zip(stored, names, strict=True)]
        while True:
            inputs = self._process(talks)
            kept = inputs["attention_mask"].bool()
            ids = [row[mask].numpy() for row, mask in zip(inputs["input_ids"], kept, strict=True)]
            if self.seq_length is None or max(map(len, ids)) <= self.seq_length:
                break
            talks = [self._cut(talk, row, self.seq_length) for talk, row in zip(talks, ids, strict=True)]
        tokens, targets = zip(*map(_labelled, talks, ids), strict=True)
        labels = torch.full_like(inputs["input_ids"], IGNORE)
        inputs["input_ids"][kept], labels[kept] = (torch.from_numpy(np.concatenate(each)) for each in (tokens, targets))
        return {
            "inputs": inputs,
            "labels": labels,
            "truncated": torch.tensor([talk.is_cut for talk in talks]),
            "keys": [each.key for each in stored],
            **collate_tensors([each.tensors for each in stored]),
        }

    def _videos_as_pictures(self, stored: list[Stored]) -> bool:
        if not self.prompter.knows_videos:
            return True
        # SmolVLM2's processor puts videos into the pictures' field, and loses the pictures of a batch with both.
        shares_a_field = "pixel_values" in self.prompter.processor.video_processor.model_input_names
        return shares_a_field and any("image" in each.conversation["media"] for each in stored)

    def _talk(self, stored: Stored, name: str, as_pictures: bool) -> Talk:
        files = list(zip(stored.conversation["media"], stored.media, strict=True))
        media = [
            [read_picture(file, f"A picture in {name}")] if kind == "image" else self._video(file, name, as_pictures)
            for kind, file in files
        ]
        frames = [len(each) for each, (kind, _) in zip(media, files, strict=True) if kind == "video"]
        try:
            return Talk(name, self.prompter(stored.conversation, frames if as_pictures else None), media)
        except UsageError as error:
            raise UsageError(f"{name}: {error}") from None

    def _video(self, file: bytes, name: str, as_pictures: bool) -> list[Image.Image] | Video:
        try:
            frames = sample_frames(file, self.frames, self.decoder)
            if as_pictures:
                return [Image.fromarray(frame) for frame in frames]
            numbers, total, fps = frame_numbers(file, self.frames, self.decoder)
        except BadSample as fault:
            raise DatasetError(f"A video in {name} cannot be read: {fault.detail}") from None
        numbers = (numbers + numbers[-1:] * len(frames))[: len(frames)]
        size = {"height": frames.shape[1], "width": frames.shape[2]}
        return Video(
            frames, {"total_num_frames": total, "fps": fps, "duration": total / fps, "frames_indices": numbers, **size}
        )

    def _process(self, talks: list[Talk]) -> dict[str, Any]:
        """The call that `apply_chat_template` makes with `tokenize=True`."""
        processor, texts = self.prompter.processor, [talk.prompt.text for talk in talks]
        options: dict[str, Any] = {"pad_to_multiple_of": self.multiple} if self.multiple > 1 else {}
        if (start := processor.tokenizer.bos_token) and texts[0].startswith(start):
            options["add_special_tokens"] = False
        images = [[picture for each in talk.media if isinstance(each, list) for picture in each] for talk in talks]
        videos = [[each for each in talk.media if isinstance(each, Video)] for talk in talks]
        if any(images):
            options["images"] = images
        if any(videos):
            options["videos"] = [[video.frames for video in row] for row in videos]
            options["video_metadata"] = [video.metadata for row in videos for video in row]
            options["do_sample_frames"] = False
        return dict(processor(text=texts, padding=True, return_tensors="pt", **options))

    def _cut(self, talk: Talk, ids: Ids, limit: int) -> Talk:
        """Up to the last labelled token that fits. The media after it go whole, and none before it is touched."""
        if len(ids) <= limit:
            return talk
        prompt = self.prompter.cut(talk.prompt, _places(talk, ids, talk.prompt.turns >= 0) < limit)
        if prompt is None:
            raise UsageError(
                f"{talk.name} has {len(ids)} tokens with its media, and no answer begins within seq_length={limit}. "
                "Raise seq_length, take fewer frames, or set the processor to make fewer tokens of a picture."
            )
        if not self.has_warned:
            self.has_warned = True
            logger.warning("%s is cut to seq_length=%d. A batch's `truncated` marks such samples.", talk.name, limit)
        return replace(talk, prompt=prompt, media=talk.media[: sum(prompt.media)], is_cut=True)


def _labelled(talk: Talk, ids: Ids) -> tuple[Ids, Ids]:
    """The processor's tokens with the typed special tokens spelled out, and their labels."""
    prompt, tokens, labels = talk.prompt, ids.copy(), np.full_like(ids, IGNORE)
    learned, spelled = prompt.turns >= 0, prompt.wanted != prompt.ids
    places = _places(talk, ids, learned | spelled)
    tokens[places[spelled]] = prompt.wanted[spelled]
    labels[places[learned]] = prompt.wanted[learned]
    return tokens, labels


def _places(talk: Talk, ids: Ids, wanted: Any) -> Ids:
    """Where the prompt's `wanted` tokens are in `ids`, in which the media have become any number of any tokens.

    A run of tokens that occurs equally often before and after the expansion has kept its rank among those occurrences.
    """
    before, after = ("".join(map(chr, each.tolist())) for each in (talk.prompt.ids, ids))
    places = np.full(len(before), -1)
    for first, last in np.flatnonzero(np.diff(wanted, prepend=False, append=False)).reshape(-1, 2):
        # The tokens before a run tell it from the same words in an expansion, but may border on one and change.
        for start in (max(first - context, 0) for context in (8, 2, 0)):
            old, new = (list(_occurrences(before[start:last], each)) for each in (before, after))
            if len(old) == len(new):
                places[first:last] = np.arange(first, last) - start + new[old.index(start)]
                break
        else:
            raise UsageError(
                f"{talk.name}: The processor changes the tokens of an answer, so the labels cannot be placed. "
                "Switch off the processor's own truncation, and keep pictures out of the answers."
            )
    return places


def _occurrences(run: str, text: str) -> Iterator[int]:
    at = -1
    while (at := text.find(run, at + 1)) >= 0:
        yield at
