"""A look at a few of a shard's latents while the encoder is loaded, since publishing loads no model.

What is seen goes into the entry's meta, under `preview` and `moments`, and so stays with the latent wherever it moves.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

import numpy as np

from mm_assets.encoders.identity import Identity
from mm_assets.encoders.results import Frames, Latent, VideoEncoder
from mm_assets.engine.parts import Entry
from mm_assets.engine.receipts import Receipt
from mm_assets.engine.rows import Row
from mm_assets.engine.shard import ShardRun
from mm_assets.engine.stage import Thumbnails
from mm_assets.engine.store import Results
from mm_assets.media.decode import Clip
from mm_assets.report.excerpts import excerpt
from mm_assets.report.round_trips import RoundTrip, compare
from mm_assets.report.thumbnails import channel_sheet, first_frame, thumbnail

DECODER_FAILED, _NO_DECODER, _NOT_CHOSEN = "decoder_failed", "no_decoder", "not_chosen"
LABELS = "labels"

_FRAMES = 9
"""Of a clip, the first so many are decoded. The encoders are causal, so the latent's first frames are enough."""
_LISTED = 24
"""Previews that a receipt names at most."""
_LISTED_KEYS = ("suspect", "trip", "undecoded")
# Shared out among the shards, so that a dataset of few shards has a gallery too.
_SHOWN, _SHOWN_PIXELS, _DECODED, _MEASURED = 16, 24_000_000, 4, 256
_ROWS_PER_DECODE, _ROWS_PER_MEASURE = 500, 64
_IN_THE_UI, _SIDE_IN_THE_UI = 3, 128
_DCT_FINEST = slice(5, 12, 3)
"""`dct`'s highest frequencies across, aslant and down. The more there is in them, the more lies beyond and is lost."""

_log = logging.getLogger(__name__)


class Previewer:
    """Chooses by fingerprint among all the shard's rows, so that small rebuilds do not pile previews up."""

    def __init__(
        self, run: ShardRun, encoder: VideoEncoder, identity: Identity, names: Iterable[str], to_encode: int
    ) -> None:
        ranked, shards = sorted(names), len(run.plan.shards)
        is_dct, is_trial = identity.kind == "dct", run.recipe.source.limit is not None
        self._encoder = encoder
        self._owed = max(2, math.ceil(len(ranked) / _ROWS_PER_DECODE), math.ceil(_DECODED / shards))
        self._shown = max(self._owed, math.ceil(_SHOWN / shards))
        self._decodes = self._shown if is_dct or is_trial else self._owed
        self._pixels = math.inf if is_trial else _SHOWN_PIXELS / shards
        # Some of the chosen files may turn out to be bad.
        self._chosen = set(ranked[: 2 * self._shown])
        self._measured = set(ranked[: max(math.ceil(len(ranked) / _ROWS_PER_MEASURE), math.ceil(_MEASURED / shards))])
        is_wholesale = 4 * to_encode > len(ranked)
        # Stills and clips take different ways through a model, so the first of each is always decoded.
        self._unseen_kinds = {True, False} if is_wholesale else set()
        self._seeks_worst = is_dct and is_wholesale
        self._worst: tuple[float, Entry, Clip, Latent] | None = None
        self._undecoded = _NOT_CHOSEN

    def add(self, entry: Entry, clip: Clip, latent: Latent) -> Iterator[Entry]:
        """The entries that are ready to be written. The one that promises the worst round trip waits for `finish`."""
        if not entry.piece and entry.fingerprint in self._measured:
            entry = replace(entry, meta=entry.meta | {"moments": _moments(latent)})
        is_first, has_room = clip.still in self._unseen_kinds, self._shown > 0 and max(self._owed, self._pixels) > 0
        if entry.piece:
            yield entry
        elif is_first or (has_room and entry.fingerprint in self._chosen):
            self._unseen_kinds.discard(clip.still)
            self._shown, self._owed, self._decodes = self._shown - 1, self._owed - 1, self._decodes - 1
            self._pixels -= clip.frames[:_FRAMES].size / 3
            yield self._with_preview(entry, clip, latent, decode=is_first or self._decodes >= 0, suspect=False)
        elif self._seeks_worst:
            roughness = _roughness(latent)
            if self._worst is None or roughness > self._worst[0]:
                displaced, self._worst = self._worst, (roughness, entry, clip, latent)
                yield from displaced[1:2] if displaced else ()
            else:
                yield entry
        else:
            yield entry

    def finish(self) -> Iterator[Entry]:
        if self._worst:
            yield self._with_preview(*self._worst[1:], decode=True, suspect=True)

    def _with_preview(self, entry: Entry, clip: Clip, latent: Latent, decode: bool, suspect: bool) -> Entry:
        grid = self._encoder.grid
        steps = min(latent.bits.shape[1], 1 + math.ceil((_FRAMES - 1) / grid.temporal))
        source, start = clip.frames[: 1 + (steps - 1) * grid.temporal], Latent(latent.bits[:, :steps])
        preview: dict[str, Any] = {"source": thumbnail(source, clip.fps), "suspect": suspect}
        decoded = self._decode(start) if decode and self._undecoded == _NOT_CHOSEN else None
        if decoded is None:
            preview |= {"channels": channel_sheet(start.floats()), "undecoded": self._undecoded}
        else:
            trip = compare(source, decoded, max(8, grid.spatial))
            preview |= {"decoded": thumbnail(decoded, clip.fps), "trip": asdict(trip)}
        return replace(entry, meta=entry.meta | {"preview": preview})

    def _decode(self, latent: Latent) -> Frames | None:
        try:
            frames = self._encoder.decode(latent)
        except Exception as error:
            # The latents do not depend on the decoder, so not even its running out of memory may cost the shard.
            _log.warning("The decoder failed, so no round trip is shown: %s: %s", type(error).__name__, error)
            self._undecoded = DECODER_FAILED
            return None
        if frames is None:
            self._undecoded = _NO_DECODER
        return frames


