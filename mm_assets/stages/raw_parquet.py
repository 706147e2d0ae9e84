"""`raw_parquet`: one shard's rows, each with the digest of its media. URLs are downloaded here, once, and kept."""

from __future__ import annotations

import errno
import hashlib
import itertools
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from mm_assets.engine.parts import DamagedPart, Directory, Entry, Part, fault_in, refusal
from mm_assets.engine.plan import Plan
from mm_assets.engine.rows import MediaRef, Row, load_rows, rows_digest, source_fingerprint, write_rows
from mm_assets.engine.shard import Outcome, ShardRun
from mm_assets.engine.stage import CachedStage, DryRun, Example, Filler, Size
from mm_assets.engine.store import Conditions, update_part
from mm_assets.errors import BadSample
from mm_assets.media.jobs import file_digest, probed
from mm_assets.media.pool import shared_pool
from mm_assets.media.probe import Probe
from mm_assets.recipe import Recipe
from mm_assets.recipe.model import FILTER_KEYS, LIMIT_KEYS, Filters
from mm_assets.shards.fields import add_origin
from mm_assets.shards.sample import Sample
from mm_assets.sources.filters import outside
from mm_assets.sources.locator import Locator
from mm_assets.stages.captions import screen_captions

_VERSION = 1
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


class RawParquet(CachedStage):
    name = "raw_parquet"
    description = (
        "One shard's rows, each with the digest of its media. URLs are downloaded here, once, and kept; "
        "filters are applied here, before any encoding."
    )

    def settings(self, plan: Plan) -> object:
        recipe = self.recipe
        root = source_fingerprint(recipe, MediaRef("", "", ""))
        filters, limits = recipe.filters.listed(*FILTER_KEYS), recipe.limits.listed(*LIMIT_KEYS)
        unscreened = ["captions are made"] if recipe.made_captions else []
        return _VERSION, recipe.task, root, recipe.captions.clean, filters, limits, *unscreened

    def results(self, plan: Plan) -> Callable[[Row], list[str]]:
        return lambda row: list(self._files([row]))

    def conditions(self) -> Conditions:
        return lambda meta: meta.get("size", 0) <= self.recipe.limits.download_bytes

    def run(self, run: ShardRun) -> Outcome:
        rejects: dict[str, BadSample] = {}
        rows = _sift(run.rows, self._screen_captions, rejects)
        wanted = self._files(rows)
        results = update_part(run, self.conditions(), wanted, lambda missing: _read(run, missing))
        digests = {
            ref: results.fault(name) or results.directory[name][0].meta["digest"] for name, ref in wanted.items()
        }
        rows = _sift(rows, lambda row: _with_digests(row, digests), rejects)
        if _filters_media(self.recipe.filters):
            probes = _probes(self.recipe, rows, lambda ref: run.media(ref, results.file), run.decoders)
            rows = _sift(rows, lambda row: _screen_media(row, probes, self.recipe), rejects)

        files = {"part": results.file, "rows": write_rows(run.storage, f"{run.new_stem()}.parquet", rows)}
        read = sum(not results.fault(name) for name in results.made)
        return Outcome(rows_digest(rows), files, len(run.rows), len(wanted) - len(results.made), read, rejects)

    def hand_on(self, run: ShardRun, rows: list[Row]) -> list[Row]:
        return load_rows(run.storage, run.inputs[self.name].files["rows"])

    def foresee(self, dry: DryRun, rows: list[Row]) -> list[Row]:
        """Media that has not been read yet counts as good, and as unlike any other."""
        rows, locator = _sift(rows, self._screen_captions, {}), Locator(self.recipe)
        refs = self._files(rows)
        found = dry.find(refs)
        digests: dict[MediaRef, str | BadSample] = {
            refs[name]: fault_in(slots) or slots[0].meta["digest"]
            for directory in found.values()
            for name, slots in directory.items()
        }
        for name, ref in refs.items():
            if ref not in digests:
                # Only a digest shows a file to be an old one, touched or renamed. On a first build there is none to be.
                path, worth_reading = locator.local_path(ref.typed), ref.signature == "missing" or dry.built_before()
                digests[ref] = _local_digest(path, ref) if path and worth_reading else name
        rows = _sift(rows, lambda row: _with_digests(row, digests), {})
        return self._foresee_filters(dry, rows, found, locator) if _filters_media(self.recipe.filters) else rows

    def filler(self, run: ShardRun) -> Filler:
        def fill(row: Row, sample: Sample) -> Iterator[Sample]:
            add_origin(sample, *((row.media[0].name, row.media[0].digest) if row.media else ("", "")))
            yield sample

        return fill

    def estimate(self, example: Example) -> Size:
        return Size(work=sum(media.size for media in example.media if media.remote))

    def _files(self, rows: Iterable[Row]) -> dict[str, MediaRef]:
        return {source_fingerprint(self.recipe, ref): ref for row in rows for ref in row.media if ref.typed}

    def _screen_captions(self, row: Row) -> Row | BadSample:
        """Captions that a column makes are screened by that column."""
        return row if self.recipe.made_captions else screen_captions(row, self.recipe)

    def _foresee_filters(
        self, dry: DryRun, rows: list[Row], found: dict[str, Directory], locator: Locator
    ) -> list[Row]:
        downloads = {name: path for path, directory in found.items() for name in directory}
        with ExitStack() as opened, suppress(DamagedPart):
            parts = {path: opened.enter_context(Part(dry.storage, path)) for path in found}

            def at_hand(ref: MediaRef) -> bool:
                name = source_fingerprint(self.recipe, ref)
                return bool(ref.typed) and (name in downloads or locator.local_path(ref.typed) is not None)

            def content(ref: MediaRef) -> Path | bytes:
                name = source_fingerprint(self.recipe, ref)
                return locator.local_path(ref.typed) or parts[downloads[name]].only(name)[1]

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
    recipe: Recipe, rows: list[Row], content: Callable[[MediaRef], Path | bytes], decoders: int | None = None
) -> dict[str, Probe | BadSample]:
    """The headers of the rows' media, by digest."""
    refs = list({ref.digest: ref for row in rows for ref in row.media}.values())
    jobs = ((content(ref), recipe.limits) for ref in refs)
    found = shared_pool(decoders).stream(probed, jobs, recipe.limits.decode_seconds) if refs else ()
    return {refs[number].digest: probe for number, probe in found}


