"""Putting lost and damaged files back into the kept versions, pinned ones too.

Versions share a tar through hard links, so one that is damaged is so in all, also under a running trainer.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from mm_assets.engine.catalog import ListedShard, Listing, read_listing
from mm_assets.engine.cleaning import disown_tar
from mm_assets.engine.versions import KeptFiles, kept_manifests, listed_files, version_manifest
from mm_assets.shards.manifest import Manifest, write_manifest
from mm_assets.shards.writing import WrittenShard
from mm_assets.storage import Storage
from mm_assets.words import some


def lost_files(storage: Storage, version: int, manifest: Manifest) -> dict[str, str]:
    """The SHA-256 of each, by name."""
    folder = f"versions/{version}"
    there = {*storage.names(folder), *(f".nv-meta/{name}" for name in storage.names(f"{folder}/.nv-meta"))}
    return {name: sha256 for name, sha256 in listed_files(manifest).items() if name not in there}


def distrust_damaged_tars(storage: Storage, versions: Iterable[int]) -> None:
    """A tar is removed from a version because `verify` found it damaged, and so may its other names be.

    Where no copy is whole, the shard is built again. The caller holds the plan's lock.
    """
    kept = KeptFiles(storage)
    for version in versions:
        manifest = version_manifest(storage, version)
        for name, sha256 in lost_files(storage, version, manifest).items() if manifest else ():
            if name.endswith(".tar") and any(map(storage.stat, kept.paths(sha256))) and not kept.whole(sha256):
                disown_tar(storage, name.removesuffix(".tar"), sha256)


def sharing_tars(storage: Storage, shards: Sequence[WrittenShard]) -> list[WrittenShard]:
    """The shards, each with a version's tar in place of a new one of the same bytes, as after undoing a change."""
    kept = KeptFiles(storage)

    def shared(shard: WrittenShard) -> WrittenShard:
        twin = None if shard.tar.path.startswith("versions/") else kept.whole(shard.tar.sha256)
        found = twin and storage.stat(twin)
        return replace(shard, tar=replace(shard.tar, path=twin, stamp=found.stamp)) if twin and found else shard

    return [shared(shard) for shard in shards]


def mend_versions(storage: Storage, shards: Sequence[WrittenShard], inputs: Mapping[str, str]) -> list[str]:
    """Mend from the other versions and from `shards`, whose `inputs` are by name. Returns warnings."""
    versions, kept = list(kept_manifests(storage)), KeptFiles(storage)
    number, latest = (versions[0][0], set(listed_files(versions[0][1]).values())) if versions else (0, set())
    # A tar is not where the latest version has it if it was written anew, or found only in an older one.
    moved = [
        shard
        for shard in shards
        if shard.tar.path.startswith("work/")
        or (shard.tar.sha256 in latest and not shard.tar.path.startswith(f"versions/{number}/"))
    ]
    built = {file.sha256: file.path for shard in shards for file in (shard.tar, shard.idx)}
    alike = _alike(storage, [manifest for _, manifest in versions], {inputs[shard.name]: shard for shard in moved})
    suspects = {*alike, *(file.sha256 for shard in moved for file in (shard.tar, shard.idx))}
    lost = {version: lost_files(storage, version, manifest) for version, manifest in versions}
    suspects.update(sha256 for files in lost.values() for sha256 in files.values())

    warnings, sources = [], dict[str, str | None]()
    for version, manifest in versions:
        folder, renewed = f"versions/{version}", {}
        for name, sha256 in listed_files(manifest).items():
            if sha256 not in suspects or kept.is_whole(f"{folder}/{name}", sha256):
                continue
            if sha256 not in sources:
                is_built = sha256 in built and kept.is_whole(built[sha256], sha256)
                sources[sha256] = built[sha256] if is_built else kept.whole(sha256)
            if source := sources[sha256]:
                storage.link(source, f"{folder}/{name}")
            elif sha256 in alike:
                storage.link(alike[sha256].tar.path, f"{folder}/{name}")
                renewed[name] = alike[sha256].tar.sha256
        if renewed:
            entries = [
                entry.model_copy(update={"sha256": renewed.get(entry.name, entry.sha256)}) for entry in manifest.shards
            ]
            write_manifest(storage, folder, manifest.model_copy(update={"shards": entries}))
            warnings.append(
                f"Version {version} had lost {some(list(renewed))}. Its samples were encoded again, and are equal to "
                "the lost ones within rounding, not byte for byte."
            )
    return warnings


def _alike(
    storage: Storage, manifests: Sequence[Manifest], by_inputs: Mapping[str, WrittenShard]
) -> dict[str, WrittenShard]:
    """For a published tar's SHA-256, a new tar of the same samples. Other batches may have rounded them otherwise."""
    listings = (
        read_listing(storage, manifest.fingerprint) or Listing() for manifest in (manifests if by_inputs else ())
    )
    listed: Iterable[ListedShard] = (shard for listing in listings for shard in listing.shards.values())
    return {shard.tar: by_inputs[shard.inputs] for shard in listed if shard.inputs in by_inputs}


def unmended_warnings(storage: Storage) -> list[str]:
    return [
        f"Version {version} has lost {some(list(lost))}, which no other version holds and the recipe no longer makes. "
        "Restore it from a copy, or remove that version."
        for version, manifest in kept_manifests(storage)
        if (lost := lost_files(storage, version, manifest))
    ]
