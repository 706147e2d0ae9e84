"""One message for the many ways in which a model's files can be damaged."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from contextlib import contextmanager

from mm_assets.encoders.devices import Shortage, is_out_of_memory
from mm_assets.errors import MMAssetsError, RecipeError


@contextmanager
def reading(model: str) -> Iterator[None]:
    """safetensors, tokenizers, torch and diffusers each raise their own type, down to a bare Exception."""
    try:
        yield
    except MMAssetsError:
        raise
    except pickle.UnpicklingError as error:
        raise RecipeError(
            f"The weights of {model} are damaged, or hold more than tensors, and were not loaded. "
            "Get them again, as safetensors if you can."
        ) from error
    except Exception as error:
        if is_out_of_memory(error):
            raise Shortage.of(error).error(
                f"Out of memory while loading {model}. Use a larger machine or a smaller model."
            ) from error
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise RecipeError(f"{model} cannot be loaded: {cause}. Check its files, or get them again.") from error
