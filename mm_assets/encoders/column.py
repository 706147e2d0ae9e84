"""A column's code as a model: known by its digest, made once in a worker, and held to the types that can be stored."""

from __future__ import annotations

import copy
import functools
import gc
import inspect
import math
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mm_assets.encoders.identity import Identity
from mm_assets.errors import BadSample, BuildError, RecipeError
from mm_assets.items import Failure, Item, Reject
from mm_assets.recipe.built_ins import BUILT_INS
from mm_assets.recipe.code import Code, read_code
from mm_assets.recipe.columns import Column
from mm_assets.recipe.imports import imports_of
from mm_assets.recipe.model import EncoderSettings
from mm_assets.urls import without_secrets

Value = bool | int | float | str | NDArray[Any]

_BATCH_SIZE = 16
_STORABLE = "a bool, a number, text, a numpy array of numbers, or a Reject"


@dataclass(frozen=True)
class Loaded:
    """A column's function or class, once imported."""

    hook: Callable[..., Any]
    options: dict[str, Any]
    files: frozenset[str]
    """The user's own."""
    active: Callable[[], AbstractContextManager[Any]]
    """Around each use of the code."""
    batch_size: int | None = None


@dataclass(frozen=True)
class ColumnModel:
    name: str
    column: Column
    folder: Path
    settings: EncoderSettings
    """Only `device` is read. It is `cpu` for code that takes none."""

    def identify(self, previous: Identity | None = None) -> Identity:
        return Identity("column", self.column.use, self._code().digest)

    def load(self, identity: Identity) -> ColumnFunction:
        with _loading:
            # To Python, the options `1`, `1.0` and `true` are equal.
            key = self, identity.fingerprint, repr(self.column.options)
            if self.name not in _loaded or _loaded[self.name][0] != key:
                _loaded.pop(self.name, None)
                _loaded[self.name] = key, self._make(identity)
            return _loaded[self.name][1]

    def _code(self) -> Code:
        with self._named_in_errors():
            if ":" not in self.column.use:
                raise RecipeError(
                    f"{self.column.use!r} should have the form module:function, such as mine:score, or be a built-in: "
                    f"{', '.join(BUILT_INS)}."
                )
            return read_code(self.column.use, self.folder)

    @contextmanager
    def _named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except RecipeError as error:
            raise RecipeError(f"The column `{self.name}` cannot be used. {error}") from error.__cause__

    def _loaded(self, identity: Identity) -> Loaded:
        code = self._code()
        imports = imports_of(code, self.column.revision)
        with self._named_in_errors():
            hook = imports.load(self.column.use)
        if {code.digest, self._code().digest} != {identity.fingerprint}:
            raise BuildError(f"The code of the column `{self.name}` has changed since the plan was made. Build again.")
        return Loaded(
            hook, copy.deepcopy(self.column.options), frozenset(map(str, code.files.values())), imports.active
        )

    def _make(self, identity: Identity) -> ColumnFunction:
        code, device = self._loaded(identity), None
        hook, options = code.hook, code.options
        signature, is_class = inspect.signature(hook), inspect.isclass(hook)
        if "device" in signature.parameters:
            from mm_assets.encoders.devices import choose_device

            options["device"] = device = str(choose_device(self.settings.device))
        try:
            signature.bind(*([] if is_class else [[]]), **options)
        except TypeError as error:
            raise RecipeError(
                f"The column `{self.name}` cannot be used. {self.column.use} does not fit its `options`: {error}."
            ) from None
        try:
            with code.active():
                function = hook(**options) if is_class else functools.partial(hook, **options)
        except (Exception, SystemExit) as error:
            raise BuildError(f"The column `{self.name}` failed as it was set up, {_described(error, code)}") from error
        if not callable(function):
            raise RecipeError(f"The column `{self.name}` cannot be used. Give {self.column.use} a `__call__` method.")
        declared = re.findall(r"\w+", str(inspect.signature(function).return_annotation))
        size = (code.batch_size or _BATCH_SIZE) if self.column.batch_size == "auto" else self.column.batch_size
        return ColumnFunction(self.name, function, code, size, device, "float" in declared)


