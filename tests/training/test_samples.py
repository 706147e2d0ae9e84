import gzip
import io
import json
import multiprocessing
import os
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import webdataset

from mm_assets.errors import DatasetError, UsageError
from mm_assets.shards.dataset import Dataset
from mm_assets.storage import open_storage
from mm_assets.training import diffusion_loader
from mm_assets.training.samples import Samples, open_dataset
from mm_assets.urls import public_url
from tests.published import Row, chat, encoded, latent_of, picture_of, publish, text_of
from tests.s3 import s3  # noqa: F401

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def keys(samples):
    return [sample["key"] for sample in samples]


def write_tar(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    with webdataset.TarWriter(str(path)) as writer:
        for sample in samples:
            writer.write(sample if isinstance(sample, dict) else {"__key__": sample, "txt": f"about {sample}"})
    return path


def nemo_script_sample(key, latent, tokens=3):
    """As NeMo's script writes it: a batch axis, a pickled bf16 tensor padded to 512, and a bare JSON."""
    text = torch.zeros(1, 512, 8, dtype=torch.bfloat16)
    text[0, :tokens] = 0.5
    info = {"image_height": 32, "image_width": 48}
    return {"__key__": key, ".pth": latent[None].bfloat16(), ".pickle": pickle.dumps(text), ".json": info}


@pytest.mark.parametrize("layout", ["nemo", "plain"])
def test_diffusion_samples_come_back_by_number_and_by_key(tmp_path, layout):
    rows = [
        Row("z/ü.b", kept={"aesthetic_score": 5.5}, truncated=True),
        Row("007", shape=(16, 3, 2, 4), captions=["a", "b c", "d e f"]),
        Row("7", clip=0),
        Row("7", clip=1),
        Row("held out"),
    ]
    samples = open_dataset(publish(tmp_path, rows, layout=layout, val=1, samples_per_shard=2))
    assert keys(samples) == ["z/ü.b", "007", "7", "7"]
    assert (samples.version, samples.task, samples.indices("7"), samples[-1]["json"]["clip"]) == (
        1,
        "diffusion",
        [2, 3],
        1,
    )
    sample = samples["007"]
    assert (sample["latent"].dtype, sample["text"].dtype) == (torch.bfloat16, torch.float16)
    assert np.array_equal(sample["latent"].float(), latent_of("007", (16, 3, 2, 4)))
    assert [text.tolist() for text in sample["texts"]] == [text_of(caption).tolist() for caption in rows[1].captions]
    assert (sample["caption"], sample["num_tokens"], sample["token_offsets"]) == ("a", 2, [[0, 1], [0, 0]])
    assert samples[np.int64(0)]["truncated"] and len(samples[0]["texts"]) == 1
    facts = samples.diffusion_facts()
    assert facts.latent_shape.tolist() == [list(row.shape) for row in rows[:4]]
    assert facts.aesthetic_score.tolist() == [5.5, 0, 0, 0]
    assert facts.valid.all()
    assert "held out" not in samples and keys(open_dataset(tmp_path, "val")) == ["held out"]
    assert open_dataset(tmp_path, None)[4]["key"] == "held out"
    with pytest.raises(KeyError, match="train split"):
        samples["held out"]
    with pytest.raises(IndexError):
        samples[4]


def test_pictures_and_conversations_are_decoded(tmp_path):
    hint = picture_of("hint")
    samples = open_dataset(publish(tmp_path / "control", [Row(hint=hint, captions=["ü"])], task="control"))
    assert (samples[0]["jpg"].size, samples[0]["png"].tobytes(), samples[0]["txt"]) == ((48, 32), hint.tobytes(), "ü")
    with pytest.raises(UsageError, match="control_loader"):
        samples.diffusion_facts()
    row = Row(conversation=chat("<image><video>", "Both."), media=[("jpg", encoded(hint)), ("mp4", b"video")])
    sample = open_dataset(publish(tmp_path / "chat", [row], task="conversation"))[0]
    assert (sample["json"]["conversation"], sample["0.jpg"].size, sample["1.mp4"]) == (
        row.conversation,
        (48, 32),
        b"video",
    )


def test_a_rebuild_changes_nothing_under_an_open_dataset(tmp_path):
    first = publish(tmp_path, [Row("old")])
    samples = open_dataset(tmp_path / "current")
    publish(tmp_path, [Row("new")])
    assert samples.path == first
    assert keys(samples) == keys(pickle.loads(pickle.dumps(samples))) == keys(open_dataset(samples.path)) == ["old"]
    assert keys(open_dataset(tmp_path)) == ["new"]


def test_a_copied_dataset_opens(tmp_path):
    version = publish(tmp_path / "out", 2)
    for source in (version, tmp_path / "out"):
        assert open_dataset(shutil.copytree(source, tmp_path / f"copy of [{Path(source).name}]")).version == 1


def test_few_files_stay_open(tmp_path, monkeypatch):
    monkeypatch.setattr("mm_assets.shards.ranges.MAX_OPEN_FILES", 2)
    samples = open_dataset(publish(tmp_path, 6, samples_per_shard=1))
    assert len(keys(samples)) == 6
    assert sum(file.path.startswith(str(tmp_path)) for file in psutil.Process().open_files()) == 2


def test_a_truncated_shard_of_ours_is_named(tmp_path):
    samples = open_dataset(publish(tmp_path))
    os.truncate(tmp_path / "current/train-00001.tar", 6000)
    for attempt in (lambda: samples[5], lambda: open_dataset(tmp_path)):
        with pytest.raises(DatasetError, match=r"train-00001\.tar.*truncated"):
            attempt()


def test_what_is_not_there_is_a_clear_error(tmp_path):
    version = Path(publish(tmp_path / "out"))
    (tmp_path / "empty").mkdir()
    for path, split, message in [
        (version, "val", r"train \(6 samples\)\. Raise `validation`"),
        (version, "tain", "no samples in a split 'tain'"),
        (tmp_path / "nothing", "train", "no published dataset"),
        (tmp_path / "empty", "train", "no published dataset"),
        ([version, version / "train-00000.tar"], "train", "open it alone"),
    ]:
        with pytest.raises(UsageError, match=message):
            open_dataset(path, split)
    (tmp_path / "out/current").unlink()
    with pytest.raises(UsageError, match="Nothing is published"):
        open_dataset(tmp_path / "out")


def test_a_version_without_its_manifest_is_refused(tmp_path):
    version = Path(publish(tmp_path))
    (version / "manifest.json").unlink()
    copy = shutil.copytree(version, tmp_path / "copy")
    (version / "index.parquet").unlink()
    for path in (version, tmp_path / "current", tmp_path, copy):
        with pytest.raises(DatasetError, match=r"manifest\.json is missing"):
            open_dataset(path)


def test_a_url_is_read_by_forked_workers_that_share_a_cache(s3, tmp_path):
    version = publish(f"{s3}/out", 3, layout="plain")
    assert {Dataset(f"{s3}/out/{name}").path for name in ("", "current", "current.json", "versions/1/")} == {version}
    samples = open_dataset(f"{s3}/out/current", cache_dir=tmp_path)
    uncached = open_dataset(version)
    workers = [multiprocessing.get_context("fork").Process(target=keys, args=(samples,)) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(60)
    entries = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert ([worker.exitcode for worker in workers], len(entries)) == ([0, 0], 3)
    entries[0].write_bytes(entries[0].read_bytes()[:-600] + bytes(600))
    assert [samples.files(i) for i in range(3)] == [uncached.files(i) for i in range(3)]
    storage = open_storage(version)
    storage.write("train-00000.tar", storage.read("train-00000.tar", 0, 3000))
    assert keys(samples) == ["row-0", "row-1", "row-2"]
    with pytest.raises(DatasetError, match=r"train-00000\.tar.*truncated"):
        uncached[2]
    storage.remove("manifest.json")
    with pytest.raises(DatasetError, match=r"manifest\.json is missing"):
        open_dataset(version)


def test_a_cache_that_cannot_be_written_costs_only_a_warning(tmp_path, caplog):
    (tmp_path / "a file").touch()
    assert len(keys(open_dataset(publish(tmp_path / "out"), cache_dir=tmp_path / "a file"))) == 6
    assert caplog.text.count("Cannot write to the cache") == 1


def test_the_output_of_nemos_script_opens_and_its_faults_are_found(tmp_path):
    latents = [torch.full((16, 1, 4, 6), value) for value in (0.25, torch.nan, 2000.0)]
    written = [nemo_script_sample(f"{n:06}", latent) for n, latent in enumerate(latents)]
    write_tar(tmp_path / "rank0-000000.tar", [*written, written[0] | {"__key__": "cut", ".pth": b"PK"}])
    samples = open_dataset(tmp_path)
    sample = samples["000000"]
    assert torch.equal(sample["latent"], latents[0].bfloat16())
    assert torch.equal(sample["text"], torch.full((3, 8), 0.5, dtype=torch.float16))
    assert (samples.version, samples.dataset, sample["caption"], sample["json"]["image_width"]) == (None, None, "", 48)
    facts = samples.diffusion_facts()
    assert facts.reason.tolist() == ["", "non_finite", "out_of_range", "unreadable"]
    assert (facts.valid.sum(), facts.latent_shape[0].tolist()) == (1, [16, 1, 4, 6])


@pytest.mark.parametrize("suffix", [".pickle", ".pth", "pyd", "npy"])
def test_a_member_that_would_run_code_is_an_error_and_runs_nothing(tmp_path, suffix):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    buffer = io.BytesIO()
    if suffix == "npy":
        np.save(buffer, np.array([MakesAFolder()], object))
    else:
        (torch.save if suffix == ".pth" else pickle.dump)(MakesAFolder(), buffer)
    sample = nemo_script_sample("a", torch.ones(16, 1, 2, 2)) if "." in suffix else {"__key__": "a"}
    samples = open_dataset(write_tar(tmp_path / "theirs.tar", [sample | {suffix: buffer.getvalue()}]))
    for attempt in (lambda: samples[0], samples.diffusion_facts):
        with pytest.raises(DatasetError, match=r"theirs\.tar"):
            attempt()
    assert not (tmp_path / "ran").exists()


def test_a_folder_as_img2dataset_leaves_it_opens(tmp_path):
    for shard in ("00000", "00001"):
        info = {"caption": f"from {shard}", "status": "success"}
        sample = {"__key__": f"{shard}0000", "jpg": encoded(picture_of(shard)), "txt": info["caption"], "json": info}
        write_tar(tmp_path / f"{shard}.tar", [sample | {"cls": 3, "npy": np.arange(3)}])
        (tmp_path / f"{shard}.parquet").touch()
    (tmp_path / "manifest.json").write_text(json.dumps({"made by": "another tool"}))
    sample = open_dataset(tmp_path)["000010000"]
    assert (sample["caption"], sample["jpg"].size, sample["json"]["status"]) == ("from 00001", (48, 32), "success")
    assert (sample["cls"], sample["npy"].tolist()) == (3, [0, 1, 2])


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_members_are_grouped_as_webdataset_groups_them(tmp_path, form):
    long = "a folder.d/" * 11 + "é"
    names = ["./a.TXT", "./a.seg.bin", "README", "__meta__/x.txt", f"{long}.txt", "folder", f"{long}.bin", "b.txt"]
    with tarfile.open(tmp_path / "a.tar", "w", format=form) as archive:
        for name in names:
            info = tarfile.TarInfo(name)
            info.type, info.size = (tarfile.DIRTYPE, 0) if name == "folder" else (tarfile.REGTYPE, len(name.encode()))
            archive.addfile(info, io.BytesIO(name.encode()))
    theirs = webdataset.WebDataset(str(tmp_path / "a.tar"), shardshuffle=False)
    expected = [(one["__key__"], {name: data for name, data in one.items() if "__" not in name}) for one in theirs]
    samples = open_dataset(tmp_path)
    assert len(samples) == 3 and [(samples.key(i), samples.files(i)) for i in range(3)] == expected


def test_others_tars_are_named_by_folder_glob_braces_or_list(tmp_path, monkeypatch):
    paths = [write_tar(tmp_path / f"part-{n:02}.tar", [f"s{n}"]) for n in range(3)]
    monkeypatch.chdir(tmp_path)
    for path in (".", "part-*.tar", "part-{00..02}.tar", paths):
        samples = open_dataset(path)
        assert keys(samples) == keys(open_dataset(samples.path)) == ["s0", "s1", "s2"]
    with pytest.raises(UsageError, match=r"part-03\.tar is missing"):
        open_dataset("part-{00..03}.tar")


def test_others_training_tars_are_never_the_validation_split(tmp_path):
    write_tar(tmp_path / "a.tar", ["a"])
    with pytest.raises(UsageError, match="split 'val'"):
        open_dataset(tmp_path, "val")
    write_tar(tmp_path / "coco-val-0.tar", ["v"])
    assert [keys(open_dataset(tmp_path, split)) for split in ("train", "val")] == [["a"], ["v"]]
    assert keys(open_dataset(tmp_path / "coco-*.tar")) == ["v"]
    (tmp_path / ".nv-meta").mkdir()
    (tmp_path / ".nv-meta/split.yaml").write_text("split_parts: {train: ['coco-val-{0..0}.tar'], val: [a.tar]}")
    assert keys(open_dataset(tmp_path, "val")) == ["a"]


def test_others_tars_open_at_a_url_and_a_replaced_one_is_scanned_again(s3, tmp_path):
    for key in ("a", "b"):
        open_storage(s3).write("tars/part-0.tar", write_tar(tmp_path / "a.tar", [key]).read_bytes())
        assert [keys(open_dataset(f"{s3}/{path}")) for path in ("tars", "tars/*.tar")] == [[key]] * 2


def test_others_truncated_or_compressed_tars_are_named(tmp_path):
    data = write_tar(tmp_path / "theirs.tar", ["a", "b"]).read_bytes()
    end = len(data.rstrip(b"\0")) // 512 * 512 + 512
    for damaged in (*(data[:size] for size in (*range(0, end + 1, 512), 700)), gzip.compress(data).ljust(600)):
        (tmp_path / "theirs.tar").write_bytes(damaged)
        with pytest.raises(DatasetError, match=r"theirs\.tar.*(cut short|not an uncompressed tar)"):
            open_dataset(tmp_path)


def test_a_scan_is_kept_until_the_tar_changes(tmp_path):
    path = write_tar(tmp_path / "a.tar", [nemo_script_sample("a", torch.ones(16, 1, 2, 2))])
    open_dataset(path).diffusion_facts()
    before = path.stat()
    write_tar(path, [nemo_script_sample("b", torch.ones(16, 1, 1, 4))])
    for change, expected in ((0, ("a", 2)), (10**9, ("b", 4))):
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + change))
        samples = open_dataset(path)
        assert (samples.key(0), samples.diffusion_facts().latent_shape[0, 3]) == expected


