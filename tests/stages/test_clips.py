from types import SimpleNamespace

import numpy as np
import pytest

from mm_assets.encoders.dct import DctEncoder
from mm_assets.encoders.results import Latent
from mm_assets.media import decode
from mm_assets.shards.dataset import Dataset
from mm_assets.shards.layouts import read_diffusion
from tests.media.files import video
from tests.projects import assert_same_samples, picture, rejects_of
from tests.report.tables import Table, column_of, members_of, work_of

SPANS = {"source": {"start": "from", "end": "to"}, "max_rejected": 1}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """23 frames at 10 a second, whose grey level is ten times their number."""
    frames = np.broadcast_to(np.arange(0, 230, 10, dtype=np.uint8)[:, None, None, None], (23, 32, 32, 3))
    path = video(tmp_path_factory.mktemp("ramp") / "ramp.mp4", frames, rate=10)
    return {"ramp.mp4": path.read_bytes(), "still.bmp": picture(0)}


def frames_of(result, key):
    """The frames' numbers in each clip of a row, read from its latents."""
    count = Dataset(result.path).index(["key"])["key"].to_pylist().count(key)
    latents = (Latent(read_diffusion(members_of(result, key, clip)).latent) for clip in range(count))
    return [np.rint(DctEncoder().decode(latent).mean(axis=(1, 2, 3)) / 10).astype(int).tolist() for latent in latents]


def run(first, length=5, step=1):
    return list(range(first, first + length * step, step))


def scenes(spans):
    return [{"id": key, "media": "ramp.mp4", "from": start, "to": end} for key, (start, end) in spans.items()]


def test_start_and_end_cut_clips_and_moving_one_encodes_only_that(tmp_path, files):
    spans = {"late": ("00:00:01.500", None), "early": ("0.3", "1.2"), "brief": ("1", "1.2"), "beyond": ("9", "10")}
    project = Table(tmp_path / "p", scenes(spans), files, **SPANS)
    result = project.build()
    assert [frames_of(result, key) for key in ("late", "early", "brief")] == [[run(15)], [run(3)], [[10]]]
    assert column_of(result, "start") == {"late": 1.5, "early": 0.3, "brief": 1.0}
    assert rejects_of(result.path) == {"beyond": "too_short"}

    project.rows[1]["from"] = "0.6"
    project.save()
    result = project.build()
    assert (frames_of(result, "early"), work_of(result)) == ([run(6)], (0, 1))
    assert_same_samples(result.path, project.from_nothing())


def test_clips_are_consecutive_windows_and_changing_them_leaves_stills_and_texts_alone(tmp_path, files):
    project = Table.of_files(tmp_path / "p", files)
    assert frames_of(project.build(), "ramp") == [run(0)]
    for media, windows in [
        ({"clips": True}, [run(0), run(5), run(10), run(15)]),
        ({"clips": 2}, [run(0), run(5)]),
        ({"clips": True, "frames": 9}, [run(0, 9), run(9, 9), run(18)]),
        ({"min_frames": 9}, [run(0, 9), run(9, 9)]),
        ({"fps": 5}, [run(0, 9, step=2)]),
    ]:
        project.set(media=media)
        result = project.build()
        assert (frames_of(result, "ramp"), work_of(result)) == (windows, (0, 1)), media
        assert (result.rows, result.packed, result.samples) == (2, 2, len(windows) + 1)
    assert_same_samples(result.path, project.from_nothing())


def test_a_clip_that_was_too_short_comes_in_when_min_frames_falls(tmp_path, files):
    project = Table.of_files(tmp_path / "p", files, media={"frames": 33, "min_frames": 25}, max_rejected=1)
    assert rejects_of(project.build().path) == {"ramp": "too_short"}
    project.set(media={"min_frames": 21})
    result = project.build()
    assert (frames_of(result, "ramp"), work_of(result)) == ([run(0, 21)], (0, 1))


def test_a_file_is_opened_once_for_all_its_spans_and_windows(tmp_path, files, monkeypatch):
    def stream(function, jobs, seconds):
        return ((number, item) for number, job in enumerate(jobs) for item in function(job))

    opened, open_media = [], decode.open_media
    monkeypatch.setattr("mm_assets.engine.shard.shared_pool", lambda workers: SimpleNamespace(stream=stream))
    monkeypatch.setattr(decode, "open_media", lambda file, *rest: opened.append(file) or open_media(file, *rest))
    spans = {"second": (1.0, 2.0), "first": (0.0, 1.0), "overlapping": (0.7, 1.2)}
    result = Table(tmp_path / "p", scenes(spans), files, media={"clips": True}, **SPANS).build()
    assert [frames_of(result, key) for key in spans] == [[run(10), run(15)], [run(0), run(5)], [run(7)]]
    assert [file.name for file in opened] == ["ramp.mp4"]
