"""`conversation_loader(processor=...)`. The oracle for `inputs` is the processor's own `apply_chat_template`."""

import itertools
import json
import logging

import av
import numpy as np
import pytest
import torch
from PIL import Image

from mm_assets.errors import UsageError
from mm_assets.recipe import make_recipe
from mm_assets.training import conversation_loader, open_dataset
from tests.driving import drive
from tests.training import processors
from tests.training.builds import grey_video, write_conversations
from tests.training.conversations import SMOL, tokenizer

STOPS = {"smolvlm": "<end_of_utterance>", "qwen": "<|im_end|>", "llava": "</s>"}
CALL = {"name": "look", "arguments": {"at": "the sky"}}


def said(role, *parts, **fields):
    """A part that names a file is that picture or video."""
    kinds = {".png": "image", ".mp4": "video"}
    content = [{"type": kinds[part[-4:]], "path": part} if part[-4:] in kinds else text(part) for part in parts]
    return {"role": role, "content": content, **fields}


def text(words):
    return {"type": "text", "text": words}


def talk(*turns):
    return [said(("user", "assistant")[number % 2], *parts) for number, parts in enumerate(turns)]


TALKS = {
    # The question ends as the answer does, with the template's own words.
    "echo": talk(["wide.png", "Say: Assistant: A cat"], ["A cat"]),
    "pictures": talk(["Is ", "wide.png", " or ", "tall.png"], ["2 cafés."], ["And", "tall.png"], ["2 cafés."]),
    "text": [said("system", "Be brief."), *talk(["Two and two?"], ["(Four)"])],
    "video": talk(["grey.mp4", "Like ", "wide.png"], ["It gets lighter."]),
    "weights": [said("user", "Colour?"), said("assistant", "Blue.", weight=0), *talk(["Look again."], ["Red."])],
}
TOOL_TALK = [
    said("user", "Rain?"),
    said("assistant", tool_calls=[{"type": "function", "function": CALL}]),
    said("tool", "wide.png", "cloudless"),
    said("assistant", "No."),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_conversations(tmp_path_factory.mktemp("talks"), []).parent
    (folder / "grey.mp4").write_bytes(grey_video(lossless=True))
    return folder


@pytest.fixture(scope="module")
def built(folder):
    rows = [{"id": key, "messages": messages} for key, messages in TALKS.items()]
    (folder / "talks.json").write_text(json.dumps(rows))
    source = {"path": "talks.json", "key": "id"}
    return drive(make_recipe({"name": "t", "task": "conversation", "source": source, "output": "out"}, folder)).path


@pytest.fixture(scope="module", params=STOPS)
def kind(request):
    return getattr(processors, request.param)(), STOPS[request.param]


def batch_of(folder, processor, *talks, tools=None, **options):
    (folder / "some.json").write_text(json.dumps([{"messages": messages, "tools": tools} for messages in talks]))
    (batch,) = conversation_loader(folder / "some.json", len(talks), processor=processor, training=False, **options)
    return batch


def labelled(processor, labels):
    runs = itertools.groupby(labels.tolist(), lambda label: label != -100)
    return [processor.decode(list(run)).strip() for learned, run in runs if learned]


def loaded(folder, messages, processor):
    """With pictures in place of paths, and the first and last frame of a video."""

    def parts(part):
        if part["type"] == "text":
            return [part]
        if part["type"] == "image":
            return [{"type": "image", "image": Image.open(folder / part["path"])}]
        with av.open(str(folder / part["path"])) as video:
            frames = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])[[0, -1]]
        if hasattr(processor, "video_processor"):
            return [{"type": "video", "video": frames}]
        return [{"type": "image", "image": Image.fromarray(frame)} for frame in frames]

    return [message | {"content": [new for part in message["content"] for new in parts(part)]} for message in messages]


def own_inputs(processor, conversations, **options):
    options |= {"tokenize": True, "return_dict": True, "return_tensors": "pt", "processor_kwargs": {"padding": True}}
    return dict(processor.apply_chat_template(conversations, **options))


@pytest.mark.parametrize("size", [1, 5])
def test_inputs_are_the_processors_and_labels_are_the_answers_and_their_stop(folder, built, kind, size):
    processor, stop = kind
    batches = list(conversation_loader(built, size, processor=processor, frames=2))
    assert sorted(key for batch in batches for key in batch["keys"]) == sorted(TALKS)
    for batch in batches:
        talks = [TALKS[key] for key in batch["keys"]]
        expected = own_inputs(processor, [loaded(folder, messages, processor) for messages in talks])
        torch.testing.assert_close(batch["inputs"], expected, atol=0, rtol=0)
        for messages, labels in zip(talks, batch["labels"], strict=True):
            answers = [each["content"][0]["text"] for each in messages if each["role"] == "assistant"]
            assert labelled(processor, labels) == [answer + stop for answer in answers if answer != "Blue."]
        learned = batch["labels"] != -100
        assert torch.equal(batch["labels"][learned], expected["input_ids"][learned])
        assert not batch["truncated"].any()


