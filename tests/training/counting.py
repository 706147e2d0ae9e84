"""The shared loader over datasets of plain numbers, for tests of the order that need no files."""

import numpy as np
import torch

from mm_assets.training.loader import Feed, Loader, Source

CAPACITY = 24


def length_of(sample):
    return sample * 7 % 13 + 1


def collate(rows):
    draws = [draw for row in rows for draw in row]
    return {
        "keys": [(draw.source, draw.sample) for draw in draws],
        "rows": [[draw.sample for draw in row] for row in rows],
        "noise": torch.tensor([draw.rng().random() for draw in draws]),
    }


def number_loader(path, batch_size, *, mode="single", split="train", **options):
    """`path` is a dataset's size, as text, or several."""

    def prepare(paths, training):
        samples = [np.arange(int(path)) for path in paths]
        grouping = {
            "single": {},
            "packed": {"lengths": [length_of(each) for each in samples], "capacity": CAPACITY},
            "bucketed": {"shapes": [(each % 3)[:, None] for each in samples]},
        }
        return Feed([Source(path, 1, int(path)) for path in paths], collate, **grouping[mode])

    return Loader(path, prepare, batch_size, split, **options)
