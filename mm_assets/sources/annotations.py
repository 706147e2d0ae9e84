"""JSON files that list their media and their captions apart, as COCO and MSR-VTT do."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from mm_assets.errors import BadSample

# The list of media and its id; the list of captions and its name for that id.
_JOINS = (("images", "id", "annotations", "image_id"), ("videos", "video_id", "sentences", "video_id"))


def may_be_joined(name: str, first: Any) -> bool:
    """Whether a list, by its name and first record, has to be held until the file has been read."""
    keys = (pair for join in _JOINS for pair in (join[:2], join[2:]))
    return name in ("licenses", "categories") or any(name == its and key in first for its, key in keys)


def joined(document: Mapping[str, Any], label: str) -> list[dict[str, Any] | BadSample] | None:
    """A row for each picture or video, with its captions as `caption`. None for a document of another shape."""
    for media, key, captions, reference in _JOINS:
        if _all_have(document.get(media), key) and _all_have(document.get(captions), reference):
            by_id = defaultdict(list)
            for record in document[captions]:
                by_id[str(record[reference])].append(record)
            # COCO's `captions_val2017.json` describes the folder `val2017`.
            folder = posixpath.basename(label).partition(".")[0].rpartition("_")[2]
            rows: list[dict[str, Any] | BadSample] = []
            for record in document[media]:
                own = by_id.get(str(record[key]), [])
                texts = [each["caption"] for each in own if "caption" in each]
                rows.append({"folder": folder, **record, captions: own} | ({"caption": texts} if texts else {}))
            listed = {str(record[key]) for record in document[media]}
            lost = (name for name in by_id if name not in listed)
            return rows + [BadSample("missing", f"`{media}` lacks the {reference} {name[:80]}.") for name in lost]
    return None


def _all_have(records: Any, key: str) -> bool:
    return isinstance(records, list) and bool(records) and all(isinstance(one, dict) and key in one for one in records)
