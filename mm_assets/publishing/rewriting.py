"""Writing a kept version again without some rows, with its part of the catalog and its report."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mm_assets.engine.catalog import (
    ListedShard,
    Listing,
    Samples,
    read_listing,
    samples_in,
    write_catalogued,
    write_listing,
)
from mm_assets.engine.parts import DamagedPart, Part
from mm_assets.engine.rows import clip_key
from mm_assets.engine.versions import KeptFiles, version_manifest, version_numbers
from mm_assets.fingerprints import fingerprint, hash64
from mm_assets.publishing.accounting import each_reject
from mm_assets.publishing.warnings import BOTH_SPLITS, split_warnings
from mm_assets.report.latents import catalogued_gallery
from mm_assets.report.page import write_report
from mm_assets.shards import cutting
from mm_assets.shards.dataset import Dataset
from mm_assets.shards.manifest import MANIFEST, Manifest
from mm_assets.shards.provenance import now, read_provenance, write_provenance
from mm_assets.shards.version import EMPTY_PROMPT, TILED, write_version
from mm_assets.shards.writing import WrittenShard
from mm_assets.storage import Storage, StoredFile, recording

FORGETTING = "forgetting"
"""Where a version is put together. It is outside `work/`, since a kill can leave the only whole copy there."""


@dataclass(frozen=True)
class _Cut:
    tar: str
    """The SHA-256 of what is left; empty if nothing is."""
    samples: Samples


def keys_in(storage: Storage, version: int, keys: set[str]) -> set[str]:
    """Those of `keys` that the version has packed, or has set aside after looking at them."""
    dataset = Dataset(storage.url(f"versions/{version}"))
    rejects, wanted = dataset.rejects(), pa.array(list(keys), pa.string())
    tables = dataset.index(["key"]), rejects.filter(pc.not_equal(rejects["reason"], "excluded"))
    return {key for table in tables for key in table["key"].filter(pc.is_in(table["key"], wanted)).to_pylist()}


def finish_swap(storage: Storage) -> None:
    """Put in place a version that a kill caught while it was replaced, and clear away what else was staged."""
    for version in (int(name) for name in storage.names(FORGETTING) if name.isdecimal()):
        if not version_manifest(storage, version) and (new := version_manifest(storage, version, FORGETTING)):
            storage.replace_folder(f"{FORGETTING}/{version}", f"versions/{version}", _shard_files(new), MANIFEST)
    storage.remove(FORGETTING)


@dataclass
class Rewriter:
    """Give it the oldest version first, since a report quotes the one before. The caller holds the plan's lock."""

    storage: Storage
    keys: set[str]
    _parts: dict[str, str | None] = field(default_factory=dict)

    def rewrite(self, version: int) -> None:
        """Safe to repeat after a kill, once `finish_swap` has run."""
        storage, folder, staged = self.storage, f"versions/{version}", f"{FORGETTING}/{version}"
        if (manifest := version_manifest(storage, version)) and keys_in(storage, version, self.keys):
            storage.replace_folder(staged, folder, _shard_files(self._staged(manifest, folder, staged)), MANIFEST)
            storage.remove(FORGETTING)
        if manifest := version_manifest(storage, version):
            self._report(folder, manifest)

    def _staged(self, old: Manifest, folder: str, staged: str) -> Manifest:
        storage, entries, kept = self.storage, {shard.name: shard for shard in old.shards}, KeptFiles(self.storage)
        shards, cuts = list[WrittenShard](), dict[str, _Cut]()
        dataset, by_clip = Dataset(storage.url(folder)), old.has_shots
        for name, index in cutting.shard_indexes(storage, folder):
            entry, left, stem = entries[name], cutting.without_keys(index, self.keys), f"{FORGETTING}/shards/{name}"
            tar = StoredFile(f"{folder}/{name}", entry.size, entry.sha256, 0)
            idx = StoredFile(f"{folder}/{name}.idx", 0, old.files[f"{name}.idx"], 0)
            if len(left) < len(index):
                tar = cutting.write_tar(storage, kept.whole(entry.sha256) or tar.path, stem, left)
                # The versions that shared the old tar share the new one.
                tar = replace(tar, path=kept.whole(tar.sha256) or tar.path)
                left, idx = cutting.closed_up(left), cutting.write_offsets(storage, f"{stem}.idx", left)
                cuts[entry.sha256] = _Cut(tar.sha256 if len(left) else "", samples_in(left.to_pylist(), by_clip))
            with recording(storage, f"{stem}.parquet") as stream:
                pq.write_table(left, stream)
            shards.append(
                WrittenShard(name, entry.split, len(left), len(pc.unique(left["key"])), tar, idx, stream.stored)
            )

        content = fingerprint(old.fingerprint, sorted(self.keys))
        if (listing := read_listing(storage, old.fingerprint)) and not read_listing(storage, content):
            write_listing(storage, content, self._listing(listing, cuts, dataset))

        def describe(manifest: Manifest) -> None:
            if provenance := read_provenance(storage, folder):
                warnings = [warning for warning in provenance.warnings if not warning.startswith(BOTH_SPLITS)]
                warnings += split_warnings(storage, staged, manifest)
                erased_at = [*provenance.erased_at, now()]
                write_provenance(storage, staged, replace(provenance, warnings=warnings, erased_at=erased_at))

        rejects = cutting.without_keys(dataset.rejects(), self.keys)
        return write_version(
            storage,
            staged,
            version=old.version,
            fingerprint=content,
            recipe=old.recipe,
            layout=old.layout,
            models=old.models,
            shards=shards,
            rejects=each_reject(rejects),
            rows=sum(shard.rows for shard in shards) + len(rejects),
            tensors=old.tensors,
            files={name: storage.read(f"{folder}/{name}") for name in old.files if name in (EMPTY_PROMPT, TILED)},
            rejected_clips=cutting.without_keys(dataset.rejected_clips(), self.keys) if by_clip else None,
            in_place={name for name, entry in entries.items() if entry.sha256 not in cuts},
            before_manifest=describe,
        )

    def _report(self, folder: str, manifest: Manifest) -> None:
        storage, provenance = self.storage, read_provenance(self.storage, folder)
        listing = read_listing(storage, manifest.fingerprint) or Listing()
        gallery = catalogued_gallery(storage, folder, listing.paths()) if manifest.has_latents else None
        previous = max((number for number in version_numbers(storage) if number < manifest.version), default=None)
        write_report(storage, folder, manifest, [gallery], previous, provenance.warnings if provenance else ())

    def _listing(self, old: Listing, cuts: Mapping[str, _Cut], dataset: Dataset) -> Listing:
        rows = set(map(hash64, self.keys))
        for table in (dataset.index(["key", "clip"]), dataset.rejected_clips()):
            erased = table.filter(pc.is_in(table["key"], pa.array(list(self.keys), pa.string()))).to_pylist()
            rows |= {hash64(clip_key(each["key"], each["clip"])) for each in erased}
        part = partial(self._part, dataset, rows)

        def parts_of(name: str, shard: ListedShard) -> dict[str, str]:
            found = {stage: part(path, cuts.get(shard.tar), name) for stage, path in shard.parts.items()}
            return {stage: path for stage, path in found.items() if path}

        shards = {
            name: ListedShard(cuts[shard.tar].tar, "", parts_of(name, shard))
            if shard.tar in cuts
            else replace(shard, parts=parts_of(name, shard))
            for name, shard in old.shards.items()
        }
        return Listing(shards, list(filter(None, (part(path, None, "") for path in old.originals))))

    def _part(self, dataset: Dataset, rows: set[int], path: str, cut: _Cut | None, shard: str) -> str | None:
        """The part of the catalog without the results that only the forgotten `rows` had. A damaged one is dropped."""
        if path not in self._parts:
            self._parts[path], folder = None, f"versions/{dataset.manifest.version}"
            with suppress(DamagedPart), Part(self.storage, path) as part:
                origins = {name: part.slots(name)[0].origin for name in part.fingerprints()}
                before = {name: origin.rows if origin else [] for name, origin in origins.items()}
                after = {name: [row for row in its if row not in rows] for name, its in before.items()}
                if not cut and after == before:
                    self._parts[path] = path
                    return path
                if part.tar and not cut:
                    indexes = (
                        index for name, index in cutting.shard_indexes(self.storage, folder) if name == f"{shard}.tar"
                    )
                    cut = _Cut(part.tar, samples_in(next(indexes).to_pylist(), dataset.manifest.has_shots))
                owners = {name: its for name, its in after.items() if its or not before[name]}
                tar, samples = (cut.tar, cut.samples) if cut and part.tar else ("", None)
                self._parts[path] = write_catalogued(self.storage, part, owners, tar, samples).path
        return self._parts[path]


def _shard_files(manifest: Manifest) -> list[str]:
    return [name for shard in manifest.shards for name in (shard.name, f"{shard.name}.idx")]