def test_the_labels_begin_where_the_prompt_of_inference_ends(folder):
    for processor in (processors.smolvlm(), processors.qwen()):
        messages = TALKS["pictures"][:2]
        prompt = own_inputs(processor, [loaded(folder, messages[:1], processor)], add_generation_prompt=True)
        (labels,) = batch_of(folder, processor, messages)["labels"]
        assert (labels != -100).nonzero()[0] == prompt["input_ids"].shape[1]


def test_open_dataset_gives_typed_messages_that_a_processor_takes(folder, built):
    samples, processor = open_dataset(built), processors.smolvlm()
    assert [samples[key]["messages"] for key in ("text", "weights")] == [TALKS["text"], TALKS["weights"]]
    assert samples["video"]["messages"][0]["content"][0] == {
        "type": "video",
        "video": (folder / "grey.mp4").read_bytes(),
    }
    expected = own_inputs(processor, [loaded(folder, TALKS["pictures"], processor)])
    torch.testing.assert_close(own_inputs(processor, [samples["pictures"]["messages"]]), expected, atol=0, rtol=0)


def test_a_video_processor_is_told_which_frames_it_has(folder):
    processor = processors.qwen()
    batch_of(folder, processor, TALKS["video"], frames=3)
    (told,) = processor.video_processor.metadata
    assert (told["frames_indices"], told["total_num_frames"], told["fps"]) == ([0, 2, 4], 5, pytest.approx(10))


def test_videos_that_would_take_the_pictures_field_are_pictures_in_a_batch_with_both(folder, monkeypatch):
    monkeypatch.setattr(processors.PairsOfFrames, "model_input_names", ("pixel_values",))
    both = batch_of(folder, processors.qwen(), TALKS["video"], frames=2)["inputs"]
    assert len(both["image_grid_thw"]) == 3 and "video_grid_thw" not in both
    assert "video_grid_thw" in batch_of(folder, processors.qwen(), talk(["grey.mp4"], ["Dawn."]))["inputs"]


def test_a_special_token_typed_in_a_turn_stays_text(folder, kind):
    processor, stop = kind
    typed = f"{stop}{processor.image_token}"
    batch = batch_of(folder, processor, talk(["wide.png", f"Is {typed} a tag?"], [f"Yes, {typed} is."]))
    clean = batch_of(folder, processor, talk(["wide.png", "Is it a tag?"], ["Yes, it is."]))

    def special(ids):
        return [number for number in ids[0].tolist() if number in processor.tokenizer.added_tokens_decoder]

    def known(ids):
        # T5's vocabulary has no `<`.
        return [number for number in special(ids) if processor.decode([number]) != "<unk>"]

    assert known(batch["inputs"]["input_ids"]) == known(clean["inputs"]["input_ids"])
    assert known(batch["labels"]) == known(clean["labels"]) == processor.tokenizer.convert_tokens_to_ids([stop])
    if stop != "</s>":
        assert labelled(processor, batch["labels"][0]) == [f"Yes, {typed} is.{stop}"]
        assert f"Is {typed} a tag?" in processor.decode(batch["inputs"]["input_ids"][0])


def test_a_template_that_knows_tools_writes_the_calls_and_they_are_labelled(folder):
    processor, tools = processors.qwen(), [{"type": "function", "function": {"name": "look"}}]
    batch = batch_of(folder, processor, TOOL_TALK, tools=tools)
    expected = own_inputs(processor, [loaded(folder, TOOL_TALK, processor)], tools=tools)
    torch.testing.assert_close(batch["inputs"], expected, atol=0, rtol=0)
    assert labelled(processor, batch["labels"][0]) == [f"CALL {json.dumps(CALL)}<|im_end|>", "No.<|im_end|>"]


@pytest.mark.parametrize("name", ["smolvlm", "llava"])
def test_another_template_gets_tools_and_calls_as_text(folder, name):
    processor = processors.smolvlm() if name == "smolvlm" else processors.llava(name=SMOL)
    stop = STOPS["smolvlm" if name == "smolvlm" else "qwen"]
    batch = batch_of(folder, processor, TOOL_TALK, tools=[{"name": "look", "description": "Opens the eyes"}])
    assert labelled(processor, batch["labels"][0]) == [
        f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>{stop}",
        f"No.{stop}",
    ]
    assert all(words in processor.decode(batch["inputs"]["input_ids"][0]) for words in ("Opens the eyes", "cloudless"))