def _roughness(latent: Latent) -> float:
    """From a few hundred values, since every sample pays for it."""
    step = 1 + math.isqrt(latent.bits[0, 0].size // 256)
    values = Latent(latent.bits[_DCT_FINEST, 0, ::step, ::step]).floats().ravel()
    return float(values @ values) / len(values)


def _moments(latent: Latent) -> list[list[float]]:
    """Each channel's mean and variance."""
    values = latent.floats().reshape(len(latent.bits), -1)
    return [_rounded(values.mean(axis=1)), _rounded(values.var(axis=1))]


def _rounded(values: Iterable[float]) -> list[float]:
    return [float(f"{value:.6g}") for value in values]


def without_previews(results: Results) -> Results:
    """For the stage's digest: which samples were looked at must not make later stages run again."""

    def plain(meta: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in meta.items() if name not in ("preview", "moments")}

    directory = {
        name: [replace(slot, meta=plain(slot.meta)) for slot in slots] for name, slots in results.directory.items()
    }
    return replace(results, directory=directory)


def preview_facts(results: Results) -> dict[str, Any]:
    """For the receipt: which entries have a preview, without the pictures; and the channels' sums."""
    metas = {name: slots[0].meta for name, slots in sorted(results.directory.items()) if not results.fault(name)}
    listed = [
        {"name": name, "still": meta["still"]} | {key: preview[key] for key in _LISTED_KEYS if key in preview}
        for name, meta in metas.items()
        if (preview := meta.get("preview"))
    ]
    listed.sort(key=lambda preview: "trip" not in preview)
    facts: dict[str, Any] = {"previews": listed[:_LISTED]}
    if measured := [meta for meta in metas.values() if "moments" in meta]:
        counts = np.array([math.prod(meta["shape"][1:]) for meta in measured], np.float64)
        means, variances = np.array([meta["moments"] for meta in measured]).swapaxes(0, 1)
        mean = np.average(means, 0, counts)
        variance = np.average(variances + (means - mean) ** 2, 0, counts)
        moments = {"mean": _rounded(mean), "variance": _rounded(variance)}
        facts["channels"] = {"samples": len(measured), "values": int(counts.sum()), **moments}
    return facts


def labels_of(rows: Iterable[tuple[str, Row]]) -> dict[str, Any]:
    """For the receipt: the key and caption of the first few of these results, whose thumbnails the UI shows."""
    first = islice(rows, _IN_THE_UI)
    return {LABELS: [(name, excerpt(row.key), excerpt(next(iter(row.texts), ""))) for name, row in first]}


def small_thumbnails(samples: Iterable[Thumbnails]) -> list[Thumbnails]:
    """For the UI, the first few samples, with pictures that are smaller and still."""

    def small(sample: Thumbnails) -> Thumbnails:
        pictures = [(label, first_frame(uri, _SIDE_IN_THE_UI)) for label, uri in sample.pictures]
        return Thumbnails(excerpt(sample.key), excerpt(sample.caption), pictures)

    return [small(sample) for sample in islice(samples, _IN_THE_UI)]


def listed_previews(receipt: Receipt) -> list[Mapping[str, Any]]:
    return list(receipt.facts.get("previews", ()))


def round_trips(previews: Iterable[Mapping[str, Any]]) -> list[RoundTrip]:
    return [RoundTrip(**preview["trip"]) for preview in previews if "trip" in preview]


def why_undecoded(previews: Iterable[Mapping[str, Any]]) -> str | None:
    """A sentence, where a decoder was wanted and there was none that worked."""
    reasons = {preview.get("undecoded") for preview in previews}
    if DECODER_FAILED in reasons:
        return "The decoder failed or ran out of memory; the log of `video_latents` has the error."
    return "The encoder has no decoder, so no latent was decoded." if _NO_DECODER in reasons else None
