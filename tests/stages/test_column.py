"""What a column is given, and where its values go."""

import json

import av
import numpy as np
import pytest
from PIL import Image

from mm_assets.shards.dataset import Dataset
from mm_assets.shards.verify import verify
from mm_assets.training import diffusion_loader, open_dataset
from tests.cli.running import run
from tests.columns import ALL, BRIGHTNESS, calls, counts, pixels, values, with_columns
from tests.projects import TASKS, clip, picture, rejects_of
from tests.serving import serve
from tests.stages.steps import assert_sound

FRAMES = "\ndef frames(items):\n    return [item.frames for item in items]\n"


@pytest.mark.parametrize("task", TASKS)
def test_values_reach_the_index_the_json_and_the_sample_in_every_task(tmp_path, task):
    project = with_columns(tmp_path, ALL, task, rows=6)
    result = project.build()
    assert result.computed == counts(project) == dict.fromkeys(ALL, 6)
    assert verify(result.path).problems == []
    samples = open_dataset(result.path)
    for key, still in pixels(project).items():
        colour = still.mean(axis=(0, 1))
        expected = {"brightness": pytest.approx(still.mean()), "tint": ("red", "green", "blue")[colour.argmax()]}
        assert {name: values(result, name)[key] for name in expected} == expected
        assert {name: samples[key]["json"][name] for name in expected} == expected
        np.testing.assert_allclose(samples[key]["colour"], colour, rtol=1e-6)


@pytest.mark.parametrize("layout", ["nemo", "plain"])
def test_arrays_are_stacked_in_a_batch_where_their_shapes_agree(tmp_path, layout):
    columns = {"colour": "mine:colour", "seen": {"use": "mine:frames", "frames": 2}}
    project = with_columns(tmp_path, columns, "diffusion", FRAMES, rows=4, layout=layout)
    (batch,) = diffusion_loader(project.build().path, 4, seq_length=64)
    assert batch["colour"].shape == (4, 3)
    assert sorted(len(frames) for frames in batch["seen"]) == [1, 1, 1, 2]
    for key, still in pixels(project).items():
        assert np.array_equal(batch["seen"][batch["keys"].index(key)][0], still)


def test_frames_are_spread_over_the_clip_and_shrunk_but_never_enlarged(tmp_path):
    requests = {"three": (3, 224), "one": (1, 224), "small": (1, 24), "many": (50, 224), "no": (0, 224)}
    columns = {name: {"use": "mine:frames", "frames": n, "short_side": side} for name, (n, side) in requests.items()}
    project = with_columns(tmp_path, columns, "diffusion", FRAMES, rows=4)
    project.replace_file(3, clip(3, frames=21))
    samples = open_dataset(project.build().path)
    with av.open(project.file(3)) as container:
        film = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]).astype(int)

    def positions(name):
        return [int(np.abs(film - frame).mean(axis=(1, 2, 3)).argmin()) for frame in samples["row-3"][name].numpy()]

    assert (positions("three"), positions("one"), positions("many")) == ([0, 10, 20], [10], list(range(21)))
    shapes = {name: tuple(samples["row-0"][name].shape) for name in requests}
    assert shapes == dict.fromkeys(("three", "one", "many"), (1, 48, 64, 3)) | {
        "small": (1, 24, 32, 3),
        "no": (0, 0, 0, 3),
    }


def test_rows_that_are_spans_of_one_file_each_get_their_own_frames(tmp_path):
    project = with_columns(tmp_path, {"seen": "mine:frames"}, "diffusion", FRAMES, rows=1)
    (project.folder / "film.mp4").write_bytes(clip(0, frames=25))
    (project.folder / "spans.csv").write_text("id,media,caption,a,b\nlate,film.mp4,x,0.6,0.8\nearly,film.mp4,y,0,0.2\n")
    project.set(source={"path": "spans.csv", "start": "a", "end": "b"})
    samples = open_dataset(project.build().path)
    with av.open(project.folder / "film.mp4") as container:
        film = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]).astype(int)
    nearest = {
        key: np.abs(film - samples[key]["seen"].numpy()).mean(axis=(1, 2, 3)).argmin() for key in ("early", "late")
    }
    assert nearest == {"early": 2, "late": 17}


