"""What changed in one row between two versions: as far as their indexes tell, and then by its samples."""

from __future__ import annotations

import functools
import hashlib
import json
import pickle
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from numpy.typing import NDArray

from mm_assets.errors import DatasetError
from mm_assets.report.tables import Table
from mm_assets.shards.columns import INDEX_TYPES, JSON_FIELDS
from mm_assets.shards.layouts import MORE_TENSORS, media_suffixes, read_diffusion, read_more_tensors
from mm_assets.shards.manifest import Manifest
from mm_assets.shards.tar import BLOCK, BadTar, sample_files
from mm_assets.shards.tensors import dtype_name
from mm_assets.shards.version import INDEX, REJECTS_FILE
from mm_assets.storage import Storage

_SHAPING = ("width", "height", "num_frames", "framerate", "start", "latent_shape", "source_width", "source_height")
_ENCODING = (*_SHAPING, "files", "media_fingerprint")
_TOKENS = ("num_tokens", "truncated", "caption_tokens", "caption_truncated")
_DAMAGE = (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, RuntimeError, pickle.PickleError)

Clips = Sequence[Mapping[str, Any]]
"""A row's lines of the index."""
Files = Mapping[str, bytes]


@dataclass(frozen=True)
class Change:
    what: str
    name: str | None = None
    """Which column, tensor, turn or file."""
    old: Any = None
    new: Any = None

    @property
    def kind(self) -> str:
        """What changes are counted by: each column apart, and all turns or files together."""
        apart = self.what.startswith(("column", "tensor", "field", "re-encoded"))
        return f"{self.what} {self.name}" if apart else self.what


@dataclass(frozen=True)
class Version:
    storage: Storage
    folder: str
    """Empty where the storage is the version's own."""
    manifest: Manifest

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}" if self.folder else name

    @property
    def index(self) -> Table:
        return Table(self.storage, self.path(INDEX))

    @property
    def rejects(self) -> Table:
        return Table(self.storage, self.path(REJECTS_FILE))

    @functools.cached_property
    def columns(self) -> list[str]:
        return self.index.columns()

    def members(self, clip: Mapping[str, Any], most: int | None) -> dict[str, bytes]:
        """A sample's members that lie within its last `most` bytes. The JSON is the last, and the arrays precede it."""
        skipped = max(clip["size"] - most, 0) if most else 0
        data = self.storage.read(self.path(clip["shard"]), clip["offset"] + skipped, clip["size"] - skipped)
        if len(data) < clip["size"] - skipped:
            raise BadTar("it is cut short")
        name = f"{clip['member']}.".encode()
        start = next((at for at in range(0, len(data), BLOCK) if data.startswith(name, at)), None) if skipped else 0
        return {} if start is None else sample_files(data[start:])


