"""`raw_parquet`: one shard's rows, each with the digest of its media. URLs are downloaded here, once, and kept."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from mm_assets.engine.lookup import ONCE, Conditions, Places
from mm_assets.engine.parts import DamagedPart, Directory, Entry, Slot, fault_in, refusal
from mm_assets.engine.plan import Plan
from mm_assets.engine.receipts import Receipt, read_receipt, read_rejects
from mm_assets.engine.rows import MediaRef, Row, is_doubtful, load_rows, rows_digest, source_fingerprint, write_rows
from mm_assets.engine.shard import Outcome, ShardRun
from mm_assets.engine.stage import CachedStage, DryRun, Example, Filler, Size
from mm_assets.engine.store import update_part
from mm_assets.errors import CHOSEN, BadSample
from mm_assets.media.jobs import probed
from mm_assets.media.pool import shared_pool
from mm_assets.media.probe import Probe
from mm_assets.recipe import Recipe
from mm_assets.recipe.model import FILTER_KEYS, LIMIT_KEYS, Filters
from mm_assets.shards.fields import add_origin
from mm_assets.shards.sample import Sample
from mm_assets.sources.digests import local_digest, local_digests
from mm_assets.sources.filters import outside
from mm_assets.sources.locator import Locator
from mm_assets.sources.opt_out import OptedOut
from mm_assets.stages.captions import screen_captions
from mm_assets.urls import is_url
from mm_assets.words import counted

_VERSION = 1
_OPTED_OUT = BadSample("excluded", "Its server opts out of AI training with an X-Robots-Tag header.")


class RawParquet(CachedStage):
    name = "raw_parquet"
    description = (
        "One shard's rows, each with the digest of its media. URLs are downloaded here, once, and kept; "
        "filters are applied here, before any encoding."
    )

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.afterwards = "work" if recipe.downloads.keep else "let go"
        # A conversation's sample holds its media as it is.
        self.is_packed = not recipe.has_captions

    def settings(self, plan: Plan) -> object:
        recipe = self.recipe
        root = source_fingerprint(recipe, MediaRef("", "", ""))
        filters, limits = recipe.filters.listed(*FILTER_KEYS), recipe.limits.listed(*LIMIT_KEYS)
        unscreened = ["captions are made"] if recipe.made_captions else []
        downloads = recipe.downloads.model_dump(include={"keep", "skip_noai"}, exclude_defaults=True)
        return _VERSION, recipe.task, root, recipe.captions.clean, filters, limits, *unscreened, *sorted(downloads)

    def results(self, plan: Plan) -> Callable[[Row], list[str]]:
        return lambda row: list(self._files([row]))

    def conditions(self) -> Conditions:
        return lambda meta: meta.get("size", 0) <= self.recipe.limits.download_bytes

    def accepts(self, slot: Slot, is_foreign: bool, plan: Plan) -> bool:
        meta, downloads = slot.meta, self.recipe.downloads
        # Without a signature, a path says nothing of which file it was in another output.
        if is_foreign and self.recipe.source.immutable and not meta.get("url"):
            return False
        if not meta.get("size") or (downloads.skip_noai and meta.get("noai")):
            return True
        return (slot.has_data or not downloads.keep) and ("noai" in meta or not downloads.skip_noai)

    def run(self, run: ShardRun) -> Outcome:
        rejects: dict[str, BadSample] = {}
        rows = _sift(run.rows, self._screen_captions, rejects)
        wanted, anew = self._files(rows), self._files(_to_fetch_again(run, rows))
        results = update_part(run, self, wanted, lambda missing: _read(run, missing), anew=anew)
        digests = {
            ref: results.passing.get(name) or self._digest(results.directory[name]) for name, ref in wanted.items()
        }
        rows = _sift(rows, lambda row: _with_digests(row, digests), rejects)
        if _filters_media(self.recipe.filters):
            probes = _probes(self.recipe, rows, lambda ref: run.media(ref, results.file), run.decoders)
            rows = _sift(rows, lambda row: _screen_media(row, probes, self.recipe), rejects)

        files = {"part": results.file, "rows": write_rows(run.storage, f"{run.new_stem()}.parquet", rows)}
        read = sum(not results.fault(name) for name in results.made)
        metas = {wanted[name]: slots[0].meta for name, slots in results.directory.items()}
        counts = {
            "opted_out": sum(any(metas.get(ref, {}).get("noai") for ref in _as_planned(row)) for row in rows),
            "changed_meanwhile": sum(meta.get(ONCE) == "changed" for meta in metas.values()),
        }
        facts, reused = {name: count for name, count in counts.items() if count}, len(wanted) - len(results.made)
        provisional = any(ONCE in meta for meta in metas.values())
        return Outcome(rows_digest(rows), files, len(run.rows), reused, read, rejects, facts, provisional)

    def counts(self, receipt: Receipt) -> dict[str, int]:
        return {"files_read": receipt.encoded, "files_known": receipt.reused}

    def hand_on(self, run: ShardRun, rows: list[Row]) -> list[Row]:
        return load_rows(run.storage, run.inputs[self.name].files["rows"])

    def foresee(self, dry: DryRun, rows: list[Row]) -> list[Row]:
        """Media that has not been read yet counts as good, and as unlike any other."""
        rows, locator = _sift(rows, self._screen_captions, {}), Locator(self.recipe)
        refs = self._files(rows)
        found = dry.find(refs)
        digests: dict[MediaRef, str | BadSample] = {
            refs[name]: self._digest(slots) for directory in found.values() for name, slots in directory.items()
        }
        for name, ref in refs.items():
            if ref not in digests:
                # Only a digest shows a file to be an old one, touched or renamed. On a first build there is none to be.
                path, worth_reading = locator.local_path(ref.typed), ref.signature == "missing" or dry.built_before()
                read = local_digest(path, ref.name, ref.signature) if path and worth_reading else None
                digests[ref] = name if read is None else read if isinstance(read, BadSample) else read.sha256
        rows = _sift(rows, lambda row: _with_digests(row, digests), {})
        return self._foresee_filters(dry, rows, found, locator) if _filters_media(self.recipe.filters) else rows

    def filler(self, run: ShardRun) -> Filler:
        def fill(row: Row, sample: Sample) -> Iterator[Sample]:
            add_origin(sample, *((row.media[0].name, row.media[0].digest) if row.media else ("", "")))
            yield sample

        return fill

    def estimate(self, example: Example) -> Size:
        return Size(work=sum(media.size for media in example.media if media.remote))

    def warnings(self, receipts: Sequence[Receipt]) -> Iterator[str]:
        if count := sum(receipt.facts.get("opted_out", 0) for receipt in receipts):
            yield (
                f"The server of {counted(count, 'row')} opts out of AI training with an X-Robots-Tag header, "
                "such as noai. Set downloads.skip_noai: true to leave such rows out."
            )
        if count := sum(receipt.facts.get("changed_meanwhile", 0) for receipt in receipts):
            yield f"{counted(count, 'media file')} changed between planning and reading. Build again later."

    def _digest(self, slots: Sequence[Slot]) -> str | BadSample:
        meta = slots[0].meta
        return _OPTED_OUT if meta.get("noai") and self.recipe.downloads.skip_noai else fault_in(slots) or meta["digest"]

    def _files(self, rows: Iterable[Row]) -> dict[str, MediaRef]:
        return {source_fingerprint(self.recipe, ref): ref for row in rows for ref in row.media if ref.typed}

    def _screen_captions(self, row: Row) -> Row | BadSample:
        """Captions that a column makes are screened by that column."""
        return row if self.recipe.made_captions else screen_captions(row, self.recipe)

    def _foresee_filters(
        self, dry: DryRun, rows: list[Row], found: dict[str, Directory], locator: Locator
    ) -> list[Row]:
        with ExitStack() as opened, suppress(DamagedPart):
            parts = {where: Places(dry.storage, self).open(where) for where in found}
            for part in parts.values():
                opened.push(part)
            held = {name: (parts[where], slots[0]) for where in found for name, slots in found[where].items()}

            def at_hand(ref: MediaRef) -> bool:
                name = source_fingerprint(self.recipe, ref)
                return bool(ref.typed and ((name in held and held[name][1].has_data) or locator.local_path(ref.typed)))

            def content(ref: MediaRef) -> Path | bytes:
                if path := locator.local_path(ref.typed):
                    return path
                part, slot = held[source_fingerprint(self.recipe, ref)]
                return part.read(slot)

            probes = _probes(self.recipe, [row for row in rows if all(map(at_hand, row.media))], content)
            return _sift(rows, lambda row: _screen_media(row, probes, self.recipe), {})
        return rows


def _sift(rows: list[Row], screen: Callable[[Row], Row | BadSample], rejects: dict[str, BadSample]) -> list[Row]:
    """The rows that pass. The others are added to `rejects`."""
    verdicts = {row.key: screen(row) for row in rows}
    rejects.update({key: fault for key, fault in verdicts.items() if isinstance(fault, BadSample)})
    return [row for row in verdicts.values() if isinstance(row, Row)]


def _with_digests(row: Row, digests: Mapping[MediaRef, str | BadSample]) -> Row | BadSample:
    media = []
    for ref in row.media:
        digest = digests[ref] if ref.typed else ref.digest
        if isinstance(digest, BadSample):
            return digest
        media.append(MediaRef(ref.typed, ref.signature, digest))
    return replace(row, media=media)


def _filters_media(filters: Filters) -> bool:
    return bool(filters.min_side or filters.aspect_ratio or filters.duration)


def _probes(
    recipe: Recipe,
    rows: list[Row],
    content: Callable[[MediaRef], Path | bytes | BadSample],
    decoders: int | None = None,
) -> dict[str, Probe | BadSample]:
    """The headers of the rows' media, by digest."""
    refs = list({ref.digest: ref for row in rows for ref in row.media}.values())
    jobs = ((content(ref), recipe.limits) for ref in refs)
    found = shared_pool(decoders).stream(probed, jobs, recipe.limits.decode_seconds) if refs else ()
    return {refs[number].digest: probe for number, probe in found}


