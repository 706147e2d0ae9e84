"""Small published datasets, written straight through `shards/` with no source, model or Dagster.

    publish(out, [(16, 1, 4, 6), Row(shape=(16, 3, 4, 4), tokens=9, kept={"aesthetic_score": 5.5})], layout="plain")
    publish(out, [Row(picture=Image.new("RGB", (64, 48)), captions=["a cat"])], task="clip")
    publish(out, [Row(conversation=chat("<image> What is it?", "A cat."), media=[("jpg", data)])], task="conversation")
    publish(out, 10, task="control", val=2)     # ten made-up rows, the last two in `val`

Each call publishes the next version and returns its fixed path or URL, as a string. Samples keep the order of `rows`.
"""

import hashlib
import io
import uuid
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image

from mm_assets.recipe import make_recipe
from mm_assets.shards.fields import add_conversation, add_latent, add_origin, add_picture, add_texts
from mm_assets.shards.sample import Sample, StoredText
from mm_assets.shards.tensors import dump_tensors, floats_to_bfloat16
from mm_assets.shards.version import EMPTY_PROMPT, write_version
from mm_assets.shards.writing import write_shard
from mm_assets.storage import open_storage

TEXT_WIDTH = 8
KINDS = [
    ("diffusion", "nemo"),
    ("diffusion", "plain"),
    ("clip", "plain"),
    ("control", "plain"),
    ("conversation", "plain"),
]


@dataclass
class Row:
    """One sample. Whatever is left out is made up from its key."""

    key: str | None = None  # by default "row-N"
    clip: int = 0
    split: str = "train"
    captions: list[str] | None = None  # by default ["caption of KEY"]
    kept: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)  # arrays by name, as columns make them
    # diffusion
    shape: tuple[int, int, int, int] = (16, 1, 4, 4)
    latent: np.ndarray | None = None  # floats [C, T, H, W], in place of `shape`
    tokens: int | None = None  # by default one for each word of a caption, and one more
    truncated: bool = False
    framerate: float = 29.97
    # clip and control: PIL images, or the bytes of a JPEG and a PNG
    picture: Image.Image | bytes | None = None
    hint: Image.Image | bytes | None = None
    # conversation
    conversation: dict | None = None
    media: list[tuple[str, bytes]] = field(default_factory=list)


def latent_of(key, shape):
    """The made-up latent of a key, as float32 values that bf16 holds exactly."""
    return _random(key).integers(-64, 64, shape).astype(np.float32) / 32


def text_of(caption, tokens=None, width=TEXT_WIDTH):
    """The made-up fp16 `[L, D]` embedding of a caption."""
    return _random(caption).standard_normal((tokens or len(caption.split()) + 1, width)).astype(np.float16)


def assorted_arrays():
    """Each type that can be stored, at its extremes, and awkward shapes and strides."""
    arrays = {"a_bool": np.array([True, False, True])}
    for name in (f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)):
        arrays[f"a_{name}"] = np.array([np.iinfo(name).min, 1, np.iinfo(name).max], name)
    for name in ("float16", "float32", "float64"):
        arrays[f"a_{name}"] = np.array([np.finfo(name).min, np.finfo(name).smallest_subnormal, 0.1], name)
    grid = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    awkward = {"scalar": np.array(1.5), "empty": grid[:, :0], "turned": grid.T, "strided": grid[::-1, :, ::2]}
    return arrays | awkward | {"big_endian": grid.astype(">i4")}


