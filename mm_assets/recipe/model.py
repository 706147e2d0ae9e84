"""The recipe's keys. The descriptions here are the source of docs/recipe.md."""

from __future__ import annotations

import os
import re
import string
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import BeforeValidator, Field, PrivateAttr, field_validator, model_validator

from mm_assets.errors import UsageError
from mm_assets.recipe.columns import Column, ColumnName, in_order
from mm_assets.recipe.values import (
    AssetKey,
    Count,
    Device,
    Lengths,
    Name,
    Names,
    Number,
    Positive,
    Range,
    Ratio,
    Section,
    Share,
    Side,
    Text,
    matching,
    whole,
)
from mm_assets.urls import is_url, without_secrets

Task = Literal["diffusion", "clip", "control", "conversation"]
Layout = Literal["nemo", "plain", "bridge"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]

# For `Section.listed`. A key that joins one of these makes every result that was stored under them stale.
GEOMETRY_KEYS = ("short_side", "image_short_side", "size", "buckets.pixels", "buckets.aspect_ratios")
FILTER_KEYS = ("min_side", "aspect_ratio", "duration", "caption_length")
CAPTION_KEYS = ("clean", "prefix", "template")
LIMIT_KEYS = ("pixels", "download_bytes", "download_seconds", "caption_characters", "decode_seconds")


class Source(Section):
    """[Sources](sources.md) has the formats, and how media is found."""

    path: Text = Field(
        description="File, glob, folder or URL: Parquet, Arrow, CSV, TSV, xlsx, JSON, JSON Lines, WebDataset tars, "
        "or a folder or zip file of media with `.txt` captions."
    )
    root: Text | None = Field(
        None, description="Folder, URL or tar that media paths are relative to. By default the table's folder."
    )
    media: Text = Field(
        "media",
        description="Column with each row's picture or video: a path, a URL, bytes, or a Hugging Face `{bytes, path}` "
        "struct.",
    )
    caption: Text | Annotated[Names, Field(min_length=1)] = Field(
        "caption", description="Caption column, or several. A cell may hold a list of captions."
    )
    key: Text | None = Field(
        None, description="Column with a unique name for each row. By default the media's path is the name."
    )
    keep: Names = Field((), description="Columns copied into each sample's JSON and into `index.parquet`.")
    hint: Text | None = Field(
        None,
        description="A second media column, with a picture to condition on, such as a depth map. `task: control` needs "
        "it, and `diffusion` stores it encoded, as `hint_latents`.",
    )
    start: Text | None = Field(None, description="Column with the clip's start in its file: seconds or `HH:MM:SS.mmm`.")
    end: Text | None = Field(None, description="Column with the clip's end in its file.")
    split: Text | None = Field(
        None,
        description="Column with each row's [split](sources.md#splits), such as `train` or `val`. The word `paths` "
        "takes the split from folder and file names instead.",
    )
    group: Text | None = Field(
        None,
        description="Column whose rows with equal values stay in one split. The word `media` keeps together the rows "
        "that name one file.",
    )
    header: Names = Field((), description="The names of the columns of a CSV or TSV table that has no header.")
    explode: Names = Field(
        (), description="Columns whose cells are lists of equal length. A row becomes one row for each item."
    )
    ignore: Names = Field(
        (), description="Columns of media that you leave out on purpose. Any other unused one gets a warning."
    )
    transform: Text | None = Field(
        None,
        description="Your `module:function` that takes and returns a pandas DataFrame. It is called on each chunk of "
        "the table.",
    )
    asset: AssetKey | None = Field(
        None,
        description="The Dagster asset that makes the table: `[a, b]` or `a/b`. Its materialization starts a rebuild.",
    )
    immutable: bool = Field(
        False,
        description="`true` declares that media files never change, so a rebuild does not check those that it knows.",
    )
    limit: Count | None = Field(
        None, description="Read only this many rows, from the start. `build --limit` does that in a separate output."
    )
    encoding: Text | None = Field(
        None,
        description="Character encoding of text tables and caption files, such as `utf-8`. By default "
        "[guessed](sources.md#encodings).",
    )
    delimiter: Text | None = Field(None, description="Delimiter of a CSV table, where it cannot be detected.")

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except LookupError:
            raise ValueError(f"{name!r} is no encoding; use a name such as utf-8 or cp1252") from None
        return name

    @property
    def groups_by_media(self) -> bool:
        return self.group in ("media", self.media)

    @property
    def caption_columns(self) -> tuple[str, ...]:
        return (self.caption,) if isinstance(self.caption, str) else self.caption