@dataclass(frozen=True)
class RowComparer:
    old: Version
    new: Version

    def foreseen(self, differing: Collection[str]) -> list[Change]:
        """The changes of any row that differs in these columns of the index, without the row's own values."""
        old, new = self.old.manifest, self.new.manifest
        found = [Change(what, None, *pair) for what, *pair in self._forms if pair[0] != pair[1]]
        text_models = [manifest.models.get("text", {}).get("fingerprint") for manifest in (old, new)]
        if text_models[0] != text_models[1]:
            found.append(Change("re-encoded", "text", *text_models))
        if "caption" in differing or (text_models[0] == text_models[1] and any(name in differing for name in _TOKENS)):
            # Only a conversation's index lists its files.
            found.append(Change("conversation", "turn 1") if self._both_have("files") else Change("caption"))
        if "media_digest" in differing:
            found.append(Change("media"))
        elif any(name in differing for name in _ENCODING):
            found.append(self._other_result())
        named = {"media": "media name", "clip": "clips", "split": "split"}
        found += [Change(what) for column, what in named.items() if column in differing]
        before, now = ([name for name in side.columns if name not in INDEX_TYPES] for side in (self.old, self.new))
        found += [Change("column", name) for name in now if name in differing]
        found += [Change("column added", name) for name in now if name not in before]
        found += [Change("column removed", name) for name in before if name not in now]
        was, has = old.more_tensors, new.more_tensors
        found += [Change("tensor added", name, None, has[name]) for name in has if name not in was]
        return found + [Change("tensor removed", name, was[name]) for name in was if name not in has]

    def by_index(self, foreseen: Sequence[Change], old: Clips, new: Clips) -> list[Change]:
        return [
            Change(change.what, change.name, *(_values(change, old, new) or (change.old, change.new)))
            for change in foreseen
        ]

    def by_samples(self, known: list[Change], old: Clips, new: Clips, most: int | None) -> list[Change] | None:
        """`known` and what the samples add. With `most`, only the end of the first clip is read, and None means that
        its JSON or its arrays did not fit into that."""
        found: list[Change] = []
        for clips in list(zip(old, new, strict=False))[: 1 if most else None]:
            try:
                before, now = self.old.members(clips[0], most), self.new.members(clips[1], most)
                if not (_has_small_members(before, self.old) and _has_small_members(now, self.new)):
                    if most:
                        return None
                    raise BadTar("a member is missing")
                if before != now:
                    whole = not most or all(clip["size"] <= most for clip in clips)
                    seen = {change.kind for change in found}
                    further = self._in_samples(before, now, clips, whole, {change.kind for change in known} | seen)
                    found += [change for change in further if change.kind not in seen]
            except _DAMAGE as error:
                sides = zip((self.old, self.new), clips, strict=True)
                tars = " and ".join(side.storage.url(side.path(clip["shard"])) for side, clip in sides)
                raise DatasetError(
                    f"The row {new[0]['key']!r} cannot be read from one of {tars}: {error}. "
                    "`mm-assets verify` says which version is damaged."
                ) from None
        exact = {change.kind for change in found}
        return [change for change in known if change.kind not in exact] + found

    @property
    def _forms(self) -> list[tuple[str, str, str]]:
        old, new = self.old.manifest, self.new.manifest
        return [("task", old.task, new.task), ("layout", old.layout, new.layout)]

    def _both_have(self, column: str) -> bool:
        return column in self.old.columns and column in self.new.columns

    def _other_result(self) -> Change:
        """Why another result is stored for the same first file. The index has no digest of the other files."""
        old, new = self.old.manifest, self.new.manifest
        if self._both_have("files"):
            return Change("media")
        are_pairs = all(manifest.has_hints and not manifest.has_latents for manifest in (old, new))
        if are_pairs and old.recipe.get("media") == new.recipe.get("media"):
            return Change("hint")
        return Change("re-encoded", "media")

    def _in_samples(self, old: Files, new: Files, clips: Clips, whole: bool, known: set[str]) -> Iterator[Change]:
        """`known` are the kinds of change that already explain other bytes."""
        before, now = json.loads(old["json"]), json.loads(new["json"])
        captions = [info.get("captions", [info["caption"]]) for info in (before, now)]
        if "conversation" in before and "conversation" in now:
            yield from _in_conversations(before["conversation"], now["conversation"])
        elif captions[0] != captions[1]:
            known = known | {"caption"}
            yield Change("caption", None, *captions)
        listed = {*JSON_FIELDS, *self.old.columns, *self.new.columns}
        for name in before | now:
            if name not in listed and before.get(name) != now.get(name):
                values = before.get(name), now.get(name)
                is_hint = name == "hint_digest" and self.old.manifest.has_hints and self.new.manifest.has_hints
                yield Change("hint", None, *values) if is_hint else Change("field", name, *values)

        tensors = [{name: _described(array) for name, array in read_more_tensors(f).items()} for f in (old, new)]
        for name in sorted(tensors[0] | tensors[1]):
            was, has = (side.get(name) for side in tensors)
            if was != has:
                yield Change("tensor" if was and has else "tensor added" if has else "tensor removed", name, was, has)
        if whole and "task" not in known:
            yield from self._in_results(old, new, clips, known)

    def _in_results(self, old: Files, new: Files, clips: Clips, known: set[str]) -> Iterator[Change]:
        """Stored media and latents. Equal inputs can give other bytes, as on another device."""
        explained = not known.isdisjoint(("media", "re-encoded media"))
        if self.new.manifest.has_latents:
            samples = [read_diffusion(files) for files in (old, new)]
            latents = [_digest(sample.latent.tobytes()) for sample in samples]
            texts = [_digest(b"".join(text.tobytes() for text in sample.texts)) for sample in samples]
            if latents[0] != latents[1] and not explained:
                yield Change("re-encoded", "media", *latents)
            if texts[0] != texts[1] and known.isdisjoint(("caption", "re-encoded text")):
                yield Change("re-encoded", "text", *texts)
        for suffix in media_suffixes({**old, **new}):
            if old.get(suffix) == new.get(suffix):
                continue
            digests = [_digest(files[suffix]) if suffix in files else None for files in (old, new)]
            if self._both_have("files"):
                yield Change("media", suffix, *digests)
            # A hint has its picture's geometry, so one of another size says nothing of its own source.
            elif suffix == "png" and all(clips[0][name] == clips[1][name] for name in ("width", "height")):
                yield Change("hint", None, *digests)
            elif not explained:
                yield Change("re-encoded", "media", *digests)


def _values(change: Change, old: Clips, new: Clips) -> tuple[Any, Any] | None:
    """None where the index has no values for the change."""

    def of(column: str) -> tuple[Any, Any]:
        pairs = [(before.get(column), now.get(column)) for before, now in zip(old, new, strict=False)]
        return next((pair for pair in pairs if pair[0] != pair[1]), pairs[0])

    if change.what.startswith("column") and change.name:
        return of(change.name)
    if change.kind == "re-encoded media":
        pairs = {name: pair for name in _SHAPING if (pair := of(name))[0] != pair[1]}
        before, now = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
        return (before, now) if pairs else of("media_fingerprint")
    if change.what == "caption":
        was, has = of("caption")
        return [was], [has]
    if change.what == "clips":
        return len(old), len(new)
    if change.what in ("media", "hint"):
        return of("media_digest" if old[0]["media_digest"] != new[0]["media_digest"] else "media_fingerprint")
    column = {"conversation": "caption", "media name": "media", "split": "split"}.get(change.what)
    return of(column) if column else None


def _has_small_members(files: Files, version: Version) -> bool:
    return "json" in files and (MORE_TENSORS in files or not version.manifest.more_tensors)


def _in_conversations(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[Change]:
    for number, turns in enumerate(zip_longest(old["turns"], new["turns"]), 1):
        if turns[0] != turns[1]:
            only_text = all(turns) and turns[0] | {"text": ""} == turns[1] | {"text": ""}
            yield Change("conversation", f"turn {number}", *(turn["text"] if only_text else turn for turn in turns))
    for name in {**old, **new}:
        if name != "turns" and old.get(name) != new.get(name):
            yield Change("conversation", name, old.get(name), new.get(name))


def _described(array: NDArray[Any]) -> dict[str, Any]:
    return {"dtype": dtype_name(array), "shape": list(array.shape), "sha256": _digest(array.tobytes())}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
