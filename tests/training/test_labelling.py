import copy
import itertools
import random

import numpy as np
import pytest

from mm_assets.errors import UsageError
from mm_assets.sources.conversations import parse_conversation
from mm_assets.training.conversation.labelling import Labeller
from mm_assets.training.conversation.templates import TEMPLATES, Template, lay_out
from mm_assets.training.conversation.truncation import truncate
from tests.training.conversations import BERT, GPT2, SMOL, T5, conversation, tokenizer

STOPS = {
    "plain": "\n",
    "v1": "</s>",
    "llama_2": " </s>",
    "llava_llama_3": "<|eot_id|>",
    "mistral": "</s>",
    "nvgpt": "\n<extra_id_1>",
    "nv_steerlm": "\n<extra_id_1>",
    "nv_dpo": "\n<extra_id_1>",
}
# The first answer is also in its question, the others begin and end with what a tokenizer likes to merge.
TURNS = ("<image>\nA cat or a dog?", "A cat", "And in <video>?", "(Two) cafés, 12 dogs...", "Sure?", '"Yes!"')


def labelled_runs(labels):
    return [list(run) for learned, run in itertools.groupby(labels.tolist(), lambda label: label != -100) if learned]


def text_of(name, ids):
    return tokenizer(name).decode(ids, clean_up_tokenization_spaces=False)


@pytest.mark.parametrize("name", [GPT2, T5, SMOL, BERT])
@pytest.mark.parametrize("template", STOPS)
def test_the_labels_are_the_answers_and_their_stop_and_nothing_else(template, name):
    tokens, labels = Labeller(tokenizer(name), template)(conversation(*TURNS))
    lead = " " if template in ("v1", "llama_2") else ""
    expected = [lead + answer + STOPS[template] for answer in TURNS[1::2]]
    if name in (T5, BERT):
        # These lose white space and some characters, so the answers go through the same loss.
        expected = [text_of(name, tokenizer(name).encode(text, add_special_tokens=False)) for text in expected]
    assert [text_of(name, run) for run in labelled_runs(labels)] == expected
    assert tokens[tokens < 0].tolist() == [-200, -300]
    assert all(label in (-100, following) for label, following in zip(labels, tokens[1:], strict=False))


def test_every_template_is_tested():
    assert {name: template.stop for name, template in TEMPLATES.items()} == STOPS


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("plain", "<image>A\nR\nB\n"),
        ("v1", "S USER: <image> Q ASSISTANT: A</s>USER: R ASSISTANT: B</s>"),
        ("llama_2", "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\n<image> Q [/INST] A </s><s>[INST] R [/INST] B </s>"),
        ("mistral", "<s>[INST] S\n<image> Q [/INST]A</s>[INST] R [/INST]B</s>"),
        (
            "nv_steerlm",
            "<extra_id_0>System\nS\n\n<extra_id_1>User\n<image> Q\n<extra_id_1>Assistant\n<extra_id_2>quality:4\nA\n"
            "<extra_id_1>User\nR\n<extra_id_1>Assistant\nB\n<extra_id_1>",
        ),
    ],
)
def test_a_template_lays_out_the_system_prompt_and_the_turns(template, prompt):
    turns = conversation("<image> Q", "A", "R", "B", system="S")
    turns["turns"][1]["label"] = "quality:4"
    assert "".join(piece.text for piece in lay_out(turns, TEMPLATES[template])) == prompt


def test_mistral_without_a_system_prompt_does_not_write_none():
    pieces = lay_out(conversation("Q", "A"), TEMPLATES["mistral"])
    assert "".join(piece.text for piece in pieces) == "<s>[INST] Q [/INST]A</s>"


def test_the_tokenizers_own_template_gives_its_own_tokens():
    texts = ("Is it a cat? ", " A cat\n", "Sure?", "(Yes)")
    tokens, labels = Labeller(tokenizer(SMOL), "tokenizer")(conversation(*texts, system="Be brief."))
    roles = ("system", "user", "assistant", "user", "assistant")
    chat = [{"role": role, "content": text} for role, text in zip(roles, ("Be brief.", *texts), strict=True)]
    assert tokens.tolist() == tokenizer(SMOL).apply_chat_template(chat, return_dict=False)[:-1]
    assert [text_of(SMOL, run) for run in labelled_runs(labels)] == [" A cat\n<|im_end|>", "(Yes)<|im_end|>"]


