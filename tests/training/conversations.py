"""Conversations and real tokenizers for the tests."""

from functools import cache

from mm_assets.sources.conversations import parse_conversation

# Byte-level BPE without special tokens, Unigram, BPE with a chat template, and WordPiece.
GPT2, T5, SMOL, BERT = "gpt2", "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct", "bert-base-cased"


@cache
def tokenizer(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def record(*texts, **columns):
    turns = [{"from": ("human", "gpt")[number % 2], "value": text} for number, text in enumerate(texts)]
    return {"conversations": turns, **columns}


def conversation(*texts, **columns):
    media = {kind: ["file"] * "".join(texts).count(f"<{kind}>") for kind in ("image", "video")}
    return parse_conversation(record(*texts, **media, **columns), img_tags=True)[0]
