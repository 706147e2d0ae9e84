"""What kind of model a repository holds and which of its files an encoder needs, told from its JSON files alone."""

from __future__ import annotations

import importlib.util
import itertools
import posixpath
import re
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from mm_assets.encoders.architectures import ARCHITECTURES
from mm_assets.encoders.repositories import Repository
from mm_assets.errors import MMAssetsError, RecipeError
from mm_assets.grid import Grid

T5_FAMILY = ("t5", "mt5", "umt5")
# The diffusers pipelines that run T5 as mm-assets does. The tests compare each with its own `encode_prompt`.
TESTED_PIPELINES = (
    "AnyFlowFARPipeline",
    "AnyFlowPipeline",
    "AuraFlowPipeline",
    "ChronoEditPipeline",
    "Cosmos2TextToImagePipeline",
    "Cosmos2VideoToWorldPipeline",
    "CosmosTextToWorldPipeline",
    "CosmosVideoToWorldPipeline",
    "HeliosPipeline",
    "HeliosPyramidPipeline",
    "Kandinsky3Img2ImgPipeline",
    "Kandinsky3Pipeline",
    "LTXConditionPipeline",
    "LucyEditPipeline",
    "MochiPipeline",
    "SkyReelsV2DiffusionForcingImageToVideoPipeline",
    "SkyReelsV2DiffusionForcingPipeline",
    "SkyReelsV2DiffusionForcingVideoToVideoPipeline",
    "SkyReelsV2ImageToVideoPipeline",
    "SkyReelsV2Pipeline",
    "WanAnimatePipeline",
    "WanImageToVideoPipeline",
    "WanPipeline",
    "WanVACEPipeline",
    "WanVideoToVideoPipeline",
)

_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_COSMOS_NAME = re.compile(r"(?<![A-Za-z])([CD])(?:V(\d+)x|I)(\d+)x\d+")
_VOCABULARIES = (("tokenizer.json",), ("spiece.model",), ("tokenizer.model",), ("vocab.json", "merges.txt"))
_BESIDE_NETWORKS = (*_TOKENIZER_SETTINGS, "preprocessor_config.json", *itertools.chain(*_VOCABULARIES))


@dataclass(frozen=True)
class Part:
    """One folder of a repository, and the files in it that shape the result."""

    repository: Repository
    subfolder: str
    config: dict[str, Any]
    files: tuple[str, ...]

    def file(self, name: str) -> str:
        return posixpath.join(self.subfolder, name)

    def version(self) -> dict[str, str]:
        version = self.repository.version(self.files)
        # One commit can hold several models. A digest is of this model alone, wherever it lies.
        return {**version, "subfolder": self.subfolder} if "commit" in version and self.subfolder else version


def find_t5(repository: Repository, subfolder: str | None) -> Part:
    subfolder = _clean(subfolder) if subfolder else _pipeline_folder(repository, "text_encoder")
    is_pinned = posixpath.join(subfolder, "config.json") in repository.memo.get("json", {})
    config = _config(repository, subfolder, "a T5, Flan-T5 or UMT5")
    if config.get("model_type") not in T5_FAMILY:
        found = config.get("model_type") or config.get("_class_name") or "an unknown kind"
        raise RecipeError(
            f"{repository.name} holds a model of type {found}. Set text_encoder.model to a T5, Flan-T5 or UMT5, "
            "or text_encoder.subfolder to where one is."
        )
    # The memo of a pinned hub model may lack model_index.json, and a build with nothing to do must work offline.
    # Loading the encoder checks again, and fails if the file cannot be fetched.
    index = None
    with suppress(MMAssetsError) if is_pinned else nullcontext():
        index = repository.pipeline_index(subfolder)
    require_tested_pipeline(repository.name, index)
    weights = _weights(repository, subfolder, ("model.safetensors", "pytorch_model.bin"), is_encoder_weight)
    return Part(repository, subfolder, config, (posixpath.join(subfolder, "config.json"), *weights))


