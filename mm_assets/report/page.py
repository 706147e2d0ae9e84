"""`report.html`: one file with no script, no request and no clock, whose size does not grow with the dataset."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Mapping, Sequence

import jinja2

from mm_assets.errors import CHOSEN, DatasetError
from mm_assets.report.changes import Changes, changes
from mm_assets.report.columns import ColumnSection
from mm_assets.report.comparisons import duplicates, hashed_rows
from mm_assets.report.copies import CopySection
from mm_assets.report.differences import Comparison
from mm_assets.report.distributions import distributions
from mm_assets.report.excerpts import excerpt
from mm_assets.report.gallery import Gallery, stored_gallery
from mm_assets.report.illustrations import Picture
from mm_assets.report.rejects import clips_left_out, set_aside
from mm_assets.report.row_changes import Version
from mm_assets.report.tables import Table
from mm_assets.shards.manifest import Manifest, model_name, read_manifest
from mm_assets.shards.version import INDEX, REJECTED_CLIPS, REJECTS_FILE
from mm_assets.storage import Storage
from mm_assets.words import counted, readable_size

REPORT = "report.html"

_CONDITIONS = {
    "condition": "the latent made of its first frame",
    "image_embeds": "the vision tower's states for its first frame",
    "hint_latents": "the latent of its hint",
}


def write_report(
    storage: Storage,
    folder: str,
    manifest: Manifest,
    sections: Sequence[object],
    previous: int | None,
    warnings: Sequence[str] = (),
    pictures: Mapping[str, Picture] | None = None,
) -> None:
    """`folder` holds the rest of the version; `previous` is the number of the one to compare it with.

    `sections` are the stages' own. Without a gallery among them, the pictures are read from the shards.
    `warnings` are sentences, which go at the top. `pictures` are of the rows that the sections name, by key.
    """
    index = Table(storage, f"{folder}/{INDEX}")
    galleries = [section for section in sections if isinstance(section, Gallery)]
    gallery = galleries[0] if galleries else stored_gallery(storage, folder, index, manifest.samples)
    page = _template().render(
        manifest=manifest,
        models={
            role: model_name(model) for role, model in manifest.models.items() if "use" not in model.get("details", {})
        },
        # A column may have such a name, but no column is bf16.
        conditions={name: what for name, what in _CONDITIONS.items() if manifest.tensors.get(name) == "bfloat16"},
        set_aside=set_aside(manifest, Table(storage, f"{folder}/{REJECTS_FILE}")),
        left_out=clips_left_out(manifest, Table(storage, f"{folder}/{REJECTED_CLIPS}")),
        copies=next((section for section in sections if isinstance(section, CopySection)), None),
        pictures=pictures or {},
        chosen=CHOSEN,
        previous=previous,
        since=None if previous is None else _since(f"versions/{previous}", Version(storage, folder, manifest)),
        duplicates=duplicates(hashed_rows(index)),
        distributions=distributions(index),
        made_columns=list(manifest.recipe.get("columns") or {}),
        columns=[section for section in sections if isinstance(section, ColumnSection)],
        gallery=gallery,
        warnings=warnings,
        median_psnr=statistics.median(trip.psnr for trip in gallery.trips) if gallery.trips else None,
    )
    storage.write(f"{folder}/{REPORT}", page.encode(errors="replace"))


def _since(folder: str, now: Version) -> Changes | None:
    try:
        return changes(Comparison(Version(now.storage, folder, read_manifest(now.storage, folder)), now))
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
    )
    return environment.get_template(REPORT)