def picture_of(key, size=(48, 32)):
    return Image.fromarray(_random(key).integers(0, 256, (4, 4, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)


def encoded(picture, format="JPEG"):
    if isinstance(picture, bytes):
        return picture
    buffer = io.BytesIO()
    picture.save(buffer, format, quality=95)
    return buffer.getvalue()


def chat(*texts, system=""):
    """A conversation whose turns alternate from the user's, with media for its `<image>` and `<video>`."""
    turns = [{"role": ("user", "assistant")[n % 2], "text": text, "label": ""} for n, text in enumerate(texts)]
    media = [part[:5] for text in texts for part in text.split("<")[1:] if part[:6] in ("image>", "video>")]
    return {"system": system, "turns": turns, "media": media}


def publish(
    out,
    rows=6,
    *,
    task="diffusion",
    layout="nemo",
    val=0,
    samples_per_shard=4,
    text_width=TEXT_WIDTH,
    rejects=(),
    empty_prompt=True,
    name="tiny",
    recipe=None,
):
    """`rows` is a count, or a list of `Row`s and latent shapes. The last `val` of them go to the `val` split."""
    rows = [Row()] * rows if isinstance(rows, int) else rows
    rows = [row if isinstance(row, Row) else Row(shape=tuple(row)) for row in rows]
    rows = [
        replace(row, key=row.key or f"row-{n}", split="val" if n >= len(rows) - val else row.split)
        for n, row in enumerate(rows)
    ]
    source = {"path": "rows.parquet"} | ({"hint": "hint"} if task == "control" else {})
    settings = {"name": name, "task": task, "layout": layout, "source": source, "output": "out"} | (recipe or {})
    types = {column: "float" for row in rows for column in row.kept}
    types |= {column: type(value).__name__ for row in rows for column, value in row.kept.items() if value is not None}
    several = any(len(row.captions or ()) > 1 for row in rows)
    layout = layout if task == "diffusion" else "plain"
    tensors = {"text": "float16", "latent": "bfloat16"} if task == "diffusion" else {}
    tensors |= {name: array.dtype.name for row in rows[:1] for name, array in row.tensors.items()}
    empty = {EMPTY_PROMPT: dump_tensors({"text": text_of("", 1, text_width)})}

    storage = open_storage(out)
    shards = []
    for split in ("train", "val"):
        members = [row for row in rows if row.split == split]
        for number, first in enumerate(range(0, len(members), samples_per_shard)):
            part = members[first : first + samples_per_shard]
            samples = (make_sample(row, task, text_width, several) for row in part)
            stem = f"work/packed/{uuid.uuid4().hex}"
            shards.append(write_shard(storage, stem, f"{split}-{number:05}.tar", split, samples, types, layout))
    version = (storage.current() or 0) + 1
    with storage.staging(f"versions/{version}") as folder:
        write_version(
            storage,
            folder,
            version=version,
            fingerprint=hashlib.sha256("".join(shard.tar.sha256 for shard in shards).encode()).hexdigest(),
            recipe=make_recipe(settings, Path.cwd()).public(),
            layout=layout,
            models={},
            shards=shards,
            rejects=rejects,
            rows=sum(shard.rows for shard in shards) + len(rejects),
            tensors=tensors,
            files=empty if task == "diffusion" and empty_prompt else {},
        )
    storage.set_current(version)
    return storage.url(f"versions/{version}")


def make_sample(row, task="diffusion", text_width=TEXT_WIDTH, several_captions=False):
    digest = hashlib.sha256(row.key.encode()).hexdigest()
    sample = Sample(row.key, kept=row.kept, tensors=dict(row.tensors))
    add_origin(sample, f"{row.key}.jpg", digest)
    made = {"result": digest[:32], "source": (640, 480)}
    captions = row.captions or [f"caption of {row.key}"]
    if task == "conversation":
        add_conversation(sample, row.conversation or chat(captions[0], f"answer to {row.key}"), row.media, **made)
        return sample
    if task != "diffusion":
        jpeg = encoded(row.picture or picture_of(row.key))
        size = Image.open(io.BytesIO(jpeg)).size
        hint = encoded(row.hint or picture_of(f"hint {row.key}", size), "PNG") if task == "control" else None
        add_picture(sample, captions, jpeg, hint, width=size[0], height=size[1], **made)
        return sample
    latent = latent_of(row.key, row.shape) if row.latent is None else row.latent
    _, frames, height, width = latent.shape
    texts = []
    for caption in captions:
        states = text_of(caption, row.tokens, text_width)
        offsets = [(n, n + 1) for n in range(len(states) - 1)] + [(0, 0)]
        texts.append(StoredText(caption, states, row.truncated, offsets))
    add_texts(sample, texts, several_captions)
    add_latent(
        sample,
        floats_to_bfloat16(latent),
        clip=row.clip,
        width=8 * width,
        height=8 * height,
        num_frames=4 * frames - 3,
        framerate=row.framerate if frames > 1 else 1.0,
        start=float(row.clip),
        **made,
    )
    return sample


def _random(text):
    return np.random.default_rng(zlib.crc32(text.encode()))
