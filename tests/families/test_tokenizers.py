"""Tokenizers that transformers loads without a word of complaint, and that then lose a caption's content."""

import json
import shutil

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from mm_assets.errors import RecipeError
from tests import pipeline_parts as parts
from tests.families.builds import OF_TEXT, assert_same
from tests.families.oracle import Oracle
from tests.families.test_particulars import PICTURE, built
from tests.projects import Project
from tests.stages.test_conditions import model

CAPTION = {"short": "a red cat"}


def with_llama_3s_tokenizer(folder, pre_tokenizer):
    """HunyuanVideo with a byte-level vocabulary. No side is given, so it pads on the left as Llama's class does."""
    shutil.rmtree(shutil.copytree(model("hunyuan_video"), folder) / "tokenizer")
    vocabulary = parts.numbered(["<s>", "<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġc", "Ġr"])
    tokenizer = Tokenizer(models.BPE(vocabulary, [("Ġ", "c"), ("Ġ", "r")]))
    tokenizer.add_special_tokens(["<s>", "<pad>", *parts.CHAT[:3]])
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    (folder / "tokenizer").mkdir()
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "pad_token": "<pad>", "add_bos_token": True}
    (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def test_hunyuan_videos_byte_level_tokenizer_keeps_its_spaces(tmp_path):
    folder = with_llama_3s_tokenizer(tmp_path / "model", pre_tokenizers.ByteLevel(add_prefix_space=False))
    # At a token for each letter, the template alone takes about 400.
    _, batch = built(tmp_path / "p", folder, CAPTION, text_encoder={"max_tokens": 400, "precision": "fp32"})
    oracle, file = Oracle("hunyuan_video", folder), Tokenizer.from_file(str(folder / "tokenizer/tokenizer.json"))
    oracle.pipeline.tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=file, pad_token="<pad>", padding_side="left"
    )
    assert oracle.pipeline.tokenizer.tokenize("a cat") == ["a", "Ġc", "a", "t"]
    assert_same(batch, oracle.tensors(batch["captions"], PICTURE, max_sequence_length=400), OF_TEXT)


def test_a_byte_level_vocabulary_that_was_saved_with_sentencepieces_spaces_is_refused(tmp_path):
    folder = with_llama_3s_tokenizer(tmp_path / "model", pre_tokenizers.Metaspace())
    with pytest.raises(RecipeError, match="would drop every space"):
        built(tmp_path / "p", folder, CAPTION)


@pytest.mark.parametrize(
    ("folder", "files", "message"),
    [
        ("tokenizer", {}, "has no vocabulary in tokenizer/"),
        ("tokenizer", {"vocab.json": "{}"}, "has no vocabulary in tokenizer/"),
        ("tokenizer_2", {}, "has no vocabulary in tokenizer_2/"),
        ("tokenizer_2", {"vocab.json": '{"a": 0}', "merges.txt": ""}, "tokenizer_2 knows no words"),
    ],
)
def test_a_tokenizer_without_its_vocabulary_is_refused(tmp_path, folder, files, message):
    copy = shutil.copytree(model("flux"), tmp_path / "model")
    (copy / folder / "tokenizer.json").unlink()
    for name, text in files.items():
        (copy / folder / name).write_text(text)
    with pytest.raises(RecipeError, match=message):
        Project(tmp_path / "p", rows=1, model=str(copy)).build()