def test_a_url_key_is_found_as_the_source_had_it(tmp_path):
    urls = ["https://h/a?id=1", "https://h/a?id=2"]
    samples = open_dataset(publish(tmp_path, [Row(public_url(url)) for url in urls]))
    assert [samples.indices(key) for key in (*urls, public_url(urls[1]), "https://h/a?id=3")] == [[0], [1], [1], []]
    assert samples[urls[1]]["key"] == public_url(urls[1])


def test_the_tars_and_samples_that_energons_split_file_excludes_are_left_out(tmp_path):
    for shard in range(3):
        written = [nemo_script_sample(key, torch.ones(16, 1, 2, 2 + n)) for n, key in enumerate("abc")]
        write_tar(tmp_path / f"parts/{shard}.tar", written)
    (tmp_path / ".nv-meta").mkdir()
    for exclude, left in (("", "abcabcabc"), ("[parts/1.tar, parts/0.tar/b, 'parts/2.tar/{a,b}']", "acc")):
        parts = "split_parts: {train: ['parts/{0..2}.tar']}"
        (tmp_path / ".nv-meta/split.yaml").write_text(f"{parts}\nexclude: {exclude}")
        samples = open_dataset(tmp_path)
        assert keys(samples) == list(left)
        assert samples.diffusion_facts().latent_shape[:, 3].tolist() == [2 + "abc".index(key) for key in left]


def test_a_loader_takes_each_key_from_its_sample_and_holds_no_list_of_them(tmp_path, monkeypatch):
    keys = ['a "quoted" \\ key', "café ☕", "https://example.com/a?b=c", '{"key":"other"}']
    path = publish(tmp_path, [Row(key=key) for key in keys])
    monkeypatch.setattr(Samples, "load_keys", lambda self: pytest.fail("All keys were read."))
    assert [key for batch in diffusion_loader(path, 2, seq_length=8, shuffle=False) for key in batch["keys"]] == keys
