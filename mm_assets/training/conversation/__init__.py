"""Conversations as batches: a Hugging Face processor's inputs, or NeVA's tokens and media, with labels."""

from mm_assets.training.conversation.collation import PackedSeqParams
from mm_assets.training.conversation.loading import conversation_loader
from mm_assets.training.conversation.templates import TEMPLATES, Template

__all__ = ["TEMPLATES", "PackedSeqParams", "Template", "conversation_loader"]
