import io
import json
import shutil
import signal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from typer.testing import CliRunner

from mm_assets.cli.commands import app
from mm_assets.report.keys import nearest_keys
from mm_assets.report.tables import Table as Parquet
from mm_assets.storage import open_storage
from tests.media.files import played, psnr
from tests.projects import Project, clip, picture
from tests.published import KINDS, Row, chat, publish
from tests.report.tables import column_of, use_encoder
from tests.s3 import s3  # noqa: F401


def show(*arguments, status=0):
    handler = signal.getsignal(signal.SIGTERM)
    result = CliRunner().invoke(app, ["show", *map(str, arguments)], catch_exceptions=False)
    signal.signal(signal.SIGTERM, handler)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def pixels(file):
    return np.asarray(Image.open(file).convert("RGB"))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Row 1 has no file, row 3 is a video of two windows, and the last row repeats the key of row 2."""
    media = {"short_side": 48, "clips": True, "frames": 5, "fps": 25}
    folder = tmp_path_factory.mktemp("show") / "p"
    project = Project(folder, rows=6, keyed=True, media=media, source={"keep": ["score"]}, max_rejected=0.5)
    project.replace_file(3, clip(3, frames=10))
    project.file(1).unlink()
    project.rows[5]["id"] = "row-2"
    project.rows[4]["id"] = "\x1b[2Jrow-4"
    project.save()
    project.result = project.build()
    return project


def test_the_summary_has_the_counts_the_reasons_and_the_report(project):
    found = show(project.out, "--json")
    assert (found["rows"], found["packed"], found["samples"], found["version"]) == (6, 4, 5, 1)
    assert found["rejected_by_reason"] == {"duplicate_key": 1, "missing": 1}
    said = show(project.out / "current")
    assert "6 in, 4 packed, 2 set aside" in said and "such as row-1: There is no file media/1.bmp" in said
    assert f"{project.result.path}/report.html" in said


def test_a_rows_story_runs_from_its_source_to_its_shard(project):
    shard, member = column_of(project.result, "shard", "member")["row-3"]
    said = show(project.out, "row-3")
    facts = ["media/3.mp4, 64×48", "score: 1.5", "a photo of cat 3", "[16, 2, 6, 8] by dct", "from 0.2 s on", shard]
    places = [said.index(fact) for fact in facts]
    assert places == sorted(places)
    told = show(project.out, member, "--json")
    assert (told["key"], told["status"], len(told["samples"])) == ("row-3", "packed", 2)


def test_a_row_that_was_set_aside_says_why_and_what_to_do(project):
    said = show(project.out, "row-1")
    assert "row 1, missing: There is no file media/1.bmp" in said and "Correct the path" in said
    assert "row 5, duplicate_key" in show(project.out, "row-2")
    assert "was set aside (missing)" in show(project.out, "row-1", "--save", project.folder / "x.png", status=2)


def test_a_mistyped_key_gets_the_nearest_with_no_control_character(project):
    assert "nearest keys are:\n  row-1\n" in show(project.out, "Row_1", status=2)
    assert "\\x1b[2Jrow-4" in show(project.out, "row-4", status=2)
    assert "The keys are in" in show(project.out, "zebra", "--json", status=2)["error"]


def test_the_nearest_key_is_found_among_many_alike(tmp_path):
    keys = [f"photos/batch_{number // 1000:03}/img_{number:07}.jpg" for number in range(50_000)]
    pq.write_table(pa.table({"key": keys}), tmp_path / "keys.parquet")
    for typed in ("photos/bacth_043/img_0043210.jpg", "IMG_0043210.JPG", "photos/batch_043/img_043210.jpg"):
        assert nearest_keys([Parquet(open_storage(tmp_path), "keys.parquet")], typed)[0] == keys[43_210]


def test_save_writes_the_decoded_picture_or_clip(project, tmp_path):
    assert show(project.out, "row-0", "--save", tmp_path / "new/0.png", "--json")["saved"] == [f"{tmp_path}/new/0.png"]
    assert psnr(pixels(tmp_path / "new/0.png"), pixels(project.file(0))) > 22

    source = played(project.file(3), (64, 48))
    show(project.out, "row-3", "--save", tmp_path / "3.mp4", "--clip", 1)
    saved = played(tmp_path / "3.mp4", (64, 48))
    assert psnr(saved, source[5:]) > psnr(saved, source[:5]) + 3
    show(project.out, "row-3", "--save", tmp_path / "3.gif")
    assert Image.open(tmp_path / "3.gif").n_frames == 5


def test_wrong_calls_are_explained(project, tmp_path):
    assert "Name its KEY" in show(project.out, "--save", tmp_path / "x.png", status=2)
    assert "end in .mp4" in show(project.out, "row-3", "--save", tmp_path / "x.avi", status=2)
    assert "the last is 1" in show(project.out, "row-3", "--save", tmp_path / "x.mp4", "--clip", 2, status=2)
    assert "no published dataset" in show(tmp_path, status=2)
    assert list(tmp_path.iterdir()) == []


def test_a_copied_version_tells_the_same_until_it_is_damaged(project, tmp_path):
    copy = shutil.copytree(project.result.path, tmp_path / "copy")
    assert show(copy, "row-3", "--json") == show(project.out, "row-3", "--json")
    (copy / "index.parquet").write_bytes(b"damaged")
    assert "index.parquet cannot be read" in show(copy, "row-3", status=1)


def test_the_tasks_that_store_media_are_told_and_saved_also_from_a_url(tmp_path, s3):  # noqa: F811
    photo, hint = (Image.open(io.BytesIO(picture(seed))) for seed in (0, 1))
    publish(f"{s3}/out", [Row("a", picture=photo, hint=hint)], task="control")
    assert "64×48 JPEG, with its hint" in show(f"{s3}/out", "a", "--save", tmp_path / "a.png")
    assert psnr(pixels(tmp_path / "a.png"), np.asarray(photo)) > 30
    assert (pixels(tmp_path / "a.hint.png") == np.asarray(hint)).all()

    media = [("png", picture(2, kind="PNG")), ("bmp", picture(3))]
    rows = [
        Row("two", conversation=chat("<image><image> Same?", "No."), media=media),
        Row("b", conversation=chat("Hi")),
    ]
    path = publish(tmp_path / "out", rows, task="conversation")
    assert "assistant: No." in show(path, "two", "--save", tmp_path / "two.png")
    assert [(tmp_path / name).read_bytes() for name in ("two.png", "two.1.bmp")] == [content for _, content in media]
    assert "only text" in show(path, "b", "--save", tmp_path / "b.png", status=2)


@pytest.mark.parametrize(("task", "layout"), KINDS)
def test_tensors_are_listed_with_their_types_and_shapes(tmp_path, task, layout):
    path = publish(tmp_path, [Row("a", tensors={"boxes": np.ones((2, 4), np.uint16)})], task=task, layout=layout)
    expected = {"text": ("float16", [4, 8]), "latent": ("bfloat16", [16, 1, 4, 4])} if task == "diffusion" else {}
    expected["boxes"] = ("uint16", [2, 4])
    assert show(path, "--json")["tensors"] == {name: dtype for name, (dtype, _) in expected.items()}
    told = show(path, "a", "--json")["tensors"]
    assert {name: (tensor["dtype"], tensor["shape"]) for name, tensor in told.items()} == expected
    assert "boxes: uint16\n" in show(path) and "boxes: uint16 [2, 4]\n" in show(path, "a")


def test_save_takes_no_tensor_for_media(tmp_path):
    rows = [Row("a", tensors={"dino": np.ones(2)})]
    saved = show(publish(tmp_path / "clip", rows, task="clip"), "a", "--save", tmp_path / "a.png", "--json")["saved"]
    assert saved == [f"{tmp_path}/a.png"]
    path = publish(tmp_path / "conversation", rows, task="conversation")
    assert "only text" in show(path, "a", "--save", tmp_path / "b.png", status=2)


def test_a_datasets_own_code_runs_only_when_the_user_names_its_recipe(tmp_path, monkeypatch):
    project = use_encoder(Project(tmp_path / "p", rows=1, keyed=True), "Sound")
    project.build()
    call, code = (project.out, "row-0", "--save", tmp_path / "0.png"), project.folder / "faulty.py"
    show(*call, "--recipe", project.path)
    assert psnr(pixels(tmp_path / "0.png"), np.asarray(Image.open(project.file(0)).resize((43, 32)))[:, 1:41]) > 22

    monkeypatch.chdir(project.folder)
    code.write_text(f"{code.read_text()}\nopen('ran', 'w').close()\n")
    assert "Add --recipe" in show(*call, status=2)
    assert "is not the one that made these latents" in show(*call, "--recipe", project.path, status=2)
    assert not (project.folder / "ran").exists()


def test_a_hub_vae_is_loaded_at_the_commit_that_made_the_latents(tmp_path):
    from tests.models import fake_hub, save_kl_vae

    with fake_hub(tmp_path / "cache") as hub:
        hub.publish("team/vae", save_kl_vae(tmp_path / "first"))
        project = Project(tmp_path / "p", rows=1, keyed=True, video_encoder={"model": "team/vae"})
        project.build()
        show(project.out, "row-0", "--save", tmp_path / "then.png", "--recipe", project.path)
        hub.publish("team/vae", save_kl_vae(tmp_path / "second", seed=1))
        show(project.out, "row-0", "--save", tmp_path / "now.png")
    assert (pixels(tmp_path / "now.png") == pixels(tmp_path / "then.png")).all()