@pytest.mark.parametrize("cells", ["bytes", "urls"])
def test_media_in_the_table_or_behind_a_url_gives_the_same_values(tmp_path, cells):
    with serve(tmp_path / "p") as server:
        project = with_columns(tmp_path, BRIGHTNESS, rows=3, cells=server.address if cells == "urls" else cells)
        result = project.build()
    assert values(result, "brightness") == pytest.approx({key: still.mean() for key, still in pixels(project).items()})
    assert set(server.requests.values()) <= {1}


def test_a_class_is_made_once_with_its_options_and_called_in_batches(tmp_path):
    code = """
class Scaled:
    def __init__(self, by, device):
        log("made", [Item(np.zeros(0))], device=device)
        self.by = by

    def __call__(self, items):
        log("called", items)
        return np.array([item.columns["score"] * self.by for item in items])
"""
    column = {"use": "mine:Scaled", "options": {"by": 3, "device": "cpu"}, "needs": ["score"], "batch_size": 3}
    project = with_columns(tmp_path, {"scaled": column | {"frames": 0}}, code=code, rows=8)
    assert values(project.build(), "scaled") == {row["id"]: 3 * row["score"] for row in project.rows}
    made, *called = calls(project)
    assert (made["name"], made["device"]) == ("made", "cpu")
    assert [(call["name"], call["batch"]) for call in called] == ([("called", 3)] * 3 + [("called", 1)]) * 2


def test_a_reject_is_filtered_with_its_reason_and_a_nan_is_faulty(tmp_path):
    code = "\ndef odd(items):\n    return [np.array([1, np.nan if i.columns['score'] == 1 else 0]) for i in items]\n"
    columns = BRIGHTNESS | {"odd": {"use": "mine:odd", "needs": ["score"]}}
    project = with_columns(tmp_path, columns, code=code, rows=6)
    Image.new("RGB", (64, 48)).save(project.file(0))
    project.replace_file(4, b"<html>Not found</html>")
    project.set(max_rejected=0.4)
    result = project.build()
    assert rejects_of(result.path) == {"row-0": "filtered", "row-2": "non_finite", "row-4": "unreadable"}
    assert result.rejected_examples["filtered"] == ("row-0", "The column `brightness` rejected it: all black")
    assert "`odd`" in result.rejected_examples["non_finite"][1]
    assert (result.media_encoded, counts(project)) == (3, {"brightness": 5})
    assert_sound(project, result)


def test_a_column_that_is_not_stored_still_filters_and_serves_later_ones(tmp_path):
    hidden = {name: {"use": f"mine:{name}", "store": False} for name in ("brightness", "colour")}
    project = with_columns(tmp_path, ALL | hidden, filters={"columns": {"brightness": [128, None]}})
    result = project.build()
    assert set(values(result, "tint")) == {key for key, still in pixels(project).items() if still.mean() >= 128}
    sample = open_dataset(result.path)[0]
    assert not set(hidden) & {*sample, *sample["json"], *Dataset(result.path).index().column_names}


def test_a_made_caption_fills_only_the_empty_cells_and_a_template_takes_a_made_column(tmp_path):
    code = "\ndef describe(items):\n    log('describe', items)\n    return [' made\\n here ' for item in items]\n"
    settings = {"captions": {"template": "{caption}, mostly {tint}"}, "rows": 4}
    project = with_columns(tmp_path, ALL | {"caption": "mine:describe"}, "diffusion", code, **settings)
    project.set_text(1, None)
    project.set_text(2, " ")
    result = project.build()
    texts = {"row-0": "a photo of cat 0", "row-1": "made here", "row-2": "made here", "row-3": "a photo of cat 3"}
    assert values(result, "caption") == {
        key: f"{texts[key]}, mostly {tint}" for key, tint in values(result, "tint").items()
    }
    assert result.computed["caption"] == counts(project)["describe"] == 2