def _screen_media(row: Row, probes: Mapping[str, Probe | BadSample], recipe: Recipe) -> Row | BadSample:
    for ref in row.media[:1] if recipe.task == "control" else row.media:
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


def _local_digest(path: Path, ref: MediaRef) -> str | BadSample:
    # If a file that has only just appeared were read, no plan would notice it going again.
    if ref.signature == "missing":
        return BadSample("missing", f"There is no file {ref.name}.")
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            return BadSample("missing", f"{ref.name} is not a file.", lasting=bool(ref.signature))
        return file_digest(path)
    except ValueError:
        return BadSample("missing", f"{ref.name!r} cannot be the name of a file.")
    except PermissionError:
        return BadSample("unreadable", f"The builder has no permission to read {ref.name}.", lasting=False)
    except OSError as error:
        if error.errno not in _ABSENT:
            raise
        return BadSample("missing", f"There is no file {ref.name}.", lasting=False)


def _read(run: ShardRun, refs: dict[str, MediaRef]) -> Iterator[Entry]:
    paths = {name: run.locator.local_path(ref.typed) for name, ref in refs.items()}
    local = {name: path for name, path in paths.items() if path}
    threads, names = ThreadPoolExecutor(8), list(local)
    try:
        # Handing a thread one small picture costs more than hashing it.
        size = 1 + len(names) // 64
        groups = (names[start : start + size] for start in range(0, len(names), size))
        digests = threads.map(lambda group: [(name, _local_digest(local[name], refs[name])) for name in group], groups)
        for name, digest in run.timed("read", itertools.chain.from_iterable(digests)):
            yield refusal(name, digest) if isinstance(digest, BadSample) else Entry(name, {"digest": digest})
    finally:
        threads.shutdown(cancel_futures=True)
    if remote := [name for name in refs if name not in local]:
        downloads = run.locator.fetch([refs[name].typed for name in remote])
        for name, content in run.timed("download", zip(remote, downloads, strict=True)):
            if isinstance(content, BadSample):
                # A plan notices a file appear only if it saw that the file was missing.
                unwatched = content.reason == "missing" and refs[name].signature != "missing"
                yield refusal(name, BadSample(content.reason, content.detail, content.lasting and not unwatched))
            else:
                digest = hashlib.sha256(content).hexdigest()
                yield Entry(name, {"digest": digest, "size": len(content)}, content, sha256=digest)
