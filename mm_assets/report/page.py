"""`report.html`: one file with no script, no request and no clock, whose size does not grow with the dataset."""

from __future__ import annotations

import functools
import json
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from mm_assets.errors import DatasetError
from mm_assets.report.columns import ColumnSection
from mm_assets.report.comparisons import Rows, changed_settings, changes, duplicates, hashed_rows
from mm_assets.report.distributions import distributions
from mm_assets.report.excerpts import excerpt
from mm_assets.report.gallery import Gallery, stored_gallery
from mm_assets.report.rejects import set_aside
from mm_assets.report.round_trips import warning
from mm_assets.report.tables import Table
from mm_assets.shards.manifest import Manifest, read_manifest
from mm_assets.shards.version import INDEX, REJECTS_FILE
from mm_assets.storage import Storage
from mm_assets.words import counted, readable_size

REPORT = "report.html"


def write_report(
    storage: Storage,
    folder: str,
    manifest: Manifest,
    sections: Sequence[object],
    previous: int | None,
    warnings: Sequence[str] = (),
) -> None:
    """`folder` holds the rest of the version; `previous` is the number of the one to compare it with.

    `sections` are the stages' own. Without a gallery among them, the pictures are read from the shards.
    """
    index = Table(storage, f"{folder}/{INDEX}")
    rows = hashed_rows(index)
    galleries = [section for section in sections if isinstance(section, Gallery)]
    gallery = galleries[0] if galleries else stored_gallery(storage, folder, index, manifest.samples)
    page = _template().render(
        manifest=manifest,
        models={role: model_name(model) for role, model in manifest.models.items()},
        set_aside=set_aside(manifest, Table(storage, f"{folder}/{REJECTS_FILE}")),
        previous=previous,
        since=None if previous is None else _since(storage, f"versions/{previous}", manifest, rows),
        duplicates=duplicates(rows),
        distributions=distributions(index),
        made_columns=list(manifest.recipe.get("columns") or {}),
        columns=[section for section in sections if isinstance(section, ColumnSection)],
        gallery=gallery,
        warnings=warnings,
        warning=warning(gallery.trips),
        median_psnr=statistics.median(trip.psnr for trip in gallery.trips) if gallery.trips else None,
    )
    storage.write(f"{folder}/{REPORT}", page.encode(errors="replace"))


def model_name(model: Mapping[str, Any]) -> str:
    """A hub name as it is; of a folder, only its own name."""
    name = str(model.get("model", ""))
    return name if "commit" in model.get("details", {}) else name.rstrip("/").rpartition("/")[2]


def _since(storage: Storage, folder: str, manifest: Manifest, rows: Rows) -> dict[str, Any] | None:
    try:
        settings = changed_settings(read_manifest(storage, folder), manifest)
        before = hashed_rows(Table(storage, f"{folder}/{INDEX}"))
        new_text_encoder = any(name == "text_encoder" for name, _, _ in settings)
        return {"settings": settings, "changes": changes(before, rows, new_text_encoder)}
    except DatasetError:
        return None


def _cell(value: object) -> str:
    if value is None:
        return "empty"
    return f"{value:.6g}" if isinstance(value, float) else excerpt(str(value), 120)


def _share(part: int, whole: int) -> str:
    share = part / whole if whole else 0.0
    if 0 < share < 0.001 or 0.999 < share < 1:
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{share:.1%}".replace(".0%", "%")


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mm_assets.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number="{:,}".format,
        counted=counted,
        size=readable_size,
        share=_share,
        excerpt=excerpt,
        cell=_cell,
        setting=lambda value: excerpt(json.dumps(value, ensure_ascii=False)),
    )
    return environment.get_template(REPORT)
