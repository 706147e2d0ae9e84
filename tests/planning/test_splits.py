"""`source.split` and `source.group`, from the source to the trainer."""

import csv

import datasets
import networkx
import numpy as np
import pytest
import yaml
from transformers import AutoTokenizer

from mm_assets.errors import DatasetError, RecipeError
from mm_assets.shards.dataset import Dataset
from mm_assets.sources.keys import linked
from mm_assets.training import clip_loader, open_dataset
from mm_assets.training.lightning import DataModule
from tests.projects import Project, tiny_t5
from tests.sources.reading import rows_from, rows_of, write_files

GIVEN = ["train", "Training", "restval", "val", "validation", "dev", "test", " TEST "]
MEANT = ["train"] * 3 + ["val"] * 3 + ["test"] * 2


def project_with(folder, task="clip", top=None, **columns):
    project = Project(folder, task, rows=len(next(iter(columns.values()))), keyed=True, **(top or {}))
    rows = [{"id": row["id"], "media": row["file"], "caption": row["text"]} for row in project.rows]
    with open(folder / "rows.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0], *columns])
        writer.writeheader()
        writer.writerows(row | {name: cells[n] for name, cells in columns.items()} for n, row in enumerate(rows))
    project.set(source={"path": "rows.csv"})
    return project


def splits(result):
    index = Dataset(result.path).index(["key", "split"]).to_pylist()
    return [row["split"] for row in sorted(index, key=lambda row: int(row["key"].removeprefix("row-")))]


def test_a_column_gives_the_splits_and_every_reader_knows_test(tmp_path):
    project = project_with(tmp_path / "p", part=GIVEN)
    project.set(source={"split": "part"})
    result = project.build()
    assert splits(result) == MEANT

    assert sorted(sample["key"] for sample in open_dataset(result.path, "test")) == ["row-6", "row-7"]
    folder = project.out / "current"
    parts = yaml.safe_load((folder / ".nv-meta/split.yaml").read_text())["split_parts"]
    assert parts == {split: [f"{split}-00000.tar"] for split in ("train", "val", "test")}
    opened = datasets.load_dataset(str(folder), cache_dir=str(tmp_path / "cache"))
    assert sorted(opened["test"]["txt"]) == ["a photo of cat 6", "a photo of cat 7"]
    assert "2 test" in (folder / "report.html").read_text()

    options = {"micro_batch_size": 1, "tokenizer": AutoTokenizer.from_pretrained(tiny_t5()), "image_size": 16}
    assert DataModule(clip_loader, result.path, **options).test_dataloader().samples_per_epoch == 2
    assert DataModule(clip_loader, result.path, test_split="val", **options).test_dataloader().samples_per_epoch == 3


def test_changing_the_split_or_the_group_encodes_nothing(tmp_path):
    project = project_with(tmp_path / "p", "diffusion", {"validation": 0.4}, part=GIVEN, film="aabbccdd")
    first = project.build()
    assert set(splits(first)) == {"train", "val"}
    with pytest.raises(DatasetError, match=r"source\.split"):
        open_dataset(first.path, "test")

    seen = [splits(first)]
    for change in {"source": {"group": "film"}}, {"source": {"group": None, "split": "part"}, "validation": 0}:
        project.set(**change)
        result = project.build()
        assert (result.texts_encoded, result.media_encoded) == (0, 0)
        assert splits(result) not in seen
        seen.append(splits(result))
    assert seen[1][::2] == seen[1][1::2] and seen[2] == MEANT

    project.set(source={"split": None})
    assert splits(project.build()) == ["train"] * 8
    assert not list((project.out / "current").glob("test-*"))


def test_validation_takes_its_share_from_the_training_rows_alone(tmp_path):
    project = project_with(tmp_path / "p", top={"validation": 1}, part=GIVEN)
    project.set(source={"split": "part"})
    assert splits(project.build()) == ["val"] * 6 + ["test"] * 2


@pytest.mark.parametrize("task", ["clip", "conversation"])
def test_rows_about_one_picture_stay_together_though_each_has_its_own_key(tmp_path, task):
    project = Project(tmp_path / "p", task, rows=24, keyed=True, validation=0.5)
    for number, row in enumerate(project.rows):
        row["file"] = project.rows[number - number % 4]["file"]
    project.save()
    apart = project.build()
    assert any("source.group" in warning for warning in apart.warnings)

    project.set(source={"group": "media"})
    together = project.build()
    found = splits(together)
    assert all(len(set(found[start : start + 4])) == 1 for start in range(0, 24, 4))
    assert (set(found), together.warnings) == ({"train", "val"}, [])


def test_groups_that_share_any_file_are_joined_as_a_graphs_components():
    random = np.random.default_rng(0)
    hashes, pairs = random.integers(0, 2**64, 300, np.uint64), random.integers(0, 300, (200, 2))
    graph = networkx.empty_graph(300)
    graph.add_edges_from(pairs.tolist())
    least = [hashes[list(networkx.node_connected_component(graph, node))].min() for node in graph]
    assert linked(hashes, hashes[pairs].ravel().tolist()).tolist() == least


def test_a_group_that_the_source_divides_is_held_out_whole_with_a_warning(tmp_path):
    project = project_with(
        tmp_path / "p", part=["train", "test", "train", "val", "train", "train"], film=[*"aabb", "", ""]
    )
    project.set(source={"split": "part", "group": "film"})
    result = project.build()
    assert splits(result) == ["test", "test", "val", "val", "train", "train"]
    assert any("source.group moves 2 rows" in warning for warning in result.warnings)


@pytest.mark.parametrize("cell", ["", "holdout", "2"])
def test_a_row_of_an_unknown_split_is_never_trained_on(tmp_path, cell):
    (row,) = rows_from(tmp_path, "rows.csv", f"media,caption,split\na.jpg,a,{cell}\n", split="split")
    assert "none of train, restval, val" in row.fault.detail


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("train/test_tube/a.jpg", "train"),
        ("val2017/a.jpg", "val"),
        ("photos/Test/a.jpg", "test"),
        ("dev_001.jpg", "val"),
        ("contest/valley.jpg", None),
        ("flux-dev/test/a.jpg", "test"),
        ("train_val/val/a.jpg", "val"),
        ("train_test_split/a.jpg", None),
    ],
)
def test_the_plainest_and_outermost_name_of_a_path_gives_its_split(tmp_path, name, split):
    write_files(tmp_path / "train", {name: b"x"})
    assert [row.split for row in rows_of(tmp_path, "train", split="paths")] == [split]


def test_a_split_column_that_is_not_there_names_the_other_way(tmp_path):
    with pytest.raises(RecipeError, match=r"no column 'split' for source\.split.*`paths`"):
        rows_from(tmp_path, "rows.csv", "media,caption\na.jpg,a\n", split="split")
