"""With `model:`, a batch holds what the pipeline itself hands its transformer. The pipeline is the only oracle."""

import base64
import ctypes
import io
import os
import re
import struct
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from mm_assets.encoders.families import FAMILIES
from mm_assets.report.thumbnails import thumbnail
from tests.families.builds import CAPTIONS, DENOISERS, OF_FIRST_FRAME, OF_TEXT, Family, assert_rounded, assert_same
from tests.pipelines import NAMES, PIPELINES, tiny_pipeline


@contextmanager
def folders_read(model):
    """Gives a set that ends up with the components whose weights were opened, by native code or other processes too."""
    libc, opened, in_open = ctypes.CDLL(None), set(), 0x20
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as events:
        files = [file for file in model.glob("*/*.safetensors") if not file.is_symlink()]
        watches = {libc.inotify_add_watch(events.fileno(), bytes(file), in_open): file.parent.name for file in files}
        assert min(watches) > 0
        yield opened
        opened.update(watches[watch] for watch, *_ in struct.iter_unpack("iIII", events.read(1 << 20) or b""))


@pytest.fixture(scope="module", params=NAMES)
def family(request, tmp_path_factory):
    family, model = Family(request.param), tiny_pipeline(request.param)
    with folders_read(model) as family.opened:
        return family.build(tmp_path_factory.mktemp(request.param), model)


def test_short_untidy_and_over_long_captions_give_what_the_pipeline_hands_its_transformer(family):
    assert sorted(key for batch, _ in family.batches for key in batch["keys"]) == sorted(CAPTIONS)
    for batch, expected in family.batches:
        assert_same(batch, expected, OF_TEXT)
        assert batch.keys() & OF_TEXT <= family.oracle.parameters.keys()


def test_the_over_long_caption_is_counted_as_cut(family):
    assert family.result.truncated == 1


def test_a_dropped_caption_gives_what_the_pipeline_makes_of_the_empty_prompt(family):
    assert sum(len(batch["keys"]) for batch, _ in family.dropped) == len(CAPTIONS)
    for batch, expected in family.dropped:
        assert_same(batch, expected, [*OF_TEXT, *OF_FIRST_FRAME])


def test_latents_are_what_the_pipeline_unscales_into_the_vaes_own_encoding(family):
    for batch, expected in family.batches:
        assert_rounded(batch["latents"], expected["latents"], "latents")


def test_conditions_are_what_the_pipeline_makes_of_the_first_frame_and_only_image_to_video_has_them(family):
    for batch, expected in family.batches:
        assert_same(batch, expected, OF_FIRST_FRAME)


def pixels_of(uri):
    with Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))) as picture:
        return np.stack([np.asarray(frame.convert("RGB"), np.float32) for frame in ImageSequence.Iterator(picture)])


@pytest.mark.parametrize("key", ["short", "long"])
def test_the_report_shows_a_sample_as_the_pipeline_decodes_it(family, key):
    page = Path(family.result.path, "report.html").read_text()
    tags = re.findall('<img [^>]*alt="decoded"[^>]*>', page)
    shown = [pixels_of(uri) for uri in {re.search('src="(.*?)"', tag)[1] for tag in tags}]
    assert len(shown) == len(CAPTIONS)
    # The report decodes the latent frames that cover the first nine frames of a clip.
    oracle = family.oracle
    frames = family.frames[key][: 13 if oracle.name == "mochi" else 9]
    [batch] = [batch for batch, _ in family.batches if key in batch["keys"]]
    latents = batch["latents"][[batch["keys"].index(key)], :, : oracle.mode(frames).shape[2]]
    expected = pixels_of(thumbnail(oracle.decoded(latents.float(), frames)))
    errors = sorted(np.abs(pixels - expected).mean() for pixels in shown if pixels.shape == expected.shape)
    assert errors[0] < 2
    assert min(errors[1:], default=255) > 10


def test_the_pipelines_transformer_takes_a_training_step_on_each_batch(family):
    oracle, weights = family.oracle, list(family.oracle.denoiser.parameters())
    optimizer = torch.optim.SGD(weights, lr=1e-3)

    def loss_on(batch):
        clean = batch["latents"].float()
        noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
        output = oracle.predict((clean + noise) / 2, batch, family.frames[batch["keys"][0]])
        return torch.nn.functional.mse_loss(output, oracle.laid_out(noise - clean))

    for batch, _ in family.batches:
        names = [name for name in (*OF_TEXT, *OF_FIRST_FRAME) if name in batch and not name.endswith("_mask")]
        given = {name: batch[name].float().requires_grad_() for name in names}
        optimizer.zero_grad()
        before = loss_on(batch | given)
        before.backward()
        assert [name for name in names if not given[name].grad.any()] == []
        optimizer.step()
        assert loss_on(batch) < before < torch.inf


def test_the_transformers_weights_are_never_opened(family):
    assert "vae" in family.opened
    assert not family.opened.intersection(DENOISERS)


def test_every_class_that_model_takes_is_among_these_pipelines():
    assert {kind for kind, *_ in PIPELINES.values()} == FAMILIES.keys()
