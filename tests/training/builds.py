"""Small sources of the `clip`, `control` and `conversation` tasks, really built."""

import functools
import io
import json

import av
import numpy as np
import yaml
from PIL import Image, ImageFilter

import mm_assets
from tests.published import picture_of

COLOURS = ("red", "green", "blue", "yellow", "purple", "orange", "white", "black")


def build(folder, task, source, **settings):
    recipe = {"name": task, "task": task, "source": source, "output": "out", **settings}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return str(mm_assets.build(folder / "recipe.yaml").path)


def build_pictures(folder, task, **settings):
    """A picture of each colour, whose key is the colour and whose hint is its edges."""
    lines = ["id,media,hint,caption"]
    for colour in COLOURS:
        picture = Image.blend(Image.new("RGB", (48, 32), colour), picture_of(colour), 0.2)
        picture.save(folder / f"{colour}.jpg")
        picture.filter(ImageFilter.FIND_EDGES).save(folder / f"{colour}.png")
        lines.append(f"{colour},{colour}.jpg,{colour}.png,a {colour} café")
    (folder / "rows.csv").write_text("\n".join(lines), encoding="utf-8")
    hint = {"hint": "hint"} if task == "control" else {}
    return build(folder, task, {"path": "rows.csv", "key": "id", **hint}, **settings)


def write_conversations(folder, records):
    """A LLaVA file beside wide.png, tall.png and grey.mp4."""
    picture_of("wide", (150, 60)).save(folder / "wide.png")
    picture_of("tall", (51, 70)).save(folder / "tall.png")
    (folder / "grey.mp4").write_bytes(grey_video())
    (folder / "llava.json").write_text(json.dumps(records))
    return folder / "llava.json"


@functools.cache
def grey_video(lossless=False):
    """Five frames, of which number n has the level 40 n. x264 may write other bytes each time."""
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("png" if lossless else "libx264", 10, width=64, height=32)
        stream.pix_fmt = "rgb24" if lossless else "yuv420p"
        for number in range(5):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 64, 3), 40 * number, np.uint8))))
        container.mux(stream.encode())
    return file.getvalue()