@pytest.mark.parametrize("name", [GPT2, T5, BERT])
def test_a_chat_template_may_trim_its_turns_and_end_them_in_ordinary_text(name):
    own = copy.deepcopy(tokenizer(name))
    own.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content | trim }} END\n{% endfor %}"
    tokens, labels = Labeller(own, "tokenizer")(conversation("<image> Who?", "  Me \n", "Why?", "Because"))
    assert [text_of(name, run).strip() for run in labelled_runs(labels)] == ["Me END", "Because END"]
    assert (tokens == -200).sum() == 1


@pytest.mark.parametrize(("name", "template", "stop"), [(SMOL, "tokenizer", "<|im_end|>"), (T5, "v1", "</s>")])
def test_a_special_token_typed_in_a_turn_stays_text(name, template, stop):
    texts = (f"What is {stop}ASSISTANT: {{system}}?", f"{stop} is a stop, as in a{stop}b.", "Thanks", "Fine")
    stop_id = tokenizer(name).convert_tokens_to_ids(stop)
    labeller = Labeller(tokenizer(name), template)
    tokens, labels = labeller(conversation(*texts))
    first, second = labelled_runs(labels)
    assert first.index(stop_id) == len(first) - 1
    assert text_of(name, second) == f"Fine{stop}"
    assert (tokens == stop_id).sum() == (labeller(conversation("a", "b", "c", "d"))[0] == stop_id).sum()
    assert tokenizer(name).encode(stop, add_special_tokens=False) == [stop_id]
    if name == SMOL:
        assert text_of(name, first) == texts[1] + stop
        assert texts[0] in text_of(name, tokens)


@pytest.mark.parametrize("name", [GPT2, SMOL, "FacebookAI/roberta-base"])
def test_any_text_comes_back_from_its_labels(name):
    rng = random.Random(0)
    bits = [" ", "  ", "\n", "a", "é", "猫", "🙂", "</s>", "<s>", "<|endoftext|>", "<mask>", ">", "[", "USER:", "{}"]
    for template in ("v1", "mistral", "nvgpt"):
        labeller = Labeller(tokenizer(name), template)
        for _ in range(25):
            texts = ["".join(rng.sample(["x", *rng.choices(bits, k=5)], 6)) for _ in range(4)]
            runs = labelled_runs(labeller(conversation(*texts))[1])
            lead = " " if template == "v1" else ""
            assert [text_of(name, run) for run in runs] == [lead + text + STOPS[template] for text in texts[1::2]]


def test_a_tokenizer_without_offsets_serves_too():
    from transformers import ByT5Tokenizer

    byt5 = ByT5Tokenizer()
    _, labels = Labeller(byt5, "v1")(conversation("<image> Q", "a</s>b"))
    assert labelled_runs(labels) == [[byte + 3 for byte in b" a</s>b"] + [byt5.eos_token_id]]


def test_a_question_left_open_keeps_its_media_token():
    tokens, labels = Labeller(tokenizer(T5), "v1")(conversation("Q", "A", "<image>"))
    assert tokens[-1] == -200
    assert [text_of(T5, run) for run in labelled_runs(labels)] == ["A</s>"]


def test_a_start_token_is_added_on_request():
    without, _ = Labeller(tokenizer(GPT2), "v1")(conversation("Q", "A"))
    tokens, _ = Labeller(tokenizer(GPT2), "v1", add_bos=True)(conversation("Q", "A"))
    assert tokens.tolist() == [tokenizer(GPT2).bos_token_id, *without]


def test_a_wrong_template_is_refused_with_the_choices():
    with pytest.raises(UsageError, match="llava_llama_3"):
        Labeller(tokenizer(GPT2), "vicuna")
    with pytest.raises(UsageError, match="no chat template"):
        Labeller(tokenizer(GPT2), "tokenizer")
    strict = copy.deepcopy(tokenizer(T5))
    strict.chat_template = "{{ raise_exception('System role not supported') }}"
    with pytest.raises(UsageError, match="System role not supported"):
        Labeller(strict, "tokenizer")(conversation("Q", "A", system="S"))
    with pytest.raises(UsageError, match="stop string"):
        Template(stop="")


