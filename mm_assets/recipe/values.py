"""The kinds of value that a recipe's keys take, and what every section has in common."""

from __future__ import annotations

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _one_or_many(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _ordered(bounds: tuple[float | None, float | None]) -> tuple[float | None, float | None]:
    low, high = bounds
    if low is not None and high is not None and low > high:
        raise ValueError("should be [least, most], but the first is larger")
    return bounds


def _quotient(value: object) -> object:
    """`16:9` and `30000/1001` as numbers."""
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+\.?\d*) *[:/] *(\d+\.?\d*)", value)):
        return float(match[1]) / float(match[2]) if float(match[2]) else 0
    return value


def whole(value: object) -> object:
    """Digits as a number, before `1` can be taken for `true`."""
    return int(value) if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", value) else value


def matching(pattern: str, wanted: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"should be {wanted}")
        return value

    return AfterValidator(check)


Count = Annotated[int, Field(ge=1), BeforeValidator(_not_boolean)]
Lengths = Annotated[tuple[Count, ...], Field(min_length=1), AfterValidator(lambda counts: tuple(sorted({*counts})))]
Natural = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
Side = Annotated[int, Field(ge=16, le=16384), BeforeValidator(_not_boolean)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_boolean)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_boolean)]
Text = Annotated[str, Field(min_length=1), matching(r"[^\x00]*", "text without a null character")]
Name = Annotated[
    str, matching(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", "a letter or digit, then up to 63 letters, digits, `_` or `-`")
]
Names = Annotated[tuple[Text, ...], BeforeValidator(_one_or_many)]
AssetKey = Annotated[
    tuple[Annotated[str, matching(r"[A-Za-z0-9_.-]+", "made of letters, digits, `_`, `.` and `-`")], ...],
    Field(min_length=1),
    BeforeValidator(lambda value: value.split("/") if isinstance(value, str) else value),
]
Device = Annotated[str, matching(r"auto|cpu|mps|cuda(:[0-9]+)?", "auto, cpu, mps, cuda or cuda:N")]
Range = Annotated[tuple[Number | None, Number | None], AfterValidator(_ordered)]
Ratio = Annotated[Positive, BeforeValidator(_quotient)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    def listed(self, *keys: str) -> dict[str, Any]:
        """The values of these keys, such as `fps` or `buckets.pixels`, for a fingerprint.

        A fingerprint lists its keys. Were a whole section hashed, each new key would make every user's results stale.
        """
        wanted: dict[str, Any] = {}
        for key in keys:
            name, _, inner = key.partition(".")
            wanted[name] = {*wanted.get(name, ()), inner} if inner else True
        found = self.model_dump(include=wanted)
        assert len(found) == len(wanted), f"{type(self).__name__} lacks one of {keys}"
        return found
