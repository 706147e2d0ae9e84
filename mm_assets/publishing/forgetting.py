"""`forget`: erasing rows from every version, from the catalog and from `work/`, for a takedown."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.engine.catalog import remove_unlisted
from mm_assets.engine.parts import DamagedPart
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import PLAN_LOCK, read_array, read_plan
from mm_assets.engine.running import BUILD_LOCK, output_of
from mm_assets.engine.versions import KeptFiles, is_meant, kept_manifests, version_manifest, version_numbers
from mm_assets.errors import DatasetError, UsageError
from mm_assets.fingerprints import fingerprint, hash64
from mm_assets.publishing.erasing import erase_from_work
from mm_assets.publishing.forgotten import Forgotten, read_forgotten, write_forgotten
from mm_assets.publishing.rewriting import Rewriter, finish_swap, keys_in
from mm_assets.report.keys import nearest_keys
from mm_assets.report.tables import Table
from mm_assets.shards.dataset import Dataset
from mm_assets.shards.manifest import MANIFEST
from mm_assets.shards.version import INDEX, REJECTS_FILE
from mm_assets.storage import Storage, open_storage
from mm_assets.urls import public_url
from mm_assets.words import some

OUT_OF_REACH = (
    "The source: its table and media files are not touched.",
    "Dagster's history, which has captions and thumbnails of some rows. Delete those runs, or wipe the assets.",
    "Other people's copies: exported or copied versions, backups, a bucket's old object versions, a loader's "
    "cache_dir, and other outputs that took results through `reuse`.",
    "Other rows with the same media. Those whose first file is an erased row's first are named; others are not.",
    "Models that were trained on the rows, and trainers that are running now. Start those again.",
    "The keys themselves, which stay in forgotten.json and rejects.parquet to keep the rows out. A row that "
    "was set aside as a duplicate of one names it too.",
)


@dataclass(frozen=True)
class Erased:
    keys: list[str]
    versions: list[str]
    """The paths of the versions that held any of the rows."""
    same_media: list[str]
    """Keys of other rows with the same media, which stay."""
    out_of_reach: Sequence[str] = OUT_OF_REACH


def forget(pipeline: Pipeline, typed: Sequence[str], even_if_unknown: bool = False) -> Erased:
    """Erase the rows from the recipe's output and from its trial. A key that is in neither changes nothing."""
    output, keys = output_of(pipeline.recipe), {public_url(key) for key in typed}
    trial = open_storage(f"{output.url()}-trial")
    outputs = [storage for storage in (output, trial) if storage.names("work") or version_numbers(storage)]
    if not outputs:
        raise UsageError(f"Nothing is built in {output.url()}. To keep rows out of it, name them in an `exclude` file.")
    # A key is a URL's public form already, unless it was copied from the source.
    known = {key for storage in outputs for key in _known(storage, {*keys, *typed})}
    keys = {key if key in known else public_url(key) for key in typed}
    if (unknown := sorted(keys - known)) and not even_if_unknown:
        raise UsageError(_no_such_keys(outputs[0], unknown))
    keys |= {key for storage in outputs for key in _rows_of_files(storage, keys)}
    with ExitStack() as locks:
        for storage in outputs:
            locks.enter_context(storage.lock(BUILD_LOCK))
            locks.enter_context(storage.lock(PLAN_LOCK))
            _finish(pipeline, storage)
        media = {digest: others for storage in outputs[::-1] for digest, others in _media_of(storage, keys).items()}
        held = [_versions_holding(storage, keys) for storage in outputs]
        # The trial first: once the output has the keys, its next build finishes both.
        for storage, versions in reversed(list(zip(outputs, held, strict=True))):
            _begin(storage, keys, media, versions)
        if output not in outputs:
            _begin(output, keys, media, [])
        for storage in (output, *(storage for storage in outputs if storage is trial)):
            _finish(pipeline, storage)
    paths = [storage.url(f"versions/{n}") for storage, versions in zip(outputs, held, strict=True) for n in versions]
    return Erased(sorted(keys), paths, sorted({key for others in media.values() for key in others}))


def _known(storage: Storage, keys: set[str]) -> Iterator[str]:
    yield from keys.intersection(read_forgotten(storage).keys)
    for version, _ in kept_manifests(storage):
        dataset = Dataset(storage.url(f"versions/{version}"))
        for table in (dataset.index(["key"]), dataset.rejects()):
            yield from _where(table, "key", keys)["key"].to_pylist()
    with suppress(DamagedPart):
        if plan := read_plan(storage):
            ids = read_array(storage, plan.files["places"])["id"]
            yield from (key for key in keys if np.uint64(hash64(key)) in ids)


def _where(table: pa.Table, column: str, values: set[str]) -> pa.Table:
    texts = [value.encode(errors="replace").decode() for value in values]
    return table.filter(pc.is_in(table[column], pa.array(texts, pa.string())))