@dataclass(frozen=True)
class ColumnFunction:
    name: str
    function: Callable[[list[Item]], Any]
    code: Loaded
    batch_size: int
    device: str | None
    gives_floats: bool
    """By its return annotation, under which Python's typing lets `0` stand for `0.0`."""

    def compute(self, keys: Sequence[str], items: Sequence[Item]) -> list[Value | BadSample | Failure]:
        """`keys` name the rows in errors."""
        try:
            results = self._call(items)
        except (Exception, SystemExit) as error:
            raise self._failure(keys, items, error) from error
        if not isinstance(results, list) or len(results) != len(items):
            given = f"{len(results)} results" if isinstance(results, list) else f"one {type(results).__name__}"
            raise BuildError(
                f"The column `{self.name}` gave {given} for {len(items)} items. Return a list with one for each item."
            )
        return [self._checked(key, result) for key, result in zip(keys, results, strict=True)]

    def _call(self, items: Sequence[Item]) -> object:
        # The code may change what it is given, and the items may be needed again.
        copies = [Item(item.frames.copy(), copy.deepcopy(item.columns)) for item in items]
        with self.code.active():
            results = self.function(copies)
            is_listing = isinstance(results, Iterable) and not isinstance(results, str | bytes | Mapping | set)
            # A DataFrame would give the names of its columns.
            is_listing &= getattr(results, "ndim", None) != 0 and not hasattr(results, "columns")
            return list(results) if is_listing else results

    def _failure(self, keys: Sequence[str], items: Sequence[Item], error: BaseException) -> BuildError:
        """The items of a batch that failed are tried one at a time, to find the row."""
        rows, advice = f"the row {keys[0]!r}", "Mend the code, or return a Reject for such a row."
        if len(items) > 1:
            for key, item in zip(keys, items, strict=True):
                try:
                    self._call([item])
                except (Exception, SystemExit) as alone:
                    rows, error = f"the row {key!r}", alone
                    break
            else:
                rows = f"the batch of {len(keys)} rows from {keys[0]!r} on, and on none of them alone"
                advice = "Their frames may differ in shape; or lower its `batch_size`."
        return BuildError(
            f"The column `{self.name}` failed on {rows}, {_described(error, self.code)}\n"
            f"{advice} Finished shards are kept."
        )

    def _checked(self, key: str, result: object) -> Value | BadSample | Failure:
        if isinstance(result, Failure):
            return result
        if isinstance(result, np.generic) or (isinstance(result, np.ndarray) and not result.ndim):
            result = result.item()
        if isinstance(result, Reject):
            return BadSample("filtered", _well_formed(without_secrets(str(result.reason)))[:1000])
        if isinstance(result, np.ndarray) and result.dtype.kind in "biuf" and result.itemsize <= 8:
            array = np.array(result, result.dtype.newbyteorder("<"), order="C")
            return array if np.isfinite(array).all() else BadSample("non_finite", "")
        if isinstance(result, bool):
            return result
        if isinstance(result, str):
            return _well_formed(result)
        if isinstance(result, int) and -(2**63) <= result < 2**63:
            return float(result) if self.gives_floats else int(result)
        if isinstance(result, float):
            return float(result) if math.isfinite(result) else BadSample("non_finite", "")
        given = f"an array of {result.dtype}" if isinstance(result, np.ndarray) else f"a {type(result).__name__}"
        given = {int: "a whole number beyond 64 signed bits", type(None): "None"}.get(type(result), given)
        advice = " Call `.cpu().numpy()` on a tensor." if hasattr(result, "numpy") else ""
        raise BuildError(f"The column `{self.name}` gave {given} for the row {key!r}. Return {_STORABLE}.{advice}")


def _well_formed(text: str) -> str:
    return text.encode(errors="replace").decode()


def _described(error: BaseException, code: Loaded) -> str:
    """With the innermost line of the user's own files."""
    frames = traceback.extract_tb(error.__traceback__)
    place = next((frame for frame in reversed(frames) if frame.filename in code.files), frames[-1])
    return f"at {Path(place.filename).name}, line {place.lineno}: {type(error).__name__}: {without_secrets(str(error))}"


_loaded: dict[str, tuple[object, ColumnFunction]] = {}
_loading = threading.Lock()


def unload_from_gpus() -> None:
    """Only a column's own code could move its model to the host, so the column is dropped, to be made again."""
    with _loading:
        leaving = [name for name in _loaded if _loaded[name][1].device not in (None, "cpu")]
        for name in leaving:
            del _loaded[name]
    if leaving:
        gc.collect()
        sys.modules["torch"].cuda.empty_cache()