class Buckets(Section):
    pixels: Annotated[Count, Field(ge=256)] = Field(description="Most pixels in a frame, such as 262144 for 512×512.")
    aspect_ratios: Annotated[tuple[Ratio, ...], Field(min_length=1)] = Field(
        (9 / 16, 3 / 4, 1.0, 4 / 3, 16 / 9),
        description="One bucket for each: width over height, as a number or as `16:9`.",
    )


class Scenes(Section):
    """`scenes: true` takes these defaults. See [raw footage](footage.md#shots)."""

    min_seconds: Annotated[Number, Field(ge=0)] = Field(
        0, description="A shot that is shorter, once trimmed, is left out."
    )
    trim: Annotated[Number, Field(ge=0)] = Field(0, description="Seconds to take from each end of a shot.")
    threshold: Annotated[Number, Field(gt=1)] = Field(
        3,
        description="A cut is a frame that changes this many times as much as the frames around it do. Lower finds "
        "more cuts.",
    )


def _switched(value: object) -> object:
    return {} if value is True else None if value is False else value


class Media(Section):
    """[Pictures and videos](media.md) has the rules, with examples."""

    short_side: Side = Field(
        512,
        description="Pixels of the shorter side after resizing, which keeps the aspect ratio. For `diffusion`, the "
        "sides are then centre-cropped to multiples that the encoder takes.",
    )
    image_short_side: Side | None = Field(
        None, description="The shorter side for still pictures, in place of `short_side`, `size` and `buckets`."
    )
    size: tuple[Side, Side] | None = Field(None, description="One exact width and height, in place of `short_side`.")
    buckets: Buckets | None = Field(
        None, description="Resize and crop to the nearest of a few shapes of equal area, in place of `short_side`."
    )
    upscale: bool = Field(True, description="Whether media below the wanted size is enlarged.")
    frames: Count | Lengths = Field(
        33,
        description="Most frames in a clip. A shorter clip gets the longest length that the encoder takes. With a "
        "list, such as `[33, 81]`, a clip gets the longest of these that it fills.",
    )
    min_frames: Count = Field(1, description="A clip with fewer frames is set aside as `too_short`.")
    fps: Ratio | None = Field(
        None, description="Frame rate to sample at, such as 24 or `30000/1001`. A clip at or below it keeps its own."
    )
    clips: Annotated[bool | Count, BeforeValidator(whole)] = Field(
        False,
        description="`true` cuts each video into consecutive clips of `frames` frames, each a sample. A number keeps "
        "at most that many. With `false` a video gives one clip.",
    )
    scenes: Annotated[Scenes | None, BeforeValidator(_switched)] = Field(
        None, description="`true` makes each shot of a video a clip, with its own columns and caption."
    )
    decoder: Literal["pyav", "decord"] = Field("pyav", description="The library that decodes video.")
    quality: Annotated[Count, Field(le=100)] = Field(95, description="JPEG quality of the `clip` and `control` tasks.")

    @property
    def most_frames(self) -> int:
        return self.frames if isinstance(self.frames, int) else self.frames[-1]

    @property
    def for_encoders(self) -> Media:
        """With `scenes`, each row that reaches an encoder is one window already."""
        return self.model_copy(update={"clips": False}) if self.scenes else self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.min_frames > (most := self.most_frames):
            raise ValueError(f"min_frames ({self.min_frames}) is above frames ({most}), so no clip could pass")
        if self.size and self.buckets:
            raise ValueError("size and buckets both set the shape; keep one of them")
        return self


