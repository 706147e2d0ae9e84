"""The built-in scores and `embedding`, on made-up cases and real photographs."""

import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image, ImageFilter
from transformers import AutoImageProcessor, AutoModel

from mm_assets.errors import RecipeError
from mm_assets.training import open_dataset
from tests.footage.films import Folder, copies_in, film, index_of, saved

SCORES = {name: name for name in ("motion", "sharpness", "brightness", "borders")}
DINO = "facebook/dinov2-small"


def panning(step, frames=8):
    return [skimage.data.astronaut()[:256, step * number :][:, :320] for number in range(frames)]


def with_bars(frame, top, side):
    return np.pad(frame[top : 256 - top, side : 320 - side], ((top, top), (side, side), (0, 0)))


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    photo = Image.fromarray(panning(0)[0])
    files = {f"pan{step}.mp4": film(panning(step)) for step in (0, 1, 4)}
    files |= {f"blur{radius}.png": saved(photo.filter(ImageFilter.GaussianBlur(radius))) for radius in (0, 1, 3)}
    files |= {"small.png": saved(photo.resize((80, 64))), "dim.png": saved(np.asarray(photo) // 4)}
    files |= {"letterbox.mp4": film([with_bars(frame, 32, 0) for frame in panning(2)])}
    files |= {"pillarbox.jpg": saved(with_bars(np.asarray(photo), 0, 80), "JPEG")}
    files |= {"fade.mp4": film([frame * 0 if not n else frame for n, frame in enumerate(panning(0))])}
    filters = {"columns": {"sharpness": [20, None]}}
    project = Folder(tmp_path_factory.mktemp("scores"), files, "clip", columns=SCORES)
    values = {row["key"].partition(".")[0]: row for row in index_of(project.build())}
    project.set(filters=filters)
    return values, project.build()


def test_motion_follows_the_pixels_that_a_picture_moves(scored):
    moved = [scored[0][name]["motion"] for name in ("blur0", "pan0", "pan1", "pan4")]
    # No flow can be seen in the photograph's flat parts.
    assert moved == pytest.approx([0, 0, 0.7, 2.8], rel=0.15, abs=0.05)


def test_sharpness_is_the_laplacians_variance_and_falls_with_blur(scored):
    sharp, soft, blurred, small = (scored[0][name]["sharpness"] for name in ("blur0", "blur1", "blur3", "small"))
    laplacian = cv2.Laplacian(cv2.cvtColor(panning(0)[0], cv2.COLOR_RGB2GRAY), cv2.CV_64F)[1:-1, 1:-1]
    assert sharp == pytest.approx(laplacian.var(), rel=0.01)
    assert sharp > 4 * soft > 16 * blurred and sharp > 4 * small


def test_brightness_is_the_mean_luma(scored):
    luma = cv2.cvtColor(panning(0)[0], cv2.COLOR_RGB2GRAY).mean()
    assert [scored[0][name]["brightness"] for name in ("blur0", "dim")] == pytest.approx([luma, luma / 4], abs=0.6)


def test_borders_is_the_share_that_is_bars_in_all_frames(scored):
    shares = [scored[0][name]["borders"] for name in ("blur0", "dim", "fade", "letterbox", "pillarbox")]
    assert shares == pytest.approx([0, 0, 0, 0.25, 0.5], abs=0.02)


def test_a_bound_computes_nothing_and_the_report_shows_both_its_sides(scored):
    values, result = scored
    assert set(result.computed.values()) == {0}
    panel = (
        Path(result.path, "report.html").read_text().partition('id="column-sharpness"')[2].partition('id="column')[0]
    )
    ranked = sorted(values.values(), key=lambda row: row["sharpness"])
    below = [row["key"] for row in ranked if row["sharpness"] < 20]
    for heading, key in {"dropped, just below 20": below[-1], "kept, from 20 up": ranked[len(below)]["key"]}.items():
        first = re.search(r"<figure>(.*?)</figure>", panel.partition(heading)[2], re.DOTALL)[1]
        assert key in first and "data:image/" in first


def test_an_embedding_is_the_models_own_and_finds_copies_that_no_hash_does(tmp_path):
    cat, cup = Image.fromarray(skimage.data.chelsea()[:256, :400]), Image.fromarray(skimage.data.coffee())
    flipped = cat.transpose(Image.Transpose.FLIP_LEFT_RIGHT).resize((350, 224))
    files = {"cat.png": saved(cat), "cup.png": saved(cup), "flipped.jpg": saved(flipped, "JPEG")}
    columns = {"dino": {"use": "embedding", "options": {"model": DINO}}}
    project = Folder(tmp_path, files, "clip", columns=columns, duplicates={"column": "dino", "cosine": 0.9})
    result = project.build()
    assert copies_in(result) == {"flipped.jpg": "cat.png"}
    with torch.inference_mode():
        inputs = AutoImageProcessor.from_pretrained(DINO)(cat, return_tensors="pt")
        expected = torch.nn.functional.normalize(AutoModel.from_pretrained(DINO)(**inputs).pooler_output)[0]
    (ours,) = (sample["dino"] for sample in open_dataset(result.path) if sample["key"] == "cat.png")
    np.testing.assert_allclose(ours, expected, atol=1e-4)

    project.set(duplicates={"cosine": 0.999})
    result = project.build()
    assert (copies_in(result), result.computed, result.media_encoded) == ({}, {"dino": 0}, 1)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"columns": {"a": "sharpnes"}}, "or be a built-in: caption, motion, sharpness"),
        ({"columns": {"a": {"use": "motion", "frames": 1}}}, "needs `frames` of at least 2"),
        ({"columns": {"a": {"use": "borders", "options": {"level": 3}}}}, "no option `level`"),
        ({"columns": {"a": {"use": "caption", "options": {"max_tokens": 0}}}}, "options.max_tokens should be"),
        ({"columns": {"a": {"use": "caption", "options": {"retries": 1}}}}, "no use without `endpoint`"),
        ({"columns": {"a": {"use": "caption", "options": {"endpoint": "http://127.0.0.1:9"}}}}, "set `model`"),
        ({"columns": {"a": {"use": "embedding", "options": {"model": "media"}}}}, "has no config.json"),
        ({"duplicates": "close"}, r"duplicates: should be 'exact' or 'near' \(it is 'close'\)"),
        ({"duplicates": {"column": "a", "cosin": 1}}, "Did you mean `duplicates.cosine`"),
        ({"duplicates": {"column": "a"}}, "add `a: embedding`"),
        ({"duplicates": {"column": "a"}, "columns": {"a": "brightness"}}, "does not give each row an array"),
    ],
)
def test_a_mistake_is_named(tmp_path, settings, said):
    with pytest.raises(RecipeError, match=said):
        Folder(tmp_path, {"a.png": saved(panning(0)[0])}, "clip", **settings).build()
