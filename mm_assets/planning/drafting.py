"""The source read once, and each row given a key and a shard: first as a draft, then stored as the plan."""

from __future__ import annotations

import functools
import hashlib
import os
import secrets
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from mm_assets.encoders.identity import Identity
from mm_assets.engine.catalog import CATALOG
from mm_assets.engine.documents import across, new_stem, write_document, write_table
from mm_assets.engine.lookup import ResultIndex
from mm_assets.engine.parts import Entry, Part, PartWriter
from mm_assets.engine.pipeline import Models, Pipeline
from mm_assets.engine.plan import (
    PLACE,
    PLAN_FOLDER,
    PLAN_PATH,
    SCHEMA_VERSION,
    CacheIndex,
    Plan,
    PlannedShard,
    read_plan,
    write_array,
)
from mm_assets.engine.rows import Row, load_rows, write_rows
from mm_assets.engine.stage import CachedStage
from mm_assets.engine.versions import kept_manifests, version_numbers
from mm_assets.fingerprints import fingerprint
from mm_assets.media.geometry import check_settings
from mm_assets.planning.assignment import assign, last_assignment
from mm_assets.planning.exclusions import Exclusions, read_exclusions
from mm_assets.planning.scanning import EXAMPLES, Scan
from mm_assets.recipe import Recipe
from mm_assets.recipe.model import CAPTION_KEYS, FILTER_KEYS
from mm_assets.shards.columns import REJECTS
from mm_assets.sources.rows import source_signature
from mm_assets.storage import Storage, StoredFile, confirmed, open_storage
from mm_assets.storage.listed import listed

_SOURCE_KEYS = (
    *("path", "root", "media", "caption", "key", "keep", "hint", "start", "end"),
    *("transform", "asset", "immutable", "limit", "encoding", "delimiter"),
    *("split", "group", "header", "explode", "ignore"),
)
# Raised when unchanged files come to give other rows, so that the next build reads them again.
_READING_VERSION = 2
_CHANGED_WHILE_READ = "The source changed while it was read. Build again once it is written."


@dataclass(frozen=True)
class Draft:
    """A plan that is not stored yet. Only the files that it shares with the previous one are there."""

    storage: Storage
    pipeline: Pipeline
    plan: Plan
    previous: Plan | None
    scan: Scan | None
    """None where the source is known to be unchanged without reading it."""
    members: dict[str, npt.NDArray[np.intp]]
    timings: dict[str, float]
    """Seconds that the models' files and the user's transform took."""

    def rows(self, shard: str, most: int | None = None) -> list[Row]:
        if self.scan is None:
            return load_rows(self.storage, self.plan.by_name[shard].files["rows"])[:most]
        return [self.scan.row(number) for number in self.members[shard][:most].tolist()]

    def examples(self) -> list[tuple[list[str], list[str | bytes]]]:
        """The captions and media cells of a few rows."""
        shard, scan = self.plan.shards[0], self.scan
        held: dict[str, bytes] = {}
        if scan and scan.examples:
            rows = [scan.row(number) for number in scan.examples]
            held = dict(_embedded(self.storage, scan, scan.examples))
        else:
            # Shards are shuffled, so the first rows of one are a fair sample.
            rows = self.rows(shard.name, EXAMPLES)
            if "media" in shard.files:
                with Part(self.storage, shard.files["media"].path) as part:
                    held = {ref.digest: part.only(ref.digest)[1] for row in rows for ref in row.media if not ref.typed}
        return [(row.texts, [ref.typed or held[ref.digest] for ref in row.media]) for row in rows]