def require_tested_pipeline(model: str, index: dict[str, Any] | None) -> None:
    """`index` is the model_index.json of the pipeline that the T5 belongs to, or None for a T5 on its own."""
    if index is None:
        return
    pipeline = index.get("_class_name") or "pipeline that names no class"
    if pipeline == "MochiPipeline" and index.get("force_zeros_for_empty_prompt"):
        pipeline += " with force_zeros_for_empty_prompt"
    if pipeline not in TESTED_PIPELINES:
        raise RecipeError(
            f"The T5 of {model} belongs to a {pipeline}, whose way of running T5 has not been tested. Many pipelines "
            "attend to padding, change the caption or add a second encoder, so the stored embeddings could be far "
            "from what the model expects. Name the pipeline under the recipe's `model:` key (docs/models.md). "
            "If your trainer takes plain T5 states, name a T5 outside any pipeline."
        )


def is_encoder_weight(name: str) -> bool:
    return not name.startswith(("decoder.", "lm_head."))


def find_tokenizer(repository: Repository, model_subfolder: str) -> Part:
    # A pipeline pairs text_encoder_2 with tokenizer_2.
    for subfolder in (model_subfolder.replace("text_encoder", "tokenizer"), model_subfolder, "", "tokenizer"):
        for vocabulary in ("tokenizer.json", "spiece.model"):
            files = [posixpath.join(subfolder, name) for name in (*_TOKENIZER_SETTINGS, vocabulary)]
            if repository.has(files[-1]):
                config = repository.read_json(files[0]) if repository.has(files[0]) else {}
                kept = {"tokenizer_class": config.get("tokenizer_class")}
                return Part(repository, subfolder, kept, tuple(filter(repository.has, files)))
    raise repository.lacks("tokenizer.json or spiece.model", "Set text_encoder.tokenizer to the model's tokenizer.")


def find_cosmos(repository: Repository, subfolder: str | None) -> tuple[Part, Grid | None] | None:
    """A Cosmos tokenizer in TorchScript, and its grid if a name gives that away."""
    subfolder = _clean(subfolder or "")
    encoder, config_file = (posixpath.join(subfolder, name) for name in ("encoder.jit", "config.json"))
    if not repository.has(encoder):
        return None
    config = _loose_config(repository, config_file) if repository.has(config_file) else {}
    part = Part(repository, subfolder, config, (encoder,))
    names = (str(config), subfolder, posixpath.basename(repository.name.rstrip("/")))
    match = next(filter(None, map(_COSMOS_NAME.search, names)), None)
    if match is None:
        return part, None
    if match[1] == "D":
        raise RecipeError(f"{repository.name} gives discrete tokens, not latents. Use a CV or CI tokenizer.")
    return part, Grid(spatial=int(match[3]), temporal=int(match[2] or 1), channels=16)


def _loose_config(repository: Repository, file: str) -> dict[str, Any]:
    """A Cosmos config.json is only searched for the model's name, so it need not be valid JSON."""
    try:
        return repository.read_json(file)
    except RecipeError:
        config = {"text": repository.path(file).read_text(errors="replace")}
    if "json" in repository.memo:
        # As `read_json` does for a hub model, so that the next build needs neither the network nor the file.
        repository.memo["json"][file] = config
    return config


def cosmos_statistics(part: Part, grid: Grid | None) -> dict[str, str]:
    """The files of statistics that a Cosmos tokenizer ships: its `statistics`, and perhaps `still_statistics`."""
    clips, stills = "mean_std.pt", "image_mean_std.pt"
    has_clips, has_stills = (part.repository.has(part.file(name)) for name in (clips, stills))
    if has_stills and grid and grid.temporal == 1:
        return {"statistics": stills}
    return {"statistics": clips, **({"still_statistics": stills} if has_stills else {})} if has_clips else {}