def test_a_folder_without_captions_gets_them_from_a_column(tmp_path):
    project = with_columns(tmp_path, ALL, rows=3, source={"path": "media", "key": None, "caption": "tint"})
    result = project.build()
    assert result.packed == 3 and values(result, "caption") == values(result, "tint")


def test_a_made_number_fills_the_gaps_of_a_csv_before_the_filter_acts(tmp_path):
    project = with_columns(tmp_path, BRIGHTNESS, rows=3, filters={"columns": {"brightness": [10, None]}})
    cells = zip(project.rows, ("5", "", "200"), strict=True)
    lines = "".join(f"{row['id']},{row['file']},a,{cell}\n" for row, cell in cells)
    (project.folder / "rows.csv").write_text(f"id,media,caption,brightness\n{lines}")
    project.set(source={"path": "rows.csv"})
    result = project.build()
    assert values(result, "brightness") == {"row-1": pytest.approx(pixels(project)["row-1"].mean()), "row-2": 200}
    assert result.computed == {"brightness": 1}


def test_a_conversation_without_media_has_no_frames(tmp_path):
    code = "\ndef count(items):\n    return [len(item.frames) for item in items]\n"
    project = with_columns(tmp_path, {"seen": "mine:count"}, "conversation", code, rows=1)
    turns = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]
    rows = [{"id": "bare", "conversations": turns}, {"id": "shown", "image": "media/0.bmp", "conversations": turns}]
    rows[1]["conversations"] = [{"from": "human", "value": "<image> Why?"}, turns[1]]
    (project.folder / "chat.json").write_text(json.dumps(rows))
    project.set(source={"path": "chat.json"})
    assert values(project.build(), "seen") == {"bare": 0, "shown": 1}


def test_columns_that_want_the_same_frames_share_one_decoding(tmp_path, monkeypatch):
    from mm_assets.engine import frames

    decoded, decode = [], frames._decode

    def counting(run, request, files):
        decoded.extend([run.stage] * len(files))
        return decode(run, request, files)

    monkeypatch.setattr(frames, "_decode", counting)
    columns = BRIGHTNESS | {"small": {"use": "mine:colour", "short_side": 16}, "colour": "mine:colour"}
    project = with_columns(tmp_path, columns, rows=10, samples_per_shard=1)
    samples = open_dataset(project.build().path)
    # The last are for the report's lowest and highest.
    assert sorted(decoded[:20]) == ["brightness"] * 10 + ["small"] * 10 and decoded[20:] == ["packed_shards"] * 6
    for key, still in pixels(project).items():
        np.testing.assert_allclose(samples[key]["colour"], still.mean(axis=(0, 1)), rtol=1e-6)
    assert not list(project.out.glob("work/frames*/*/*"))


def test_code_that_changes_its_frames_does_not_change_another_rows(tmp_path):
    code = "\ndef spoil(items):\n    for item in items:\n        item.frames[:] //= 2\n    return brightness(items)\n"
    project = with_columns(
        tmp_path, {"half": {"use": "mine:spoil", "needs": ["score"]}} | BRIGHTNESS, code=code, rows=2
    )
    project.replace_file(1, picture(0))
    result, still = project.build(), pixels(project)["row-0"]
    assert list(values(result, "half").values()) == pytest.approx([(still // 2).mean()] * 2)
    assert list(values(result, "brightness").values()) == pytest.approx([still.mean()] * 2)


def test_the_commands_count_and_show_the_values(tmp_path):
    project = with_columns(tmp_path, ALL, rows=5)
    planned = run(project.folder, "plan", "recipe.yaml", "--json").json()
    assert (planned["to_compute"], planned["at_most"]) == (dict.fromkeys(ALL, 5), True)
    assert "would encode at most" in run(project.folder, "plan", "recipe.yaml").stdout
    assert not calls(project)
    assert run(project.folder, "build", "recipe.yaml", "--json").json()["computed"] == dict.fromkeys(ALL, 5)
    shown = run(project.folder, "show", "out", "row-0").stdout
    assert all(name in shown for name in ALL)
    assert run(project.folder, "build", "recipe.yaml", "--json").json()["computed"] == dict.fromkeys(ALL, 0)
