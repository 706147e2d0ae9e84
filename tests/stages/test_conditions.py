"""`condition`, `image_embeds` and `hint_latents` are cached each by itself. tests/families has their values."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from mm_assets import VideoEncoderResource, build, build_definitions
from mm_assets.errors import RecipeError
from mm_assets.shards.dataset import Dataset
from mm_assets.shards.tensors import load_tensors
from mm_assets.training import open_dataset
from tests.cli.running import run
from tests.pipelines import load_pipeline, tiny_pipeline
from tests.projects import Project, clip, picture, rejects_of, samples_of, tars_of

TENSORS = ("hint_latents", "condition", "image_embeds")


def model(name):
    return str(tiny_pipeline(name, real_t5=False))


def work(result):
    """What a build encoded, without the zeros."""
    counts = {"texts": result.texts_encoded, "media": result.media_encoded, **result.computed}
    return {name: count for name, count in counts.items() if count}


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "p", rows=4, keyed=True, model=model("wan_i2v"), source={"hint": "hint"})
    project.set(video_encoder={"precision": "fp32"})
    assert work(project.build()) == dict.fromkeys(("texts", "media", *TENSORS), 4)
    return project


def test_an_edit_encodes_only_what_is_made_of_the_edited_thing(project):
    project.set_text(0, "another caption")
    assert work(project.build()) == {"texts": 1}

    project.replace_file(1, column="hint")
    status = project.status()
    assert status.reasons == ["1 media file changed"]
    assert status.to_compute == {"hint_latents": 1, "condition": 0, "image_embeds": 0}
    assert work(project.build()) == {"hint_latents": 1}
    assert "row-1\n    hint: " in run(project.folder, "diff", "out/versions/2", "out/versions/3").stdout

    project.replace_file(3, clip(77))
    result = project.build()
    assert work(result) == dict.fromkeys(("media", *TENSORS), 1)

    ours, fresh = (open_dataset(path, split=None) for path in (result.path, project.from_nothing()))
    for key in (row["id"] for row in project.rows):
        for name in ("text", "latent", *TENSORS):
            torch.testing.assert_close(ours[key][name], fresh[key][name], rtol=2**-7, atol=2e-3)


@pytest.mark.parametrize("name", ["wan_i2v", "cogvideox_i2v", "flux", "qwen_image"])
def test_a_version_alone_gives_every_tensor_back(tmp_path, name):
    settings = {"source": {"hint": "hint"}, "video_encoder": {"log_variance": True}}
    project = Project(tmp_path / "p", rows=4, model=model(name), **settings)
    before = tars_of(project.build().path)
    for folder in ("work", "catalog"):
        shutil.rmtree(project.out / folder)
    project.set(samples_per_shard=2)
    assert work(project.build()) == {}
    project.set(samples_per_shard=4)
    shutil.rmtree(project.out / "work")
    result = project.build()
    assert work(result) == {}
    assert tars_of(result.path) == before


def test_each_clip_of_a_video_has_its_own_first_frame_and_its_own_piece_of_the_hint(tmp_path):
    """The oracle is a second dataset, of the hints as media, and one of a row for each clip."""
    media = {"frames": 5, "min_frames": 5, "clips": True}
    project = Project(tmp_path / "p", rows=1, keyed=True, model=model("wan_i2v"), source={"hint": "hint"}, media=media)
    project.replace_file(0, clip(1, frames=15))
    project.replace_file(0, clip(2, frames=15), "hint")
    clips = [sample for _, sample in sorted(samples_of(project.build().path).items())]
    project.set(source={"media": "hint", "hint": "media"}, output="swapped")
    swapped = [sample for _, sample in sorted(samples_of(project.build().path).items())]

    assert len(clips) == 3
    stored = [{n: as_floats(array) for n, array in load_tensors(each["more_tensors"]).items()} for each in clips]
    for number, tensors in enumerate(stored):
        np.testing.assert_allclose(tensors["hint_latents"], swapped[number]["tensors"][0], rtol=2**-7, atol=2e-3)
        # Wan's VAE is causal, so the first latent frame is that of the first frame alone.
        errors = [np.abs(tensors["condition"][4:, 0] - each["tensors"][0][:, 0]).max() for each in clips]
        assert np.argmin(errors) == number and min(errors) < 0.02
    assert len({tensors["image_embeds"].tobytes() for tensors in stored}) == 3


def as_floats(array):
    return torch.from_numpy(array.view(np.uint16).copy()).view(torch.bfloat16).float().numpy()


def test_a_row_whose_hint_is_faulty_is_set_aside_with_the_hint_named(project):
    project.replace_file(0, b"not a picture", "hint")
    project.replace_file(3, clip(5, frames=2), "hint")
    project.set(max_rejected=1.0)
    result = project.build()
    assert set(rejects_of(result.path)) == {"row-0", "row-3"}
    assert all("hint" in detail for detail in Dataset(result.path).rejects()["detail"].to_pylist())


def test_a_vision_tower_that_gives_nan_sets_rows_aside_and_fails_its_own_check(tmp_path):
    folder = shutil.copytree(model("wan_i2v"), tmp_path / "model")
    tower = load_pipeline("wan_i2v", folder).image_encoder
    torch.nn.init.constant_(next(tower.parameters()), float("nan"))
    tower.save_pretrained(folder / "image_encoder")
    project = Project(tmp_path / "p", rows=2, model=str(folder))
    with pytest.raises(Exception, match="non_finite"):
        project.build()
    assert not (project.out / "current").exists()


def test_each_tensor_is_a_partitioned_asset_with_a_check(tmp_path):
    project = Project(tmp_path / "p", rows=1, model=model("wan_i2v"), source={"hint": "hint"})
    assets = {key.path[-1]: asset for asset in build_definitions(project.path).assets for key in asset.keys}
    for name in TENSORS:
        assert assets[name].partitions_def is not None
        assert f"{name}_finite" in {check.name for check in assets[name].check_specs}
    project.set(model=model("wan22_i2v"), source={"hint": None})
    assert [name for name in TENSORS if name in project.pipeline.stages] == ["condition"]


def test_a_column_cannot_take_a_conditions_name(tmp_path):
    project = Project(tmp_path / "p", rows=1, model=model("wan_i2v"), columns={"condition": "tests.columns:brightness"})
    with pytest.raises(RecipeError, match="`condition` has the name of"):
        project.build()


@pytest.mark.parametrize("lost", [(), ("work", "catalog")])
def test_a_lower_pixel_limit_sets_aside_the_row_whose_hint_is_above_it(tmp_path, lost):
    project = Project(tmp_path / "p", rows=2, keyed=True, source={"hint": "hint"}, max_rejected=1.0)
    project.replace_file(0, picture(1, (128, 96)), "hint")
    assert project.build().packed == 2
    for folder in lost:
        shutil.rmtree(project.out / folder)
    project.set(limits={"pixels": 128 * 96 - 1})
    result = project.build()
    assert rejects_of(result.path) == rejects_of(project.from_nothing()) == {"row-0": "too_large"}
    # A version does not record a hint's size.
    assert work(result) == ({"hint_latents": 1} if lost else {})


def test_stills_under_image_to_video_are_warned_of_and_the_report_names_the_conditions(project):
    result = project.build()
    assert sum("3 samples have only one frame" in warning for warning in result.warnings) == 1
    page = Path(result.path, "report.html").read_text()
    assert all(f"<code>{name}</code>" in page for name in TENSORS)


def test_the_video_encoders_resource_sets_the_vision_towers_device(tmp_path, monkeypatch):
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path / "home"))
    project = Project(tmp_path / "p", rows=1, model=model("wan_i2v"), video_encoder={"device": "cuda:99"})
    result = build(project.path, resources={"video_encoder": VideoEncoderResource(device="cpu")})
    assert result.computed["image_embeds"] == 1
