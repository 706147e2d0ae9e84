"""Why a draft differs from the stored plan, in words."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from mm_assets.engine.freshness import LOST, NEW, RETRY, Pending
from mm_assets.engine.plan import Plan, PlannedShard
from mm_assets.engine.rows import Row, load_rows
from mm_assets.fingerprints import fingerprint, hash64
from mm_assets.planning.drafting import Draft
from mm_assets.storage import confirmed
from mm_assets.words import counted

# The encoders are compared by identity; the others shape no sample.
_NOT_SHAPING = (
    "model",
    "revision",
    "text_encoder",
    "video_encoder",
    "output",
    "watch",
    "schedule",
    "retention",
    "compute",
    "reuse",
    "max_removed",
)


def describe_changes(draft: Draft, pending: Pending, new_media: npt.NDArray[np.uint64]) -> list[str]:
    """`new_media` has the hashes of the keys whose media would be encoded."""
    plan, previous = draft.plan, draft.previous
    if previous is None:
        built_before = draft.storage.current() is not None
        return ["the last plan is lost" if built_before else f"first build of {counted(plan.rows, 'row')}"]
    models = [role for role in plan.models if role in previous.models]
    models = [role for role in models if previous.identity(role).fingerprint != plan.identity(role).fingerprint]
    settings = list(_changed_keys(previous.recipe, plan.recipe))
    reasons = [f"{role} {'code' if plan.identity(role).kind == 'column' else 'model'} changed" for role in models]
    reasons += [f"{key} changed" for key in settings]
    before, now = (its.recipe.get("columns", {}) for its in (previous, plan))
    reasons += [f"column {name} added" for name in now if name not in before]
    reasons += [f"column {name} removed" for name in before if name not in now]

    def changed(of: Plan, other: Plan) -> list[PlannedShard]:
        return [s for s in of.shards if s.name not in other.by_name or other.by_name[s.name].digest != s.digest]

    files = [shard.files["rows"] for shard in changed(previous, plan)]
    old_ids, old = _hashes(load_rows(draft.storage, file) for file in files if confirmed(draft.storage, file))
    new_ids, new = _hashes(draft.rows(shard.name) for shard in changed(plan, previous))
    both, in_old, in_new = np.intersect1d(old_ids, new_ids, return_indices=True)
    edited = old[in_old] != new[in_new]
    media_roles = {draft.pipeline.stages[name].role for name in draft.pipeline.counted_as("media")}
    all_media = media_roles.intersection(models) or any(key.startswith(("media.", "source.hint")) for key in settings)
    for count, noun, verb in (
        (len(new_ids) - len(both), "row", "added"),
        (len(old_ids) - len(both), "row", "removed"),
        (edited[:, 0].sum(), "caption" if draft.pipeline.recipe.has_captions else "conversation", "changed"),
        (0 if all_media else np.isin(both, new_media).sum(), "media file", "changed"),
        (0 if settings else edited[:, 1].sum(), "row", "changed in other columns"),
    ):
        if count:
            reasons.append(f"{counted(int(count), noun)} {verb}")

    by_reason = Counter(reason for stages in pending.values() for reason in set(stages.values()))
    reasons += [f"{counted(by_reason[why], 'shard')}: {why}" for why in (NEW, LOST, RETRY) if by_reason[why]]
    return reasons or ([f"{counted(len(pending), 'shard')} to look at again"] if pending else [])


def _changed_keys(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in new.items():
        is_section = isinstance(value, dict) and isinstance(old.get(name, value), dict)
        if is_section and not prefix and name not in _NOT_SHAPING:
            yield from _changed_keys(old.get(name) or {}, value, f"{name}.")
        elif value != old.get(name, value) and name not in _NOT_SHAPING:
            yield prefix + name


def _hashes(shards: Iterable[list[Row]]) -> tuple[npt.NDArray[np.uint64], npt.NDArray[np.uint64]]:
    """For each row, the hash of its key; and those of its text and of its other columns."""
    values = array("Q")
    for row in (row for rows in shards for row in rows):
        values.extend(map(hash64, (row.key, fingerprint(row.texts, row.conversation), fingerprint(row.columns))))
    table = np.frombuffer(values, np.uint64).reshape(-1, 3)
    return table[:, 0], table[:, 1:]
