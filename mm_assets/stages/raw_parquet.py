"""`raw_parquet`: one shard's rows, each with the digest of its media. URLs are downloaded here, once, and kept."""

from __future__ import annotations

import errno
import hashlib
import itertools
import stat
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mm_assets.errors import BadSample
from mm_assets.fingerprints import fingerprint
from mm_assets.media.pool import shared_pool
from mm_assets.media.probe import Probe
from mm_assets.recipe import Recipe
from mm_assets.stages.cache import update_part
from mm_assets.stages.decoding import file_digest, probed
from mm_assets.stages.filters import filters_media, media_fault, screen_captions
from mm_assets.stages.parts import Entry, refusal
from mm_assets.stages.plans import Plan
from mm_assets.stages.rows import MediaRef, Row, load_rows, write_rows
from mm_assets.stages.stage import RAW, Caching, Conditions, Outcome, ShardRun, Stage, source_fingerprint

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


def _run(run: ShardRun) -> Outcome:
    recipe, planned = run.recipe, load_rows(run.storage, run.shard.files["rows"])
    rejects: dict[str, BadSample] = {}

    def sift(rows: list[Row], screen: Callable[[Row], Row | BadSample]) -> list[Row]:
        verdicts = {row.key: screen(row) for row in rows}
        rejects.update({key: fault for key, fault in verdicts.items() if isinstance(fault, BadSample)})
        return [row for row in verdicts.values() if isinstance(row, Row)]

    rows = sift(planned, lambda row: screen_captions(row, recipe))
    wanted = {source_fingerprint(recipe, ref): ref for row in rows for ref in row.media if ref.typed}
    results = update_part(run, wanted, lambda missing: _read(run, missing))
    digests = {ref: results.fault(name) or results.directory[name][0].meta["digest"] for name, ref in wanted.items()}
    rows = sift(rows, lambda row: with_digests(row, digests))
    if filters_media(recipe.filters):
        probes = probe_media(recipe, rows, lambda ref: run.media(ref, results.file))
        rows = sift(rows, lambda row: screen_media(row, probes, recipe))

    files = {"part": results.file, "rows": write_rows(run.storage, f"{run.new_stem()}.parquet", rows)}
    read = sum(not results.fault(name) for name in results.made)
    return Outcome(rows_digest(rows), files, len(planned), len(wanted) - len(results.made), read, rejects)


def rows_digest(rows: list[Row]) -> str:
    """Signatures stay out of it, so a file that was only touched starts no later stage."""
    return fingerprint(
        [
            (row.key, [(ref.name, ref.digest) for ref in row.media], row.texts, row.columns, row.span, row.conversation)
            for row in rows
        ]
    )


def with_digests(row: Row, digests: Mapping[MediaRef, str | BadSample]) -> Row | BadSample:
    media = []
    for ref in row.media:
        digest = digests[ref] if ref.typed else ref.digest
        if isinstance(digest, BadSample):
            return digest
        media.append(MediaRef(ref.typed, ref.signature, digest))
    return Row(row.key, media, row.texts, row.columns, row.span, row.conversation)


def probe_media(
    recipe: Recipe, rows: list[Row], content: Callable[[MediaRef], Path | bytes]
) -> dict[str, Probe | BadSample]:
    """The headers of the rows' media, by digest."""
    refs = list({ref.digest: ref for row in rows for ref in row.media}.values())
    jobs = ((content(ref), recipe.limits) for ref in refs)
    found = shared_pool().stream(probed, jobs, recipe.limits.decode_seconds) if refs else ()
    return {refs[number].digest: probe for number, probe in found}


def screen_media(row: Row, probes: Mapping[str, Probe | BadSample], recipe: Recipe) -> Row | BadSample:
    for ref in row.media[:1] if recipe.task == "control" else row.media:
        probe = probes.get(ref.digest)
        if fault := media_fault(probe, row, recipe.filters) if isinstance(probe, Probe) else probe:
            return fault
    return row


def local_digest(path: Path, ref: MediaRef) -> str | BadSample:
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
        digests = threads.map(lambda group: [(name, local_digest(local[name], refs[name])) for name in group], groups)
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


def _inputs(recipe: Recipe, plan: Plan) -> Callable[[Row], list[str]]:
    return lambda row: [source_fingerprint(recipe, ref) for ref in row.media if ref.typed]


def _conditions(recipe: Recipe) -> Conditions:
    return lambda meta: meta.get("size", 0) <= recipe.limits.download_bytes


def _settings(recipe: Recipe, plan: Plan) -> object:
    filters = recipe.filters.model_dump(exclude={"columns"})
    root = source_fingerprint(recipe, MediaRef("", "", ""))
    return 1, recipe.task, root, recipe.captions.clean, filters, recipe.limits.model_dump()


RAW_PARQUET = Stage(
    name=RAW,
    description="One shard's rows, each with the digest of its media. URLs are downloaded here, once, and kept; "
    "filters are applied here, before any encoding.",
    follows=(),
    settings=_settings,
    run=_run,
    caching=Caching(_inputs, _conditions, None),
)
