import os
import time

import pytest

from mm_assets.errors import BadSample
from mm_assets.sources import downloads, prefetch
from mm_assets.sources.locator import Locator
from tests.projects import Project
from tests.serving import crowded, fixed_window, limited, reset, serve, status, token_bucket
from tests.sources.reading import recipe_for, write_files


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(downloads, "BACKOFF_SECONDS", 0.001)


@pytest.fixture
def server(tmp_path):
    write_files(tmp_path, {"a.jpg": "A"})
    with serve(tmp_path) as running:
        yield running


def fetch(server, urls, **limits):
    return list(Locator(recipe_for(server.folder, "t.csv", top={"limits": limits})).fetch(urls))


LIMITS = {
    "bucket": lambda: limited(token_bucket(60, 5), status(429)),
    "window": lambda: limited(fixed_window(20, 0.3), status(503)),
    "retry after": lambda: limited(fixed_window(20, 0.3), status(429, retry_after=0.3)),
    "connections": lambda: crowded(2, 0.03, status(503)),
    "dropped connections": lambda: crowded(2, 0.03, reset),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_every_row_of_a_limited_host_is_packed_by_the_first_build(tmp_path, limit, monkeypatch):
    monkeypatch.undo()  # The usual backoff carries a few refused URLs over to the next window.
    with serve(tmp_path / "p") as server:
        project = Project(tmp_path / "p", "clip", rows=80, cells=server.address, samples_per_shard=40)
        server.always("*", LIMITS[limit]())
        assert project.build().packed == 80
        assert server.requests.total() > 80


def test_scattered_refusals_whose_retries_are_all_refused_slow_the_host(server, monkeypatch):
    monkeypatch.setattr(prefetch, "CONNECTIONS", 1)
    monkeypatch.setattr(downloads, "BACKOFF_SECONDS", 0.1)
    write_files(server.folder, {f"{number}.jpg": "A" for number in range(20)})
    reopening = time.monotonic() + 2  # after the four attempts of a URL on a host that is not paced
    for number in range(0, 20, 2):
        server.always(f"{number}.jpg", limited(lambda now: now > reopening, status(503)))
    assert fetch(server, [server.url(f"{number}.jpg") for number in range(20)]) == [b"A"] * 20


def test_two_workers_share_a_limited_host(tmp_path):
    with serve(tmp_path / "p") as server:
        settings = {"samples_per_shard": 10, "compute": {"devices": ["cpu", "cpu"]}}
        project = Project(tmp_path / "p", "clip", rows=60, cells=server.address, **settings)
        server.always("*", limited(token_bucket(30, 3), status(429)))
        assert project.build().packed == 60


def test_a_pace_outlives_its_shard(server):
    server.always("*", crowded(2, 0.02, status(429)))
    urls = [server.url("a.jpg")] * 30
    assert fetch(server, urls) == [b"A"] * 30
    server.requests.clear()
    assert fetch(server, urls) == [b"A"] * 30
    # Unpaced, 28 would be refused at once.
    assert server.requests.total() < 30 + 20


def test_other_hosts_do_not_wait_for_a_limited_one(server, monkeypatch):
    monkeypatch.setattr(prefetch, "CONNECTIONS", 4)
    with serve(server.folder) as other:
        server.always("*", limited(lambda now: other.requests.total() == 50, status(429)))
        urls = [server.url("a.jpg")] * 12 + [other.url("a.jpg")] * 50
        assert fetch(server, urls, download_seconds=10) == [b"A"] * 62


def test_waiting_for_a_turn_is_not_download_time(server):
    server.always("*", crowded(1, 0.1, status(429)))
    assert fetch(server, [server.url("a.jpg")] * 16, download_seconds=1) == [b"A"] * 16


def test_a_long_download_on_the_only_connection_is_waited_for(server):
    server.always("*", crowded(1, 0.4, status(503)))
    assert fetch(server, [server.url("a.jpg")] * 3) == [b"A"] * 3


@pytest.mark.parametrize("refusal", [status(429), status(503), status(429, retry_after=3600)], ids=range(3))
def test_a_host_that_always_refuses_is_given_up_and_then_asked_once_for_a_shard(server, refusal, monkeypatch):
    monkeypatch.setattr(downloads, "RETRY_AFTER_SECONDS", 0.3)
    server.always("*", refusal)
    urls = [server.url("a.jpg")] * 500
    for most_requests in (250, 10):
        server.requests.clear()
        faults = fetch(server, urls)
        assert {(fault.reason, fault.lasting, "answered" in fault.detail) for fault in faults} == {
            ("download", False, True)
        }
        assert 0 < server.requests.total() < most_requests
    server.always("*", None)
    assert fetch(server, urls[:20]) == [b"A"] * 20


def test_a_host_that_was_given_up_is_not_asked_before_the_time_that_it_named(server, monkeypatch):
    monkeypatch.setattr(downloads, "ATTEMPTS", 2)
    monkeypatch.setattr(downloads, "_PATIENCE", 0.001)
    server.script("a.jpg", status(429, retry_after=0.1), status(429, retry_after=60))
    assert [fetch(server, [server.url("a.jpg")])[0].lasting for _ in range(3)] == [False] * 3
    assert server.requests.total() == 2


@pytest.mark.parametrize("refusal", [status(429), status(503), status(503, retry_after=0.05)], ids=range(3))
def test_a_url_that_is_always_refused_costs_only_its_row(server, refusal, monkeypatch):
    monkeypatch.setattr(downloads, "BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr(downloads, "LEAST_PATIENCE_SECONDS", 0.1)
    server.always("b.jpg", refusal)
    fault, *others = fetch(server, [server.url("b.jpg")] + [server.url("a.jpg")] * 40)
    assert (isinstance(fault, BadSample) and not fault.lasting, others) == (True, [b"A"] * 40)
    assert fetch(server, [server.url("a.jpg")] * 5) == [b"A"] * 5


def test_downloads_that_wait_for_memory_do_not_keep_the_first_from_its_host(server, monkeypatch):
    monkeypatch.setattr(prefetch, "AHEAD_BYTES", 1000)
    content = os.urandom(2_000_000)
    write_files(server.folder, {"first.jpg": "A", "large.jpg": content})
    server.script("first.jpg", *[status(429)] * 6)
    assert fetch(server, [server.url("first.jpg")] + [server.url("large.jpg")] * 3) == [b"A"] + [content] * 3
