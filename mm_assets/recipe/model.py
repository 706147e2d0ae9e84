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
    media: Text = Field("media", description="Column of paths, URLs, bytes, or Hugging Face `{bytes, path}` structs.")
    caption: Text | Annotated[Names, Field(min_length=1)] = Field(
        "caption", description="Caption column, or several. A cell may hold a list of captions."
    )
    key: Text | None = Field(None, description="Column that names each row. By default the media's path.")
    keep: Names = Field((), description="Columns copied into each sample's JSON and into the index.")
    hint: Text | None = Field(
        None, description="A second media column: the hint of `control`, or what `diffusion` stores as `hint_latents`."
    )
    start: Text | None = Field(None, description="Column with the clip's start in its file: seconds or `HH:MM:SS.mmm`.")
    end: Text | None = Field(None, description="Column with the clip's end in its file.")
    split: Text | None = Field(
        None, description="Column with each row's [split](sources.md#splits), or `paths` for folder and file names."
    )
    group: Text | None = Field(
        None, description="Column whose equal values stay in one split, or `media` for the rows of one file."
    )
    header: Names = Field((), description="The names of the columns of a CSV or TSV table that has no header.")
    explode: Names = Field((), description="Columns of equally long lists: each item makes a row.")
    ignore: Names = Field((), description="Columns of media that are left out on purpose, with no warning.")
    transform: Text | None = Field(
        None, description="`module:function`, DataFrame to DataFrame, applied to each chunk that is read."
    )
    asset: AssetKey | None = Field(
        None,
        description="The Dagster asset that makes the table: `[a, b]` or `a/b`. Its materialization starts a rebuild.",
    )
    immutable: bool = Field(False, description="Media files never change, so known ones are not looked at again.")
    limit: Count | None = Field(None, description="Read only the first so many rows, as `build --limit` does.")
    encoding: Text | None = Field(
        None,
        description="Of text tables and caption files, such as `utf-8`. By default [guessed](sources.md#encodings).",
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
        (9 / 16, 3 / 4, 1.0, 4 / 3, 16 / 9), description="Width over height, as numbers or as `16:9`."
    )


class Scenes(Section):
    """`scenes: true` takes these defaults. See [raw footage](footage.md#shots)."""

    min_seconds: Annotated[Number, Field(ge=0)] = Field(
        0, description="A shot that is shorter, once trimmed, is left out."
    )
    trim: Annotated[Number, Field(ge=0)] = Field(0, description="Seconds to take from each end of a shot.")
    threshold: Annotated[Number, Field(gt=1)] = Field(
        3, description="A cut changes so many times as much as the frames around it do. Lower finds more cuts."
    )


def _switched(value: object) -> object:
    return {} if value is True else None if value is False else value


