"""The commands' results as text for a person."""

from __future__ import annotations

import itertools
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from mm_assets.words import counted, readable_size, some

if TYPE_CHECKING:
    from mm_assets.compute.ranks import RankResult
    from mm_assets.exporting.folder import ExportResult
    from mm_assets.planning.status import Status
    from mm_assets.publishing.forgetting import Erased
    from mm_assets.report.summary import BuildResult
    from mm_assets.shards.verify import Verification
    from mm_assets.starters.init import Initialised

_SHOWN_PROBLEMS = 30


def build_text(result: BuildResult) -> str:
    lines = [
        f"Packed {result.packed:,} of {counted(result.rows, 'row')} as {counted(result.samples, 'sample')} "
        f"in {counted(result.shards, 'shard')}.",
        f"Set aside: {counted(result.rejected, 'row')}, listed in rejects.parquet."
        if result.rejected
        else "Set aside: none.",
    ]
    for reason, count in sorted(result.rejected_by_reason.items(), key=lambda item: -item[1]):
        key, detail = result.rejected_examples[reason]
        lines.append(f"  {count:,} {reason}, such as {key[:200]}: {detail}")
    if result.rejected_clips:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in result.rejected_clips.items())
        lines.append(f"Clips left out, listed in rejected_clips.parquet: {reasons}.")
    if result.dropped_by_transform:
        lines.append(f"Dropped by source.transform, before these: {counted(result.dropped_by_transform, 'row')}.")
    if result.truncated:
        lines.append(f"Cut at text_encoder.max_tokens: {counted(result.truncated, 'caption')}.")
    if result.longest_sequence:
        lines.append(
            f"Longest sequence: {result.longest_sequence:,} tokens; a trainer with a lower seq_length skips it."
        )
    lines.append(
        f"Encoded {counted(result.texts_encoded, 'text')} and {result.media_encoded:,} media, and wrote "
        f"{counted(result.shards_written, 'shard')}, in {result.seconds:.1f} s."
    )
    lines += _computed_lines("Computed", result.computed)
    if result.time:
        spent = ", ".join(f"{activity} {seconds:.1f} s" for activity, seconds in result.time.items())
        busy = "" if result.encoder_busy is None else f" The encoders were busy {result.encoder_busy:.0%} of the time."
        lines += [f"Time: {spent}.{busy}", *([f"  {result.advice}"] if result.advice else [])]
    return "\n".join([*lines, f"Version {result.version}: {result.path}", *_warning_lines(result.warnings)])


def demo_text(recipe: Path, result: BuildResult | None) -> str:
    build = shlex.join(["mm-assets", "build", str(recipe)])
    if result is None:
        return f"Wrote {recipe}\nNext: `{build}`, or build it in Dagster with `mm-assets ui`."
    lines = [
        build_text(result),
        f"Report: {result.path}/report.html",
        f"Next: open the report, or see the build in Dagster with `mm-assets ui`. Edit {recipe.parent / 'source'} "
        f"and run `{build}`: only what you changed is made again.",
    ]
    return "\n".join(lines)


def rank_text(result: RankResult, publishing: str) -> str:
    state = "ready for duplicates, which waits for other ranks. Launch them all again" if result.waits else "up to date"
    lines = [
        f"Rank {result.rank} of {result.world_size} has its {counted(result.shards_taken, 'shard')} {state}. "
        f"Encoded {counted(result.texts_encoded, 'text')} and {result.media_encoded:,} media, and wrote "
        f"{counted(result.shards_written, 'shard')}, in {result.seconds:.1f} s.",
        *_computed_lines("Computed", result.computed),
        *_tiled_lines(result.tiled),
        f"Nothing was published. When all ranks have ended, run this once, outside them: {publishing}",
    ]
    return "\n".join(lines)


def _computed_lines(verb: str, counts: dict[str, int]) -> list[str]:
    listed = ", ".join(f"{counted(count, 'value')} of {name}" for name, count in counts.items())
    return [f"{verb} {listed}."] if counts else []


def _warning_lines(warnings: list[str]) -> list[str]:
    return [f"Warning: {warning}" for warning in warnings]


def _tiled_lines(count: int) -> list[str]:
    line = f"Encoded in tiles, for lack of memory: {counted(count, 'sample')}. A tiled latent is near the whole one, "
    return [f"{line}not equal to it."] if count else []


def plan_text(status: Status) -> str:
    lines = [f"{counted(status.rows, 'row')} in {counted(status.shards, 'shard')}."]
    if status.up_to_date:
        lines.append("Up to date: a build would do nothing.")
    else:
        bound = " at most" if status.at_most else ""
        lines += [
            *_computed_lines(f"A build would compute{bound}", status.to_compute),
            f"A build would encode{bound} {counted(status.texts_to_encode, 'text')} and "
            f"{status.media_to_encode:,} media, in {counted(len(status.pending), 'shard')}:",
            *(f"  {reason}" for reason in status.reasons),
        ]
    size = f"Size to expect, with work/: {readable_size(status.estimated_bytes)}"
    if status.bytes_to_write:
        size += f"; {readable_size(status.bytes_to_write)} to write"
    if status.free_bytes is not None:
        size += f"; {readable_size(status.free_bytes)} free"
        if status.bytes_to_write > status.free_bytes:
            size += ", which is too little: a build would be refused"
    return "\n".join([*lines, f"{size}.", *_warning_lines(status.warnings)])


def verify_text(found: Verification) -> str:
    if not found.problems:
        return (
            f"Version {found.version} is whole: {counted(found.samples, 'sample')} in "
            f"{counted(found.shards, 'shard')} read back and checked.\n{found.path}"
        )
    shown = (f"  {problem}" for problem in itertools.islice(found.problems, _SHOWN_PROBLEMS))
    heading = f"{found.path} is faulty: {counted(len(found.problems), 'problem')}."
    advice = "Remove the damaged files; `mm-assets build` then writes them again, and encodes what only they held."
    return "\n".join([heading, *shown, advice])


def export_text(result: ExportResult) -> str:
    lines = [
        f"Wrote {counted(result.samples, 'sample')} of version {result.version}, split {result.split}, "
        f"with {result.latents} latents for {result.trainer}: {result.path}",
        *(
            f"Not written: {counted(count, 'sample')} of {name}. Export them to another folder with --split {name}."
            for name, count in result.other_splits.items()
        ),
    ]
    return "\n".join([*lines, *_warning_lines(result.warnings)])


def forget_text(erased: Erased) -> str:
    lines = [
        f"Erased {counted(len(erased.keys), 'row')} from work/ and from {counted(len(erased.versions), 'version')}. "
        "Builds keep these keys out from now on.",
        *(f"  {path}" for path in erased.versions),
        "Out of reach:",
        *(f"  {line}" for line in erased.out_of_reach),
    ]
    twins = f"Other rows have the same media, which stays until they are forgotten too: {some(erased.same_media, 20)}"
    return "\n".join([*lines, *_warning_lines([twins] if erased.same_media else [])])


def init_text(written: Initialised) -> str:
    recipe, source = written.recipe, written.recipe.source
    guessed = f"media {source.media!r}, caption {source.caption!r}, " if recipe.has_captions else ""
    splits = f"splits by {source.split!r}" if source.split else f"validation {recipe.validation:g}"
    wrote = (
        f"Wrote {written.path} for {counted(written.guess.rows, 'row')}: task {recipe.task}, {guessed}"
        f"key {repr(source.key) if source.key else 'by default'}, {splits}."
    )
    return "\n".join([wrote, *_warning_lines(written.warnings), f"Check it, then run: mm-assets build {written.path}"])
