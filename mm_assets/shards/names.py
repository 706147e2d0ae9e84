"""The names that a recipe's columns cannot have, because its samples or batches use them."""

from __future__ import annotations

from mm_assets.recipe import Recipe
from mm_assets.shards.columns import OWN_NAMES
from mm_assets.shards.layouts import LOG_VARIANCE, PROMPT_TENSORS

# safetensors, `webdataset` and Energon give the names with underscores a meaning.
_EVERY_TASK = "json more_tensors keys consumed_samples __metadata__ __key__ __url__ __restore_key__"
# The tensors and members of each task, and the fields of its `open_dataset` samples and of its loaders' batches.
_BY_TASK = {
    "diffusion": """
        latent text texts more_texts pth pickle safetensors
        video latents loss_mask pos_ids t5_text_embeddings t5_text_mask seq_len_q seq_len_kv image_size fps
        caption_dropped sources padding_mask max_seqlen samples_per_pack segment_ids text_segment_ids
        cu_seqlens cu_seqlens_padded cu_seqlens_kv cu_seqlens_kv_padded
    """,
    "clip": "jpg txt images",
    "control": "jpg txt png images hint",
    # Recipes may have columns named `tools` and `inputs`, so what adds those fields refuses a tensor of that name.
    "conversation": "messages tokens labels attention_mask loss_mask position_ids num_media_tiles packed_seq_params",
}
_WITH_HINT = {"diffusion": "hint_latents hint_digest"}


def taken_names(recipe: Recipe) -> set[str]:
    """Includes the JSON fields and index columns of every task, since a kept column with such a name is renamed."""
    names = {*OWN_NAMES, *_EVERY_TASK.split(), *_BY_TASK[recipe.task].split()}
    # These are taken only where a key asks for them, since recipes without it may have such columns.
    if recipe.model:
        names |= {"prompt_embeds", *PROMPT_TENSORS, "condition", "image_embeds", "hint_latents"}
    if recipe.source.hint:
        names.update(_WITH_HINT.get(recipe.task, "").split())
    return names | ({LOG_VARIANCE} if recipe.video_encoder.log_variance else set())


def origin_of(column: str) -> str:
    """The column that says which of a column's values are model-labelled."""
    return f"{column}_origin"
