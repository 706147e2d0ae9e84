import pytest

from tests.projects import assert_same_samples, clip, picture, rejects_of
from tests.report.tables import Table, column_of, work_of

FILES = {
    "square.bmp": picture(0, (100, 96)),
    "wide.bmp": picture(1, (300, 80)),
    "tall.bmp": picture(2, (70, 260)),
    "small.bmp": picture(3, (40, 40)),
    "moving.mp4": clip(4, frames=5, size=(160, 48)),
}
BUCKETS = {"pixels": 4096, "aspect_ratios": ["1:4", 1, "4:1"]}


def sizes(result):
    return column_of(result, "width", "height")


def test_each_sample_takes_the_nearest_bucket_and_only_those_that_move_are_encoded_again(tmp_path):
    project = Table.of_files(tmp_path / "p", FILES, media={"buckets": BUCKETS})
    expected = {"square": (64, 64), "small": (64, 64), "wide": (128, 32), "moving": (128, 32), "tall": (32, 128)}
    assert sizes(project.build()) == expected

    project.set(media={"buckets": {"aspect_ratios": [1, "4:1"]}})
    forecast, result = project.status(), project.build()
    assert (sizes(result), work_of(result), forecast.media_to_encode) == (expected | {"tall": (64, 64)}, (0, 1), 1)

    project.set(media={"buckets": {"pixels": 1024}})
    result = project.build()
    assert (set(sizes(result).values()), work_of(result)) == ({(32, 32), (64, 16)}, (0, 5))
    assert_same_samples(result.path, project.from_nothing())


@pytest.mark.parametrize(
    ("media", "enlarged"),
    [({"short_side": 48}, (48, 48)), ({"size": [48, 48]}, (48, 48)), ({"buckets": BUCKETS}, (64, 64))],
    ids=["short_side", "size", "buckets"],
)
def test_upscale_concerns_only_the_small_pictures(tmp_path, media, enlarged):
    project = Table.of_files(tmp_path / "p", FILES, media=media)
    before = sizes(project.build())
    assert before["small"] == enlarged

    project.set(media={"upscale": False})
    result = project.build()
    width, height = sizes(result)["small"]
    assert max(width, height) <= 40
    assert (sizes(result) | {"small": enlarged}, work_of(result)) == (before, (0, 1))
    assert_same_samples(result.path, project.from_nothing())


def test_a_picture_below_the_grid_is_too_small_until_it_may_be_enlarged(tmp_path):
    files = {"square.bmp": FILES["square.bmp"], "icon.bmp": picture(5, (12, 12))}
    project = Table.of_files(tmp_path / "p", files, media={"upscale": False}, max_rejected=1)
    assert rejects_of(project.build().path) == {"icon": "too_small"}
    project.set(media={"upscale": True})
    result = project.build()
    assert (sizes(result)["icon"], work_of(result)) == ((32, 32), (0, 1))


def test_image_short_side_leaves_clips_alone(tmp_path):
    project = Table.of_files(tmp_path / "p", FILES, media={"buckets": BUCKETS})
    project.build()
    project.set(media={"image_short_side": 48})
    result = project.build()
    assert (sizes(result)["square"], sizes(result)["moving"], work_of(result)) == ((48, 48), (128, 32), (0, 4))


def test_the_clip_task_fills_buckets_without_enlarging(tmp_path):
    files = {name: FILES[name] for name in ("square.bmp", "wide.bmp", "small.bmp")}
    found = sizes(Table.of_files(tmp_path / "p", files, "clip", media={"buckets": BUCKETS}).build())
    assert found == {"square": (64, 64), "wide": (128, 32), "small": (32, 32)}
