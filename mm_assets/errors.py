"""What can go wrong: errors that stop a command, and faults that cost only one row."""

from __future__ import annotations

from typing import Literal

Reason = Literal[
    "missing",
    "download",
    "unreadable",
    "too_large",
    "too_small",
    "too_short",
    "no_caption",
    "duplicate_key",
    "non_finite",
    "out_of_range",
    "filtered",
    "bad_conversation",
    "excluded",
    "duplicate",
]
CHOSEN = ("filtered", "excluded", "duplicate")
"""The reasons for which a row is left out on purpose. Any other row that is set aside is faulty."""


class MMAssetsError(Exception):
    """An error whose message names the cause and the fix, so it is shown without a traceback."""

    exit_status = 1


class UsageError(MMAssetsError, ValueError):
    """The call is wrong."""

    exit_status = 2


class RecipeError(UsageError):
    """The recipe is wrong, or names a source, column or model that is not there."""


class BuildError(MMAssetsError):
    """The work failed. What was published before is untouched."""


class Damaged(BuildError):
    """One of the build's own files is not as it was written. Planning again has it made anew."""


class Interrupted(BuildError):
    """Something outside the build has failed for now. The results that were made until then are good."""


class Unfit(BuildError):
    """Every shard is built, but the result may not be published."""


class DatasetError(MMAssetsError):
    """A dataset is damaged or cannot be read."""


class BadSample(Exception):
    """One row cannot be used. It is set aside and the build goes on.

    `detail` is a sentence for a person, and is published. A fault that is not `lasting` is tried again by the
    next build; a lasting one only when the row's input changes.
    """

    def __init__(self, reason: Reason, detail: str, lasting: bool = True) -> None:
        super().__init__(reason, detail, lasting)
        self.reason = reason
        self.detail = detail
        self.lasting = lasting

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"
