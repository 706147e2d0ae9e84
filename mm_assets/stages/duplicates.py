"""`duplicates`: of each set of copies in the whole dataset, only the one with the most pixels goes on."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mm_assets.engine.documents import read_table, write_table
from mm_assets.engine.parts import DamagedPart
from mm_assets.engine.plan import Plan
from mm_assets.engine.receipts import Receipt, read_receipt, read_rejects
from mm_assets.engine.rows import Row
from mm_assets.engine.shard import Outcome, ShardRun
from mm_assets.engine.stage import Aftermath, Decision, DryRun, WholeStage
from mm_assets.errors import BadSample, RecipeError
from mm_assets.fingerprints import fingerprint, hash64
from mm_assets.recipe.built_ins import HASH
from mm_assets.recipe.model import Recipe, Similar
from mm_assets.report.copies import COPIES, CopySection, copy_section
from mm_assets.similarity import Equal, Likeness, NearHashes, NearVectors, originals
from mm_assets.storage import Storage

_VERSION = 1
_EXPECTED = pa.schema({"key": pa.string(), "fails": pa.bool_()})
_ROW = np.dtype(
    [("shard", "<i4"), ("pixels", "<i8"), ("kind", "<u8"), ("content", "<u8"), ("is_packed", "?"), ("failed", "?")]
)
"""`failed` if a later stage set the row aside."""


def compared_column(recipe: Recipe) -> str | None:
    choice = recipe.duplicates
    return choice.column if isinstance(choice, Similar) else HASH if choice == "near" else None


class Duplicates(WholeStage):
    """A later stage may find the best copy faulty. Then this one runs again, and lets the next go on."""

    name = "duplicates"
    description = "Looks at the whole dataset, and leaves out each row that is a copy of one with more pixels."

    def settings(self, plan: Plan) -> object:
        choice = self.recipe.duplicates
        return _VERSION, choice.listed("column", "cosine") if isinstance(choice, Similar) else choice

    def judge(self, shards: Iterable[tuple[ShardRun, Aftermath]]) -> Decision:
        names, keys, rows, arrays = self._ranked(shards)
        # Ten thousand copies of one broken file must not take a round each, so they all go on at once.
        suspect = np.isin(rows["content"], rows["content"][rows["failed"]]) & ~rows["is_packed"]
        fails, likeness = rows["failed"] | suspect, self._likeness(rows, arrays)
        del arrays
        original = originals(likeness, rows["kind"], ~fails)
        is_copy = original != np.arange(len(rows))
        matters = ~is_copy & (fails | (np.bincount(original, minlength=len(rows)) > 1))
        by_shard = np.argsort(rows["shard"], kind="stable")
        members = dict(
            zip(names, np.split(by_shard, np.searchsorted(rows["shard"][by_shard], range(1, len(names)))), strict=False)
        )

        def outcome(run: ShardRun) -> Outcome:
            own = members[run.shard.name]
            copies, watched, stem = own[is_copy[own]], own[matters[own]], run.new_stem()
            listed = {
                "key": keys.take(copies).to_pylist(),
                "original": keys.take(original[copies]).to_pylist(),
                "original_shard": [names[shard] for shard in rows["shard"][original[copies]]],
                "distance": likeness.distances(copies, original[copies]).tolist(),
            }
            records = pa.table(listed, COPIES).to_pylist()
            expected = pa.table([keys.take(watched), fails[watched]], schema=_EXPECTED).to_pylist()
            files = {"copies": write_table(run.storage, f"{stem}.parquet", COPIES, records)} if records else {}
            if expected:
                files["expected"] = write_table(run.storage, f"{stem}.expected.parquet", _EXPECTED, expected)
            rejects = {each["key"]: BadSample("duplicate", f"It is a copy of {each['original']}.") for each in records}
            return Outcome(fingerprint(sorted(rejects)), files, len(own), rejects=rejects)

        return Decision(hashlib.sha256(original.tobytes() + (fails & matters).tobytes()).hexdigest(), outcome)

    def is_overtaken(self, storage: Storage, receipt: Receipt, later: Sequence[Receipt]) -> bool:
        if "expected" not in receipt.files:
            return False
        lost = {reject["key"] for each in later for reject in read_rejects(storage, each)}
        return any(row["fails"] != (row["key"] in lost) for row in read_table(storage, receipt.files["expected"]))

    def foresee(self, dry: DryRun, rows: list[Row]) -> list[Row]:
        """The copies that the last build found count as copies still."""
        receipt, copies = read_receipt(dry.storage, self.name, dry.shard), set[str]()
        with suppress(DamagedPart):
            copies.update(reject["key"] for reject in (read_rejects(dry.storage, receipt) if receipt else ()))
        return [row for row in rows if row.key not in copies]

    def report(self, storage: Storage, receipts: Sequence[Receipt], packed: Sequence[Receipt]) -> CopySection:
        return copy_section(storage, self.recipe, receipts)

    def _ranked(
        self, shards: Iterable[tuple[ShardRun, Aftermath]]
    ) -> tuple[list[str], pa.Array, NDArray[np.void], NDArray[Any]]:
        """The shards' names; and all rows' keys, `_ROW`s and arrays, the best first."""
        column, names = compared_column(self.recipe), list[str]()
        keys, facts, arrays = [pa.array([], pa.large_string())], [np.empty(0, _ROW)], list[NDArray[Any]]()
        for run, aftermath in shards:
            keys.append(pa.array([row.key for row in run.rows], pa.large_string()))
            facts.append(np.array([(len(names), *_facts(row, column, aftermath)) for row in run.rows], _ROW))
            names.append(run.shard.name)
            if column and run.rows:
                arrays.append(_stacked(column, run.rows, arrays[0].shape[1] if arrays else None))
        key, rows = pa.concat_arrays(keys), np.concatenate(facts)
        # Among equals the shorter key stays, which is `a.jpg` and not `a copy.jpg`.
        ranking = pa.table({"pixels": -rows["pixels"], "length": pc.utf8_length(key), "key": key})
        order = pc.sort_indices(ranking, [(name, "ascending") for name in ranking.column_names]).to_numpy()
        stacked, arrays = np.concatenate(arrays) if arrays else np.zeros((len(rows), 0), np.uint8), []
        return names, key.take(order), rows[order], stacked[order]

    def _likeness(self, rows: NDArray[np.void], arrays: NDArray[Any]) -> Likeness:
        choice = self.recipe.duplicates
        if choice == "exact" or not len(rows):
            return Equal(rows["content"])
        if not isinstance(choice, Similar):
            return NearHashes(arrays)
        vectors = arrays.astype(np.float32, copy=False)
        vectors /= np.maximum(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)), 1e-30)[:, None]
        return NearVectors(vectors, choice.cosine)


def _facts(row: Row, column: str | None, aftermath: Aftermath) -> tuple[int, int, int, bool, bool]:
    """A picture with another hint, or with another conversation about it, is of another kind and so no copy."""
    kind = fingerprint([ref.digest for ref in row.media[1:]], row.conversation)
    content = fingerprint(kind, [ref.digest for ref in row.media[:1]], row.span)
    pixels, reason = row.arrays[column].pixels if column in row.arrays else 0, aftermath.reasons.get(row.key)
    return (
        pixels,
        hash64(kind),
        hash64(content),
        aftermath.is_complete and not reason,
        reason not in (None, "duplicate"),
    )


def _stacked(column: str, rows: Sequence[Row], width: int | None) -> NDArray[Any]:
    vectors = [row.arrays[column].read().ravel() for row in rows if column in row.arrays]
    if len(vectors) < len(rows) or len({width or len(vectors[0]), *map(len, vectors)}) > 1:
        raise RecipeError(
            f"duplicates.column is `{column}`, which does not give each row an array of one size. Name a column that "
            "does, such as the built-in `embedding`."
        )
    return np.stack(vectors)