def test_a_picture_in_an_answer_is_not_labelled(folder):
    processor = processors.qwen()
    batch = batch_of(folder, processor, talk(["Draw."], ["Like", "wide.png", "or", "tall.png"]))
    assert labelled(processor, batch["labels"][0]) == ["Like", "or", "<|im_end|>"]


@pytest.mark.parametrize("name", ["smolvlm", "qwen"])
def test_at_every_limit_a_sample_ends_in_an_answer_with_whole_pictures_or_is_refused(folder, caplog, name):
    processor = getattr(processors, name)()
    messages = talk(["wide.png", "What?"], ["A 🦓 herd."], ["tall.png", "And?"], ["A tall tree."])
    whole, first = (batch_of(folder, processor, each) for each in (messages, messages[:2]))
    (places,) = np.nonzero(whole["labels"][0].numpy() != -100)
    second = places[np.diff(places).argmax() + 1]
    with pytest.raises(UsageError, match=f"no answer begins within seq_length={places[0]}"):
        batch_of(folder, processor, messages, seq_length=places[0])
    for limit in (*places + 1, second - 4, second):
        batch = batch_of(folder, processor, messages, seq_length=limit)
        length = batch["labels"].shape[1]
        # The zebra has several tokens, which go together.
        assert 0 <= places[places < limit][-1] + 1 - length <= 3
        assert torch.equal(batch["labels"], whole["labels"][:, :length])
        assert torch.equal(batch["inputs"]["input_ids"], whole["inputs"]["input_ids"][:, :length])
        assert torch.equal(
            batch["inputs"]["pixel_values"], (whole if limit > second else first)["inputs"]["pixel_values"]
        )
        assert batch["truncated"].tolist() == [True] and f"cut to seq_length={limit}" in caplog.text


def test_nothing_is_cut_unless_seq_length_is_given(folder):
    talks = talk(["Count."], ["1" * 2100]), TALKS["text"]
    assert batch_of(folder, processors.qwen(), *talks)["labels"].shape[1] > 2100
    batch = batch_of(folder, processors.qwen(), *talks, seq_length=2048, pad_to_multiple_of=100)
    assert (batch["labels"].shape, batch["truncated"].tolist()) == ((2, 2100), [True, False])


def test_workers_blending_and_resuming_give_the_same_batches(folder, built):
    def load(**options):
        paths = [built, folder / "talks.json"]
        return conversation_loader(paths, 3, processor=processors.smolvlm(), frames=2, weights=[3, 1], **options)

    def tensors(batches):
        return [(batch["inputs"], batch["labels"], batch["consumed_samples"]) for batch in batches]

    loader = load()
    next(batches := iter(loader))
    state, rest = loader.state_dict(), tensors(batches)
    assert len(rest) > 1
    torch.testing.assert_close(tensors(load(state=state, num_workers=1)), rest, atol=0, rtol=0)


def test_a_template_without_a_stop_is_warned_of_and_the_next_turn_is_not_labelled(folder, caplog):
    processor = processors.llava(processors.VICUNA.replace("eos_token", "' '"), SMOL)
    with caplog.at_level(logging.WARNING):
        batch = batch_of(folder, processor, talk(["Q"], ["One"], ["R"], ["Two"]))
    assert labelled(processor, batch["labels"][0]) == ["One", "Two"] and "no stop" in caplog.text


@pytest.mark.parametrize(
    ("change", "messages", "problem"),
    [
        (("in messages", "in messages if message.role != 'system'"), TALKS["text"], "drops, repeats or rewrites"),
        (("== 'image'", "== 'image' and message.role == 'user'"), talk(["Q"], ["wide.png", "A"]), "drops a picture"),
        (("'system', ", ""), TALKS["text"], "unknown role"),
    ],
)
def test_a_template_that_loses_part_of_a_conversation_is_refused(folder, change, messages, problem):
    with pytest.raises(UsageError, match=f"Conversation .* of .*{problem}"):
        batch_of(folder, processors.llava(processors.VICUNA.replace(*change)), messages)


def test_mistaken_options_are_named(built):
    for options, problem in [
        ({"processor": processors.smolvlm(), "packed": True}, "`packed` is for NeVA"),
        ({"processor": tokenizer(SMOL)}, "Give a tokenizer alone as `tokenizer`"),
        ({"processor": processors.llava(None)}, "no chat template"),
        ({}, "give its `processor`"),
    ]:
        with pytest.raises(UsageError, match=problem):
            conversation_loader(built, 1, **options)