@contextmanager
def drafting(
    pipeline: Pipeline, storage: Storage, models: Models, dry: bool = False, retry: bool = False
) -> Iterator[Draft]:
    """Read the source and work out the plan. A `dry` draft touches no file of the output, and cannot be stored."""
    recipe, previous = pipeline.recipe, read_plan(storage)
    start = time.perf_counter()
    identities = identify(recipe, storage, models, previous)
    timings = {"load": time.perf_counter() - start} if models else {}
    exclusions = read_exclusions(recipe)
    source = _source_fingerprint(recipe, exclusions)

    def completed(plan: Plan) -> Plan:
        plan = replace(plan, token=secrets.token_hex(8), name=recipe.name, models=identities, recipe=recipe.public())
        settings = {stage.name: fingerprint(stage.settings(plan)) for stage in pipeline}
        return replace(plan, settings=settings, retry=retry, schema_version=SCHEMA_VERSION)

    stored = listed(storage, [PLAN_FOLDER])
    is_known = previous and previous.reading.state and source and previous.source == source
    if previous and is_known and _untouched(stored, previous.stored_files()):
        yield Draft(storage, pipeline, completed(previous), previous, None, {}, timings)
        return
    with tempfile.TemporaryFile(dir=None if dry else storage.scratch()) as spill:
        scan = Scan(recipe, spill, not dry, _stored_media(stored, previous), exclusions)
        reading = scan.reading
        if (
            source
            and os.path.isfile(recipe.resolve(recipe.source.path))
            and source != _source_fingerprint(recipe, exclusions)
        ):
            source, reading = None, replace(reading, warnings=[*reading.warnings, _CHANGED_WHILE_READ])
        size = recipe.samples_per_shard
        members = assign(scan, size, last_assignment(storage, pipeline.first, previous, size))
        listing, rejected = hashlib.sha256(), Counter[str]()
        for name, numbers in members.items():
            listing.update(name.encode() + scan.ids[numbers].tobytes() + numbers.tobytes())
        for reject in scan.rejects():
            listing.update(fingerprint(reject).encode())
            rejected[reject["reason"]] += 1
        same_listing = previous and previous.listing == listing.hexdigest()
        plan = Plan(
            token="",
            task=recipe.task,
            name=recipe.name,
            rows=len(scan),
            samples_per_shard=recipe.samples_per_shard,
            shards=across(storage, lambda name: _shard(stored, name, scan, members[name], previous), members),
            rejected=dict(rejected),
            column_types=scan.column_types,
            several_captions=scan.several_captions,
            fetches=scan.fetches,
            listing=listing.hexdigest(),
            source=None if scan.watches_files else source,
            models={},
            settings={},
            recipe={},
            files=_still_whole(storage, previous.files) if previous and same_listing else {},
            caches={},
            source_types=scan.source_types,
            reading=reading,
        )
        timings |= {"transform": scan.transform_seconds} if recipe.source.transform else {}
        yield Draft(storage, pipeline, completed(plan), previous, scan, members, timings)


def store_plan(draft: Draft, has_work: bool) -> Plan:
    """Write what the draft lacks, then the plan itself. The caller holds the plan's lock."""
    storage, plan, scan = draft.storage, draft.plan, draft.scan
    if scan is not None:
        shards = [shard if shard.files else _write_shard(draft, scan, shard) for shard in plan.shards]
        plan = replace(plan, shards=shards, files=plan.files or _write_listing(draft, scan))
    plan = _with_caches(draft, plan, has_work)
    write_document(storage, PLAN_PATH, plan)
    return plan


def identify(recipe: Recipe, storage: Storage, models: Models, previous: Plan | None) -> dict[str, dict[str, Any]]:
    # A hub model stays at the commit of the first build. A manifest knows it if `work/` is lost, or was another's.
    outputs = (open_storage(root) if root else storage for root in ("", *recipe.reused_outputs))
    published = (manifest.models for output in outputs for _, manifest in kept_manifests(output))
    known: Mapping[str, dict[str, Any]] = previous.models if previous else next(published, {})
    identities = {}
    for role, model in models.items():
        identity = model.identify(Identity.from_json(known[role]) if role in known else None)
        if identity.grid:
            check_settings(recipe.media, identity.grid)
        identities[role] = identity.to_json()
    return identities


def _source_fingerprint(recipe: Recipe, exclusions: Exclusions) -> str | None:
    # A transform may read anything, and a web server need not say when a file changed.
    if recipe.source.transform or recipe.source.path.startswith(("http://", "https://")):
        return None
    reading = recipe.listed("task", "samples_per_shard", "validation") | {
        "source": recipe.source.listed(*_SOURCE_KEYS),
        "filters": recipe.filters.listed(*FILTER_KEYS, "columns"),
        "captions": recipe.captions.listed(*CAPTION_KEYS),
    }
    made = [{name: column.needs for name, column in recipe.columns.items()}] if recipe.columns else []
    left_out = exclusions.digest, sorted(exclusions.forgotten)
    longest = recipe.limits.caption_characters
    return fingerprint(_READING_VERSION, source_signature(recipe), reading, longest, left_out, *made)


def _stored_media(storage: Storage, plan: Plan | None) -> ResultIndex:
    """The media of the table's own that the last plan has copied."""
    files = [shard.files["media"] for shard in plan.shards if "media" in shard.files] if plan else []
    whole = across(storage, lambda file: confirmed(storage, file), files)
    return ResultIndex.of_parts(storage, [file.path for file in whole if file])


