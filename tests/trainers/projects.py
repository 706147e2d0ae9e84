"""Projects whose pixels are known exactly, and what a diffusers pipeline itself makes of their rows."""

import functools
import io

import av
import numpy as np
import torch
from PIL import Image

from tests.pipelines import load_pipeline, tiny_pipeline
from tests.projects import Project, picture

SIZE = (48, 32)


def pipeline_project(folder, name, rows=6, clips=(), **settings):
    """Pictures, and for the rows in `clips` lossless clips of 5 frames, all of the size that the recipe asks for."""
    media = {"short_side": None, "size": list(SIZE), "frames": 5 if clips else None}
    model = str(tiny_pipeline(name, real_t5=False))
    # `auto` would compute in bf16 on some processors, and so hide a small fault.
    encoders = {"text_encoder": {"model": None}, "video_encoder": {"precision": "fp32"}}
    project = Project(folder, rows=rows, keyed=True, model=model, media=media, **encoders)
    for number, row in enumerate(project.rows):
        row["text"] = f"{'a photo of ' * number}cat {number}"
        row["file"] = f"media/exact-{number}.{'mov' if number in clips else 'bmp'}"
        row["frames"] = np.stack([np.roll(_pixels(number), 4 * n, 1) for n in range(5 if number in clips else 1)])
        project.file(row).write_bytes(_lossless(row["frames"]) if number in clips else picture(number, SIZE))
    project.save()
    project.set(**settings)
    return project


def _pixels(seed):
    return np.asarray(Image.open(io.BytesIO(picture(seed, SIZE))))


def _lossless(frames):
    with av.open(file := io.BytesIO(), "w", format="mov") as container:
        stream = container.add_stream("png", rate=25, width=SIZE[0], height=SIZE[1], pix_fmt="rgb24")
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


@functools.cache
def pipeline_of(name):
    return load_pipeline(name, tiny_pipeline(name, real_t5=False))


@torch.no_grad()
def expected(name, row):
    """The row's `raw` and scaled `latent`, `text`, and what else the pipeline hands its transformer. No batch axis."""
    pipeline = pipeline_of(name)
    vae, pixels = pipeline.vae, torch.tensor(row["frames"]).permute(3, 0, 1, 2)[None] / 127.5 - 1
    if name == "flux":
        text, pooled, _ = pipeline.encode_prompt(row["text"], max_sequence_length=512)
        latent = (vae.encode(pixels[:, :, 0]).latent_dist.mode() - vae.config.shift_factor) * vae.config.scaling_factor
        return {"latent": latent[0], "text": text[0], "pooled": pooled[0]}
    text, _ = pipeline.encode_prompt(row["text"], do_classifier_free_guidance=False, max_sequence_length=512)
    raw = vae.encode(pixels).latent_dist.mode()[0]
    mean, std = (torch.tensor(vae.config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
    found = {"raw": raw, "latent": (raw - mean) / std, "text": text[0]}
    if name.endswith("i2v"):
        shape = {"width": SIZE[0], "height": SIZE[1], "num_frames": len(row["frames"]), "dtype": torch.float32}
        found["condition"] = pipeline.prepare_latents(pixels[:, :, 0], 1, **shape)[1][0]
    if name == "wan_i2v":
        found["image_embeds"] = pipeline.encode_image(Image.fromarray(row["frames"][0]))[0]
    return found


def assert_rounded(found, wanted, within=0.004):
    """Equal within bf16's rounding, which is about 0.002 in relative L2."""
    assert found.shape == wanted.shape, (found.shape, wanted.shape)
    error = float((found.float() - wanted).norm() / wanted.norm())
    assert error < within, error
