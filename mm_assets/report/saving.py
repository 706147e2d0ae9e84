"""A sample as a picture or clip on disk: what the trainer will see."""

from __future__ import annotations

import io
from fractions import Fraction
from pathlib import Path

from PIL import Image

from mm_assets.encoders.results import Frames, Latent
from mm_assets.errors import BadSample, DatasetError, UsageError
from mm_assets.media.frames import sample_frames
from mm_assets.recipe import Recipe
from mm_assets.report.decoders import load_decoder
from mm_assets.report.stories import Data, diffusion_of, members_of
from mm_assets.shards.dataset import Dataset
from mm_assets.shards.layouts import media_suffixes

_STILL = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
_ANIMATED = {".gif": "GIF", ".webp": "WEBP"}
_OPTIONS: dict[str, dict[str, object]] = {"JPEG": {"quality": 95}, "WEBP": {"lossless": True}}
_PICTURES = ("jpg", "png", "webp", "gif", "bmp", "tif", "tiff", "avif")


def save_sample(dataset: Dataset, told: Data, path: Path, clip: int = 0, recipe: Recipe | None = None) -> list[Path]:
    """Write the sample of a row's `story` in the format of `path`'s suffix. Returns the files that were written."""
    if told["status"] != "packed":
        raise UsageError(
            f"{told['key']} was set aside ({told['reason']}), so there is nothing to save: {told['detail']}"
        )
    samples = {sample["clip"]: sample for sample in told["samples"]}
    if clip not in samples:
        why = f"the last is {max(samples)}"
        if clip < max(samples):
            why = f"it was left out. Pass another, such as --clip {min(samples)}"
        raise UsageError(f"There is no clip {clip} of {told['key']}; {why}.")
    sample = samples[clip]
    files = members_of(dataset, told, sample)
    if dataset.manifest.has_latents:
        _check_suffix(path, moving=sample["num_frames"] > 1)
        frames = load_decoder(dataset.manifest, recipe).decode(Latent(diffusion_of(files, told).latent))
        if frames is None:
            raise UsageError("The video encoder has no decoder. The report shows some latents' channels instead.")
        contents = {path: _encoded(frames, sample["framerate"], path.suffix.lower())}
    else:
        contents = _stored(files, told, path)
    path.parent.mkdir(parents=True, exist_ok=True)
    for target, content in contents.items():
        target.write_bytes(content)
    return list(contents)


def _check_suffix(path: Path, moving: bool) -> None:
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Give --save the name of a file.")
    if path.suffix.lower() not in (*_STILL, *_ANIMATED, ".mp4"):
        usual = ".mp4, .gif or .webp, or in .png for its first frame" if moving else ".png, .jpg or .webp"
        raise UsageError(f"The suffix of {path} names no format that --save writes. Let it end in {usual}.")


def _stored(files: dict[str, bytes], told: Data, path: Path) -> dict[Path, bytes]:
    """The first media member goes to `path`, and the others beside it as they are. A video is never converted."""
    suffixes = media_suffixes(files)
    if not suffixes:
        raise UsageError(f"{told['key']} has only text, so there is nothing to save.")
    contents = {}
    for number, suffix in enumerate(suffixes):
        kind = f".{suffix.rpartition('.')[2]}"
        if not kind[1:].isalnum():
            raise DatasetError(f"{told['shard']} has a member with the suffix {suffix!r}, which no build writes.")
        if number:
            label = "hint" if suffix == "png" else number
            contents[path.with_name(f"{path.stem}.{label}{kind}")] = files[suffix]
        elif kind == path.suffix.lower() and not path.is_dir():
            contents[path] = files[suffix]
        elif kind[1:] in _PICTURES or path.suffix.lower() in _STILL:
            _check_suffix(path, moving=False)
            try:
                contents[path] = _encoded(sample_frames(files[suffix], "first"), 1.0, path.suffix.lower())
            except BadSample as fault:
                raise DatasetError(f"{told['member']} of {told['shard']} is damaged: {fault.detail}") from None
        else:
            raise UsageError(f"The video is stored as {kind}. Let --save end in that, or in .png for its first frame.")
    return contents


def _encoded(frames: Frames, fps: float, suffix: str) -> bytes:
    """uint8 `[T, H, W, 3]`. A still format gets the first frame."""
    if suffix == ".mp4":
        return _mp4(frames, fps)
    file, kind = io.BytesIO(), (_STILL | _ANIMATED)[suffix]
    options = _OPTIONS.get(kind, {})
    if suffix in _ANIMATED and len(frames) > 1:
        rest = [Image.fromarray(frame) for frame in frames[1:]]
        options = options | {"save_all": True, "append_images": rest, "duration": round(1000 / fps), "loop": 0}
    Image.fromarray(frames[0]).save(file, kind, **options)
    return file.getvalue()


def _mp4(frames: Frames, fps: float) -> bytes:
    import av

    file, (_, height, width, _) = io.BytesIO(), frames.shape
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", rate=Fraction(fps).limit_denominator(1001), options={"crf": "12"})
        stream.width, stream.height = width, height
        stream.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"
        # The matrix that the conversion uses, BT.601. Left unsaid, players guess another for large frames.
        stream.codec_context.colorspace = 6
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()
