"""The rows that were set aside: examples of each reason, and what to do about it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow.compute as pc

from mm_assets.report.tables import Table
from mm_assets.shards.manifest import Manifest

ADVICE = {
    "missing": "Correct the path, or source.root, which paths are relative to. A file that appears is taken up by "
    "the next build.",
    "download": "Build again: failures that may pass are retried. Replace dead links, or raise "
    "limits.download_bytes or limits.download_seconds.",
    "unreadable": "The file is damaged, or is no picture or video. Replace it, or remove the row.",
    "too_large": "Shrink the file or shorten the caption, or raise limits.pixels or limits.caption_characters.",
    "too_small": "Use a larger original, or let it be enlarged with media.upscale: true.",
    "too_short": "Lower media.min_frames, or correct the row's start and end.",
    "no_caption": "Write a caption, or check that source.caption names the right column.",
    "duplicate_key": "Only one row of a key is kept. Remove the repeats, or name a unique column as source.key.",
    "non_finite": "An encoder or a column gave NaN or Inf. Look at the file; for an encoder, try precision: fp32.",
    "out_of_range": "An encoder gave values too large to store. Check its weights and its normalize setting.",
    "filtered": "The recipe's filters or columns left these out; they do not count towards max_rejected. "
    "Loosening a filter encodes only the rows that it lets in.",
    "excluded": "The key is in the recipe's exclude file or was forgotten, or the server opted out of AI training. "
    "These do not count towards max_rejected.",
    "duplicate": "Each is a copy of a row with at least as many pixels, and returns if that row goes. "
    "These do not count towards max_rejected.",
    "bad_conversation": "Correct the turns as the row's detail says: roles in order, and a file for each placeholder.",
}
_EXAMPLES = 5


@dataclass(frozen=True)
class SetAside:
    reason: str
    count: int
    advice: str
    examples: list[dict[str, Any]]
    """The first few, each with `key`, `detail`, and `row` or the clip's place."""


def set_aside(manifest: Manifest, rejects: Table) -> list[SetAside]:
    """The most frequent reason first."""
    return _grouped(manifest.rejected_by_reason, rejects, ["key", "row", "detail"])


def clips_left_out(manifest: Manifest, clips: Table) -> list[SetAside]:
    return _grouped(manifest.rejected_clips or {}, clips, ["key", "clip", "start", "end", "detail"])


def _grouped(by_reason: Mapping[str, int], rejects: Table, shown: list[str]) -> list[SetAside]:
    counts = sorted(by_reason.items(), key=lambda item: (-item[1], item[0]))
    groups = [SetAside(reason, count, ADVICE.get(reason, ""), []) for reason, count in counts]
    for batch in rejects.batches([*shown, "reason"]) if groups else ():
        for group in groups:
            if room := min(_EXAMPLES, group.count) - len(group.examples):
                chosen = batch.filter(pc.equal(batch["reason"], group.reason))
                group.examples.extend(chosen.select(shown)[:room].to_pylist())
    return groups
