"""What only object storage has: leases, retries, credentials."""

import http.client
import json
import logging
import multiprocessing
import os
import signal
import threading
import time
import traceback
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, urlsplit

import fsspec
import pytest

from mm_assets.errors import DatasetError, UsageError
from mm_assets.storage import LockHeld, lease, open_storage
from mm_assets.storage.connection import StorageError
from mm_assets.storage.lease import LeaseLost
from mm_assets.storage.ranged import RangedStream
from mm_assets.storage.remote import RemoteStorage
from tests.s3 import KEY, SECRET, objects, s3, s3_endpoint  # noqa: F401

# ruff: noqa: F811
LOCK = "work/locks/publish.lock"
fork = multiprocessing.get_context("fork")


class Relay(BaseHTTPRequestHandler):
    """Passes requests on to the test's S3 server, records them, and plays the next of `faults` on each."""

    # For `Expect: 100-continue`.
    protocol_version = "HTTP/1.1"

    def relay(self):
        del self.headers["Expect"]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, len(body)))
        fault = self.server.faults.pop(0) if self.server.faults else None
        if fault in (403, 500):
            code = {403: "AccessDenied", 500: "InternalError"}[fault]
            return self.answer(fault, {}, f"<Error><Code>{code}</Code><Message>No, {KEY}.</Message></Error>".encode())
        upstream = http.client.HTTPConnection(urlsplit(s3_endpoint()).netloc)
        upstream.request(self.command, self.path, body, dict(self.headers))
        response = upstream.getresponse()
        status, content = response.status, response.read()
        upstream.close()
        if fault == "lost answer":
            return self.answer(500, {}, b"")
        if fault == "unconditional":
            return self.answer(200, {"ETag": '"any"'}, b"")
        return self.answer(
            status, dict(response.getheaders()), content[: len(content) // 2 if fault == "cut" else None]
        )

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(content)} | headers | {"Connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_HEAD = do_POST = relay


@pytest.fixture(scope="module")
def relay_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def relay(s3, relay_server, monkeypatch):
    relay_server.requests, relay_server.faults = [], []
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay_server.server_port}")
    # The client's own retries would hide ours.
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr("mm_assets.storage.connection.RETRY_SECONDS", (0, 0, 0))
    return relay_server


def test_a_link_sends_no_content(s3, relay):
    storage = open_storage(s3)
    storage.write("part", bytes(50_000))
    relay.requests.clear()
    storage.link("part", "versions/1/shard")
    assert all(method != "GET" and size == 0 for method, size in relay.requests)
    assert objects(s3) == {"part": 50_000, "versions/1/shard": 50_000}


def test_a_read_is_retried_after_errors_and_a_cut_body(s3, relay):
    storage = open_storage(s3)
    storage.write("file", b"0123456789")
    relay.faults += [500, "cut", 500]
    assert storage.read("file", 2, 6) == b"234567"
    assert not relay.faults


def test_a_failed_upload_names_the_object_and_leaves_none(s3, relay):
    relay.faults += [500] * 4
    with pytest.raises(StorageError, match=f"{s3}/file failed"):
        open_storage(s3).write("file", b"content")
    assert objects(s3) == {}


def test_credentials_in_a_url_are_used_and_never_shown(s3, relay, monkeypatch, caplog):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    caplog.set_level(logging.INFO)
    storage = open_storage(s3.replace("://", f"://{KEY}:{quote(SECRET, safe='')}@") + "/out")
    with storage.lock("publish"):
        assert storage.url("a") == f"{s3}/out/a"
    relay.faults.append(403)
    with pytest.raises(StorageError, match="was refused") as caught:
        storage.read("a")
    shown = "".join(
        (*traceback.format_exception(caught.value), repr(storage), caplog.text, storage.read(LOCK).decode())
    )
    assert "made-up" not in shown


def test_missing_credentials_and_buckets_are_named(s3, monkeypatch):
    storage = open_storage(f"{s3}-absent/out")
    for attempt in (storage.current, lambda: storage.stat("a"), lambda: storage.names("a")):
        with pytest.raises(StorageError, match=r"no bucket 'test-\w+-absent'"):
            attempt()
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(StorageError, match=r"no usable credentials.*AWS_ACCESS_KEY_ID"):
        open_storage(s3).current()


