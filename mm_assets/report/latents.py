"""What the report, the UI and the round-trip check make of the previews that were taken during encoding."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from mm_assets.engine.checks import Verdict
from mm_assets.engine.documents import across, read_table
from mm_assets.engine.parts import DamagedPart, Part
from mm_assets.engine.receipts import Receipt
from mm_assets.engine.stage import Thumbnails
from mm_assets.fingerprints import fingerprint
from mm_assets.report.gallery import TYPICAL, WORST, Card, Channels, Gallery
from mm_assets.report.keys import rows_with
from mm_assets.report.previews import (
    DECODER_FAILED,
    LABELS,
    listed_previews,
    round_trips,
    small_thumbnails,
    why_undecoded,
)
from mm_assets.report.round_trips import RoundTrip, warning
from mm_assets.report.tables import Table
from mm_assets.shards.version import INDEX
from mm_assets.storage import Storage
from mm_assets.words import counted, some

_PICTURES = {"source": "source", "decoded": "decoded", "channels": "latent channels"}

Listed = tuple[str, Mapping[str, Any]]
"""A shard, and a preview as its receipt lists it."""


def round_trip_verdict(receipt: Receipt) -> Verdict:
    previews = listed_previews(receipt)
    trips = round_trips(previews)
    if not trips:
        failed = any(preview.get("undecoded") == DECODER_FAILED for preview in previews)
        why = why_undecoded(previews) or "None of this shard's samples was decoded when it was encoded."
        return Verdict(not failed, f"Not checked. {why}", shown={"decoded": 0})
    fault = warning(trips)
    return Verdict(
        not fault,
        fault or f"{counted(len(trips), 'sample')} decoded, with no sign of a fault.",
        shown={
            "decoded": len(trips),
            "far_from_source": sum(trip.fault is not None for trip in trips),
            "lowest_psnr": min(trip.psnr for trip in trips),
            "median_psnr": statistics.median(trip.psnr for trip in trips),
            "largest_colour_error": max(trip.colour_error for trip in trips),
        },
    )


def latent_warnings(receipts: Sequence[Receipt]) -> Iterator[str]:
    previews = {preview["name"]: preview for receipt in receipts for preview in listed_previews(receipt)}
    if fault := warning(round_trips(preview for preview in previews.values() if not preview["suspect"])):
        yield f"The latents do not decode to their sources. {fault}"
    tiled = {receipt.shard: receipt.facts.get("tiled_in_all", receipt.facts.get("tiled", 0)) for receipt in receipts}
    if shards := [shard for shard, count in tiled.items() if count]:
        yield (
            f"Encoded in tiles, for lack of memory: {counted(sum(tiled.values()), 'sample')} in {some(shards)}. "
            "A tiled latent is near the whole one, not equal to it. With more memory, materialize those shards with "
            "`force: true`."
        )


def latent_thumbnails(storage: Storage, receipt: Receipt) -> list[Thumbnails]:
    """For each of a few rows, the source and what its latent decodes to."""
    with Part(storage, receipt.files["part"].path) as part:
        return small_thumbnails(
            Thumbnails(key, caption, _card({}, part.require(name)[0].meta["preview"]).pictures)
            for name, key, caption in receipt.facts.get(LABELS, ())
        )


def packed_thumbnails(storage: Storage, latents: Receipt, packed: Receipt) -> list[Thumbnails]:
    """The same, of samples that are in the tar and with their captions as they are there."""
    listed = [(packed.shard, preview) for preview in listed_previews(latents)]
    cards = _cards(storage, {packed.shard: (latents, packed)}, listed).values()
    return small_thumbnails(Thumbnails(card.row["key"], card.row["caption"], card.pictures) for card in cards)


def latent_gallery(storage: Storage, receipts: Sequence[Receipt], packed: Sequence[Receipt]) -> Gallery:
    """The receipts say which previews there are, so only the parts of those that are shown are opened."""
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

    shards = {pair[0].shard: pair for pair in zip(receipts, packed, strict=True)}
    cards = _cards(storage, shards, typical + worst)
    return Gallery(
        typical=[cards[preview["name"]] for _, preview in typical if preview["name"] in cards],
        worst=[cards[preview["name"]] for _, preview in worst if preview["name"] in cards],
        trips=round_trips(preview for _, preview in at_random),
        suspects=sum(preview["suspect"] for _, preview in decoded),
        undecoded=why_undecoded(preview for _, preview in listed),
        channels=_channels(receipts),
    )


def catalogued_gallery(storage: Storage, folder: str, parts: Iterable[str]) -> Gallery:
    """For a version whose receipts are gone: the first previews that its parts of the catalog have."""
    previews: dict[str, Mapping[str, Any]] = {}
    for path in parts:
        if len(previews) >= TYPICAL:
            break
        with suppress(DamagedPart), Part(storage, path) as part:
            metas = ((name, part.slots(name)[0].meta) for name in part.fingerprints())
            previews |= {
                fingerprint(name, meta["conditions"]): meta["preview"] for name, meta in metas if "preview" in meta
            }
    index = Table(storage, f"{folder}/{INDEX}")
    found = (
        (rows_with(index, "media_fingerprint", name), preview) for name, preview in islice(previews.items(), TYPICAL)
    )
    cards = [_card(rows[0], preview) for rows, preview in found if rows]
    return Gallery(cards, trips=[card.trip for card in cards if card.trip])


def _card(row: Mapping[str, Any], preview: Mapping[str, Any]) -> Card:
    pictures = [(label, preview[kind]) for kind, label in _PICTURES.items() if kind in preview]
    return Card(row, pictures, RoundTrip(**preview["trip"]) if "trip" in preview else None)


def _cards(
    storage: Storage, shards: Mapping[str, tuple[Receipt, Receipt]], chosen: Sequence[Listed]
) -> dict[str, Card]:
    """By fingerprint. A row that another stage set aside has none."""

    def cards_of(shard: str) -> dict[str, Card]:
        (latents, packed), cards = shards[shard], {}
        rows = {row["media_fingerprint"]: row for row in reversed(list(read_table(storage, packed.files["index"])))}
        # The shards are packed and whole: a damaged part costs only its pictures.
        with suppress(DamagedPart), Part(storage, latents.files["part"].path) as part:
            for name in (preview["name"] for its_shard, preview in chosen if its_shard == shard):
                meta = part.require(name)[0].meta
                if (preview := meta.get("preview")) and (row := rows.get(fingerprint(name, meta["conditions"]))):
                    cards[name] = _card(row, preview)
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
