"""The tensors beside the latent and the text, such as those that columns made, from a sample's members to a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mm_assets.errors import UsageError
from mm_assets.shards.layouts import read_more_tensors
from mm_assets.shards.tensors import BFLOAT16

Tensors = Mapping[str, torch.Tensor]


def as_tensor(array: NDArray[Any]) -> torch.Tensor:
    """A tensor on the array's memory, also where the array is `BFLOAT16`."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def decode_tensors(files: Mapping[str, bytes]) -> dict[str, torch.Tensor]:
    return {name: as_tensor(array) for name, array in read_more_tensors(files).items()}


def dtypes_of(tensors: Tensors) -> dict[str, str]:
    """Each tensor's type, as a manifest names it."""
    return {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in tensors.items()}


def require_same_tensors(dtypes: Sequence[tuple[str, Mapping[str, str]]]) -> None:
    """`dtypes` has a name and the types of the tensors for each dataset, or for each sample of a batch."""
    first, expected = dtypes[0]
    for other, found in dtypes[1:]:
        for name in {**expected, **found}:
            if expected.get(name) != found.get(name):
                raise UsageError(
                    f"The tensor `{name}` is {expected.get(name, 'missing')} in {first}, but "
                    f"{found.get(name, 'missing')} in {other}. Datasets that are read together must have the same "
                    "tensors: build them with the same `columns`, `model` and `source.hint`."
                )


def collate_tensors(samples: Sequence[Tensors]) -> dict[str, torch.Tensor | list[torch.Tensor]]:
    """Each tensor of all `N` samples: `[N, ...]` where the shapes agree, and otherwise a list."""
    lists = {name: [sample[name] for sample in samples] for name in samples[0]}
    return {name: torch.stack(each) if len({one.shape for one in each}) == 1 else each for name, each in lists.items()}
