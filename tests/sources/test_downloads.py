import asyncio
import io
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from mm_assets.sources import downloads, prefetch
from mm_assets.sources.locator import Locator
from mm_assets.sources.opt_out import OptedOut
from tests.projects import Project, picture, rejects_of
from tests.serving import (
    body,
    cut_short,
    endless,
    gzipped,
    redirect,
    reset,
    serve,
    stall,
    status,
    tagged,
    trickle,
    without_length,
)
from tests.sources.reading import recipe_for, write_files


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(downloads, "BACKOFF_SECONDS", 0.001)


@pytest.fixture
def server(tmp_path):
    write_files(tmp_path, {"a.jpg": "A"})
    with serve(tmp_path) as running:
        yield running


def locator_for(server, limits=None, **downloads):
    recipe = recipe_for(server.folder, "t.csv", top={"limits": limits or {}, "downloads": downloads})
    return Locator(recipe)


def fetch_one(server, name="a.jpg", **options):
    (result,) = locator_for(server, **options).fetch([server.url(name)])
    return result


def test_many_files_come_in_order_over_few_connections(server):
    files = {f"é {number}.jpg": b"x" + os.urandom(number) for number in range(200)}
    write_files(server.folder, files)
    server.script("é 0.jpg", status(503))
    assert list(locator_for(server).fetch([f"{server.address}/{name}" for name in files])) == list(files.values())
    assert 1 < server.connections <= prefetch.CONNECTIONS + 1


@pytest.mark.parametrize("fault", [status(204), status(500), status(503), reset, cut_short], ids=range(5))
def test_a_passing_fault_is_tried_again_a_few_times(server, fault):
    server.script("a.jpg", fault, fault)
    assert fetch_one(server) == b"A"
    server.always("b.jpg", fault)
    result = fetch_one(server, "b.jpg")
    assert (result.reason, result.lasting) == ("download", False)
    # aiohttp itself repeats a request once if its connection is reset.
    assert downloads.ATTEMPTS <= server.requests["b.jpg"] <= downloads.ATTEMPTS * (2 if fault is reset else 1)


@pytest.mark.parametrize("code", [403, 404, 410])
def test_a_lasting_fault_is_asked_once_and_shows_no_token(server, code):
    server.always("a.jpg", status(code))
    (result,) = locator_for(server).fetch([server.url("a.jpg").replace("://", "://me:SECRET@") + "?token=SECRET"])
    assert (result.reason, result.lasting, server.requests["a.jpg"]) == ("download", True, 1)
    assert f"answered {code}" in result.detail
    assert "SECRET" not in result.detail


def test_retry_after_is_waited_for_unless_it_is_too_long(server):
    server.script("a.jpg", status(429, retry_after=0.3))
    began = time.monotonic()
    assert fetch_one(server) == b"A"
    assert time.monotonic() - began >= 0.3
    server.always("b.jpg", status(503, retry_after="Fri, 01 Jan 2100 00:00:00 GMT"))
    assert (fetch_one(server, "b.jpg").lasting, server.requests["b.jpg"]) == (False, 1)


@pytest.mark.parametrize("fault", [stall, trickle])
def test_a_stall_or_a_trickle_is_given_up(server, fault, monkeypatch):
    server.always("a.jpg", fault)
    with monkeypatch.context() as patch:
        patch.setattr(downloads, "STALL_SECONDS", 0.15)
        result = fetch_one(server)
    assert ("too slowly" in result.detail, result.lasting) == (True, False)
    assert "limits.download_seconds" in fetch_one(server, limits={"download_seconds": 0.1}).detail


@pytest.mark.parametrize("fault", [None, endless, gzipped(bytes(20_000_000))], ids=["declared", "endless", "bomb"])
def test_a_body_above_the_limit_is_refused_for_good(server, fault):
    write_files(server.folder, {"a.jpg": bytes(200_001)})
    server.always("a.jpg", fault)
    result = fetch_one(server, limits={"download_bytes": 200_000})
    assert ("limits.download_bytes" in result.detail, result.lasting) == (True, True)


def test_a_compressed_answer_is_unpacked(server):
    server.always("a.jpg", gzipped(b"AB" * 1_000_000))
    assert fetch_one(server) == b"AB" * 1_000_000


def test_redirects_are_followed_but_not_in_circles_or_to_the_disk(server):
    server.always("moved", redirect("a.jpg"))
    server.always("circle", redirect(server.url("circle")))
    server.always("disk", redirect((server.folder / "a.jpg").as_uri()))
    assert fetch_one(server, "moved") == b"A"
    assert "more than 10 times" in fetch_one(server, "circle").detail
    assert "not HTTP" in fetch_one(server, "disk").detail


def test_a_signed_url_is_sent_as_it_is(server):
    target = "/a.jpg?credential=a%2Fb%3A&signature=%7E%2B"
    assert list(locator_for(server).fetch([server.address.upper() + target])) == [b"A"]
    assert server.targets == [target]


def test_a_malformed_url_or_a_closed_port_costs_its_row(server):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        urls = ["http://", "http://[::1/a", "http://127.0.0.1:x/a", f"http://127.0.0.1:{unused.getsockname()[1]}/a"]
        assert [fault.lasting for fault in locator_for(server).fetch(urls)] == [True, True, True, False]


