"""Made columns with the names that a conversation's source, samples and batches may use too."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mm_assets.errors import RecipeError, UsageError
from mm_assets.training import conversation_loader, open_dataset
from tests.columns import values, with_columns
from tests.training import processors
from tests.training.conversations import GPT2, tokenizer

NAMES = ("tools", "inputs", "images", "videos", "audio", "audios")
TOOLS = '[{"name": "add", "parameters": {}}]'


def project_with(tmp_path, names, use, **cells):
    """`cells` are more columns of the source, whose two rows have a picture each."""
    project = with_columns(tmp_path, dict.fromkeys(names, use), "conversation", rows=2)
    table = pq.read_table(project.folder / "rows.parquet")
    pq.write_table(pa.table(table.to_pydict() | cells), project.folder / "rows.parquet")
    return project


def test_numbers_under_these_names_are_stored_beside_the_conversation(tmp_path):
    built = project_with(tmp_path, (*NAMES, "usual"), "mine:brightness", functions=[TOOLS, None]).build()
    sample = open_dataset(built.path)["row-0"]
    assert all(values(built, name) == values(built, "usual") for name in NAMES)
    assert sample["json"]["tools"] == sample["json"]["usual"] and sample["tools"][0]["function"]["name"] == "add"


def test_arrays_under_these_names_are_refused_only_where_a_field_would_replace_them(tmp_path):
    path = project_with(tmp_path, NAMES, "mine:colour", functions=[None, TOOLS]).build().path
    samples = open_dataset(path)
    [batch] = conversation_loader(path, 2, tokenizer=tokenizer(GPT2), image_size=16)
    assert all(samples["row-0"][name].shape == (3,) and batch[name].shape == (2, 3) for name in NAMES)
    with pytest.raises(UsageError, match=r"'row-1' .* has its own `tools`, and an array column of that name"):
        samples["row-1"]
    with pytest.raises(UsageError, match="has an array column `inputs`"):
        conversation_loader(path, 2, processor=processors.qwen())


@pytest.mark.parametrize(
    ("name", "cell"), [("Images", ["media/1.bmp"]), ("videos", "a.mp4"), ("audio", "a.wav"), ("tools", TOOLS)]
)
def test_a_source_whose_conversations_use_the_column_is_refused(tmp_path, name, cell):
    project = project_with(tmp_path, [name], "mine:brightness", **{name.lower(): [None, cell]})
    with pytest.raises(RecipeError, match=f"`{name}` has the name of a column of the source that is part of the conv"):
        project.build()


@pytest.mark.parametrize("name", ["images", "tools", "inputs"])
def test_a_source_column_of_plain_values_is_filled_as_any_other(tmp_path, name):
    found = values(project_with(tmp_path, [name], "mine:brightness", **{name: [None, -1]}).build(), name)
    assert found["row-0"] > 0 and found["row-1"] == -1