class Captions(Section):
    """[Selecting](selecting.md) has examples."""

    clean: Literal["safe", "wan", "none"] = Field(
        "safe",
        description="`safe` normalizes Unicode, removes control characters and collapses white space. `wan` cleans as "
        "Wan's pipeline does. `none` keeps the text as it is.",
    )
    prefix: str = Field("", description="Text put before each caption.")
    template: Text | None = Field(
        None,
        description="Builds each caption, such as `{caption}, by {artist}`, where `artist` is a column. Without "
        "`{caption}`, the source needs no caption column.",
    )

    @property
    def template_columns(self) -> tuple[str, ...]:
        """The columns that the template names, apart from the caption."""
        names = (name for _, name, _, _ in string.Formatter().parse(self.template or ""))
        return tuple(dict.fromkeys(name for name in names if name and name != "caption"))

    @property
    def uses_caption(self) -> bool:
        """A template without `{caption}` needs none from the source."""
        return "caption" in (name for _, name, _, _ in string.Formatter().parse(self.template or "{caption}"))

    @model_validator(mode="after")
    def _plain_names(self) -> Self:
        try:
            fields = list(string.Formatter().parse(self.template or ""))
        except ValueError:
            raise ValueError("the template has a lone brace; write {{ or }} for one that is text") from None
        for _, name, spec, conversion in fields:
            if name == "" or spec or conversion:
                raise ValueError("the template's braces should each hold one column's name and nothing else")
        return self


class Filters(Section):
    """A dropped row is listed in `rejects.parquet` as `filtered`, and does not count towards `max_rejected`."""

    min_side: Count | None = Field(
        None, description="Least width and height of the original picture or video, in pixels."
    )
    aspect_ratio: Range | None = Field(
        None, description="`[least, most]` width over height. `null` leaves an end open."
    )
    duration: Range | None = Field(None, description="`[least, most]` seconds of a video. Pictures pass.")
    caption_length: Range | None = Field(None, description="`[least, most]` characters of the cleaned caption.")
    columns: dict[str, Range] = Field(
        {},
        description="`[least, most]` for a column of the source or of `columns`, such as `score: [5, null]`. A row "
        "with no number there is left out.",
    )


class Similar(Section):
    """Finds copies by vectors, in place of `exact` or `near`. See [raw footage](footage.md#duplicates)."""

    column: Text = Field(
        description="A name under `columns` whose values are vectors, such as those of the built-in `embedding`."
    )
    cosine: Annotated[Share, Field(gt=0)] = Field(
        0.98, description="Rows whose vectors have at least this cosine similarity are copies."
    )


class Limits(Section):
    """A row above a limit is set aside: it is listed in `rejects.parquet` with a reason, and the build goes on."""

    pixels: Count = Field(250_000_000, description="Most pixels in a picture or frame. The reason is `too_large`.")
    download_bytes: Count = Field(2 * 1024**3, description="Most bytes in one download. The reason is `download`.")
    download_seconds: Positive = Field(
        600, description="Most time for one download, with its retries. Waiting for a host's rate limit does not count."
    )
    caption_characters: Count = Field(100_000, description="Most characters in a caption. The reason is `too_large`.")
    decode_seconds: Positive = Field(
        120, description="Most time to decode one picture or clip. The reason is `unreadable`."
    )


class Downloads(Section):
    """[Sources](sources.md) has how media is fetched."""

    keep: bool = Field(
        True,
        description="`false` deletes the downloaded files once a version is published. A change that needs them "
        "fetches them again.",
    )
    skip_noai: bool = Field(
        False, description="Leave out media whose server opts out of AI training with an `X-Robots-Tag` header."
    )
    user_agent: Annotated[str, matching(r"[!-~]([ -~]*[!-~])?", "one line of ASCII text")] | None = Field(
        None, description="The `User-Agent` header of requests for media. By default it names mm-assets."
    )


