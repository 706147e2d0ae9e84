"""`duplicates`: which copy stays, whatever the order and the history."""

import io
import itertools
from pathlib import Path

import numpy as np
import pytest
import skimage.data
from PIL import Image

from mm_assets.engine.progress import Listener
from mm_assets.similarity import NearHashes, NearVectors, originals
from tests.footage.films import Folder, clips_of, copies_in, film, left_out, saved, shot
from tests.projects import Project, assert_same_samples, picture, rejects_of

PHOTOS = "astronaut camera chelsea coffee coins moon page text clock rocket brick grass gravel hubble_deep_field retina"


def sized(seed, width):
    return picture(seed, (width, width * 3 // 4), "PNG")


def test_near_finds_resized_and_recompressed_photographs_and_merges_no_others(tmp_path):
    photos = {name: Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in PHOTOS.split()}
    # The quarters of a photograph are as alike as distinct pictures come.
    for name, across, down in itertools.product(("astronaut", "coffee", "brick", "grass", "moon"), (0, 1), (0, 1)):
        width, height = (side // 2 for side in photos[name].size)
        box = across * width, down * height, (across + 1) * width, (down + 1) * height
        photos[f"{name}{across}{down}"] = photos[name].crop(box)
    files, made = {f"{name}.png": saved(photo, compress_level=1) for name, photo in photos.items()}, {}
    for (name, photo), (scale, quality) in itertools.product(
        photos.items(), ((0.9, 30), (0.5, 75), (0.33, 90), (0.6, 50))
    ):
        smaller = photo.resize([round(scale * side) for side in photo.size], Image.Resampling.BILINEAR)
        files[copy := f"{name}-{quality}.jpg"] = saved(smaller, "JPEG", quality=quality)
        made[copy] = f"{name}.png"
    found = copies_in(Folder(tmp_path, files, "clip", duplicates="near", samples_per_shard=50).build())
    assert {copy: original for copy, original in found.items() if made.get(copy) != made.get(original, original)} == {}
    assert len(found) >= 0.95 * len(made)


def test_near_tells_smooth_and_dark_pictures_apart_and_finds_their_copies(tmp_path):
    pictures = {f"smooth{seed}": Image.open(io.BytesIO(picture(seed, (256, 192)))) for seed in range(40)}
    for name in PHOTOS.split()[:10]:
        pictures[f"dark-{name}"] = Image.fromarray(getattr(skimage.data, name)()[:190, :256] // 12)
    files = {f"{name}.png": saved(each) for name, each in pictures.items()}
    files |= {f"{name}.jpg": saved(each.reduce(2), "JPEG", quality=90) for name, each in pictures.items()}
    found = copies_in(Folder(tmp_path, files, "clip", duplicates="near", samples_per_shard=50).build())
    assert len(found) >= 45 and all(copy[:-3] == original[:-3] for copy, original in found.items())


def test_the_largest_stays_in_any_history_and_the_next_returns_when_it_goes(tmp_path):
    project = Folder(
        tmp_path, {"small.png": sized(1, 48), "other.png": sized(2, 64)}, "clip", duplicates="near", samples_per_shard=1
    )
    assert copies_in(project.build()) == {}
    project.put("z-large.png", sized(1, 128))
    project.put("a-middle.png", sized(1, 64))
    result = project.build()
    assert copies_in(result) == {"small.png": "z-large.png", "a-middle.png": "z-large.png"}
    assert (result.media_encoded, result.computed) == (1, {"perceptual_hash": 2})
    assert_same_samples(result.path, project.from_nothing())
    section = Path(result.path, "report.html").read_text().partition('id="copies"')[2].partition("</section>")[0]
    assert (section.count("<img"), section.count("128×96"), section.count("48×36")) == (4, 2, 1)

    project.remove("z-large.png")
    result = project.build()
    assert (copies_in(result), result.media_encoded, result.computed) == (
        {"small.png": "a-middle.png"},
        1,
        {"perceptual_hash": 0},
    )
    assert project.status().up_to_date


def test_a_filtered_or_faulty_copy_never_stays(tmp_path, server):
    wide = Image.open(io.BytesIO(sized(1, 64))).resize((400, 100))
    files = {"wide.png": saved(wide), "cut.png": sized(1, 160)[:-2000], "refused.png": sized(1, 128)}
    files |= {"stays.png": sized(1, 96), "small.png": sized(1, 64)}
    settings = {"filters": {"aspect_ratio": [None, 2]}, "max_rejected": 0.5, "samples_per_shard": 2}
    project = Folder(tmp_path, files, "clip", duplicates="near", columns={"caption": server.column()}, **settings)
    server.behave = lambda number: None if number else {"message": {"refusal": "No."}}
    result = project.build()
    reasons = {"wide.png": "filtered", "cut.png": "unreadable", "refused.png": "filtered", "small.png": "duplicate"}
    assert (rejects_of(result.path), copies_in(result)) == (reasons, {"small.png": "stays.png"})
    assert len(server.requests) == 2 and project.status().up_to_date


def test_a_copy_that_only_the_encoder_finds_faulty_gives_way_until_it_is_good(tmp_path):
    long, brief = shot(1, 9, step=0), shot(1, 3, (144, 96), step=0)
    project = Folder(tmp_path, {"long.mp4": film(long), "brief.mp4": film(brief)}, duplicates="near", max_rejected=0.5)
    project.set(media={"frames": 9, "min_frames": 9})
    assert rejects_of(project.build().path) == {"brief.mp4": "too_short"}
    project.set(media={"min_frames": 1})
    result = project.build()
    assert copies_in(result) == {"long.mp4": "brief.mp4"}
    assert_same_samples(result.path, project.from_nothing())


def test_many_copies_of_a_broken_file_take_two_rounds(tmp_path):
    class Notes(Listener):
        said = 0

        def note(self, message):
            self.said += "looking at all shards" in message

    files = {f"{number}.jpg": b"<html>Not found</html>" for number in range(20)} | {"good.bmp": picture(1)}
    project = Folder(tmp_path, files, "clip", duplicates="exact", max_rejected=1, samples_per_shard=10)
    result = project.build(listener=(notes := Notes()))
    assert (result.rejected_by_reason, notes.said) == ({"unreadable": 20}, 2)


def test_equal_files_with_a_caption_that_fails_late_end_with_one_good_copy(tmp_path, server):
    files = {f"{number}.bmp": picture(1) for number in range(6)} | {f"{n}.txt": b"a typed caption" for n in (3, 4)}
    project = Folder(tmp_path, files, "clip", duplicates="exact", columns={"caption": server.column()})
    server.behave = lambda number: {"message": {"refusal": "No."}}
    result = project.build()
    assert result.rejected_by_reason == {"duplicate": 2, "filtered": 3}
    assert copies_in(result) == {"4.bmp": "3.bmp", "5.bmp": "3.bmp"} and project.status().up_to_date

    for file in project.out.glob("work/duplicates/*/*.rejects.parquet"):
        file.write_bytes(b"damaged")
    assert not project.status().up_to_date and copies_in(project.build()) == copies_in(result)


def test_exact_goes_by_bytes_in_any_order_and_does_not_count_as_faulty(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=8, keyed=True, duplicates="exact", max_rejected=0, validation=0.5)
    for number in (2, 5, 6):
        project.replace_file(number, picture(1))
    project.replace_file(7, picture(1, kind="PNG"))
    result = project.build()
    assert (copies_in(result), result.warnings) == (dict.fromkeys(("row-2", "row-5", "row-6"), "row-1"), [])
    project.rows.reverse()
    project.save()
    again = project.build()
    assert (copies_in(again), again.shards_written) == (copies_in(result), 0)


@pytest.mark.parametrize("task", ["control", "conversation"])
def test_one_picture_with_another_hint_or_conversation_is_no_copy(tmp_path, task):
    project = Project(tmp_path / "p", task, rows=3, keyed=True, duplicates="near")
    project.rows[1]["file"] = project.rows[0]["file"]
    project.rows[2] = project.rows[0] | {"id": "row-2"}
    project.save()
    assert copies_in(project.build()) == {"row-2": "row-0"}


def test_a_shot_that_two_films_share_is_packed_once(tmp_path):
    files = {"trailer.mp4": film(1, 2), "film.mp4": film(*(shot(seed, size=(144, 96)) for seed in (3, 2, 4)))}
    files["still.png"] = saved(shot(3)[4])
    result = Folder(
        tmp_path, files, duplicates="near", media={"scenes": True, "frames": 9}, samples_per_shard=1
    ).build()
    assert left_out(result) == [("trailer.mp4", 1, "duplicate")] and len(clips_of(result)) == 5


@pytest.mark.parametrize("method", ["hashes", "vectors"])
def test_the_search_equals_comparing_each_with_all_that_stay(method):
    random, count = np.random.default_rng(0), 2500
    centres, kinds = random.integers(0, 400, count), random.integers(0, 2, count).astype(np.uint64)
    may_stay = random.random(count) > 0.1
    if method == "vectors":
        points = random.normal(size=(400, 8))[centres] + random.normal(size=(count, 8)) * 0.15
        points = (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32)
        likeness, near = NearVectors(points, 0.98), points @ points.T >= 0.98 - 1e-6
    else:
        bits = (random.random((400, 768)) < 0.5)[centres] ^ (random.random((count, 768)) < 0.05)
        hashes = np.pad(np.packbits(bits, axis=1), ((0, 0), (0, 49)))
        signs, words = bits.astype(np.float32) * 2 - 1, hashes[:, :96].view(np.uint16)
        shares_a_word = np.any([words[:, n, None] == words[:, n] for n in range(8)], axis=0)
        differing = [(each.shape[1] - each @ each.T) / 2 for each in (signs, signs[:, 128:192])]
        likeness, near = NearHashes(hashes), (differing[0] <= 78) & (differing[1] <= 18) & shares_a_word
    expected = np.arange(count)
    for number in range(count):
        stays = may_stay & (expected == np.arange(count)) & (kinds == kinds[number])
        expected[number] = next(iter(np.flatnonzero((near[number] & stays)[:number])), number)
    assert 500 < (expected != np.arange(count)).sum() < 2000
    np.testing.assert_array_equal(originals(likeness, kinds, may_stay), expected)
