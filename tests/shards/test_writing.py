import io
import json
import os
import pickle
import pickletools
import re
import struct
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

from mm_assets.errors import DatasetError
from mm_assets.shards.sample import member_name
from mm_assets.shards.tar import member_blocks
from mm_assets.shards.writing import count_samples, write_shard
from mm_assets.storage import open_storage
from tests.published import Row, latent_of, make_sample, publish, text_of

ROOT = Path(__file__).parents[2]


def write(folder, rows, types=None, layout="nemo", **options):
    """The shard, and its members as `tarfile` reads them."""
    samples = (make_sample(row, **options) for row in rows)
    shard = write_shard(open_storage(folder), "part", "train-00000.tar", "train", samples, types or {}, layout)
    with tarfile.open(folder / "part.tar") as archive:
        return shard, {member.name: archive.extractfile(member).read() for member in archive}


def the_pickle(folder):
    return write(folder, [Row("a")])[1][f"{member_name('a', 0)}..pickle"]


def run_python(code, *arguments, **environment):
    subprocess.run([sys.executable, "-c", code, *arguments], cwd=ROOT, env=os.environ | environment, check=True)


@pytest.mark.parametrize(("shape", "text_shape"), [((16, 1, 4, 6), (5, 8)), ((16, 3, 4, 6), (1, 5, 8))])
def test_the_nemo_layout_loads_with_torch_and_pickle(tmp_path, shape, text_shape):
    _, members = write(tmp_path, [Row("a", shape=shape, tokens=5)])
    name = member_name("a", 0)
    assert list(members) == [f"{name}..pth", f"{name}..pickle", f"{name}..json"]
    latent = torch.load(io.BytesIO(members[f"{name}..pth"]), weights_only=True)
    assert latent.dtype == torch.bfloat16 and np.array_equal(latent.float(), latent_of("a", shape))
    text = pickle.loads(members[f"{name}..pickle"])
    assert (text.dtype, text.shape, text.flags.writeable) == (np.float16, text_shape, True)
    assert np.array_equal(text.reshape(5, 8), text_of("caption of a", 5))
    info = json.loads(members[f"{name}..json"])
    assert [info[field] for field in ("image_height", "image_width", "height", "width")] == [32, 48, 32, 48]
    assert (info["aesthetic_score"], info["num_tokens"], len(info["token_offsets"])) == (0.0, 5, 5)


def test_the_pickle_names_only_what_numpy_1_has(tmp_path):
    data = the_pickle(tmp_path)
    opcodes = [(opcode.name, argument) for opcode, argument, _ in pickletools.genops(data)]
    assert opcodes[0] == ("PROTO", 4)
    named = [argument for name, argument in opcodes if "GLOBAL" in name]
    assert named == ["numpy.core.multiarray _reconstruct", "numpy ndarray", "numpy dtype"]


@pytest.mark.skipif("MM_ASSETS_TEST_NUMPY1" not in os.environ, reason="MM_ASSETS_TEST_NUMPY1 names no folder")
def test_the_pickle_loads_under_numpy_1(tmp_path):
    (tmp_path / "text").write_bytes(the_pickle(tmp_path))
    code = (
        "import numpy, pickle, sys; assert numpy.__version__.startswith('1.'); sys.modules['numpy._core'] = None;"
        f"assert pickle.load(open(sys.argv[1], 'rb')).tolist() == {text_of('caption of a').tolist()}"
    )
    run_python(code, str(tmp_path / "text"), PYTHONPATH=os.environ["MM_ASSETS_TEST_NUMPY1"])


def test_the_plain_layout_loads_with_safetensors(tmp_path):
    _, members = write(tmp_path, [Row("a", shape=(16, 3, 2, 4), tokens=3)], layout="plain")
    name = member_name("a", 0)
    assert list(members) == [f"{name}.safetensors", f"{name}.json"]
    tensors = safetensors.torch.load(members[f"{name}.safetensors"])
    assert {name: tensor.dtype for name, tensor in tensors.items()} == {"latent": torch.bfloat16, "text": torch.float16}
    assert np.array_equal(tensors["latent"].float(), latent_of("a", (16, 3, 2, 4)))
    assert np.array_equal(tensors["text"], text_of("caption of a", 3))


def test_with_several_captions_all_samples_have_the_same_members(tmp_path):
    _, members = write(tmp_path, [Row("a", captions=["one"]), Row("b", captions=["x y", "z"])], several_captions=True)
    suffixes = [name.partition(".")[2] for name in members]
    assert suffixes == [".pth", ".pickle", ".more_texts.pickle", ".json"] * 2
    assert np.array_equal(pickle.loads(members[f"{member_name('b', 0)}..pickle"]), text_of("x y"))