def _embedded(storage: Storage, scan: Scan, numbers: Iterable[int]) -> Iterator[tuple[str, bytes]]:
    with ExitStack() as opened:

        @functools.lru_cache(maxsize=1)
        def part(path: str) -> Part:
            opened.close()
            return opened.enter_context(Part(storage, path))

        pairs = (pair for number in numbers for pair in scan.embedded(number))
        stored: list[tuple[str, str]] = []
        for digest, content in pairs:
            if content is None:
                stored.append((str(scan.stored.first(digest)), digest))
            else:
                yield digest, content
        for path, digest in sorted(stored):
            yield digest, part(path).only(digest)[1]


def _untouched(storage: Storage, files: list[StoredFile]) -> bool:
    return across(storage, lambda file: confirmed(storage, file), files) == files


def _still_whole(storage: Storage, files: dict[str, StoredFile]) -> dict[str, StoredFile]:
    """All of `files`, or none."""
    found = {role: whole for role, file in files.items() if (whole := confirmed(storage, file))}
    return found if len(found) == len(files) else {}


def _shard(storage: Storage, name: str, scan: Scan, numbers: npt.NDArray[np.intp], plan: Plan | None) -> PlannedShard:
    digest = hashlib.sha256(scan.ids[numbers].tobytes() + scan.contents[numbers].tobytes()).hexdigest()[:32]
    old = plan.by_name.get(name) if plan else None
    files = _still_whole(storage, old.files) if old and old.digest == digest else {}
    return PlannedShard(name, len(numbers), digest, files)


def _write_shard(draft: Draft, scan: Scan, shard: PlannedShard) -> PlannedShard:
    stem, rows = f"{new_stem(PLAN_FOLDER)}.{shard.name}", draft.rows(shard.name)
    files = {"rows": write_rows(draft.storage, f"{stem}.parquet", rows)}
    if any(not ref.typed for row in rows for ref in row.media):
        with PartWriter(draft.storage, f"{stem}.arrow") as writer:
            for digest, content in _embedded(draft.storage, scan, draft.members[shard.name].tolist()):
                if digest not in writer.directory:
                    writer.add(Entry(digest, data=content, sha256=digest))
            files["media"] = writer.finish()
    return replace(shard, files=files)


def _write_listing(draft: Draft, scan: Scan) -> dict[str, StoredFile]:
    rows = np.concatenate([np.empty(0, np.intp), *draft.members.values()])
    shards = np.repeat(np.arange(len(draft.members), dtype=np.int32), [shard.rows for shard in draft.plan.shards])
    order = np.argsort(scan.ids[rows], kind="stable")
    places = np.empty(len(rows), PLACE)
    places["row"], places["shard"] = rows[order], shards[order]
    del rows, shards, order
    places["id"] = scan.ids[places["row"]]
    stem = new_stem(PLAN_FOLDER)
    return {
        "places": write_array(draft.storage, f"{stem}.places.npy", places),
        "rejects": write_table(draft.storage, f"{stem}.rejects.parquet", REJECTS, scan.rejects()),
    }


def _surveyed(storage: Storage, recipe: Recipe) -> str:
    """Changes when a version comes or goes, here or in an output that is reused."""
    others = [(root, version_numbers(open_storage(root))) for root in recipe.reused_outputs]
    return fingerprint(version_numbers(storage), storage.names(CATALOG), others)


def standing_caches(draft: Draft) -> dict[str, CacheIndex] | None:
    """The previous plan's indexes of old parts, if it asked for the same work of the same versions."""
    storage, previous = draft.storage, draft.previous
    if previous is None or (previous.work, previous.surveyed) != (
        draft.plan.work,
        _surveyed(storage, draft.pipeline.recipe),
    ):
        return None
    files = {stage: index.file for stage, index in previous.caches.items() if index.file}
    whole = _still_whole(storage, files)
    return (
        {stage: replace(previous.caches[stage], file=whole[stage]) for stage in whole} if whole or not files else None
    )


def _with_caches(draft: Draft, plan: Plan, has_work: bool) -> Plan:
    storage, pipeline, caches = draft.storage, draft.pipeline, standing_caches(draft)
    if caches is None and not has_work:
        return replace(plan, caches={}, surveyed="")
    if caches is None:
        caches = {}
        for stage in (stage for stage in pipeline if isinstance(stage, CachedStage)):
            if (index := ResultIndex.survey(storage, stage, stage.name == pipeline.first)).parts:
                file = write_array(storage, f"{new_stem(PLAN_FOLDER)}.{stage.name}.npy", index.table)
                caches[stage.name] = CacheIndex(index.parts, file)
    return replace(plan, caches=caches, surveyed=_surveyed(storage, pipeline.recipe))
