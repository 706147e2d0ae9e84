"""`conversation_loader`: its options, and the steps from a drawn sample to a batch."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import torch
from PIL import Image

from mm_assets.errors import BadSample, DatasetError, UsageError
from mm_assets.media.frames import Frames, sample_frames
from mm_assets.media.opening import Decoder
from mm_assets.training.blend import Paths
from mm_assets.training.conversation.collation import EndOfDocument, pack_batch, pad_batch
from mm_assets.training.conversation.images import ImageInput, ImageMode
from mm_assets.training.conversation.labelling import IGNORE, Labeller
from mm_assets.training.conversation.processing import ProcessorBatches, check_processor
from mm_assets.training.conversation.prompts import Prompter
from mm_assets.training.conversation.reading import Conversations, open_conversations
from mm_assets.training.conversation.templates import Template
from mm_assets.training.conversation.truncation import truncate
from mm_assets.training.loader import Batch, Feed, Loader, LoaderOptions, Rows, whole_number
from mm_assets.training.more_tensors import Tensors, collate_tensors
from mm_assets.training.pixels import OPENAI_MEAN, OPENAI_STD, Normalization, read_picture, read_size

_ONLY_WITH_A_TOKENIZER = """
    tokenizer template add_bos packed decoder_seq_length num_image_embeddings image_mode image_size mean std
    image_processor reset_position_ids reset_attention_mask eod_mask_loss eod_token
