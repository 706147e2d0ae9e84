"""A pipeline's transformers components, loaded from their folders and moved to the device one by one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch.utils._pytree import tree_map_only

from mm_assets.encoders.checkpoints import Part
from mm_assets.encoders.devices import Resident


def load_component(class_name: str, part: Part, dtype: torch.dtype | str | None = None) -> Any:
    """A network if there is a `dtype`, where `auto` is the one that it was saved in. Else a tokenizer or processor."""
    paths = [part.repository.path(file) for file in part.files]
    load = getattr(transformers, class_name).from_pretrained
    with quiet(transformers.utils.logging):
        if dtype is None:
            loaded = load(paths[0].parent, local_files_only=True)
            return _sound_tokenizer(loaded, part) if hasattr(loaded, "backend_tokenizer") else loaded
        network, report = load(
            paths[0].parent,
            local_files_only=True,
            dtype=dtype,
            use_safetensors=paths[-1].suffix == ".safetensors",
            output_loading_info=True,
        )
    if report["missing_keys"]:
        raise ValueError(f"the weights of its {part.subfolder} lack {min(report['missing_keys'])}")
    return network.eval().requires_grad_(False)


def _sound_tokenizer(tokenizer: Any, part: Part) -> Any:
    """transformers 5 builds a tokenizer by its class's rules, and raises nothing where the files do not fit those."""
    if _drops_spaces(tokenizer) and part.file("tokenizer.json") in part.files:
        # Llama 3's byte-level file names the class of Llama 2. The plain class keeps the file's own pre-tokenizer.
        folder = part.repository.path(part.files[0]).parent
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
            folder, local_files_only=True, padding_side=tokenizer.padding_side
        )
    if _drops_spaces(tokenizer):
        raise ValueError(f"its {part.subfolder} would drop every space: it has a byte-level vocabulary under Metaspace")
    ids = tokenizer.encode("a photo", add_special_tokens=False)
    if not ids or tokenizer.unk_token_id in ids:
        raise ValueError(f"its {part.subfolder} knows no words, so its vocabulary is missing or of another kind")
    return tokenizer


def _drops_spaces(tokenizer: Any) -> bool:
    """Metaspace writes a space as ▁, and a byte-level vocabulary knows it only as Ġ."""
    backend = tokenizer.backend_tokenizer
    is_byte_level = backend.model.token_to_id("Ġ") is not None and backend.model.token_to_id("▁") is None
    return is_byte_level and "Metaspace" in repr(backend.pre_tokenizer)


class OnDemand(Resident[torch.nn.Module]):
    """A network that goes to the device when it is called, whoever calls it, and takes its arguments along."""

    alone = False
    """Whether the other models leave the device each time, because memory has run out beside them."""

    def __init__(self, module: torch.nn.Module, device: torch.device, partners: Sequence[OnDemand] = ()) -> None:
        """`partners` run in turn with it for every batch, so they stay on the device for as long as memory lasts."""
        super().__init__(module, device)
        self._partners = partners
        module.register_forward_pre_hook(self._arrive, with_kwargs=True)

    def _arrive(self, module: torch.nn.Module, *arguments: Any) -> Any:
        if self.alone:
            self.evict_others()
        self.on_device(self._partners)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), arguments)


@contextmanager
def quiet(logging: Any) -> Iterator[None]:
    """transformers and diffusers draw a bar for each load, and log the rest of each caption that they cut."""
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()
