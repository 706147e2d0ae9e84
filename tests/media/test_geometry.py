import random

import pytest

from mm_assets.errors import BadSample, RecipeError
from mm_assets.grid import Grid
from mm_assets.media.geometry import check_settings, fit, output_size
from mm_assets.recipe.model import Media

BUCKETS = {"pixels": 512 * 512}


@pytest.mark.parametrize(
    ("source", "still", "settings", "expected"),
    [
        ((1024, 768), True, {}, (672, 512)),
        ((720, 1280), False, {}, (512, 896)),
        ((101, 75), True, {}, (688, 512)),
        ((1024, 768), True, {"short_side": 500}, (656, 496)),
        ((1024, 768), True, {"image_short_side": 768}, (1024, 768)),
        ((1024, 768), False, {"image_short_side": 768}, (672, 512)),
        ((300, 900), True, {"size": (832, 480)}, (832, 480)),
        ((1024, 768), True, {"size": (832, 480), "image_short_side": 384}, (512, 384)),
        ((301, 203), True, {"upscale": False}, (288, 192)),
        ((2048, 1024), True, {"upscale": False}, (1024, 512)),
        ((416, 416), False, {"size": (832, 480), "upscale": False}, (416, 240)),
        ((1000, 1020), True, {"buckets": BUCKETS}, (512, 512)),
        ((1920, 1080), False, {"buckets": BUCKETS}, (672, 384)),
        ((100, 900), True, {"buckets": BUCKETS}, (384, 672)),
        ((300, 300), True, {"buckets": BUCKETS, "upscale": False}, (256, 256)),
    ],
)
def test_output_size(source, still, settings, expected):
    assert output_size(*source, still, Media(**settings), Grid()) == expected


@pytest.mark.parametrize("upscale", [True, False])
@pytest.mark.parametrize("settings", [{}, {"size": (832, 480)}, {"buckets": BUCKETS}])
def test_any_source_lands_on_the_grid_undistorted(settings, upscale):
    draw, shapes = random.Random(0), set()
    for _ in range(500):
        source = draw.randint(200, 3000), draw.randint(200, 3000)
        geometry = fit(source, True, Media(**settings), 16, upscale)
        shapes.add(geometry.output)
        assert all(
            0 < side <= whole and side % 16 == 0 for side, whole in zip(geometry.output, geometry.resized, strict=True)
        )
        assert geometry.resized[0] / geometry.resized[1] == pytest.approx(source[0] / source[1], rel=0.004)
        assert upscale or geometry.resized[0] <= source[0]
    if "buckets" in settings:
        assert len(shapes) <= (5 if upscale else 20)
        assert max(width * height for width, height in shapes) <= BUCKETS["pixels"]


@pytest.mark.parametrize("settings", [{}, {"size": (64, 64)}, {"buckets": BUCKETS}])
def test_a_side_below_the_grid_is_too_small_without_upscaling(settings):
    with pytest.raises(BadSample, match=r"too_small.*100×15"):
        output_size(100, 15, True, Media(upscale=False, **settings), Grid())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": (854, 480)}, r"multiple of 32; use \[864, 480\]"),
        ({"short_side": 16}, "short_side is 16"),
        ({"buckets": {"pixels": 1024}}, "buckets.pixels"),
        ({"frames": 16, "min_frames": 16}, "use frames: 17"),
        ({"frames": [17, 32, 81]}, r"lists 32, .* 4n \+ 1 frames; use 29 or 33"),
    ],
)
def test_settings_that_no_file_can_meet_are_refused(settings, message):
    check_settings(Media(), Grid(spatial=16))
    with pytest.raises(RecipeError, match=message):
        check_settings(Media(**settings), Grid(spatial=16))