"""


class _Default(int):
    """A number that the caller did not give."""


_SEQ_LENGTH = _Default(2048)


def conversation_loader(
    path: Paths,
    batch_size: int,
    *,
    processor: Any = None,
    tokenizer: Any = None,
    template: str | Template = "v1",
    add_bos: bool = False,
    packed: bool = False,
    seq_length: int | None = _SEQ_LENGTH,
    decoder_seq_length: int | None = None,
    num_image_embeddings: int = 576,
    pad_to_multiple_of: int | None = None,
    image_mode: ImageMode | None = None,
    image_size: int | Sequence[int] = 336,
    mean: float | Sequence[float] = OPENAI_MEAN,
    std: float | Sequence[float] = OPENAI_STD,
    image_processor: Any = None,
    frames: Frames = 8,
    decoder: Decoder = "pyav",
    reset_position_ids: bool = False,
    reset_attention_mask: bool = False,
    eod_mask_loss: bool = False,
    eod_token: int | None = None,
    media_root: str | os.PathLike[str] | None = None,
    validation: float = 0.0,
    check_media: bool = True,
    split: str = "train",
    cache_dir: str | None = None,
    **options: Unpack[LoaderOptions],
) -> Loader:
    """Batches for a Hugging Face model, with a `processor`, or for NeVA, with a `tokenizer`.

    With a `processor` they have its own fields as `inputs`, and unshifted `labels`; nothing is cut unless `seq_length`
    is given. With a `tokenizer` they have `tokens`, shifted `labels`, `attention_mask`, `loss_mask`, `position_ids`,
    `media` and `num_media_tiles`.

    `path` is a `conversation` build, or a source file (`.json`, `.jsonl`), for which `media_root`, `validation` and
    `check_media` stand in for the recipe. `packed` joins a batch's samples into one row and adds `packed_seq_params`.
    `media` is `[N, 3, H, W]`, every picture and frame in the order of the media tokens, and `num_media_tiles` says how
    many belong to each token. docs/conversation.md describes the other options, and `Loader` those in `options`.
    """
    given = dict(locals())
    if frames not in ("first", "middle", "last", "all") and (type(frames) is not int or frames < 1):
        raise UsageError(f"frames should be 'first', 'middle', 'last', 'all' or a number above 0, not {frames!r}.")
    if decoder not in ("pyav", "decord"):
        raise UsageError(f"decoder should be 'pyav' or 'decord', not {decoder!r}.")
    limit = None if seq_length is None else whole_number("seq_length", seq_length, 1)
    if pad_to_multiple_of is None:
        pad_to_multiple_of = 64 if packed else 1
    multiple = whole_number("pad_to_multiple_of", pad_to_multiple_of, 1)

    def loader(batches: Callable[[list[Conversations]], Callable[[Rows], Batch]]) -> Loader:
        def prepare(paths: list[Any], training: bool) -> Feed:
            datasets = [open_conversations(one, split, cache_dir, media_root, validation, check_media) for one in paths]
            return Feed([dataset.source for dataset in datasets], batches(datasets))

        return Loader(path, prepare, batch_size, split, **options)

    if processor is not None:
        defaults = inspect.signature(conversation_loader).parameters
        for name in _ONLY_WITH_A_TOKENIZER.split():
            if given[name] != defaults[name].default:
                raise UsageError(f"`{name}` is for NeVA's batches, and a `processor` does not use it. Leave it out.")
        check_processor(processor)
        prompter, limit = Prompter(processor), None if seq_length is _SEQ_LENGTH else limit
        return loader(lambda datasets: ProcessorBatches(datasets, prompter, frames, decoder, limit, multiple))

    if not hasattr(tokenizer, "added_tokens_decoder"):
        raise UsageError(
            "`tokenizer` should be a Hugging Face tokenizer, from AutoTokenizer.from_pretrained. "
            "For a Hugging Face vision-language model, give its `processor` instead."
        )
    if packed and reset_attention_mask:
        raise UsageError("A packed batch has no attention mask to reset: `packed_seq_params` keeps its samples apart.")
    eod_token = tokenizer.eos_token_id if eod_token is None else eod_token
    if eod_token is None and (reset_position_ids or reset_attention_mask or eod_mask_loss):
        raise UsageError("This tokenizer has no end token, which the end-of-document options need. Give `eod_token`.")

    mode = image_mode or ("pad" if image_processor is None else "square")
    encoder = SampleEncoder(
        Labeller(tokenizer, template, add_bos),
        ImageInput(mode, read_size(image_size), Normalization.of(mean, std), image_processor),
        frames,
        decoder,
        whole_number("num_image_embeddings", num_image_embeddings, 1),
        limit,
        None if decoder_seq_length is None else whole_number("decoder_seq_length", decoder_seq_length, 1),
    )
    eod = EndOfDocument(eod_token, reset_position_ids, reset_attention_mask, eod_mask_loss)
    return loader(lambda datasets: ConversationBatches(datasets, encoder, eod, packed, multiple))


@dataclass(frozen=True)
class Encoded:
    key: str
    tokens: torch.Tensor  # [L]
    labels: torch.Tensor  # [L]
    media: list[list[torch.Tensor]]  # for each media token, its tiles [3, H, W]
    length: int  # with each tile counted as its embeddings
    tensors: Tensors


@dataclass(frozen=True)
class SampleEncoder:
    label: Labeller
    images: ImageInput
    frames: Frames
    decoder: Decoder
    embeddings_per_tile: int
    seq_length: int | None
    decoder_seq_length: int | None

    def __call__(self, dataset: Conversations, number: int) -> Encoded:
        key, conversation, files, tensors = dataset.read(number)
        name = f"Conversation {key!r} of {dataset.source.path}"
        tokens, labels = self.label(conversation)
        if (labels == IGNORE).all():
            raise UsageError(
                f"{name} has no label: this tokenizer makes no token of its answers or of the stop string."
            )
        media = [self._tiles(kind, file, name) for kind, file in zip(conversation["media"], files, strict=True)]
        embeddings = [len(tiles) * self.embeddings_per_tile for tiles in media]
        cut = truncate(tokens, labels, embeddings, self.seq_length, self.decoder_seq_length)
        if cut is None:
            raise UsageError(
                f"{name} has {len(media)} media of {sum(embeddings)} embeddings, which leave no room for an answer. "
                "Raise seq_length or decoder_seq_length, or take fewer frames."
            )
        tokens, labels = cut
        count = int((tokens < 0).sum())
        length = len(tokens) - count + sum(embeddings[:count])
        return Encoded(key, torch.from_numpy(tokens), torch.from_numpy(labels), media[:count], length, tensors)

    def _tiles(self, kind: str, file: bytes, name: str) -> list[torch.Tensor]:
        if kind == "image":
            return list(self.images(read_picture(file, f"A picture in {name}")))
        try:
            frames = sample_frames(file, self.frames, self.decoder)
        except BadSample as fault:
            raise DatasetError(f"A video in {name} cannot be read: {fault.detail}") from None
        return [tile for frame in frames for tile in self.images(Image.fromarray(frame))]


@dataclass(frozen=True)
class ConversationBatches:
    datasets: Sequence[Conversations]
    encode: SampleEncoder
    eod: EndOfDocument
    packed: bool
    multiple: int

    def __call__(self, rows: Rows) -> Batch:
        samples = [self.encode(self.datasets[draw.source], draw.sample) for (draw,) in rows]
        tokens, labels = [sample.tokens for sample in samples], [sample.labels for sample in samples]
        if self.packed:
            batch = pack_batch(tokens, labels, [sample.length for sample in samples], self.eod, self.multiple)
        else:
            batch = pad_batch(tokens, labels, self.eod, self.multiple)
        media = [tiles for sample in samples for tiles in sample.media]
        return batch | {
            "media": self._joined([tile for tiles in media for tile in tiles]),
            "num_media_tiles": torch.tensor([len(tiles) for tiles in media], dtype=torch.int32),
            "keys": [sample.key for sample in samples],
            **collate_tensors([sample.tensors for sample in samples]),
        }

    def _joined(self, tiles: list[torch.Tensor]) -> torch.Tensor | list[torch.Tensor]:
        """One tensor, or a list where shapes can differ."""
        images = self.encode.images
        if images.mode == "keep" or len({tile.shape for tile in tiles}) > 1:
            return tiles
        if tiles:
            return torch.stack(tiles)
        # A text-only batch has no rows, of the shape that a picture would have.
        return images(Image.new("RGB", (64, 64)))[:0].clone()