def _screen_media(row: Row, probes: Mapping[str, Probe | BadSample], recipe: Recipe) -> Row | BadSample:
    for ref in row.media[:1] if recipe.source.hint else row.media:
        probe = probes.get(ref.digest)
        if fault := _media_fault(probe, row, recipe.filters) if isinstance(probe, Probe) else probe:
            return fault
    return row


def _media_fault(probe: Probe, row: Row, filters: Filters) -> BadSample | None:
    fault = outside("The shorter side", min(probe.width, probe.height), (filters.min_side, None), "min_side")
    fault = fault or outside("The aspect ratio", probe.width / probe.height, filters.aspect_ratio, "aspect_ratio")
    if fault or probe.duration is None:
        return fault
    start, end = row.span or (0.0, None)
    seconds = min(probe.duration, probe.duration if end is None else end) - start
    return outside("The duration in seconds", round(max(seconds, 0.0), 3), filters.duration, "duration")


def _as_planned(row: Row) -> Iterator[MediaRef]:
    return (MediaRef(ref.typed, ref.signature, "") for ref in row.media)


def _to_fetch_again(run: ShardRun, rows: list[Row]) -> Iterator[Row]:
    """The rows whose fault, in whichever stage the last build met it, may be that of what was fetched."""
    receipts = filter(None, (read_receipt(run.storage, stage, run.shard.name) for stage in run.plan.settings))
    telling = (receipt for receipt in receipts if run.plan.retry or receipt.doubts_downloads)
    reasons = {reject["key"]: reject["reason"] for receipt in telling for reject in read_rejects(run.storage, receipt)}
    for row in rows:
        if (reason := reasons.get(row.key, CHOSEN[0])) not in CHOSEN and (
            run.plan.retry or is_doubtful(run.recipe, row, reason)
        ):
            yield row