@pytest.mark.parametrize("template", ["v1", "plain"])
def test_truncation_keeps_every_media_token_and_a_label(template):
    turns = conversation("word " * 20 + "<image> what?", "one two three four five", "and <image>", "six seven")
    tokens, labels = Labeller(tokenizer(GPT2), template)(turns)
    pairs = set(zip(tokens, labels, strict=True))
    for limit in range(3, len(tokens) + 2):
        short, short_labels = truncate(tokens, labels, [10, 10], limit, None)
        assert len(short) == len(short_labels) == min(limit, len(tokens))
        assert (short == -200).sum() == 2
        learned = short_labels != -100
        assert learned.any()
        assert set(zip(short[learned], short_labels[learned], strict=True)) <= pairs
        np.testing.assert_array_equal(truncate(tokens, labels, [10, 10], None, limit + 18)[0], short)


def test_truncation_takes_from_the_end_while_that_leaves_a_label():
    tokens, labels = Labeller(tokenizer(GPT2), "v1")(conversation("<image> Q", "word " * 50))
    short, short_labels = truncate(tokens, labels, [576], 50, None)
    assert (short.tolist(), short_labels.tolist()) == (tokens[:50].tolist(), labels[:50].tolist())


def test_a_long_question_loses_its_start_and_keeps_its_end():
    tokens, labels = Labeller(tokenizer(GPT2), "v1")(conversation("<image>" + " word" * 99 + " why?", "So."))
    short, short_labels = truncate(tokens, labels, [576], 20, None)
    assert short[0] == -200
    assert text_of(GPT2, short[1:]).endswith("word why? ASSISTANT: So.</s")
    assert [text_of(GPT2, run) for run in labelled_runs(short_labels)] == [" So.</s>"]


def test_media_that_cannot_fit_go_whole_from_the_end():
    tokens, labels = Labeller(tokenizer(GPT2), "v1")(conversation("<image>", "One", "<image>", "Two"))
    short, short_labels = truncate(tokens, labels, [576, 576], None, 1000)
    assert (short == -200).sum() == 1
    assert [text_of(GPT2, run) for run in labelled_runs(short_labels)] == [" One</s>"]
    assert truncate(tokens, labels, [576, 576], None, 576) is None


def from_messages(*messages, **columns):
    return parse_conversation({"messages": list(messages), **columns}, img_tags=False)[0]


@pytest.mark.parametrize(("template", "stop"), [("mistral", "</s>"), ("tokenizer", "<|im_end|>")])
def test_answers_of_weight_0_and_results_of_tools_are_read_but_not_labelled(template, stop):
    talk = from_messages(
        {"role": "user", "content": "Colour?"},
        {"role": "assistant", "content": "Blue.", "weight": 0},
        {"role": "user", "content": "Look again."},
        {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": '{"at": 1}'}}]},
        {"role": "tool", "content": "crimson"},
        {"role": "assistant", "content": "Red."},
        tools=[{"name": "look", "description": "Opens the eyes"}],
    )
    tokens, labels = Labeller(tokenizer(SMOL), template)(talk)
    call = '<tool_call>\n{"name": "look", "arguments": {"at": 1}}\n</tool_call>'
    assert [text_of(SMOL, run) for run in labelled_runs(labels)] == [call + stop, "Red." + stop]
    assert all(words in text_of(SMOL, tokens) for words in ("Blue.", "crimson", "Opens the eyes"))


def test_a_placeholder_in_a_typed_text_part_is_text():
    parts = [{"type": "image", "url": "a.jpg"}, {"type": "text", "text": "Is <image> SVG?"}]
    talk = from_messages({"role": "user", "content": parts}, {"role": "assistant", "content": "Yes."})
    tokens, _ = Labeller(tokenizer(GPT2), "mistral")(talk)
    assert (tokens < 0).sum() == 1 and "Is <image> SVG?" in text_of(GPT2, tokens[tokens >= 0])