def test_a_missing_s3fs_says_what_to_install(s3, monkeypatch):
    def not_installed(protocol):
        raise ImportError("Install s3fs to access S3")

    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "7")
    monkeypatch.setattr(fsspec, "get_filesystem_class", not_installed)
    with pytest.raises(UsageError, match="pip install s3fs"):
        open_storage(s3).current()


@pytest.mark.parametrize("url", ["nosuch://bucket/out", "s3://bucket/out?token=hidden", "s3://"])
def test_a_wrong_url_is_refused_without_its_secrets(url):
    with pytest.raises(UsageError, match="s3://bucket/folder") as caught:
        open_storage(url).current()
    assert "hidden" not in str(caught.value)


def test_a_damaged_current_json_is_an_error(s3):
    open_storage(s3).write("current.json", b"{")
    with pytest.raises(DatasetError, match=r"current\.json is damaged"):
        open_storage(s3).current()


def test_a_lease_lasts_while_its_holder_runs_and_a_stalled_holder_cannot_publish(s3):
    storage = RemoteStorage(s3)
    ours, theirs = fork.Pipe()

    def holder():
        lease.LEASE_SECONDS = 1  # in the forked process alone
        with storage.lock("publish"):
            theirs.send("held")
            theirs.recv()
            for attempt in (lambda: storage.write("late", b"x"), lambda: storage.set_current(1)):
                with pytest.raises(LeaseLost):
                    attempt()

    child = fork.Process(target=holder)
    child.start()
    try:
        assert ours.poll(60)
        first = json.loads(storage.read(LOCK))["renewed"]
        while json.loads(storage.read(LOCK))["renewed"] < first + 0.4:
            time.sleep(0.05)
        with pytest.raises(LockHeld), storage.lock("publish", wait=False):
            pass
        os.kill(child.pid, signal.SIGSTOP)
        with RemoteStorage(s3).lock("publish"):
            storage.set_current(2)
            os.kill(child.pid, signal.SIGCONT)
            ours.send("go on")
            child.join(60)
            assert json.loads(storage.read(LOCK))["pid"] == os.getpid()
    finally:
        child.kill()
    assert (child.exitcode, storage.current(), storage.stat("late")) == (0, 2, None)


def test_a_lease_that_was_taken_a_moment_ago_cannot_publish(s3):
    storage = open_storage(s3)
    with storage.lock("publish"):
        storage.write(LOCK, json.dumps(json.loads(storage.read(LOCK)) | {"token": "another"}).encode())
        with pytest.raises(LeaseLost):
            open_storage(s3).set_current(1)
    assert storage.current() is None


def test_a_process_number_from_another_host_says_nothing(s3):
    storage = open_storage(s3)
    record = {"held": True, "token": "t", "host": "elsewhere", "pid": 2**22 + 1, "renewed": 0, "seconds": 60}
    storage.write(LOCK, json.dumps(record).encode())
    with pytest.raises(LockHeld), storage.lock("publish", wait=False):
        pass


def test_a_lock_is_held_although_the_answer_to_its_write_was_lost(s3, relay):
    relay.faults += [None, "lost answer"]
    with open_storage(s3).lock("publish", wait=False):
        open_storage(s3).set_current(1)
    assert open_storage(s3).current() == 1


def test_a_server_that_ignores_conditions_is_refused(s3, relay):
    relay.faults += [None, None, "unconditional"]
    with pytest.raises(StorageError, match="ignores conditional writes"), open_storage(s3).lock("publish"):
        pass


def test_other_file_systems_of_fsspec_work_too():
    storage = open_storage(f"memory://{uuid.uuid4().hex}/out")
    with storage.lock("publish"), storage.staging("versions/1") as folder:
        storage.write("work/part", b"content")
        storage.link("work/part", f"{folder}/shard")
        storage.set_current(1)
    assert (storage.current(), storage.names("versions/1"), storage.read("versions/1/shard", 1, 2)) == (
        1,
        ["shard"],
        b"on",
    )


def test_a_stream_reads_far_ahead_only_when_it_is_read_in_order():
    fetched = []
    stream = RangedStream(lambda offset, size: fetched.append(size) or bytes(size), 2**26)
    for offset in (2**26 - 100, 5_000_000, 40_000_000, 900):
        stream.seek(offset)
        stream.read(1000)
    assert sum(fetched) < 300_000
    fetched.clear()
    while stream.read(100_000):
        pass
    assert len(fetched) < 15 and sum(fetched) <= 2**26