def _read(run: ShardRun, refs: dict[str, MediaRef]) -> Iterator[Entry]:
    local = {name: path for name, ref in refs.items() if (path := run.locator.local_path(ref.typed))}
    files = [(path, refs[name].name, refs[name].signature) for name, path in local.items()]
    for name, read in run.timed("read", zip(local, local_digests(files), strict=True)):
        if isinstance(read, BadSample):
            yield refusal(name, read)
        else:
            yield Entry(name, {"digest": read.sha256} | ({ONCE: read.doubt} if read.doubt else {}))
    if remote := [name for name in refs if name not in local]:
        downloads = run.locator.fetch([refs[name].typed for name in remote])
        for name, content in run.timed("download", zip(remote, downloads, strict=True)):
            yield _download(run, name, refs[name], content)


def _download(run: ShardRun, name: str, ref: MediaRef, content: bytes | BadSample) -> Entry:
    if isinstance(content, BadSample):
        # A plan notices a file appear only if it saw that the file was missing.
        unwatched = content.reason == "missing" and ref.signature != "missing"
        return refusal(name, BadSample(content.reason, content.detail, content.lasting and not unwatched))
    digest, opted_out = hashlib.sha256(content).hexdigest(), isinstance(content, OptedOut)
    meta = {"digest": digest, "size": len(content), "noai": opted_out, "url": is_url(ref.typed)}
    # Asking a store again would cost a request. An archive on the disk is as cheap to ask as a file.
    if ref.signature and not run.plan.fetches and run.locator.signature(ref.typed) != ref.signature:
        meta[ONCE] = "changed"
    return Entry(name, meta, b"" if opted_out and run.recipe.downloads.skip_noai else content, sha256=digest)