def _no_such_keys(storage: Storage, unknown: list[str]) -> str:
    folders = [f"versions/{version}" for version, _ in kept_manifests(storage)][:1]
    tables = [Table(storage, f"{folder}/{name}") for folder in folders for name in (INDEX, REJECTS_FILE)]
    nearest = "".join(f"\n  {key}" for key in nearest_keys(tables, unknown[0].encode(errors="replace").decode()))
    advice = f" The nearest keys are:{nearest}" if nearest else ""
    return (
        f"No row of {storage.url()} has the key {some([repr(key) for key in unknown])}. Nothing was erased. "
        f"For a row that has left every version or is not built yet, add --even-if-unknown.{advice}"
    )


def _indexes(storage: Storage) -> Iterator[pa.Table]:
    versions = (version for version, _ in kept_manifests(storage))
    return (Dataset(storage.url(f"versions/{version}")).index(["key", "media_digest"]) for version in versions)


def _rows_of_files(storage: Storage, files: set[str]) -> Iterator[str]:
    """Rows that share a file have its path, `#` and a digest as their default keys. The path means them all."""
    for index in _indexes(storage):
        named = index.append_column("file", pc.replace_substring_regex(index["key"], "#[0-9a-f]{12}$", ""))
        yield from _where(named, "file", files)["key"].to_pylist()


def _media_of(storage: Storage, keys: set[str]) -> dict[str, list[str]]:
    """As `Forgotten.media` has it."""
    found = (_where(index, "key", keys)["media_digest"].to_pylist() for index in _indexes(storage))
    having: dict[str, set[str]] = {digest: set() for digests in found for digest in digests if digest}
    for row in (row for index in _indexes(storage) for row in _where(index, "media_digest", set(having)).to_pylist()):
        having[row["media_digest"]].add(row["key"])
    return {fingerprint(digest): sorted(others - keys) for digest, others in having.items()}


def _versions_holding(storage: Storage, keys: set[str]) -> list[int]:
    """Raises `DatasetError` if damage would keep the rows from being erased."""
    manifests, kept = dict(kept_manifests(storage)), KeptFiles(storage)
    for version in set(version_numbers(storage)).difference(manifests):
        if is_meant(storage, version) or storage.stat(f"versions/{version}/{MANIFEST}"):
            raise _damaged(storage, version, [MANIFEST])
    held = sorted(version for version in manifests if keys_in(storage, version, keys))
    for version in held:
        folder, manifest = f"versions/{version}", manifests[version]
        tars = set(_where(Dataset(storage.url(folder)).index(["key", "shard"]), "key", keys)["shard"].to_pylist())
        # A new digest must not vouch for old damage.
        damaged = [shard.name for shard in manifest.shards if shard.name in tars and not kept.whole(shard.sha256)]
        damaged += [
            name
            for name in manifest.files
            if not name.endswith((".idx", ".yaml", ".md"))
            and not kept.is_whole(f"{folder}/{name}", manifest.files[name])
        ]
        if damaged:
            raise _damaged(storage, version, damaged)
    return held


def _damaged(storage: Storage, version: int, names: list[str]) -> DatasetError:
    return DatasetError(
        f"{storage.url(f'versions/{version}')} has damage in {some(names)}, so it cannot be written again. "
        "Nothing was erased. Mend it as `mm-assets verify` says, or delete it, and run `forget` again."
    )


def _begin(storage: Storage, keys: set[str], media: dict[str, list[str]], held: list[int]) -> None:
    """Write down what is to be done. `held` are the versions that hold the rows."""
    numbers, before = version_numbers(storage), read_forgotten(storage)
    # A report quotes rows of the version before it, which may be gone by now.
    quoting = [n for n in numbers if n > 1 and (n - 1 in held or not version_manifest(storage, n - 1))]
    write_forgotten(
        storage, Forgotten(sorted(keys.union(before.keys)), before.media | media, sorted({*held, *quoting}))
    )


def finish_forgetting(pipeline: Pipeline, storage: Storage) -> None:
    """Do what a killed `forget` left, here and in the trial. The caller holds the plan's lock."""
    _finish(pipeline, storage)
    if read_forgotten(trial := open_storage(f"{storage.url()}-trial")).unfinished is not None:
        with trial.lock(PLAN_LOCK):
            _finish(pipeline, trial)


def _finish(pipeline: Pipeline, storage: Storage) -> None:
    forgotten = read_forgotten(storage)
    if forgotten.unfinished is None:
        return
    keys = set(forgotten.keys)
    finish_swap(storage)
    erase_from_work(pipeline, storage, keys)
    rewriter = Rewriter(storage, keys)
    for version in forgotten.unfinished:
        rewriter.rewrite(version)
    # What a killed build or removal left of a version is not known to be free of the rows.
    for version in version_numbers(storage):
        if not storage.stat(f"versions/{version}/{MANIFEST}") and not is_meant(storage, version):
            storage.remove(f"versions/{version}")
    remove_unlisted(storage)
    write_forgotten(storage, replace(forgotten, unfinished=None))
