"""What `mm-assets show` knows, as JSON data. It reads only the version's own files, so a copy tells the same."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

from mm_assets.errors import DatasetError, UsageError
from mm_assets.report.keys import nearest_keys, rows_with
from mm_assets.report.page import REPORT
from mm_assets.report.rejects import ADVICE, set_aside
from mm_assets.report.tables import Table
from mm_assets.shards.columns import INDEX_TYPES
from mm_assets.shards.dataset import Dataset
from mm_assets.shards.layouts import DiffusionSample, read_diffusion, read_more_tensors
from mm_assets.shards.manifest import model_name
from mm_assets.shards.provenance import read_provenance
from mm_assets.shards.tensors import bfloat16_to_floats, dtype_name
from mm_assets.shards.version import INDEX, REJECTED_CLIPS, REJECTS_FILE
from mm_assets.urls import public_url

Data = dict[str, Any]

_TOTALS = ("name", "task", "version", "layout", "rows", "packed", "rejected", "samples", "rejected_by_reason")
_OF_SAMPLE = ("clip", "member", "offset", "size", "width", "height", "num_frames", "framerate", "start", "latent_shape")


def summary(dataset: Dataset) -> Data:
    manifest, storage = dataset.manifest, dataset.storage
    provenance = read_provenance(storage)
    groups = set_aside(manifest, Table(storage, REJECTS_FILE))
    return {name: getattr(manifest, name) for name in (*_TOTALS, "truncated", "longest_sequence", "splits")} | {
        "shards": len(manifest.shards),
        "bytes": sum(shard.size for shard in manifest.shards),
        "models": _models(dataset),
        "tensors": manifest.tensors,
        "rejected_clips": manifest.rejected_clips or {},
        "set_aside": [vars(group) for group in groups],
        "provenance": provenance and {name: value for name, value in asdict(provenance).items() if name != "inputs"},
        "path": dataset.path,
        "report": storage.url(REPORT) if storage.stat(REPORT) else None,
    }


def story(dataset: Dataset, key: str) -> Data:
    """`key` may also be a sample's name in its tar. Raises `UsageError`, with the nearest keys, if there is none."""
    index, rejects = Table(dataset.storage, INDEX), Table(dataset.storage, REJECTS_FILE)
    key = key.encode(errors="replace").decode()
    # A URL's key is its public form.
    for typed in dict.fromkeys((key, public_url(key))):
        rows, faults = rows_with(index, "key", typed), rows_with(rejects, "key", typed)
        if rows or faults:
            return _told(dataset, rows, faults)
    if members := rows_with(index, "member", key):
        return story(dataset, members[0]["key"])
    nearest = "".join(f"\n  {near}" for near in nearest_keys([index, rejects], public_url(key)))
    advice = f"The nearest keys are:{nearest}" if nearest else f"The keys are in its {INDEX} and {REJECTS_FILE}."
    raise UsageError(f"No row of {dataset.path} has the key {public_url(key)!r}. {advice}")


def members_of(dataset: Dataset, told: Data, sample: Data) -> dict[str, bytes]:
    return dataset.read(told["shard"], sample["offset"], sample["size"])


def diffusion_of(files: dict[str, bytes], told: Data) -> DiffusionSample:
    try:
        return read_diffusion(files)
    except (ValueError, LookupError, TypeError) as error:
        raise _damaged(told, error) from None


def _told(dataset: Dataset, rows: list[Data], faults: list[Data]) -> Data:
    """A key can be both packed and set aside, where several rows have it."""
    manifest = dataset.manifest
    told: Data = {
        "key": (rows or faults)[0]["key"],
        "status": "packed" if rows else "rejected",
        "task": manifest.task,
        "version": manifest.version,
        "rejects": [fault | {"advice": ADVICE.get(fault["reason"], "")} for fault in faults],
    }
    if has_shots := manifest.has_shots:
        told["rejected_clips"] = rows_with(Table(dataset.storage, REJECTED_CLIPS), "key", told["key"])
    if not rows:
        return told | {name: faults[0][name] for name in ("row", "reason", "detail")}
    first = rows[0]
    told |= {name: first[name] for name in ("split", "shard", "member", "caption")}
    told["source"] = {
        "media": first["media"],
        "sha256": first["media_digest"],
        "width": first["source_width"],
        "height": first["source_height"],
        "columns": _columns(first),
    }
    told["samples"] = [{name: row[name] for name in _OF_SAMPLE if name in row} for row in rows]
    for sample, row in zip(told["samples"], rows, strict=True) if has_shots else ():
        sample |= {"caption": row["caption"], "columns": _columns(row)}
    files = members_of(dataset, told, first)
    try:
        info, more = json.loads(files["json"]), read_more_tensors(files)
    except (ValueError, LookupError, TypeError) as error:
        raise _damaged(told, error) from None
    told["files"] = {suffix: len(content) for suffix, content in files.items()}
    told["tensors"] = {name: {"dtype": dtype_name(array), "shape": list(array.shape)} for name, array in more.items()}
    if "conversation" in info:
        return told | {"conversation": info["conversation"]}
    told["captions"] = info.get("captions", [first["caption"]])
    if manifest.has_latents:
        encoded = diffusion_of(files, told)
        values = bfloat16_to_floats(encoded.latent)
        cut = first["caption_truncated"]
        told["models"] = _models(dataset)
        told["texts"] = [{"shape": list(text.shape), "truncated": cut[i]} for i, text in enumerate(encoded.texts)]
        told["latent"] = {"mean": _finite(float(values.mean())), "deviation": _finite(float(values.std()))}
        told["tensors"] = {
            "text": {"dtype": dtype_name(encoded.texts[0]), "shape": list(encoded.texts[0].shape)},
            "latent": {"dtype": "bfloat16", "shape": list(encoded.latent.shape)},
            **told["tensors"],
        }
    return told


def _columns(row: Data) -> Data:
    return {name: _finite(value) for name, value in row.items() if name not in INDEX_TYPES}


def _models(dataset: Dataset) -> dict[str, str]:
    return {role: model_name(model) for role, model in dataset.manifest.models.items()}


def _finite(value: object) -> object:
    """JSON has no NaN."""
    return None if isinstance(value, float) and value - value != 0 else value


def _damaged(told: Data, error: Exception) -> DatasetError:
    return DatasetError(f"The sample {told['member']} of {told['shard']} is damaged ({error}). Run `mm-assets verify`.")
