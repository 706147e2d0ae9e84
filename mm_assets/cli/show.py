"""`mm-assets show`: a dataset's summary, or one row's whole story."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from mm_assets.cli.output import command
from mm_assets.errors import UsageError
from mm_assets.report.excerpts import told_turn
from mm_assets.words import counted, readable_size

Lines = Iterator[tuple[str, str]]
"""A label and its text. An empty label goes on with the one before."""

_LISTED = 20


def show(
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help="An output, its current, or its versions/N.")],
    key: Annotated[str | None, typer.Argument(metavar="[KEY]", help="A row's key, or a sample's name.")] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Write the row's decoded picture or clip: .png, .mp4, .gif, ...")
    ] = None,
    clip: Annotated[int, typer.Option(min=0, metavar="N", help="Which of the row's clips to save, from 0.")] = 0,
    recipe: Annotated[
        Path | None, typer.Option(metavar="PATH", help="The recipe whose video encoder decodes for --save.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """A summary, or all that is known about one row."""
    with command(as_json) as print_result:
        from mm_assets.report.stories import story, summary
        from mm_assets.shards.dataset import Dataset

        if key is None and save:
            raise UsageError("--save writes one row. Name its KEY after the dataset.")
        opened = Dataset(dataset)
        if key is None:
            found = summary(opened)
            title = f"{found['name']}, version {found['version']}: a {found['task']} dataset"
            print_result(found, _aligned(title, _summary(found)))
            return
        told = story(opened, key)
        if save:
            from mm_assets.recipe import load_recipe
            from mm_assets.report.saving import save_sample

            saved = save_sample(opened, told, save, clip, load_recipe(recipe) if recipe else None)
            told["saved"] = [str(path) for path in saved]
        state = f"packed, in the {told['split']} split" if told["status"] == "packed" else "set aside"
        print_result(told, _aligned(f"{told['key']}: {state} (version {told['version']})", _story(told)))


def _aligned(title: str, lines: Iterable[tuple[str, str]]) -> str:
    indented = ((label, text.replace("\n", "\n" + " " * 19)) for label, text in lines)
    return "\n".join([title, *(f"  {label:<16} {text}" for label, text in indented)])


def _under(label: str, texts: list[str]) -> Lines:
    more = [f"and {len(texts) - _LISTED:,} more; --json lists all"] if len(texts) > _LISTED else []
    return ((label if number == 0 else "", text) for number, text in enumerate(texts[:_LISTED] + more))


def _summary(found: dict[str, Any]) -> Lines:
    yield "rows", f"{found['rows']:,} in, {found['packed']:,} packed, {found['rejected']:,} set aside"
    splits = ", ".join(f"{count:,} {split}" for split, count in found["splits"].items())
    yield "samples", f"{found['samples']:,} ({splits})"
    yield "shards", f"{found['shards']:,}, {readable_size(found['bytes'])}"
    for role, name in found["models"].items():
        yield role if role.startswith("column ") else f"{role} encoder", name
    yield from _under("tensors", [f"{name}: {dtype}" for name, dtype in found["tensors"].items()])
    if found["longest_sequence"]:
        yield "captions cut", f"{found['truncated']:,}"
        yield "longest sequence", counted(found["longest_sequence"], "latent token")
    for group in found["set_aside"]:
        example = "".join(f", such as {row['key']}: {row['detail']}" for row in group["examples"][:1])
        yield group["reason"], f"{counted(group['count'], 'row')}{example}"
    yield from _under("clips left out", [f"{count:,} {reason}" for reason, count in found["rejected_clips"].items()])
    yield from _provenance(found["provenance"]) if found["provenance"] else [("built", "not recorded")]
    yield "path", found["path"]
    if found["report"]:
        yield "report", found["report"]


def _provenance(record: dict[str, Any]) -> Lines:
    yield "built", record["built_at"] + (f", by Dagster's run {record['run_id']}" if record["run_id"] else "")
    yield from _under("rows erased", record["erased_at"])
    yield (
        "libraries",
        textwrap.fill(", ".join(f"{name}={version}" for name, version in record["libraries"].items()), 100),
    )
    yield from _under("source digests", [f"{name}: {digest}" for name, digest in record["source"].items()])
    yield from _under("hook digests", [f"{name}: {digest}" for name, digest in record["hooks"].items()])
    yield from _under("warnings", record["warnings"])


def _story(told: dict[str, Any]) -> Lines:
    if told["status"] == "packed":
        yield from _source(told["source"])
        yield from _stages(told)
        tensors = [f"{name}: {tensor['dtype']} {tensor['shape']}" for name, tensor in told["tensors"].items()]
        yield from _under("tensors", tensors)
        members = ", ".join(f"{suffix} {readable_size(size)}" for suffix, size in told["files"].items())
        yield "packed_shards", f"{told['shard']}, from byte {told['samples'][0]['offset']:,}"
        yield "", f"{told['member']}: {members}"
    shots = (sample for sample in told.get("samples", []) if "caption" in sample)
    yield from _under("clips", [f"{shot['clip']}, from {shot['start']:g} s: {shot['caption']}" for shot in shots])
    yield from _under("clips left out", list(map(_left_out, told.get("rejected_clips", []))))
    rejects = [f"row {reject['row']:,}, {reject['reason']}: {reject['detail']}" for reject in told["rejects"]]
    yield from _under("also set aside" if told["status"] == "packed" else "why", rejects)
    yield from _under("what to do", list(dict.fromkeys(reject["advice"] for reject in told["rejects"])))
    yield from _under("saved", told.get("saved", []))


def _left_out(clip: dict[str, Any]) -> str:
    span = "" if clip["start"] is None else f", {clip['start']:g} to {clip['end']:g} s"
    return f"{clip['clip']}{span}, {clip['reason']}: {clip['detail']}"


def _source(source: dict[str, Any]) -> Lines:
    if source["sha256"]:
        yield "source", f"{source['media']}, {source['width']}×{source['height']}"
        yield "raw_parquet", f"SHA-256 {source['sha256']}"
    yield from _under("kept columns", [f"{name}: {value}" for name, value in source["columns"].items()])


def _stages(told: dict[str, Any]) -> Lines:
    if "conversation" in told:
        conversation = told["conversation"]
        said = [(name, conversation[name]) for name in ("system", "tools") if conversation.get(name)]
        yield from _under(
            "conversations", [f"{who}: {text}" for who, text in (*said, *map(told_turn, conversation["turns"]))]
        )
        return
    yield from _under("captions", told["captions"])
    if "latent" not in told:
        hint = ", with its hint" if "png" in told["files"] else ""
        yield "pictures", f"{told['samples'][0]['width']}×{told['samples'][0]['height']} JPEG{hint}"
        return
    models, latent = told["models"], told["latent"]
    texts = [
        f"{text['shape']} by {models.get('text')}, {'cut to max_tokens' if text['truncated'] else 'not cut'}"
        for text in told["texts"]
    ]
    yield from _under("text_embeddings", texts)
    clips = [f"{sample['latent_shape']} by {models.get('video')}, {_pixels(sample)}" for sample in told["samples"]]
    yield from _under("video_latents", clips)
    if None not in latent.values():
        which = "the first clip's " if len(clips) > 1 else ""
        yield "", f"{which}mean {latent['mean']:.3f}, deviation {latent['deviation']:.3f}"


def _pixels(sample: dict[str, Any]) -> str:
    size = f"{sample['width']}×{sample['height']}"
    if sample["num_frames"] == 1:
        return f"from one {size} frame"
    return f"from {sample['num_frames']} frames of {size} at {sample['framerate']:g} fps, from {sample['start']:g} s on"
