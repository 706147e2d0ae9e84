"""The catalog: which results each kept version holds, and where in its tars they lie.

It is outside `work/`. A version's parts there have their tensors in its tars, and keep only what no sample holds,
such as the embedding of a caption whose picture was unreadable.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mm_assets.engine.documents import FILE_NAME, across, new_stem, read_document, write_document
from mm_assets.engine.parts import Entry, Origin, Part, PartWriter
from mm_assets.engine.rows import clip_key
from mm_assets.engine.versions import Span, is_meant, kept_manifests, version_numbers
from mm_assets.fingerprints import fingerprint, hash64
from mm_assets.storage import Storage, StoredFile

CATALOG = "catalog"

Owners = Mapping[str, Sequence[int]]
"""For each result, the hashes of the keys of the rows that it was made for."""
Samples = Mapping[int, Sequence[Span]]
"""For the hash of each packed row's key, its samples in their order."""


@dataclass(frozen=True)
class ListedShard:
    tar: str
    """Its SHA-256; empty where no row is packed."""
    inputs: str
    """Equal for two tars whose samples differ by rounding at most."""
    parts: dict[str, str]
    """By stage."""


@dataclass(frozen=True)
class Listing:
    shards: dict[str, ListedShard] = field(default_factory=dict)
    originals: list[str] = field(default_factory=list)
    """Parts with the downloads of rows that the next version no longer had."""

    def paths(self) -> list[str]:
        return [*(path for shard in self.shards.values() for path in shard.parts.values()), *self.originals]


def listing_path(content: str) -> str:
    """`content` is a version's fingerprint, so a version that is rewritten changes its listing in the same step."""
    return f"{CATALOG}/{fingerprint(content)[:16]}.json"


def read_listing(storage: Storage, content: str) -> Listing | None:
    return read_document(storage, listing_path(content), Listing)


def write_listing(storage: Storage, content: str, listing: Listing) -> None:
    if read_listing(storage, content) != listing:
        write_document(storage, listing_path(content), listing)


def samples_in(index: Iterable[Mapping[str, Any]], by_clip: bool) -> Samples:
    """`by_clip` where the results were made for clips, each as a row of its own."""
    samples = defaultdict(list)
    for row in index:
        key = clip_key(row["key"], row["clip"]) if by_clip else row["key"]
        samples[hash64(key)].append((row["offset"], row["size"]))
    return dict(samples)


def write_catalogued(
    storage: Storage, part: Part, owners: Owners, tar: str = "", samples: Samples | None = None, lets_go: bool = False
) -> StoredFile:
    """The results of `part` that `owners` names, as a part of the catalog.

    The data of a row that is among the `samples` is left to `tar`. Any other is copied, unless the stage `lets_go`.
    """
    with PartWriter(storage, f"{new_stem(CATALOG)}.arrow", tar) as writer:
        for name, rows in owners.items():
            spans = next((samples[row] for row in rows if row in samples), None) if samples else None
            for slot in part.slots(name):
                entry, sample = Entry(name, slot.meta, b"", slot.piece, slot.sha256), None
                if slot.has_data and spans:
                    sample = spans[slot.piece]
                elif slot.has_data and not lets_go:
                    entry = Entry(name, slot.meta, part.read(slot), slot.piece, slot.sha256)
                writer.add(entry, Origin(list(rows), sample))
        return writer.finish()


def remove_unlisted(storage: Storage) -> None:
    """The caller holds the plan's lock."""
    needed, manifests = set(), dict(kept_manifests(storage))
    # Only its manifest says which listing is a version's.
    if any(is_meant(storage, number) for number in version_numbers(storage) if number not in manifests):
        return
    for content in {manifest.fingerprint for manifest in manifests.values()}:
        needed |= {listing_path(content), *(read_listing(storage, content) or Listing()).paths()}
    across(
        storage,
        storage.remove,
        sorted({f"{CATALOG}/{name}" for name in storage.names(CATALOG) if FILE_NAME.fullmatch(name)} - needed),
    )
