"""One of the recipe's `columns`: a value for each row, made by a built-in or the user's code, and kept."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from mm_assets.encoders.built_in import BuiltInModel
from mm_assets.encoders.column import ColumnFunction, ColumnModel
from mm_assets.encoders.results import placement
from mm_assets.engine.checks import Check, all_finite
from mm_assets.engine.frames import frames_for
from mm_assets.engine.lookup import Conditions, within_pixel_limit
from mm_assets.engine.parts import Entry, Slot, fault_in, refusal
from mm_assets.engine.plan import Plan
from mm_assets.engine.receipts import Receipt
from mm_assets.engine.rows import Row, StoredArray
from mm_assets.engine.shard import Outcome, ShardRun
from mm_assets.engine.stage import CachedStage, Contribution, DryRun, Filler, Preview, Stage
from mm_assets.engine.store import saved_meanwhile, update_part
from mm_assets.engine.values import Reader, described_array, value_entry, why_dropped, with_value
from mm_assets.errors import BadSample, BuildError, Interrupted, RecipeError
from mm_assets.fingerprints import fingerprint
from mm_assets.items import Failure, Item
from mm_assets.media.frames import FrameRequest
from mm_assets.recipe import Recipe
from mm_assets.recipe.built_ins import HASH
from mm_assets.recipe.code import read_code
from mm_assets.recipe.model import LIMIT_KEYS, EncoderSettings
from mm_assets.report.columns import ColumnSection, column_section, value_table, write_values
from mm_assets.shards.manifest import model_name
from mm_assets.shards.names import origin_of, taken_names
from mm_assets.shards.sample import Sample
from mm_assets.sources.cells import as_captions
from mm_assets.sources.columns import as_number, cast
from mm_assets.sources.filters import column_fault, length_fault
from mm_assets.sources.made import ARRAY, one_type
from mm_assets.stages.captions import screen_captions
from mm_assets.storage import Storage
from mm_assets.urls import without_secrets

_VERSION = 1


class MadeColumn(CachedStage):
    counts_as = "values"
    shares_gpu = False
    checks = (Check("values_finite", "No NaN or Inf.", all_finite),)

    def __init__(self, recipe: Recipe, before: Stage, name: str, order: Sequence[str]) -> None:
        """`order` has all the recipe's columns, as they are made."""
        super().__init__(recipe, before)
        self.name, self.role, self._column = name, f"column {name}", recipe.columns[name]
        self.description = f"The column `{name}`, made for each row by the recipe's own code."
        if self._column.is_built_in:
            self.description = f"The column `{name}`, made for each row by the built-in `{self._column.use}`."
        self._bounds = {name: recipe.filters.columns[name]} if name in recipe.filters.columns else {}
        # A column with the name of one of the sample's own fields can only be a caption, and is stored as that.
        self._stored = self._column.store and name not in taken_names(recipe)
        self.is_packed = self._stored
        self._completes_captions = [other for other in order if other in recipe.made_captions][-1:] == [name]

        requests = {other: FrameRequest(column.frames, column.short_side) for other, column in recipe.columns.items()}
        self._request = requests[name]
        sharing = [other for other in order if requests[other] == self._request and self._request.count]
        self._shares = name in sharing[:-1]
        decoding = [other for other in order if requests[other].count]
        # Whichever column decodes a video first leaves the frames of the built-ins after it, so one pass serves all.
        riders = (requests[other] for other in order[order.index(name) + 1 :] if recipe.columns[other].is_built_in)
        self._later = [request for request in dict.fromkeys(riders) if request != self._request]
        is_left = sharing[1:] or any(recipe.columns[other].is_built_in for other in sharing if other != decoding[0])
        self.uses_up = self._request.folder if is_left and name == sharing[-1] else None
        self._is_labelled = self._column.use == "caption"

    @property
    def takes_gpu(self) -> bool:
        if self._column.is_built_in:
            return "device" in self._column.built_in_options.arguments()
        # Code that cannot be read is reported by `plan`, and must not keep the definitions from loading.
        with suppress(RecipeError):
            return read_code(self._column.use, self.recipe.folder).takes_device
        return False

    def model(self) -> ColumnModel:
        device = str(self._column.options.get("device") or "auto") if self.takes_gpu else "cpu"
        settings = EncoderSettings.model_construct(model=self._column.use, device=device)
        kind = BuiltInModel if self._column.is_built_in else ColumnModel
        return kind(self.name, self._column, self.recipe.folder, settings)

    def settings(self, plan: Plan) -> object:
        recipe = self.recipe
        uses = self.name in recipe.made_captions, self.name in recipe.captions.template_columns
        types = [plan.source_types.get(name) for name in (self.name, *self._column.needs)]
        captions = recipe.source.caption_columns, recipe.captions.clean, recipe.filters.caption_length
        screening = self._bounds, recipe.limits.listed(*LIMIT_KEYS), self._completes_captions and captions
        label = [self._label(plan)] if self._is_labelled else []
        return self._shaping(plan), sorted(self._column.needs), types, self._stored, uses, screening, *label

    def results(self, plan: Plan) -> Callable[[Row], list[str]]:
        """A row whose cell the source has filled needs none."""
        shaping = self._shaping(plan)

        def names_of(row: Row) -> list[str]:
            if _holds_a_value(row.columns.get(self.name), plan.source_types.get(self.name)):
                return []
            needs = self._needs(row, plan, lambda array: ["array", array.digest])
            return [fingerprint(shaping, [ref.digest for ref in row.media[:1]], row.span, needs)]

        return names_of

    def conditions(self) -> Conditions:
        return within_pixel_limit(self.recipe)

    def run(self, run: ShardRun) -> Outcome:
        try:
            return self._run(run)
        except BuildError as error:
            as_text = (name for name in self._column.needs if run.plan.source_types.get(name) == "str")
            for name in as_text:
                if any(as_number(row.columns.get(name)) is not None for row in run.rows):
                    error.args = (f"{error}\n`{name}` is given as text, since not all its cells are plain numbers.",)
            raise

    def _run(self, run: ShardRun) -> Outcome:
        names_of = self.results(run.plan)
        named = [(next(iter(names_of(row)), None), row) for row in run.rows]
        wanted = {name: row for name, row in named if name}
        # The values of rows that an earlier column drops are kept, for when its bound is moved back.
        spare = (name for row in run.set_aside for name in names_of(row))
        used: dict[str, str] = {}

        def compute(missing: dict[str, Row]) -> Iterator[Entry]:
            entries = self._compute(run, missing, used)
            return saved_meanwhile(run, self, entries) if self._is_labelled else entries

        results = update_part(run, self, wanted, compute, spare)
        slots = {name: results.directory[name][0] for name in wanted if not results.fault(name)}
        types = {
            slot.meta["type"]: f"the row {wanted[name].key!r}" for name, slot in slots.items() if "type" in slot.meta
        }
        kind = self._checked_type(run.plan, types)

        judged: list[tuple[str, Any, bool]] = []
        rejects, content = {}, []
        for name, row in named:
            slot = slots.get(name or "")
            fault = (name and results.fault(name)) or why_dropped(self.name, slot)
            if not fault:
                row = self._with_value(row, slot)
                fault = self._screen(row)
                judged.append((row.key, described_array(slot) or self._scalar(row, kind), not fault))
            if fault:
                rejects[row.key] = fault
            else:
                array = row.arrays.get(self.name)
                content.append((row.key, array.digest if array else row.columns[self.name], row.texts))

        files = {"part": results.file, "values": write_values(run.storage, f"{run.new_stem()}.parquet", judged)}
        facts: dict[str, Any] = {"type": kind, "judged": fingerprint(judged), **used}
        if numbers := [value for _, value, _ in judged if type(value) in (int, float)]:
            facts |= {"least": min(numbers), "median": statistics.median(numbers), "most": max(numbers)}
        computed, digest = len(results.made.intersection(slots)), fingerprint(self.name, self._stored, kind, content)
        if self._is_labelled:
            digest = fingerprint(digest, self._label(run.plan), [name is None for name, _ in named])
        return Outcome(digest, files, len(run.rows), len(slots) - computed, computed, rejects, facts)

    def hand_on(self, run: ShardRun, rows: list[Row]) -> list[Row]:
        part, names_of = run.part(self.name), self.results(run.plan)

        def slot_of(row: Row) -> Slot | None:
            find = part.slots if row.key in run.rejected else part.require
            return next((slot for name in names_of(row) for slot in find(name)), None)

        def handed_on(row: Row) -> Row:
            slot = slot_of(row)
            origin = {origin_of(self.name): label if slot else "source"} if self._is_labelled else {}
            return self._with_value(replace(row, columns=row.columns | origin) if origin else row, slot, part.read)

        label = self._label(run.plan)
        return list(map(handed_on, rows))

    def foresee(self, dry: DryRun, rows: list[Row]) -> list[Row]:
        """A value that is not known yet counts as passing, and as unlike any other."""
        names_of, passing = self.results(dry.plan), []
        named = [(next(iter(names_of(row)), None), row) for row in rows]
        found = dry.find(name for name, _ in named if name)
        known = {name: slots for directory in found.values() for name, slots in directory.items()}
        for name, row in named:
            if name and name not in known:
                passing.append(self._with_captions(replace(row, columns=row.columns | {self.name: name})))
                continue
            slot = known[name][0] if name else None
            row = self._with_value(row, slot)
            if not ((slot and fault_in([slot])) or why_dropped(self.name, slot) or self._screen(row)):
                passing.append(row)
        return passing

    def filler(self, run: ShardRun) -> Filler | None:
        types = self.index_columns(run.inputs[self.name])

        def fill(row: Row, sample: Sample) -> Iterator[Sample]:
            sample.kept |= {name: cast(row.columns[name], kind) for name, kind in types.items()}
            if self._stored and self.name not in types:
                sample.tensors[self.name] = row.arrays[self.name].read()
            yield sample

        return fill if self._stored or types else None

    def index_columns(self, receipt: Receipt) -> dict[str, str]:
        kind = receipt.facts["type"]
        is_scalar = kind and not kind.startswith(ARRAY)
        own = {self.name: "int" if kind == "long" else kind} if self._stored and is_scalar else {}
        return own | ({origin_of(self.name): "str"} if self._is_labelled else {})

    def preview(self, storage: Storage, receipt: Receipt) -> Preview:
        return Preview({"values": value_table(storage, receipt)})

    def conclude(self, storage: Storage, plan: Plan, receipts: Sequence[Receipt]) -> Contribution:
        types = {receipt.facts["type"]: f"the shard {receipt.shard}" for receipt in receipts if receipt.facts["type"]}
        kind = one_type(self.name, types, widen=False) or ""
        tensors = {self.name: kind.removeprefix(ARRAY)} if self._stored and kind.startswith(ARRAY) else {}
        unpacked = None if self._stored else fingerprint(self.name, [receipt.facts["judged"] for receipt in receipts])
        # The manifest pins a hub model's commit, should `work/` be lost.
        has_model = self._column.is_built_in and "model" in self._column.built_in_options.arguments()
        return Contribution({self.role: plan.identity(self.role)} if has_model else {}, tensors, unpacked=unpacked)

    def report(self, storage: Storage, receipts: Sequence[Receipt], packed: Sequence[Receipt]) -> ColumnSection | None:
        if self._column.use == HASH:
            return None
        return column_section(storage, self.name, self._column, self._bounds.get(self.name), receipts)

    def _label(self, plan: Plan) -> str | None:
        return f"model-labelled by {model_name(plan.models[self.role])}" if self._is_labelled else None

    def _shaping(self, plan: Plan) -> str:
        column = self._column
        # A built-in's identity has those of its options that shape a value.
        options = {name: value for name, value in column.options.items() if name != "device" and not column.is_built_in}
        frames = (column.frames, column.short_side) if column.frames else None
        return fingerprint(_VERSION, plan.identity(self.role).fingerprint, options, column.revision, frames)

    def _needs(self, row: Row, plan: Plan, of_array: Callable[[StoredArray], object]) -> dict[str, Any]:
        """A CSV's numbers are given as numbers."""

        def value(name: str) -> object:
            if name in row.arrays:
                return of_array(row.arrays[name])
            cell, kind = row.columns.get(name), plan.source_types.get(name, "str")
            return cell if kind == "str" else cast(cell, kind)

        return {name: value(name) for name in self._column.needs}

    def _compute(self, run: ShardRun, rows: dict[str, Row], used: dict[str, str]) -> Iterator[Entry]:
        """Notes in `used` where the code ran."""
        decoded = run.timed("decode", frames_for(run, self._request, rows, self._shares, self._later))
        function: ColumnFunction = run.load_model()
        used |= placement(function)
        while batch := list(islice(decoded, function.batch_size)):
            yield from (refusal(name, frames) for name, frames in batch if isinstance(frames, BadSample))
            if good := {name: frames for name, frames in batch if not isinstance(frames, BadSample)}:
                items = [
                    Item(good[name].pixels, self._needs(rows[name], run.plan, lambda array: array.read()))
                    for name in good
                ]
                with run.timing("compute"):
                    values = function.compute([rows[name].key for name in good], items)
                for name, value in zip(good, values, strict=True):
                    if not isinstance(value, Failure):
                        yield value_entry(name, value, good[name].source)
                for name, value in zip(good, values, strict=True):
                    if isinstance(value, Failure):
                        raise Interrupted(
                            f"The column `{self.name}` failed on the row {rows[name].key!r}. "
                            f"{without_secrets(str(value.reason))}\nIts finished values are kept. Build again to go on."
                        )

    def _checked_type(self, plan: Plan, types: dict[str, str]) -> str | None:
        """The one type of a shard's values, if the recipe can use it as it does."""
        source = plan.source_types.get(self.name)
        filled = {"long" if source == "int" else source: "the source"} if source else {}
        kind, recipe = one_type(self.name, types | filled, widen=True), self.recipe
        as_text = (*recipe.made_captions, *recipe.captions.template_columns)
        if kind and kind.startswith(ARRAY) and self.name in as_text:
            raise RecipeError(f"The column `{self.name}` gives arrays, which cannot be part of a caption.")
        if kind and kind.startswith((ARRAY, "str")) and self._bounds:
            raise RecipeError(
                f"The column `{self.name}` gives {'text' if kind == 'str' else 'arrays'}, and filters.columns takes "
                "numbers. Filter on another column that needs this one, or return a Reject."
            )
        return kind

    def _with_value(self, row: Row, slot: Slot | None, read: Reader | None = None) -> Row:
        row = self._with_captions(with_value(row, self.name, slot, read))
        screened = screen_captions(row, self.recipe) if self._completes_captions else row
        return screened if isinstance(screened, Row) else row

    def _with_captions(self, row: Row) -> Row:
        if not self._completes_captions:
            return row
        return replace(row, texts=as_captions([row.columns.get(name) for name in self.recipe.source.caption_columns]))

    def _screen(self, row: Row) -> BadSample | None:
        fault = column_fault(row.columns, self._bounds)
        if fault or not self._completes_captions:
            return fault
        screened = length_fault(row.texts, self.recipe.limits) or screen_captions(row, self.recipe)
        return screened if isinstance(screened, BadSample) else None

    def _scalar(self, row: Row, kind: str | None) -> Any:
        return cast(row.columns[self.name], "int" if kind == "long" else kind or "str")


def _holds_a_value(cell: object, kind: str | None) -> bool:
    """`kind` is the type of the source's column, and None where the source has no value in it."""
    if kind == "str":
        return any(text.strip() for text in as_captions(cell))
    return kind is not None and cast(cell, kind) is not None
