"""Reading a dataset for training: random access to its samples, and a loader for each task.

Each name is imported when it is first used, so one loader does not cost the libraries of the others.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mm_assets.training.clip import clip_loader, zero_shot_image_loader, zero_shot_text_loader
    from mm_assets.training.control import control_loader
    from mm_assets.training.conversation import conversation_loader
    from mm_assets.training.diffusion import diffusion_loader
    from mm_assets.training.loader import Loader
    from mm_assets.training.patches import patchify, unpatchify
    from mm_assets.training.samples import open_dataset

__all__ = [
    "Loader",
    "clip_loader",
    "control_loader",
    "conversation_loader",
    "diffusion_loader",
    "open_dataset",
    "patchify",
    "unpatchify",
    "zero_shot_image_loader",
    "zero_shot_text_loader",
]

_MODULES = {
    "Loader": "loader",
    "clip_loader": "clip",
    "control_loader": "control",
    "conversation_loader": "conversation",
    "diffusion_loader": "diffusion",
    "open_dataset": "samples",
    "patchify": "patches",
    "unpatchify": "patches",
    "zero_shot_image_loader": "clip",
    "zero_shot_text_loader": "clip",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
