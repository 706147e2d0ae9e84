"""The time report, from builds played out on a pretended clock."""

import time

import pytest

from mm_assets import build
from mm_assets.engine.receipts import Receipt
from mm_assets.recipe import make_recipe
from mm_assets.report import summary
from mm_assets.stages import graph
from tests.projects import Project

GPU = {"device": "cuda", "dtype": "bfloat16"}


@pytest.fixture
def played(monkeypatch, tmp_path):
    """A step is its stage, its wall time, and each of its workers' seconds by activity."""

    def play(*steps, task="diffusion", facts=GPU, workers=1):
        clock = [0.0]
        monkeypatch.setattr(summary, "perf_counter", lambda: clock[0])
        recipe = make_recipe({"name": "a", "task": task, "source": {"path": "a.csv"}, "output": "out"}, tmp_path)
        tally = summary.Tally(graph.pipeline(recipe))
        clock[0] += 1000
        for number, (stage, wall, timings) in enumerate(steps):
            tally.started(stage)
            clock[0] += wall
            for worker in range(workers):
                seconds, name = sum(timings.values()), f"host:{number}{worker}"
                tally.finished(Receipt(stage, "", "", "", {}, {}, 1, 0, 1, {}, [], None, seconds, timings, name, facts))
        clock[0] += 1000
        return tally

    return play


@pytest.mark.parametrize("workers", [1, 4])
def test_encoders_that_wait_for_downloads_between_waves_are_not_busy(played, workers):
    wave = ("raw_parquet", 90, {"download": 100}), ("video_latents", 10, {"encode": 10})
    tally = played(("text_embeddings", 50, {"load": 50, "encode": 0}), *wave, *wave, workers=workers)
    assert tally.encoder_busy() == 0.1 and tally.advice().startswith("Downloads")


def test_work_that_the_encoding_hides_gets_no_advice(played):
    tally = played(
        ("raw_parquet", 5, {"download": 200}),
        ("video_latents", 90, {"encode": 80, "decode": 10}),
        ("packed_shards", 5, {"write": 95}),
    )
    assert tally.encoder_busy() == 0.8 and tally.advice().startswith("Encoding")
    assert tally.time() == {"download": 200, "encode": 80, "decode": 10, "write": 95}


@pytest.mark.parametrize(("packing", "advice"), [(1, "More cores"), (30, "faster disk")])
def test_a_clip_build_is_told_of_its_disk_only_if_it_waited_for_it(played, packing, advice):
    steps = ("pictures", 20, {"decode": 14, "write": 6}), ("packed_shards", packing, {"write": 18 + packing})
    tally = played(*steps, task="clip")
    assert advice in tally.advice() and tally.encoder_busy() is None


@pytest.mark.parametrize(
    ("facts", "remedy"),
    [
        (GPU, "More GPUs (`compute`)"),
        (GPU | {"dtype": "float32"}, "More GPUs (`compute`), or `text_encoder.precision: bf16`,"),
        ({"device": "cpu", "dtype": "float32"}, "A GPU"),
        ({}, "More workers (`compute`)"),
    ],
)
def test_the_advice_on_encoding_fits_the_slower_encoder_s_device_and_dtype(played, facts, remedy):
    tally = played(("text_embeddings", 9, {"encode": 9}), ("video_latents", 2, {"encode": 2}), facts=facts)
    assert tally.advice() == f"Encoding took longest, as it should. {remedy} would help."


def test_previews_are_named(played):
    assert "previews" in played(("video_latents", 9, {"encode": 2, "preview": 7})).advice()


def test_a_build_with_nothing_to_do_has_no_report(played):
    tally = played()
    assert (tally.time(), tally.encoder_busy(), tally.advice()) == ({}, None, None)


def test_no_activity_is_blamed_for_time_that_went_elsewhere(played):
    tally = played(("pictures", 3, {"decode": 1, "write": 2}), task="clip")
    assert "writing" in tally.advice(4) and tally.advice(6) is None


def test_a_build_that_spends_its_time_in_the_transform_says_so_also_with_nothing_to_do(tmp_path, monkeypatch):
    project = Project(tmp_path, "clip", 2, source={"transform": "slow:rows"})
    (tmp_path / "slow.py").write_text("import time\ndef rows(table):\n    time.lose(1000)\n    return table\n")
    clock, lost = time.perf_counter, []
    monkeypatch.setattr(time, "lose", lost.append, raising=False)
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(lost))
    for activities in ({"plan", "write", "publish"}, {"plan"}):
        result = build(project.path)
        assert result.advice.startswith("`source.transform` took longest")
        assert result.time.keys() >= activities and result.time["plan"] < 1000 <= result.time["transform"]
