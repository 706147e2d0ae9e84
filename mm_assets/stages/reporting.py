"""Gathers what the stages saw into a version's report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from mm_assets.fingerprints import fingerprint
from mm_assets.recipe import Recipe
from mm_assets.report.gallery import TYPICAL, WORST, Card, Channels, Gallery, stored_gallery
from mm_assets.report.page import write_report
from mm_assets.report.round_trips import RoundTrip
from mm_assets.report.tables import Table
from mm_assets.shards.manifest import Manifest
from mm_assets.shards.version import INDEX
from mm_assets.stages.documents import across, read_table
from mm_assets.stages.ledger import ShardState, version_numbers
from mm_assets.stages.parts import DamagedPart, Part
from mm_assets.stages.previews import listed_previews, round_trips, why_undecoded
from mm_assets.stages.receipts import Receipt
from mm_assets.stages.stage import PACKED
from mm_assets.stages.video_latents import VIDEO_LATENTS
from mm_assets.storage import Storage

_PICTURES = {"source": "source", "decoded": "decoded", "channels": "latent channels"}

Listed = tuple[str, Mapping[str, Any]]
"""A shard, and a preview as its receipt lists it."""


def add_report(
    recipe: Recipe, storage: Storage, folder: str, manifest: Manifest, states: Mapping[str, ShardState]
) -> None:
    """Write `report.html` into `folder`, which holds the rest of the version."""
    if recipe.task == "diffusion":
        gallery = _latent_gallery(storage, states)
    else:
        gallery = stored_gallery(storage, folder, Table(storage, f"{folder}/{INDEX}"), manifest.samples)
    earlier = [number for number in version_numbers(storage) if number < manifest.version]
    write_report(storage, folder, manifest, gallery, max(earlier, default=None))


def _latent_gallery(storage: Storage, states: Mapping[str, ShardState]) -> Gallery:
    """The receipts say which previews there are, so only the parts of those that are shown are opened."""
    receipts = [state.fresh[VIDEO_LATENTS.name] for state in states.values()]
    listed = [(receipt.shard, preview) for receipt in receipts for preview in listed_previews(receipt)]
    listed.sort(key=lambda item: ("trip" not in item[1], item[1]["name"]))
    # Rows of one file in several shards share a preview.
    listed = list({item[1]["name"]: item for item in listed}.values())
    decoded = sorted((item for item in listed if "trip" in item[1]), key=lambda item: item[1]["trip"]["psnr"])
    worst = decoded[: min(WORST, len(decoded) // 3)]
    at_random = [item for item in listed if not item[1]["suspect"]]
    rest = [item for item in at_random if item not in worst]
    first_of_kind = list({item[1]["still"]: item for item in reversed(rest)}.values())
    typical = sorted(rest, key=lambda item: item not in first_of_kind)[:TYPICAL]

    cards = _cards(storage, states, typical + worst)
    return Gallery(
        typical=[cards[preview["name"]] for _, preview in typical if preview["name"] in cards],
        worst=[cards[preview["name"]] for _, preview in worst if preview["name"] in cards],
        trips=round_trips(preview for _, preview in at_random),
        suspects=sum(preview["suspect"] for _, preview in decoded),
        undecoded=why_undecoded(preview for _, preview in listed),
        channels=_channels(receipts),
    )


def _cards(storage: Storage, states: Mapping[str, ShardState], chosen: Sequence[Listed]) -> dict[str, Card]:
    """By fingerprint. A row that another stage set aside has none."""

    def cards_of(shard: str) -> dict[str, Card]:
        fresh, cards = states[shard].fresh, {}
        rows = {
            row["media_fingerprint"]: row
            for row in read_table(storage, fresh[PACKED].files["index"])
            if not row["clip"]
        }
        # The shards are packed and whole: a damaged part costs only its pictures.
        with suppress(DamagedPart), Part(storage, fresh[VIDEO_LATENTS.name].files["part"].path) as part:
            for name in (preview["name"] for holder, preview in chosen if holder == shard):
                meta = part.require(name)[0].meta
                if (preview := meta.get("preview")) and (row := rows.get(fingerprint(name, meta["conditions"]))):
                    pictures = [(label, preview[kind]) for kind, label in _PICTURES.items() if kind in preview]
                    cards[name] = Card(row, pictures, RoundTrip(**preview["trip"]) if "trip" in preview else None)
        return cards

    found = across(storage, cards_of, {shard for shard, _ in chosen})
    return {name: card for cards in found for name, card in cards.items()}


def _channels(receipts: Sequence[Receipt]) -> Channels | None:
    shards = [receipt.facts["channels"] for receipt in receipts if "channels" in receipt.facts]
    if not shards:
        return None
    weights, means, variances = (np.array([shard[name] for shard in shards]) for name in ("values", "mean", "variance"))
    mean = np.average(means, 0, weights)
    deviation = np.sqrt(np.average(variances + (means - mean) ** 2, 0, weights))
    return Channels(sum(shard["samples"] for shard in shards), mean.tolist(), deviation.tolist())