def find_autoencoder(repository: Repository, subfolder: str | None) -> Part:
    subfolder = _clean(subfolder) if subfolder else _pipeline_folder(repository, "vae")
    config = _config(repository, subfolder, "a Cosmos encoder.jit or a diffusers VAE")
    if config.get("_class_name") not in ARCHITECTURES:
        found = config.get("_class_name") or config.get("model_type") or "an unknown kind"
        raise RecipeError(
            f"{repository.name} holds a model of type {found}. Set video_encoder.model to dct, a Cosmos encoder.jit or "
            f"one of {', '.join(ARCHITECTURES)}; or wrap this one in a factory (module:function)."
        )
    if importlib.util.find_spec("diffusers") is None:
        raise RecipeError(f"{repository.name} needs diffusers. Run: pip install diffusers accelerate")
    names = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")
    files = (posixpath.join(subfolder, "config.json"), *_weights(repository, subfolder, names, lambda name: True))
    return Part(repository, subfolder, config, files)


def _clean(subfolder: str) -> str:
    return "/".join(name for name in subfolder.split("/") if name not in ("", "."))


def _pipeline_folder(repository: Repository, component: str) -> str:
    if not repository.has("model_index.json"):
        return ""
    index = repository.read_json("model_index.json")
    if component == "text_encoder":
        # Flux and Stable Diffusion 3 have CLIP first and their T5 after it. Finding it gives the right refusal.
        return next(
            (name for name in sorted(index) if name.startswith(component) and "T5" in str(index[name])), component
        )
    return component


def _config(repository: Repository, subfolder: str, wanted: str) -> dict[str, Any]:
    file = posixpath.join(subfolder, "config.json")
    if not repository.has(file):
        raise repository.lacks(file, f"It should hold {wanted}; set `subfolder` if the model lies deeper.")
    return repository.read_json(file)


def find_component(repository: Repository, folder: str) -> Part:
    """A pipeline's network of transformers, its tokenizer or its image processor."""
    if "encoder" not in folder:
        if not (files := tuple(file for name in _BESIDE_NETWORKS if repository.has(file := f"{folder}/{name}"))):
            raise repository.lacks(f"files in {folder}/", "Get the model again.")
        has_vocabulary = any(all(f"{folder}/{name}" in files for name in names) for names in _VOCABULARIES)
        if folder.startswith("tokenizer") and not has_vocabulary:
            kinds = ", or ".join(" with ".join(names) for names in _VOCABULARIES)
            raise repository.lacks(f"vocabulary in {folder}/", f"It needs {kinds}. Get the model again.")
        return Part(repository, folder, {}, files)
    if not repository.has(config := f"{folder}/config.json"):
        raise repository.lacks(config, "Get the model again.")
    weights = _weights(repository, folder, ("model.safetensors", "pytorch_model.bin"), lambda name: True)
    return Part(repository, folder, repository.read_json(config), (config, *weights))


def _weights(
    repository: Repository, subfolder: str, names: tuple[str, str], needed: Callable[[str], bool]
) -> list[str]:
    """The first of `names` that is there, whole or as an index followed by the shards that hold needed tensors."""
    for name in names:
        file = posixpath.join(subfolder, name)
        if repository.has(file):
            return [file]
        if repository.has(index := f"{file}.index.json"):
            places = repository.read_json(index).get("weight_map", {})
            shards = sorted({posixpath.join(subfolder, shard) for tensor, shard in places.items() if needed(tensor)})
            for shard in shards:
                if not repository.has(shard):
                    raise repository.lacks(shard, f"{index} names it; get the model again.")
            return [index, *shards]
    files = [posixpath.join(subfolder, name) for name in names]
    raise repository.lacks(" or ".join(files), _variant_advice(repository, files) or "Name a model with weights.")


def _variant_advice(repository: Repository, files: list[str]) -> str | None:
    """A variant has its precision before the last suffix, as in model.fp16.safetensors."""
    for file, index, precision in itertools.product(files, ("", ".index.json"), ("fp32", "bf16", "fp16")):
        stem, suffix = posixpath.splitext(file + index)
        if repository.has(variant := f"{stem}.{precision}{suffix}"):
            return (
                f"It has them only as the variant {precision}, and variants are not read. In a folder with a copy of "
                f"the model, rename {variant} to {file}{index}, and name that folder."
            )
    return None
