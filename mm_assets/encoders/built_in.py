"""A built-in column as a model. It is known by its version, its options and its weights, and not by its code's text."""

from __future__ import annotations

import importlib
import importlib.util
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from mm_assets.encoders.column import ColumnModel, Loaded
from mm_assets.encoders.identity import Identity
from mm_assets.encoders.repositories import Folder, Repository, open_repository
from mm_assets.errors import RecipeError
from mm_assets.fingerprints import fingerprint
from mm_assets.recipe.built_ins import BUILT_INS, SERVED_CAPTION


class BuiltInModel(ColumnModel):
    def identify(self, previous: Identity | None = None) -> Identity:
        column, built_in = self.column, BUILT_INS[self.column.use]
        arguments, details, memo = column.built_in_options.arguments(), {"use": column.use}, {}
        with self._named_in_errors():
            if built_in.needs_module and not importlib.util.find_spec(built_in.needs_module):
                raise RecipeError("It needs OpenCV: run `pip install opencv-python-headless`.")
            version: dict[str, Any] = {}
            if repository := self._repository(previous):
                version, memo = repository.version(_files(repository)), {"model": repository.memo}
        digest = fingerprint(column.use, built_in.version, column.built_in_options.shaping(), version)
        details |= version | ({"revision": column.revision} if column.revision else {})
        return Identity("column", arguments.get("model", column.use), digest, details=details, memo=memo)

    def _repository(self, previous: Identity | None) -> Repository | None:
        arguments = self.column.built_in_options.arguments()
        if "device" not in arguments:
            return None
        return open_repository(arguments["model"], self.column.revision, self.folder, previous, "model")

    def _loaded(self, identity: Identity) -> Loaded:
        arguments, batch_size = self.column.built_in_options.arguments(), None
        code = SERVED_CAPTION if "endpoint" in arguments else BUILT_INS[self.column.use].code
        if repository := self._repository(identity):
            place = str(repository.root) if isinstance(repository, Folder) else repository.name
            arguments |= {"model": place, "revision": identity.details.get("commit")}
            # These take one item at a time anyway, and a finished one is stored at once.
            batch_size = 1
        elif "concurrency" in arguments:
            batch_size = 4 * arguments["concurrency"]
        module, _, name = code.partition(":")
        hook = getattr(importlib.import_module(f"mm_assets.columns.{module}"), name)
        return Loaded(hook, arguments, frozenset(), _quietly if repository else nullcontext, batch_size)


def _quietly() -> AbstractContextManager[Any]:
    import transformers

    from mm_assets.encoders.components import quiet

    return quiet(transformers.utils.logging)


def _files(repository: Repository) -> list[str]:
    if not repository.has("config.json"):
        raise repository.lacks("config.json", "Name a transformers model.")
    found = sorted(repository.root.iterdir()) if isinstance(repository, Folder) else []
    return [file.name for file in found if file.is_file() and not file.name.startswith((".", "README"))] or [
        "config.json"
    ]