class EncoderSettings(Section):
    model: Text
    revision: Text | None = Field(
        None,
        description="Hub branch, tag or commit. By default the model stays at the commit that the first build used.",
    )
    subfolder: Text | None = Field(None, description="Folder of the model within its repository.")
    precision: Precision = Field(
        "auto", description="The float type that the model computes in. `auto` chooses by the model and the device."
    )
    device: Device = Field("auto", description="`auto` is CUDA when it is there; or `cpu`, `cuda`, `cuda:1`, `mps`.")
    batch_size: Literal["auto"] | Count = Field(
        "auto", description="Samples encoded at once. On a GPU, `auto` follows the free memory."
    )


class TextEncoderSettings(EncoderSettings):
    """Only for `task: diffusion`. See [encoders](encoders.md)."""

    model: Text = Field("google-t5/t5-small", description="Hub name or folder of a T5, Flan-T5 or UMT5.")
    tokenizer: Text | None = Field(None, description="Hub name or folder of the tokenizer, if not the model's.")
    max_tokens: Annotated[Count, Field(ge=2)] = Field(
        512, description="Most tokens in a caption. A longer one is cut, and keeps its end token."
    )


class VideoEncoderSettings(EncoderSettings):
    """Only for `task: diffusion`. Pictures go through this encoder too. See [encoders](encoders.md)."""

    model: Text = Field(
        "dct",
        description="Hub name or folder of a diffusers VAE or a Cosmos `encoder.jit`; your own `module:factory`; or "
        "`dct`, a stand-in that needs no weights.",
    )
    normalize: Literal["auto"] | bool = Field(
        "auto",
        description="Whether latents are stored scaled by the model's own statistics. `auto` goes [by the "
        "model](encoders.md#video).",
    )
    tiling: bool = Field(
        True,
        description="Whether a clip that does not fit in memory is encoded in tiles. With `false` the build fails.",
    )
    log_variance: bool = Field(
        False,
        description="Store the VAE's log-variance beside the mean, so that the loader samples a new latent each epoch.",
    )


class Schedule(Section):
    """A schedule runs only while Dagster's daemon does. See [Dagster](dagster.md)."""

    cron: Text = Field(description="When to rebuild, such as `0 3 * * *`.")
    timezone: Text = Field("UTC", description="IANA name, such as `Europe/Paris`.")

    @model_validator(mode="after")
    def _valid(self) -> Self:
        try:
            zone = ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError):
            raise ValueError(f"{self.timezone!r} is no time zone; use a name such as Europe/Paris") from None
        if self.cron not in ("@hourly", "@daily", "@weekly", "@monthly"):
            try:
                if len(self.cron.split()) != 5:
                    raise CronSimError("it needs five fields")
                CronSim(self.cron, datetime.now(zone))
            except CronSimError as error:
                raise ValueError(f"{self.cron!r} is no cron line ({error}); `0 3 * * *` is 03:00 each day") from None
        return self


class Retention(Section):
    """A build that changes the dataset publishes a new [version](versions.md). A pinned one always stays."""

    versions: Count = Field(3, description="This many of the latest versions are kept.")
    days: Annotated[Number, Field(ge=0)] = Field(
        14, description="An older version is kept until this many days after the next one replaced it."
    )


class Compute(Section):
    """See [deployment](deployment.md)."""

    kind: Literal["local", "ray"] = Field(
        "local", description="`local` builds on this machine, and `ray` on a Ray cluster."
    )
    devices: Names = Field(
        (),
        description="For `local`: the devices, such as `[cuda:0, cuda:1]`. Each gets a worker. By default every "
        "visible GPU.",
    )
    address: Text = Field(
        "auto",
        description="For `ray`: the cluster's `HOST:PORT`. `auto` takes `RAY_ADDRESS`, or else finds a running "
        "cluster.",
    )
    workers: Count | None = Field(None, description="For `ray`: workers for each stage. By default as many as fit.")
    gpus_per_worker: Annotated[Number, Field(ge=0)] | None = Field(
        None,
        description="For `ray`: GPUs for an encoding worker, such as 0.5. By default 1, or 0 on a cluster with none.",
    )
    cpus_per_worker: Count | None = Field(None, description="Cores of a worker, for its threads and its decoders.")