class Media(Section):
    """[Pictures and videos](media.md) has the rules, with examples."""

    short_side: Side = Field(512, description="The aspect ratio is kept; centre-cropped to the encoder's grid.")
    image_short_side: Side | None = Field(None, description="Another size for still pictures.")
    size: tuple[Side, Side] | None = Field(None, description="One exact width and height, in place of `short_side`.")
    buckets: Buckets | None = Field(None, description="A few shapes of equal area, in place of `short_side`.")
    upscale: bool = Field(True, description="`false` keeps small pictures small.")
    frames: Count | Lengths = Field(
        33,
        description="At most; a shorter clip gets the longest length that the encoder takes. "
        "With a list, such as `[33, 81]`, a clip gets the longest of these that it fills.",
    )
    min_frames: Count = Field(1, description="A shorter clip is `too_short`.")
    fps: Ratio | None = Field(
        None, description="Frame rate to sample at, such as 24 or `30000/1001`. A clip at or below it keeps its own."
    )
    clips: Annotated[bool | Count, BeforeValidator(whole)] = Field(
        False, description="`true` cuts each video into consecutive windows of `frames`; a number keeps that many."
    )
    scenes: Annotated[Scenes | None, BeforeValidator(_switched)] = Field(
        None, description="`true` makes each shot of a video a clip, with its own columns and caption."
    )
    decoder: Literal["pyav", "decord"] = Field("pyav", description="What decodes video.")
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
        description="`safe`: Unicode normal form, control characters, white space. "
        "`wan`: what Wan's pipeline does to a prompt. `none`: as typed.",
    )
    prefix: str = Field("", description="Text put before each caption.")
    template: Text | None = Field(
        None,
        description="Such as `{caption}, by {artist}`: names in braces are the caption and the row's columns. "
        "Without `{caption}`, the source needs none.",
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
    """A row that a filter drops is `filtered`, and does not count towards `max_rejected`."""

    min_side: Count | None = Field(None, description="Least width and height of the source, in pixels.")
    aspect_ratio: Range | None = Field(
        None, description="`[least, most]` width over height. `null` leaves an end open."
    )
    duration: Range | None = Field(None, description="`[least, most]` seconds of a video. Pictures pass.")
    caption_length: Range | None = Field(None, description="`[least, most]` characters of the cleaned caption.")
    columns: dict[str, Range] = Field(
        {}, description="`[least, most]` by column, the source's or a made one. A row without a number is left out."
    )


class Similar(Section):
    """In place of `exact` or `near`. See [raw footage](footage.md#duplicates)."""

    column: Text = Field(description="A made column of vectors, such as the built-in `embedding`.")
    cosine: Annotated[Share, Field(gt=0)] = Field(0.98, description="Rows at least this alike are copies.")


class Limits(Section):
    pixels: Count = Field(250_000_000, description="Pixels in a picture or frame. Above it: `too_large`.")
    download_bytes: Count = Field(2 * 1024**3, description="Size of one download. Above it: `download`.")
    download_seconds: Positive = Field(
        600, description="Time for one download, retries included, and without the wait for its host's pace."
    )
    caption_characters: Count = Field(100_000, description="Length of a caption. Above it: `too_large`.")
    decode_seconds: Positive = Field(120, description="Time to decode one picture or clip. Above it: `unreadable`.")


class Downloads(Section):
    """[Sources](sources.md) has how media is fetched."""

    keep: bool = Field(
        True, description="`false` lets the originals go once a version is published. New settings fetch them again."
    )
    skip_noai: bool = Field(
        False, description="Leave out media whose server opts out of AI training with an `X-Robots-Tag` header."
    )
    user_agent: Annotated[str, matching(r"[!-~]([ -~]*[!-~])?", "one line of ASCII text")] | None = Field(
        None, description="The `User-Agent` header of requests for media. By default it names mm-assets."
    )


class EncoderSettings(Section):
    model: Text
    revision: Text | None = Field(None, description="Hub branch, tag or commit. By default the first build's commit.")
    subfolder: Text | None = Field(None, description="Folder of the model within its repository.")
    precision: Precision = Field("auto", description="What the model computes in.")
    device: Device = Field("auto", description="`auto` is CUDA when it is there; or `cpu`, `cuda`, `cuda:1`, `mps`.")
    batch_size: Literal["auto"] | Count = Field("auto", description="Samples in a batch.")


class TextEncoderSettings(EncoderSettings):
    """Only for `task: diffusion`. See [encoders](encoders.md)."""

    model: Text = Field("google-t5/t5-small", description="Hub name or folder of a T5, Flan-T5 or UMT5.")
    tokenizer: Text | None = Field(None, description="Hub name or folder of the tokenizer, if not the model's.")
    max_tokens: Annotated[Count, Field(ge=2)] = Field(512, description="A longer caption is cut, its end token kept.")


class VideoEncoderSettings(EncoderSettings):
    """Only for `task: diffusion`. It encodes pictures too. See [encoders](encoders.md)."""

    model: Text = Field(
        "dct",
        description="`dct`; hub name or folder of a Cosmos `encoder.jit` or a diffusers VAE; or `module:factory`.",
    )
    normalize: Literal["auto"] | bool = Field("auto", description="Store latents scaled by the model's own statistics.")
    tiling: bool = Field(
        True, description="`false` fails on a clip that does not fit in memory, in place of tiling it."
    )
    log_variance: bool = Field(
        False, description="Store the posterior's log-variance too, so that the loader draws a new latent each epoch."
    )


class Schedule(Section):
    """It needs Dagster's daemon. See [Dagster](dagster.md)."""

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
    """A pinned version always stays. See [versions](versions.md)."""

    versions: Count = Field(3, description="This many of the latest versions stay.")
    days: Annotated[Number, Field(ge=0)] = Field(14, description="So does any that was superseded under this long ago.")


class Compute(Section):
    """See [deployment](deployment.md)."""

    kind: Literal["local", "ray"] = Field("local", description="Where the stages run.")
    devices: Names = Field(
        (), description="`local`: one worker for each, such as `[cuda:0, cuda:1]`. By default each visible GPU."
    )
    address: Text = Field("auto", description="`ray`: the cluster's address.")
    workers: Count | None = Field(None, description="`ray`: workers for each stage. By default as many as fit.")
    gpus_per_worker: Annotated[Number, Field(ge=0)] | None = Field(
        None, description="`ray`: the GPU share of an encoding worker. By default 1, or 0 on a cluster with none."
    )
    cpus_per_worker: Count | None = Field(None, description="Cores of a worker, for its threads and its decoders.")


class Recipe(Section):
    """A dataset's recipe. Paths are held as typed, with their variables expanded; `resolve` makes them absolute."""

    name: Name = Field(description="Prefix of the asset keys: letters, digits, `_` and `-`.")
    task: Task = Field("diffusion", description="What kind of samples to build.")
    model: Text | None = Field(
        None,
        description="Hub name or folder of a diffusers pipeline. It sets the encoders, the cleaning of captions and "
        "the conditions: see [models](models.md).",
    )
    revision: Text | None = Field(
        None, description="Hub branch, tag or commit of `model`. By default the first build's commit."
    )
    source: Source = Field(description="Where the rows are, and what their columns hold.")
    output: Text = Field(description="Folder or URL of the dataset.")
    samples_per_shard: Count = Field(1000, description="Rows planned for each shard.")
    validation: Share = Field(
        0.0,
        description="Share of the training rows, from 0 to 1, that a hash of the key or group moves to `val`.",
    )
    max_rejected: Share = Field(0.25, description="Above this share of faulty rows, nothing is published.")
    max_removed: Share | None = Field(
        None, description="Above this share of the current version's rows gone, nothing is published."
    )
    exclude: Text | None = Field(None, description="A text file with the keys of rows to leave out, one to a line.")
    reuse: Names = Field((), description="Other outputs, as folders or URLs, to take results from. They are only read.")
    layout: Layout = Field("nemo", description="How a `diffusion` sample is stored: see the [format](format.md).")
    watch: bool = Field(False, description="Rebuild when the source changes, while Dagster's daemon runs.")
    schedule: Schedule | None = Field(None, description="Rebuild at set times.")
    media: Media = Field(Media(), description="Size, frames and rate.")
    captions: Captions = Field(Captions(), description="Cleaning, prefix and template.")
    columns: dict[ColumnName, Column] = Field({}, description="Values that are made for each row, by name.")
    filters: Filters = Field(Filters(), description="Rows to leave out, before any encoding.")
    duplicates: Annotated[Literal["exact", "near"] | Similar | None, BeforeValidator(lambda value: value or None)] = (
        Field(
            None,
            description="Leave out copies: `exact` by the files' bytes, `near` by a perceptual hash, or by a cosine.",
        )
    )
    text_encoder: TextEncoderSettings = Field(TextEncoderSettings(), description="What embeds the captions.")
    video_encoder: VideoEncoderSettings = Field(VideoEncoderSettings(), description="What makes the latents.")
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
