"""Awkward input through a whole build. tests/media and tests/sources check the pixels and the cells."""

import csv
import io
import json
import re
import unicodedata

import numpy as np
import pytest
from PIL import Image

from mm_assets.errors import RecipeError
from mm_assets.shards.dataset import Dataset
from mm_assets.shards.verify import verify
from tests.media.files import ffmpeg, photo, saved
from tests.projects import Project, clip, picture, rejects_of, samples_of, tars_of


def write_csv(path, rows, encoding="utf-8", before="", **dialect):
    text = io.StringIO(before, newline="")
    text.seek(len(before))
    csv.writer(text, **dialect).writerows(rows)
    path.write_bytes(text.getvalue().encode(encoding))


def test_each_awkward_row_is_packed_or_set_aside_with_its_reason(tmp_path):
    limits = {"pixels": 1_000_000, "caption_characters": 2000}
    project = Project(tmp_path / "p", rows=0, keyed=True, max_rejected=0.9, samples_per_shard=50, limits=limits)
    project.set(source={"path": "rows.csv"}, media={"min_frames": 5, "upscale": False}, text_encoder={"max_tokens": 16})
    exif = Image.Exif()
    exif[0x0112] = 6
    jpeg = saved(photo(128, 64), "JPEG", exif=exif)
    files = {
        "plain.bmp": picture(0),
        "turned.jpg": jpeg,
        "hidden.png": saved(Image.new("RGBA", (32, 32), (255, 0, 0, 0)), "PNG"),
        "white.png": saved(Image.new("RGB", (32, 32), "white"), "PNG"),
        "webp.jpg": saved(photo(64, 64), "WEBP"),
        "no extension": clip(1, frames=8),
        unicodedata.normalize("NFD", "café au lait.bmp"): picture(2),
        "short.mp4": clip(3, frames=4),
        "cut.jpg": jpeg[: len(jpeg) // 2],
        "empty.jpg": b"",
        "page.jpg": b"<!DOCTYPE html><html><body>Not found</body></html>",
        "audio.mp4": ffmpeg("-f", "lavfi", "-i", "sine=d=0.2", "-f", "wav", "-"),
        "huge.png": saved(Image.new("1", (2000, 2000)), "PNG"),
        "speck.png": picture(4, (8, 8), "PNG"),
    }
    for name, content in files.items():
        (project.folder / "media" / name).write_bytes(content)
    good, typed = "media/plain.bmp", ["NA", "null", "None", "007", "1e5"]
    keys = ["7", "a.b.c", "../up/and/down", "x" * 300, "x" * 299 + "y", "Bücher/猫 1.jpg", "A", "a"]
    rows = [
        *((name, f"media/{name}", "a cat", None) for name in list(files)[:6]),
        *((text, good, text, None) for text in typed),
        *((key, good, "a cat", None) for key in keys),
        ("accents", "media\\café au lait.bmp", "a cat", None),
        ("long caption", good, "a cat " * 100, None),
        *((name, f"media/{name}", "a cat", "unreadable") for name in ("cut.jpg", "empty.jpg", "page.jpg", "audio.mp4")),
        ("short", "media/short.mp4", "a cat", "too_short"),
        ("huge", "media/huge.png", "a cat", "too_large"),
        ("speck", "media/speck.png", "a cat", "too_small"),
        ("endless caption", good, "a" * 2001, "too_large"),
        ("blank", good, " \t", "no_caption"),
        ("absent", good, "", "no_caption"),
        ("gone", "media/gone.jpg", "a cat", "missing"),
        ("no file", "", "a cat", "missing"),
        ("on the disk", f"file://{project.folder / good}", "a cat", "download"),
        ("007", good, "again", "duplicate_key"),
    ]
    write_csv(project.folder / "rows.csv", [("id", "media", "caption"), *(row[:3] for row in rows)])

    result = project.build()
    rejects = [(row["row"], row["key"], row["reason"]) for row in Dataset(result.path).rejects().to_pylist()]
    assert rejects == [(number, key, reason) for number, (key, _, _, reason) in enumerate(rows) if reason]
    samples = {key: sample for (key, _), sample in samples_of(result.path).items()}
    assert {key: sample["json"]["caption"] for key, sample in samples.items()} == {
        key: caption.strip() for key, _, caption, reason in rows if not reason
    }
    members = {sample["index"]["member"].lower() for sample in samples.values()}
    assert len(members) == len(samples) and all(re.fullmatch("[a-z0-9_-]{1,80}", member) for member in members)
    assert (samples["turned.jpg"]["json"]["width"], samples["turned.jpg"]["json"]["height"]) == (32, 64)
    assert np.array_equal(samples["hidden.png"]["tensors"][0], samples["white.png"]["tensors"][0])
    assert samples["no extension"]["json"]["num_frames"] == 5
    assert (result.truncated, samples["long caption"]["json"]["num_tokens"]) == (1, 16)
    assert verify(result.path).problems == []


def test_an_embedding_that_overflows_fp16_costs_only_its_row(tmp_path):
    from safetensors.torch import load_file, save_file

    from tests.models import WORDS, save_t5

    model = save_t5(tmp_path / "t5")
    weights = load_file(model / "model.safetensors")
    weights["shared.weight"][4 + WORDS.index("dog")] = float("inf")
    save_file(weights, model / "model.safetensors")
    project = Project(tmp_path / "p", rows=4, keyed=True, text_encoder={"model": str(model)})
    project.set_text(2, "a dog")
    assert rejects_of(project.build().path) == {"row-2": "non_finite"}


def test_tables_saved_in_many_ways_build_the_same_tars(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=5, keyed=True, source={"keep": ["score"]})
    texts = ['a "café", crème; 5 €', "two\nlines", "NA", "007", "a\ttab"]
    for row, text in zip(project.rows, texts, strict=True):
        row["text"] = text
    project.save()
    expected = tars_of(project.build().path)
    header = ["id", "media", "caption", "score"]
    cells = [[row["id"], row["file"], row["text"], row["score"]] for row in project.rows]
    records, table = [dict(zip(header, row, strict=True)) for row in cells], [header, *cells]
    commas = [header, *([*row[:3], str(row[3]).replace(".", ",")] for row in cells)]
    ways = {
        "clean.csv": lambda path: write_csv(path, table, lineterminator="\n"),
        "excel.csv": lambda path: write_csv(path, table, "utf-8-sig"),
        "european.csv": lambda path: write_csv(path, commas, "cp1252", delimiter=";"),
        "unicode.tsv": lambda path: write_csv(path, table, "utf-16", delimiter="\t"),
        "titled.csv": lambda path: write_csv(path, [header, *cells[:2], [], [""] * 4, *cells[2:]], before="Cats\r\n"),
        "quoted.csv": lambda path: write_csv(path, [["ID", "Media", " Caption ", "score"], *cells], quoting=1),
        "list.json": lambda path: path.write_text(json.dumps(records, indent=2, ensure_ascii=False), "utf-8-sig"),
        "wrapped.json": lambda path: path.write_text(json.dumps({"data": records[::-1]})),
        "lines.jsonl": lambda path: path.write_text("\r\n\r\n".join(map(json.dumps, records)), newline=""),
    }
    for name, save in ways.items():
        save(project.folder / name)
        project.set(source={"path": name})
        assert tars_of(project.from_nothing()) == expected, name


@pytest.mark.parametrize("limit", [None, 2])
@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_a_missing_column_is_an_error_with_or_without_a_limit(tmp_path, name, limit):
    project = Project(tmp_path / "p", "clip", rows=1, source={"path": name, "limit": limit, "keep": ["aesthetic"]})
    line = '{"media": "media/0.bmp", "caption": "%d"}\n' if name.endswith("jsonl") else "media/0.bmp,%d\n"
    header = "" if name.endswith("jsonl") else "media,caption\n"
    (project.folder / name).write_text(header + "".join(line % number for number in range(25_000)))
    with pytest.raises(RecipeError, match=r"no column 'aesthetic' .* Its columns are: 'media', 'caption'"):
        project.status()
