import io
import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mm_assets.errors import UsageError
from mm_assets.shards.verify import verify
from mm_assets.shards.version import Reject
from mm_assets.storage import open_storage
from tests import published
from tests.published import Row, chat, encoded, picture_of, publish
from tests.s3 import s3  # noqa: F401

REJECTS = [Reject("gone", 6, "missing", "No file."), Reject("row-0", 7, "duplicate_key", "Row 0 has this key.")]


@pytest.fixture
def version(tmp_path):
    return Path(publish(tmp_path, [Row(kept={"aesthetic_score": 5})] * 6, val=1, rejects=REJECTS))


def found(path):
    return "\n".join(verify(path).problems)


def edit_manifest(version, **changes):
    path = version / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_sound_dataset_has_no_problems_with_or_without_a_report(version):
    (version / "report.html").write_text("<p>")
    result = verify(version.parents[1])
    assert (result.path, result.version, result.problems) == (str(version), 1, [])
    assert (result.samples, result.shards, result.rejected) == (6, 3, 2)


def test_a_url_is_verified_too(s3):  # noqa: F811
    path = publish(f"{s3}/out", 3, rejects=REJECTS)
    assert (verify(f"{s3}/out/current").samples, found(f"{s3}/out")) == (3, "")
    open_storage(path).write("train-00000.tar", b"short")
    assert "train-00000.tar is truncated" in found(path)


@pytest.mark.parametrize("damage", ["remove", "empty", "halve", "flip", "append"])
def test_damage_to_any_file_is_a_problem_that_names_it(version, damage):
    chance = random.Random(0)
    for path in sorted(path for path in version.rglob("*") if path.is_file()):
        data = path.read_bytes()
        at = 0 if path.name == "manifest.json" else chance.randrange(len(data))
        flipped = data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :]
        path.unlink()
        if damage != "remove":
            path.write_bytes(
                {"empty": b"", "halve": data[: len(data) // 2], "flip": flipped, "append": data + b"x"}[damage]
            )
        assert path.name in found(version), path
        path.write_bytes(data)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"format_version": 2, "shards": "a new form"}, "format_version 2, and this mm-assets reads up to 1. Upgrade"),
        ({"rows": 9}, "Of 9 rows, 6 are packed and 2 rejected"),
        ({"task": "clip"}, "task, clip, is not that of its recipe"),
        ({"samples": 7}, "counts 7 samples"),
        ({"packed": 5, "rows": 7}, "6 packed rows, but the manifest counts 5"),
        ({"rejected_by_reason": {}}, "reasons"),
        ({"longest_sequence": 1}, "longest_sequence"),
        ({"files": {}}, "does not list index.parquet"),
        ({"files": {"../../elsewhere": ""}}, "manifest.json is damaged"),
        ({"shards": []}, "train-00000.tar is not in the manifest"),
    ],
)
def test_a_manifest_that_is_wrong_is_a_problem(version, changes, problem):
    edit_manifest(version, **changes)
    assert problem in found(version)


@pytest.mark.parametrize(
    ("column", "value", "problem"),
    [
        ("caption", "another", "disagree on `caption`"),
        ("aesthetic_score", 1, "disagree on `aesthetic_score`"),
        ("latent_shape", [16, 1, 2, 8], "index says [16, 1, 2, 8]"),
        ("caption_tokens", [99], "index says [99]"),
        ("offset", 512, "does not have the offsets"),
        ("size", 2**40, "does not have the place of 'row-1'"),
        ("split", "val", "another split"),
        ("member", "x", "not named x"),
    ],
)
def test_an_index_that_disagrees_with_the_samples_is_a_problem(version, column, value, problem):
    table = pq.read_table(version / "index.parquet")
    rows = table.to_pylist()
    rows[1][column] = value
    pq.write_table(pa.Table.from_pylist(rows, table.schema), version / "index.parquet")
    assert problem in found(version)


def test_a_key_both_packed_and_rejected_is_a_problem(tmp_path):
    assert "both packed and rejected, such as 'row-1'" in found(
        publish(tmp_path, rejects=[Reject("row-1", 9, "missing", "")])
    )


@pytest.mark.parametrize("layout", ["nemo", "plain"])
def test_latents_that_are_not_finite_or_in_range_are_problems(tmp_path, layout):
    rows = [Row(latent=np.full((16, 1, 2, 2), value)) for value in (1000, np.nan, -np.inf, -1004)]
    assert verify(publish(tmp_path, rows, layout=layout)).problems == [
        "train-00000.tar, sample 'row-1': it is not finite.",
        "train-00000.tar, sample 'row-2': it is not finite.",
        "train-00000.tar, sample 'row-3': its latent has a magnitude above 1000.",
    ]


def test_media_that_do_not_decode_are_problems(tmp_path):
    jpeg = encoded(picture_of("a", (200, 200)))
    rows = [Row(picture=jpeg[:-500]), Row(hint=picture_of("b", (16, 16)))]
    cut, other_size = verify(publish(tmp_path / "control", rows, task="control")).problems
    assert "'row-0'" in cut and "truncated" in cut and ".png is 16×16" in other_size
    rows = [Row(conversation=chat("<video>", "Yes."), media=[("mp4", data)]) for data in (tiny_video(), b"<html>")]
    (problem,) = verify(publish(tmp_path / "conversation", rows, task="conversation")).problems
    assert "'row-1': its .0.mp4 is neither" in problem


def tiny_video():
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=10, width=48, height=32)
        container.mux([*stream.encode(av.VideoFrame.from_image(picture_of("a"))), *stream.encode()])
    return buffer.getvalue()


def test_json_of_another_shape_is_a_problem_and_a_shards_faults_are_summed_up(tmp_path, monkeypatch):
    make = published.make_sample

    def with_a_null(row, *options):
        sample = make(row, *options)
        return sample if row.key == "row-0" else replace(sample, info=sample.info | {"note": None})

    monkeypatch.setattr(published, "make_sample", with_a_null)
    problems = verify(publish(tmp_path, 9, task="clip", samples_per_shard=9)).problems
    assert "'row-1': its JSON has a null" in problems[0]
    assert problems[5:] == ["train-00000.tar has 3 more faults in its samples."]


def test_a_link_to_a_lost_version_is_a_problem_and_no_dataset_a_wrong_call(version, tmp_path):
    shutil.rmtree(version)
    assert "manifest.json is missing" in found(tmp_path)
    with pytest.raises(UsageError, match="no published dataset"):
        verify(tmp_path / "nothing")