class Recipe(Section):
    """A dataset's recipe. Paths are held as typed, with their variables expanded; `resolve` makes them absolute."""

    name: Name = Field(
        description="The dataset's name, which prefixes its Dagster assets: letters, digits, `_` and `-`."
    )
    task: Task = Field(
        "diffusion",
        description="What a sample holds. `diffusion`: a latent and text embeddings. `clip`: a picture and its "
        "caption. `control`: those and a hint picture. `conversation`: turns and their media.",
    )
    model: Text | None = Field(
        None,
        description="Hub name or folder of the diffusers pipeline that you will train. It chooses the encoders, the "
        "cleaning of captions and any conditioning tensors: see [models](models.md).",
    )
    revision: Text | None = Field(
        None,
        description="Hub branch, tag or commit of `model`. By default it stays at the commit that the first build "
        "used.",
    )
    source: Source = Field(description="Where the rows are, and what their columns hold.")
    output: Text = Field(description="Folder or URL that the dataset is written to.")
    samples_per_shard: Count = Field(
        1000, description="Rows for each shard, which is one tar file. A row may give no sample, or several clips."
    )
    validation: Share = Field(
        0.0,
        description="Share of the training rows, from 0 to 1, that go to the `val` split. A hash of each row's key or "
        "group picks them.",
    )
    max_rejected: Share = Field(
        0.25,
        description="If more than this share of the rows are faulty, such as missing or unreadable, nothing is "
        "published.",
    )
    max_removed: Share | None = Field(
        None, description="If a rebuild would lose more than this share of the published rows, nothing is published."
    )
    exclude: Text | None = Field(None, description="A text file with the keys of rows to leave out, one to a line.")
    reuse: Names = Field(
        (),
        description="Outputs of other recipes, as folders or URLs. What they have computed already is copied from "
        "them. They are only read.",
    )
    layout: Layout = Field("nemo", description="How a `diffusion` sample is stored: see the [format](format.md).")
    watch: bool = Field(False, description="Rebuild when the source changes, while Dagster's daemon runs.")
    schedule: Schedule | None = Field(None, description="Rebuild at set times.")
    media: Media = Field(Media(), description="Size, frames and rate.")
    captions: Captions = Field(Captions(), description="Cleaning, prefix and template.")
    columns: dict[ColumnName, Column] = Field(
        {}, description="New columns, such as scores or captions, that a built-in or your code makes for each row."
    )
    filters: Filters = Field(Filters(), description="Rows to leave out, before any encoding.")
    duplicates: Annotated[Literal["exact", "near"] | Similar | None, BeforeValidator(lambda value: value or None)] = (
        Field(
            None,
            description="Leave out copies: `exact` compares the files' bytes, `near` a perceptual hash, and the "
            "section a column of vectors.",
        )
    )
    text_encoder: TextEncoderSettings = Field(TextEncoderSettings(), description="The model that embeds the captions.")
    video_encoder: VideoEncoderSettings = Field(
        VideoEncoderSettings(), description="The model that turns pictures and clips into latents."
    )
    retention: Retention = Field(Retention(), description="Which old versions stay.")
    limits: Limits = Field(Limits(), description="What one row may cost before it is set aside.")
    downloads: Downloads = Field(Downloads(), description="How media is fetched, and whether it stays.")
    compute: Compute = Field(Compute(), description="The devices or the cluster to build on.")

    _folder: Path = PrivateAttr(default_factory=Path.cwd)
    _unexpanded_output: str | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _fits_task(self) -> Self:
        if self.task == "control" and not self.source.hint:
            raise ValueError("the `control` task needs source.hint, the column of hint pictures")
        if self.task not in ("control", "diffusion") and self.source.hint:
            raise ValueError("source.hint is only for `task: control` and `task: diffusion`")
        if self.task != "diffusion" and self.model:
            raise ValueError("`model` is only for `task: diffusion`")
        if self.revision and not self.model:
            raise ValueError("`revision` is that of `model`; an encoder has its own, such as text_encoder.revision")
        if self.task != "diffusion" and (self.source.start or self.source.end or self.media.clips):
            raise ValueError("source.start, source.end and media.clips are only for `task: diffusion`")
        if self.task != "diffusion" and self.media.scenes:
            raise ValueError("media.scenes is only for `task: diffusion`")
        return self

    @model_validator(mode="after")
    def _columns_fit(self) -> Self:
        in_order(self.columns, ())
        if isinstance(self.duplicates, Similar) and self.duplicates.column not in self.columns:
            name = self.duplicates.column
            raise ValueError(f"duplicates.column names no made column; add `{name}: embedding` under `columns`")
        for name, column in self.columns.items():
            if name in self.source.keep and not column.store:
                raise ValueError(f"the column `{name}` is in source.keep and has `store: false`; drop one of the two")
        return self

    @property
    def has_captions(self) -> bool:
        """Otherwise a row is a conversation, whose turns name its media."""
        return self.task != "conversation"

    @property
    def made_captions(self) -> list[str]:
        """The columns of `source.caption` that the recipe makes."""
        return [name for name in self.source.caption_columns if name in self.columns and self.has_captions]

    @property
    def stored_layout(self) -> Layout:
        return self.layout if self.task == "diffusion" else "plain"

    @property
    def folder(self) -> Path:
        """What relative paths, and the modules of `module:function`, are found from."""
        return self._folder

    def in_folder(self, folder: Path) -> Recipe:
        moved = self.model_copy()
        moved._folder = folder.absolute()
        return moved

    @property
    def unexpanded_output(self) -> str | None:
        """`output` as the recipe's file has it, if that differs by a `${`."""
        return self._unexpanded_output

    def expanded_from(self, output: str) -> Recipe:
        marked = self.model_copy()
        marked._unexpanded_output = output
        return marked

    def trial(self, rows: int) -> Recipe:
        """This recipe for its first `rows` rows, under a name and in a folder of its own."""
        if rows < 1:
            raise UsageError(f"A trial needs at least one row, not {rows}.")
        output = f"{self.resolve(self.output).rstrip('/')}-trial"
        return self.model_copy(
            update={
                "name": f"{self.name}_trial",
                "output": output if is_url(output) else os.path.relpath(output, self.folder),
                "source": self.source.model_copy(update={"limit": rows}),
            }
        )

    @property
    def is_trial(self) -> bool:
        return self.source.limit is not None and self.output.endswith("-trial")

    @property
    def reused_outputs(self) -> list[str]:
        """Where results are taken from: the outputs that `reuse` names, and the recipe's own trial."""
        own = self.resolve(self.output).rstrip("/")
        others = (self.resolve(path).rstrip("/") for path in self.reuse)
        roots = (re.sub(r"/(current|versions/\d+)$", "", path) for path in others)
        return [root for root in dict.fromkeys((*roots, f"{own}-trial")) if root != own]

    def resolve(self, path: str) -> str:
        """A URL as it is; any other path made absolute."""
        return path if is_url(path) else os.path.normpath(self.folder / os.path.expanduser(path))

    def public(self) -> dict[str, Any]:
        """The recipe as JSON data, without the credentials and tokens of its URLs."""
        data: dict[str, Any] = _scrubbed(self.model_dump(mode="json"))
        return data


def _scrubbed(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _scrubbed(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_scrubbed(item) for item in value]
    return without_secrets(value) if isinstance(value, str) else value
