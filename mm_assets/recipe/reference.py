"""The recipe's reference page: `python -m mm_assets.recipe.reference > docs/recipe.md`."""

from __future__ import annotations

import types
import typing
from collections.abc import Iterator
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import JsonValue
from pydantic.fields import FieldInfo

from mm_assets.recipe.model import Recipe
from mm_assets.recipe.problems import subsection
from mm_assets.recipe.values import Section
from mm_assets.recipe.variables import PATH_KEYS, PATH_OPTIONS

_INTRODUCTION = """\
<!-- Generated from mm_assets/recipe/model.py by: python -m mm_assets.recipe.reference > docs/recipe.md -->

# Recipe reference

A recipe is a YAML file. Only these keys are required, and `mm-assets init SOURCE` writes a fuller one:

```yaml
name: photos
source:
  path: rows.csv
output: out
```

- Paths are relative to the recipe's file. Media paths are relative to `source.root`.
- An unknown key is an error that suggests the nearest known one. A key with nothing after it takes its default.
- Text stays as typed, so `007`, `no` and `16:9` need no quotes. Quote a value that starts with `{`, `*` or `@`.
- Where a list of text is wanted, a single value will do.
- `module:function` is looked for beside the recipe, then on Python's path. A recipe that has one runs that code.
"""
_VARIABLES = """\
## Environment variables

`${NAME}` in a path or URL is the value of that environment variable, as in `output: ${SCRATCH}/photos`. A variable
that is unset or empty is an error. Within `[...]` or `{...}`, YAML needs quotes: `reuse: ["${SCRATCH}/old"]`.

- It works in these keys, and all other text stays as typed: KEYS.
- A value counts as if it were typed there: it may be relative, or hold a pattern such as `{00..15}`. The manifest
  records it, without a URL's password and query. A `${` in a value is not expanded.
- `$NAME` is plain text, and `${NAME:-default}` is an error. Write `$${` for a `${` that is part of a name.
- Where a file or folder really has the name `${NAME}`, it is used, with a warning, while the variable is unset. With
  the variable set, the recipe is refused until you move that path or write `$${NAME}`. A dataset at a URL with such a
  name is refused either way.

## Top level
"""
_KINDS = {str: "text", int: "integer", float: "number", bool: "boolean"}


def reference() -> str:
    keys, options = (", ".join(f"`{name}`" for name in names) for names in (PATH_KEYS, PATH_OPTIONS))
    variables = _VARIABLES.replace("KEYS", f"{keys}; and a built-in column's options {options}")
    return "\n".join([_INTRODUCTION, variables, *_section(Recipe, "")])


def _section(section: type[Section], prefix: str) -> Iterator[str]:
    yield "| key | value | default | meaning |\n| --- | --- | --- | --- |"
    inner = {name: kind for name in section.model_fields if (kind := subsection(section, name))}
    for name, field in section.model_fields.items():
        value = f"[section](#{(prefix + name).replace('.', '')})" if name in inner else _kind(field.annotation)
        choices = (part for part in typing.get_args(field.annotation) if typing.get_origin(part) is Literal)
        value = " or ".join((*map(_kind, choices), value)) if name in inner else value
        yield f"| `{name}` | {value} | {_default(field)} | {field.description} |"
    yield ""
    for name, kind in inner.items():
        yield f"{'###' if prefix else '##'} {prefix}{name}\n"
        if kind.__doc__:
            yield f"{kind.__doc__}\n"
        yield from _section(kind, f"{prefix}{name}.")


def _kind(annotation: Any) -> str:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return _kind(parts[0])
    if origin is Literal:
        return ", ".join(f"`{part}`" for part in parts)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(_kind(part) for part in parts if part is not types.NoneType)
    if origin is tuple:
        return f"[{_kind(parts[0])}, {'…' if parts[1] is ... else _kind(parts[1])}]"
    if origin is dict and parts[1] is JsonValue:
        return "{name: any value}"
    if origin is dict:
        return f"{{name: {_kind(parts[1])}}}"
    return _KINDS[annotation]


def _default(field: FieldInfo) -> str:
    value = field.default
    if field.is_required():
        return "required"
    if isinstance(value, Section) or value in (None, "", (), {}):
        return ""
    if isinstance(value, tuple):
        ratios = (Fraction(ratio).limit_denominator(100) for ratio in value)
        return f"`[{', '.join(f'{ratio.numerator}:{ratio.denominator}' for ratio in ratios)}]`"
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


if __name__ == "__main__":
    print(reference(), end="")
