"""From a recipe to its pipeline."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from mm_assets.encoders.pipelines import NamedPipeline, named_pipeline, planned_pipeline, require_bridge_reads, settled
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import read_plan
from mm_assets.engine.running import output_of
from mm_assets.engine.stage import Stage
from mm_assets.errors import MMAssetsError, RecipeError
from mm_assets.recipe import Recipe
from mm_assets.recipe.built_ins import HASH
from mm_assets.recipe.columns import Column, depending_on, in_order
from mm_assets.shards.names import origin_of, taken_names
from mm_assets.sources.conversations import MEDIA_KINDS, TURN_COLUMNS
from mm_assets.sources.lookups import folded
from mm_assets.stages.captions import Captions
from mm_assets.stages.column import MadeColumn
from mm_assets.stages.conditions import condition_stages
from mm_assets.stages.conversations import Conversations
from mm_assets.stages.duplicates import Duplicates, compared_column
from mm_assets.stages.packed_shards import PackedShards
from mm_assets.stages.pictures import Pictures
from mm_assets.stages.raw_parquet import RawParquet
from mm_assets.stages.scenes import Scenes
from mm_assets.stages.text_embeddings import TextEmbeddings
from mm_assets.stages.video_latents import VideoLatents

# A column's name is also that of an asset, of an op among the recipe's jobs, and of a folder in `work/`.
_OURS = ("plan", "dataset", "build", "build_shards", "publish", "locks", "staging", "mending")


def pipeline(recipe: Recipe) -> Pipeline:
    """Reads no source and runs none of the user's code. The result's recipe has the keys that `model` sets."""
    return _pipeline(recipe, named_pipeline(recipe))


def pipeline_for_erasing(recipe: Recipe) -> Pipeline:
    """A takedown cannot wait for a `model` that has been moved or withdrawn, so the stored plan stands in for it."""
    if not recipe.model:
        return pipeline(recipe)
    with suppress(MMAssetsError):
        return pipeline(recipe)
    plan = read_plan(output_of(recipe))
    with suppress(RecipeError):
        if named := planned_pipeline(plan.models if plan else {}):
            return _pipeline(recipe, named)
    # Erasing removes the whole folder in `work/` of each stage that this one lacks.
    return pipeline(recipe.model_copy(update={"model": None, "revision": None, "layout": "plain"}))


def _pipeline(recipe: Recipe, named: NamedPipeline | None) -> Pipeline:
    recipe = settled(recipe, named) if named else recipe
    require_bridge_reads(recipe, named)
    if recipe.duplicates == "near":
        recipe = _with_hash(recipe)
    stages: list[Stage] = [RawParquet(recipe)]
    if recipe.media.scenes:
        stages.append(Scenes(recipe, stages[-1]))
    early, late = _column_order(recipe)
    order = [*early, *late]
    for name in early:
        stages.append(MadeColumn(recipe, stages[-1], name, order))
    if recipe.duplicates:
        stages.append(Duplicates(recipe, stages[-1]))
    for name in late:
        stages.append(MadeColumn(recipe, stages[-1], name, order))
    chosen = stages[-1]
    if not recipe.has_captions:
        stages.append(Conversations(recipe, chosen))
    elif recipe.task == "diffusion":
        captions = Captions(recipe, chosen)
        stages += [captions, TextEmbeddings(recipe, captions, named), VideoLatents(recipe, chosen, named)]
        stages += condition_stages(recipe, chosen, named)
    else:
        stages += [Captions(recipe, chosen), Pictures(recipe, chosen)]
    stages.append(PackedShards(recipe, stages))
    _require_free_names(recipe, stages)
    return Pipeline(recipe, stages)


def _with_hash(recipe: Recipe) -> Recipe:
    if recipe.columns.get(HASH, hashing := Column(use=HASH, store=False)).use != HASH:
        raise RecipeError(f"The column `{HASH}` has the name of one that `duplicates: near` makes. Give it another.")
    return recipe.model_copy(update={"columns": recipe.columns | {HASH: recipe.columns.get(HASH, hashing)}})


def _column_order(recipe: Recipe) -> tuple[list[str], list[str]]:
    """The columns form a chain. Those that a filter reads go first, so none is computed for a row that is dropped.

    A model's captions cost most, so they and the columns that need them come in a second part, after `duplicates`.
    """
    columns, compared = recipe.columns, compared_column(recipe)
    order = in_order(columns, recipe.filters.columns)
    captions = {name for name, column in columns.items() if column.use == "caption"}
    captions.update(recipe.made_captions if recipe.duplicates else ())
    # Copies may be told by their captions.
    needed = [name for name in captions if compared in depending_on(columns, [name])]
    late = depending_on(columns, captions.difference(needed))
    return [name for name in order if name not in late], [name for name in order if name in late]


def _require_free_names(recipe: Recipe, stages: Sequence[Stage]) -> None:
    source, assets = recipe.source, (stage.name for stage in stages if not isinstance(stage, MadeColumn))
    taken = dict.fromkeys(taken_names(recipe).difference(recipe.made_captions), "a field of the samples or batches")
    taken |= dict.fromkeys((*_OURS, *assets), "an asset, job or folder of the build")
    if recipe.duplicates:
        taken[f"find_{Duplicates.name}"] = "a job of the build"
    for name in (name for name, column in recipe.columns.items() if column.use == "caption"):
        if origin_of(name) in source.keep:
            raise RecipeError(
                f"source.keep names `{origin_of(name)}`, which marks a model's captions. Rename that column."
            )
        taken[folded(origin_of(name))] = f"the mark of the model's captions in `{name}`"
    for key in ("media", "key", "hint", "start", "end"):
        taken[folded(getattr(source, key) or "")] = f"the column of source.{key}"
    if not recipe.has_captions:
        taken |= dict.fromkeys((*TURN_COLUMNS, *MEDIA_KINDS, "system"), "a column of the conversations")
    if "hint_digest" in source.keep and "hint_digest" in taken:
        raise RecipeError("source.keep names `hint_digest`, which is a field of the samples. Rename that column.")
    for name in recipe.columns:
        if folded(name) in taken:
            raise RecipeError(f"The column `{name}` has the name of {taken[folded(name)]}. Give it another.")
        taken[folded(name)] = f"the column `{name}`, but for its spelling"
