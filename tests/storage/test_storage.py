"""What both storages promise."""

import hashlib
import multiprocessing
import os
import pickle
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from mm_assets.storage import LockHeld, confirmed, open_storage, recording, sha256_of, store
from tests.s3 import s3  # noqa: F401

fork = multiprocessing.get_context("fork")


@pytest.fixture(params=["folder", "s3"])
def storage(request, tmp_path):
    return open_storage(tmp_path / "out" if request.param == "folder" else f"{request.getfixturevalue('s3')}/a b/out")


def in_child(function):
    child = fork.Process(target=function)
    child.start()
    child.join(60)
    return child.exitcode


def test_an_empty_storage_has_nothing(storage):
    assert (storage.stat("a"), storage.names(""), storage.names("a"), storage.current()) == (None, [], [], None)
    storage.remove("a")
    for attempt in (storage.read, storage.open, lambda path: storage.link(path, "b")):
        with pytest.raises(FileNotFoundError):
            attempt("a")


def test_a_range_is_short_only_where_the_file_ends(storage):
    storage.write("a/digits", b"0123456789")
    storage.write("empty", b"")
    ranges = [(0, None), (3, None), (3, 4), (8, 5), (10, 1), (50, 5), (2, 0)]
    assert [storage.read("a/digits", *one) for one in ranges] == [
        b"0123456789",
        b"3456789",
        b"3456",
        b"89",
        b"",
        b"",
        b"",
    ]
    assert storage.read("empty") == storage.open("empty").read() == b""


def test_a_stream_reads_like_a_file(storage):
    chance = random.Random(0)
    data = chance.randbytes(700_000)
    storage.write("file", data)
    with storage.open("file") as stream:
        assert stream.seek(-10, os.SEEK_END) == len(data) - 10
        for _ in range(25):
            start, size = chance.choice([stream.tell(), chance.randrange(710_000)]), chance.randrange(90_000)
            stream.seek(start)
            assert stream.read(size) == data[start : start + size]


def test_arrow_reads_one_batch_of_a_file(storage):
    with recording(storage, "part.arrow") as stream, pa.ipc.new_file(stream, pa.schema({"n": pa.int64()})) as writer:
        for n in range(5):
            writer.write_batch(pa.record_batch({"n": [n]}))
    with storage.open("part.arrow") as stream:
        assert pa.ipc.open_file(stream).get_batch(3).to_pydict() == {"n": [3]}


def test_a_file_too_large_for_memory_is_written_whole(storage, monkeypatch):
    monkeypatch.setattr("mm_assets.storage.remote.IN_MEMORY_BYTES", 1000)
    data = random.Random(0).randbytes(300_000)
    stored = store(storage, "large", data)
    assert stored.size == len(data)
    assert sha256_of(storage, "large") == stored.sha256 == hashlib.sha256(data).hexdigest()


def test_a_failed_or_killed_write_leaves_the_old_file(storage):
    storage.write("file", b"old")
    with pytest.raises(ZeroDivisionError), storage.writer("file") as stream:
        stream.write(b"new")
        raise ZeroDivisionError

    def killed():
        with storage.writer("file") as stream:
            stream.write(b"new" * 10_000)
            os.kill(os.getpid(), signal.SIGKILL)

    assert in_child(killed) == -signal.SIGKILL
    assert storage.read("file") == b"old"
    assert [name for name in storage.names("") if not name.startswith(".")] == ["file"]


def test_another_writers_changes_show_at_once(storage):
    storage.write("a/one", b"1")
    assert (storage.names("a"), storage.stat("a/one").size, storage.stat("a/two")) == (["one"], 1, None)
    assert in_child(lambda: (storage.write("a/two", b"2"), storage.write("a/one", b"111"))) == 0
    assert (storage.names("a"), storage.stat("a/one").size, storage.read("a/two")) == (["one", "two"], 3, b"2")


def test_a_link_replaces_its_target_and_outlives_its_source(storage):
    stored = store(storage, "work/part", b"content")
    storage.write("versions/1/shard", b"old")
    storage.link("work/part", "versions/1/shard")
    assert confirmed(storage, stored) == stored
    storage.remove("work/part")
    assert confirmed(storage, stored) is None
    assert storage.read("versions/1/shard") == b"content"
    assert storage.stat("versions/1/shard").stamp == stored.stamp


def test_removing_a_folder_spares_names_that_begin_alike(storage):
    for path in ("versions/1/a", "versions/1/.meta/b", "versions/10/a", "versions/1.txt"):
        storage.write(path, b"x")
    assert storage.names("versions/1") == [".meta", "a"]
    assert storage.names("versions/1.txt") == []
    storage.remove("versions/1")
    assert storage.names("versions") == ["1.txt", "10"]


def test_staging_starts_empty_and_leaves_nothing_when_it_fails(storage):
    storage.write("versions/1/left-over", b"x")
    with storage.staging("versions/1") as folder:
        assert storage.names(folder) == []
        storage.write(f"{folder}/new", b"x")
    with pytest.raises(ZeroDivisionError), storage.staging("versions/2") as folder:
        storage.write(f"{folder}/half", b"x")
        raise ZeroDivisionError
    assert (storage.names("versions/1"), storage.names("versions/2")) == (["new"], [])


def test_current_is_the_version_last_set(storage):
    for version in (1, 12, 12):
        storage.set_current(version)
        assert pickle.loads(pickle.dumps(storage)).current() == version


def test_a_lock_is_refused_while_it_is_held(storage):
    with storage.lock("publish"):
        with pytest.raises(LockHeld), open_storage(storage.url()).lock("publish", wait=False):
            pass
        with storage.lock("another", wait=False):
            pass
    with storage.lock("publish", wait=False):
        pass


def test_holders_of_a_lock_take_turns(storage):
    storage.write("count", b"0")

    def add_one(_):
        with storage.lock("count"):
            count = int(storage.read("count"))
            time.sleep(0.01)
            storage.write("count", b"%d" % (count + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, range(6)))
    assert storage.read("count") == b"6"


def test_a_holders_death_frees_its_lock_at_once(storage):
    def killed():
        with storage.lock("publish"):
            os.kill(os.getpid(), signal.SIGKILL)

    assert in_child(killed) == -signal.SIGKILL
    with storage.lock("publish", wait=False):
        storage.set_current(1)
    assert storage.current() == 1