def test_every_json_has_the_same_types_and_the_index_keeps_nulls(tmp_path):
    types = {"aesthetic_score": "int", "p": "float", "tag": "str", "ok": "bool", "width": "int", "start": "str"}
    rows = [
        Row("a", kept={"aesthetic_score": 5, "p": 1, "tag": "007", "ok": True, "width": 9, "start": "x"}),
        Row("b", shape=(16, 2, 2, 2), kept={"p": float("nan")}),
    ]
    _, members = write(tmp_path, rows, types)
    first, second = (json.loads(data) for name, data in members.items() if name.endswith("json"))
    assert {name: type(value) for name, value in first.items()} == {name: type(v) for name, v in second.items()}
    names = ["aesthetic_score", "p", "tag", "ok", "source_source_width", "source_start"]
    assert [first[name] for name in names] == [5.0, 1.0, "007", True, 9, "x"]
    assert [second[name] for name in names] == [0.0, 0.0, "", False, 0, ""]
    assert first["width"] == 32
    assert pq.read_table(tmp_path / "part.parquet", columns=names).to_pylist()[1] == dict.fromkeys(names)


def test_member_names_are_short_safe_and_unique():
    keys = ["007", "7", "a.b", "a/b", "a_b", "A_B", "", "../..", "猫", "__x__", "x" * 300, "y" + "x" * 299, "a", "a-1"]
    names = [member_name(key, clip) for key in keys for clip in (0, 1)]
    assert len({name.lower() for name in names}) == len(names)
    assert all(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{1,55}", name) for name in names)


def test_headers_are_those_of_tarfile_with_no_clock_or_owner():
    info = tarfile.TarInfo("name..json")
    info.size = 700
    ours = tarfile.TarInfo.frombuf(member_blocks(info.name, bytes(700))[0], "ascii", "strict")
    assert ours.get_info() | {"chksum": 0} == info.get_info()
    assert (ours.mtime, ours.uid, ours.uname) == (0, 0, "")


def test_offsets_are_those_of_each_samples_first_header(tmp_path):
    rows = [Row("a", shape=(16, 9, 64, 64)), Row("a", clip=1), Row("b")]
    shard, _ = write(tmp_path, rows)
    with tarfile.open(tmp_path / "part.tar") as archive:
        starts = [member.offset for member in archive.getmembers()[::3]]
    offsets = struct.unpack("<4Q", (tmp_path / "part.tar.idx").read_bytes())
    assert offsets == (*starts, shard.tar.size - 1024)
    assert pq.read_table(tmp_path / "part.parquet")["offset"].to_pylist() == starts
    assert (shard.samples, shard.rows) == (3, 2)


def test_other_processes_write_the_same_bytes_and_only_the_nemo_layout_imports_torch(tmp_path):
    code = """
import sys
from mm_assets.shards.verify import verify
from mm_assets.shards.writing import count_samples
from mm_assets.storage import open_storage
from tests.published import publish

assert not verify(sys.argv[1] + "/here/diffusion-nemo").problems
for case in sys.argv[2:]:
    assert "torch" not in sys.modules, case
    task, layout = case.split("-")
    path = publish(f"{sys.argv[1]}/there/{case}", task=task, layout=layout)
    assert count_samples(open_storage(path), "train-00000.tar") == 4
"""
    cases = ["clip-nemo", "control-nemo", "conversation-nemo", "diffusion-plain", "diffusion-nemo"]
    for case in cases:
        publish(tmp_path / "here" / case, task=case.split("-")[0], layout=case.split("-")[1])
    run_python(code, str(tmp_path), *cases, PYTHONHASHSEED="7", TZ="Asia/Tokyo")
    here, there = (
        {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/versions/**/*") if path.is_file()}
        for folder in (tmp_path / "here", tmp_path / "there")
    )
    assert len(here) > 50 and here == there


@pytest.mark.parametrize("torch_is_loaded", [True, False])
def test_counting_notices_a_tar_cut_anywhere(tmp_path, monkeypatch, torch_is_loaded):
    storage = open_storage(tmp_path)
    write(tmp_path, [])
    whole = [(tmp_path / "part.tar").read_bytes()]
    write(tmp_path, [Row("a"), Row("b", latent=np.zeros((16, 1, 16, 16)))], layout="plain")
    whole.append((tmp_path / "part.tar").read_bytes())
    if not torch_is_loaded:
        monkeypatch.delitem(sys.modules, "torch")
    for count, data in zip((0, 2), whole, strict=True):
        (tmp_path / "part.tar").write_bytes(data)
        assert count_samples(storage, "part.tar") == count
    for size in (*range(0, len(data), 512), 777):
        (tmp_path / "part.tar").write_bytes(data[:size])
        with pytest.raises(DatasetError, match=r"part\.tar"):
            count_samples(storage, "part.tar")
