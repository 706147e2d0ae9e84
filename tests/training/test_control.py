import numpy as np
import torch
from PIL import Image

from mm_assets.training import control_loader
from tests.published import Row, picture_of, publish


def test_picture_and_hint_get_the_same_geometry(tmp_path):
    pictures = [picture_of(str(size), size).convert("L").convert("RGB") for size in [(120, 70), (64, 100)]]
    publish(tmp_path, [Row(picture=picture, hint=picture) for picture in pictures], task="control")
    (batch,) = control_loader(tmp_path, 2, image_size=(32, 48), num_workers=1)
    assert batch["images"].shape == batch["hint"].shape == (2, 3, 32, 48)
    assert batch["hint"].std() > 0.1
    torch.testing.assert_close((batch["images"] + 1) / 2, batch["hint"], atol=3 / 255, rtol=0)
    assert batch["txt"] == [f"caption of {key}" for key in batch["keys"]]


def test_without_a_size_hints_come_exactly_as_stored_in_batches_of_one_shape(tmp_path):
    rng = np.random.default_rng(0)
    hints = {f"h{n}": rng.integers(0, 256, (16, 24 + 8 * (n % 2), 3), np.uint8) for n in range(6)}
    rows = [Row(key, picture=Image.fromarray(hint), hint=Image.fromarray(hint)) for key, hint in hints.items()]
    publish(tmp_path, rows, task="control")
    batches = list(control_loader(tmp_path, 3, image_size=None))
    assert sorted(key for batch in batches for key in batch["keys"]) == list(hints)
    for batch in batches:
        expected = np.stack([hints[key] for key in batch["keys"]])
        np.testing.assert_array_equal((batch["hint"] * 255).round().permute(0, 2, 3, 1), expected)


def test_nearest_resampling_keeps_a_maps_colours(tmp_path):
    classes = Image.fromarray(np.random.default_rng(0).choice([0, 51, 255], (32, 48)).astype(np.uint8))
    publish(tmp_path, [Row(hint=classes)], task="control")
    (batch,) = control_loader(tmp_path, 1, image_size=20, hint_resample="nearest")
    assert (batch["hint"] * 255).round().unique().tolist() == [0, 51, 255]
