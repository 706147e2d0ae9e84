"""A recipe that `init` wrote builds as it is."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset
from PIL import Image

from mm_assets.recipe import load_recipe
from mm_assets.shards.dataset import Dataset
from mm_assets.starters.init import write_recipe
from tests.cli.running import run
from tests.driving import drive
from tests.encoders.samples import PHOTOGRAPHS
from tests.pipelines import tiny_pipeline
from tests.serving import serve

ROWS = 8
CAPTIONS = [f"a woman in an orange suit, take {number}" for number in range(ROWS)]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The same photographs as each kind of source, and a server of them."""
    folder, pictures = tmp_path_factory.mktemp("sources"), []
    (folder / "my photos").mkdir()
    (folder / "tars").mkdir()
    photograph = Image.open(PHOTOGRAPHS / "astronaut.png")
    paths = [f"my photos/{number}.jpg" for number in range(ROWS)]
    with webdataset.TarWriter(str(folder / "tars/00000.tar")) as tar:
        for number, path in enumerate(paths):
            photograph.crop((number, 0, 480 + number, 360)).save(file := io.BytesIO(), "JPEG", quality=92)
            pictures.append(file.getvalue())
            (folder / path).write_bytes(file.getvalue())
            (folder / path).with_suffix(".txt").write_text(CAPTIONS[number])
            tar.write({"__key__": f"{number:04d}", "jpg": file.getvalue(), "txt": CAPTIONS[number], "json": {"n": 1}})
    lines = [f"{number // 2};{paths[number]};{CAPTIONS[number]};5,5\n" for number in range(ROWS)]
    (folder / "table.csv").write_text("id;File name;Prompt: #1;aesthetic\n" + "".join(lines))
    images = [{"bytes": picture, "path": None} for picture in pictures]
    pq.write_table(pa.table({"uid": range(ROWS), "image": images, "text": CAPTIONS}), folder / "table.parquet")
    turns = [[{"from": "human", "value": "<image>\nWho?"}, {"from": "gpt", "value": text}] for text in CAPTIONS]
    records = [{"id": "1", "image": path, "conversations": said} for path, said in zip(paths, turns, strict=True)]
    (folder / "llava.json").write_text(json.dumps(records))
    with serve(folder) as server:
        yield folder, server.address


@pytest.mark.parametrize(
    ("source", "options", "task", "key"),
    [
        ("table.csv", [], "diffusion", None),
        ("table.parquet", ["--task", "clip"], "clip", "uid"),
        ("my photos", [], "diffusion", None),
        ("tars", ["--task", "clip"], "clip", None),
        ("llava.json", [], "conversation", None),
        ("{server}/table.csv", [], "diffusion", None),
    ],
)
def test_the_recipe_builds_with_both_splits_and_aims_at_1_gb(sources, tmp_path, source, options, task, key):
    folder, server = sources
    ended = run(folder, "init", source.format(server=server), "--output", tmp_path / "new/recipe.yaml", *options)
    assert ended.status == 0, ended.stderr
    recipe = load_recipe(tmp_path / "new/recipe.yaml")
    assert (recipe.task, recipe.source.key) == (task, key)

    dataset = Dataset(drive(recipe).path)
    index = dataset.index(["split", "size", "caption"]).to_pydict()
    assert len(index["split"]) == ROWS and set(index["split"]) == {"train", "val"}
    assert task == "conversation" or sorted(index["caption"]) == CAPTIONS
    assert 0.6e9 < sum(index["size"]) / ROWS * recipe.samples_per_shard < 1.6e9


def test_rows_that_cannot_be_used_do_not_leave_val_empty(sources, tmp_path):
    lines = [f"{sources[0]}/my photos/{number}.jpg,a photograph\n" for number in range(100)]
    (tmp_path / "rows.csv").write_text("media,caption\n" + "".join(lines))
    assert run(tmp_path, "init", "rows.csv", "--task", "clip", "--json").json()["rows"] == 100
    recipe = load_recipe(tmp_path / "recipe.yaml").model_copy(update={"max_rejected": 1})
    assert set(Dataset(drive(recipe).path).index(["split"])["split"].to_pylist()) == {"train", "val"}


def test_force_replaces_a_recipe(sources, tmp_path):
    (tmp_path / "recipe.yaml").write_text("old")
    assert run(tmp_path, "init", sources[0] / "table.csv", "--force").status == 0
    assert load_recipe(tmp_path / "recipe.yaml").source.keep == ("aesthetic",)


@pytest.mark.parametrize("name", ["wan_i2v", "flux"])
def test_a_recipe_for_a_model_has_its_shape_and_aims_at_1_gb(sources, tmp_path, name):
    folder = tiny_pipeline(name, real_t5=False)
    written = write_recipe(str(sources[0] / "my photos"), tmp_path / "recipe.yaml", model=str(folder))
    recipe = load_recipe(tmp_path / "recipe.yaml")
    assert (recipe.model, recipe.samples_per_shard) == (str(folder), written.recipe.samples_per_shard)
    # These are stills: 2-byte values of a latent and a text, and for Wan a condition and image embeddings.
    if name == "wan_i2v":
        assert (recipe.media.size, recipe.media.frames, recipe.media.fps) == ((832, 480), 81, 16)
        values = (16 + 20) * 60 * 104 + 257 * 24
    else:
        assert recipe.media.buckets.pixels == 1024 * 1024
        values = 16 * 128 * 128 + 512 * 64
    assert 0.8e9 < 2 * values * recipe.samples_per_shard < 1.2e9