def test_a_silent_host_is_soon_not_asked_any_more(server, monkeypatch):
    monkeypatch.setattr(prefetch, "CONNECTIONS", 4)
    monkeypatch.setattr(downloads, "STALL_SECONDS", 0.1)
    monkeypatch.setattr(downloads, "HOST_FAILURES", 4)
    server.always("*", stall)
    urls = [server.url(f"{number}.jpg") for number in range(500)]
    faults = list(locator_for(server).fetch(urls))
    assert [fault.lasting for fault in faults] == [False] * 500
    assert len(server.requests) <= 8


def test_the_proxy_of_the_environment_is_used(server, monkeypatch):
    with serve(server.folder) as proxy:
        monkeypatch.setenv("http_proxy", proxy.address)
        monkeypatch.setenv("no_proxy", "")
        assert fetch_one(server) == b"A"
        assert (proxy.targets, server.targets) == ([server.url("a.jpg")], [])
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert fetch_one(server) == b"A"
        assert server.targets == ["/a.jpg"]


def test_fetching_works_in_a_thread_and_inside_an_event_loop(server):
    async def inside():
        return fetch_one(server)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(fetch_one, server).result() == asyncio.run(inside()) == b"A"


def test_closing_the_iterator_ends_its_downloads(server):
    server.always("slow.jpg", stall)
    results = locator_for(server).fetch([server.url("a.jpg")] + [server.url("slow.jpg")] * 5)
    assert next(results) == b"A"
    results.close()
    assert "mm-assets-fetch" not in [thread.name for thread in threading.enumerate()]


def test_downloads_wait_for_a_slow_reader_without_running_out_of_time(server, monkeypatch):
    monkeypatch.setattr(prefetch, "CONNECTIONS", 4)
    monkeypatch.setattr(prefetch, "AHEAD_BYTES", 500_000)
    content = os.urandom(300_000)
    write_files(server.folder, {"a.jpg": content})
    results = locator_for(server, {"download_seconds": 1}).fetch([server.url("a.jpg")] * 40)
    assert next(results) == content
    time.sleep(1.1)
    assert server.requests["a.jpg"] <= 7
    assert list(results) == [content] * 39


@pytest.mark.parametrize(
    ("tags", "opted_out"),
    [
        (["noai"], True),
        (["noindex,  NoImageAI "], True),
        (["otherbot: noai", "nofollow", "noai"], True),
        (["MM-Assets: noindex, noai"], True),
        (["mothbot: noai"], True),
        (["noai, max-snippet: 20"], True),
        (["max-image-preview:large, noai"], True),
        ([], False),
        (["noindex", "noaim"], False),
        (["otherbot: noindex, noai", "moth: noai"], False),
    ],
)
def test_a_body_is_marked_where_its_server_opts_out(server, tags, opted_out):
    server.always("a.jpg", tagged(*tags))
    result = fetch_one(server, user_agent="Mozilla/5.0 (compatible; MothBot/2.1)")
    assert (result, isinstance(result, OptedOut)) == (b"A", opted_out)


def test_the_user_agent_names_us_unless_the_recipe_sets_another(server):
    server.always("a.jpg", lambda handler: handler.send(200, handler.headers["User-Agent"].encode()))
    assert (fetch_one(server), fetch_one(server, user_agent="MothBot/2.1")) == (b"mm-assets", b"MothBot/2.1")


def jpeg_with_a_thumbnail():
    file = io.BytesIO()
    Image.open(io.BytesIO(picture(0))).save(file, "JPEG", comment=picture(1, (8, 8), "JPEG"))
    return file.getvalue()


WRONG_BODIES = {
    "empty": body(b""),
    "page": body(b"\xef\xbb\xbf\n<!DOCTYPE HTML><p>Please wait", {"Content-Type": "image/jpeg"}),
    "fragment": body(b"<h1>Please wait</h1>", {"Content-Type": "text/html"}),
    "jpeg": without_length(jpeg_with_a_thumbnail()[:-100]),
    "png": body(picture(0, kind="PNG")[:-100]),
    "webp": body(picture(0, kind="WEBP")[:-100]),
}


def test_a_body_that_is_plainly_wrong_is_asked_for_again_by_the_next_build(tmp_path):
    with serve(tmp_path / "p") as server:
        project = Project(tmp_path / "p", "clip", rows=8, keyed=True, cells=server.address, max_rejected=1)
        for number, fault in enumerate(WRONG_BODIES.values()):
            server.script(f"media/{number}.bmp", fault, fault)
        server.script("media/7.bmp", WRONG_BODIES["page"])
        assert rejects_of(project.build().path) == {f"row-{number}": "download" for number in range(len(WRONG_BODIES))}
        assert project.build().packed == 8


def test_a_picture_that_decodes_is_not_taken_for_a_wrong_body(server):
    whole = [jpeg_with_a_thumbnail(), *(picture(0, kind=kind) for kind in ("PNG", "WEBP"))]
    for content in (*whole, *(content + b"\xff\xda a trailer" for content in whole), whole[1][:-17]):
        server.always("a.jpg", without_length(content))
        assert fetch_one(server) == content
    server.always("a.jpg", body(whole[0][:-2], {"Content-Type": "text/html"}))
    assert fetch_one(server) == whole[0][:-2]
