"""Whole builds with the table, the media and the output on S3."""

import hashlib
import http.client
import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

import pytest
from typer.testing import CliRunner

from mm_assets import build
from mm_assets.cli.commands import app
from mm_assets.engine.receipt_copies import COPIES
from mm_assets.errors import DatasetError
from mm_assets.orchestration.instance import open_instance
from mm_assets.shards.dataset import Dataset
from mm_assets.training import diffusion_loader
from tests.compute.watched import SETTINGS, as_resources, watched_models
from tests.projects import Project, tars_of
from tests.s3 import KEY, SECRET, objects, s3, s3_client, s3_endpoint  # noqa: F401
from tests.stages.processes import ForkedBuild

# ruff: noqa: F811


class OnS3:
    """A project's table and media, uploaded; and its recipe, pointed at them."""

    def __init__(self, url, folder, task, rows, **settings):
        self.project = Project(folder, task, rows, **settings)
        self.bucket, self.out, self.path = url.removeprefix("s3://"), f"{url}/out", self.project.path
        self.upload(*(row["file"] for row in self.project.rows), "rows.parquet")
        self._remote = {"source": {"path": f"{url}/in/rows.parquet"}, "output": self.out}
        self.project.set(**self._remote)

    def upload(self, *names):
        for name in names:
            s3_client().put_object(Bucket=self.bucket, Key=f"in/{name}", Body=(self.project.folder / name).read_bytes())

    def get(self, name):
        return s3_client().get_object(Bucket=self.bucket, Key=f"out/{name}")["Body"].read()

    def tars(self, version):
        names = [name for name in objects(f"{self.out}/versions/{version}") if name.endswith(".tar")]
        return {name: self.get(f"versions/{version}/{name}") for name in names}

    def tars_from_disk(self, models=None):
        self.project.set(source={"path": "rows.parquet"})
        tars = tars_of(self.project.from_nothing(models))
        self.project.set(**self._remote)
        return tars

    def start(self, home):
        return ForkedBuild(self.project, DAGSTER_HOME=str(home))


class Tap(BaseHTTPRequestHandler):
    """Passes requests on and records the uploads. `server.cut(path)` may end one half-way through its body."""

    protocol_version = "HTTP/1.1"

    def relay(self):
        del self.headers["Expect"]
        body, path = self.rfile.read(int(self.headers.get("Content-Length", 0))), unquote(urlsplit(self.path).path)
        upstream = http.client.HTTPConnection(urlsplit(s3_endpoint()).netloc)
        self.close_connection = True
        self.server.requests.append(path)
        if self.command == "PUT" and self.server.cut(path):
            upstream.request("PUT", self.path, body[: len(body) // 2], dict(self.headers))
            return upstream.close()
        if self.command == "PUT" and body:
            self.server.uploads.append(path)
        upstream.request(self.command, self.path, body, dict(self.headers))
        response = upstream.getresponse()
        content = response.read()
        upstream.close()
        self.send_response_only(response.status)
        headers = {name.title(): value for name, value in response.getheaders() if name != "Transfer-Encoding"}
        for name, value in ({"Content-Length": len(content)} | headers | {"Connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()
        return self.wfile.write(content)

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = relay


@pytest.fixture
def tap(s3, monkeypatch):
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 128)
    with ThreadingHTTPServer(("127.0.0.1", 0), Tap) as server:
        server.uploads, server.requests, server.cut = [], [], lambda path: False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


def run(*arguments, status=0):
    result = CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def test_a_dataset_is_built_edited_read_and_pinned(s3, tap, tmp_path):
    remote = OnS3(s3, tmp_path / "p", "diffusion", 6, keyed=True, retention={"versions": 1, "days": 0}, **SETTINGS)
    project, models = remote.project, watched_models(tmp_path / "orders")
    first = project.build(models)
    assert (first.path, first.samples) == (f"{remote.out}/versions/1", 6)
    assert json.loads(remote.get("current.json"))["version"] == 1
    assert remote.tars(1) == remote.tars_from_disk(models)
    assert run("pin", remote.out)["path"] == first.path

    project.set_text(0, "a green bird")
    remote.upload("rows.parquet")
    tap.uploads.clear()
    second = project.build(models)
    assert (second.version, second.texts_encoded, second.media_encoded, second.shards_written) == (2, 1, 0, 1)
    (changed,) = [name for name, tar in remote.tars(2).items() if tar != remote.tars(1)[name]]
    (uploaded,) = [path for path in tap.uploads if path.endswith(".tar")]
    assert f"/{changed.removesuffix('.tar')}/" in uploaded
    assert not [name for name in objects(f"{remote.out}/work") if name.endswith(".tar")]

    assert run("verify", remote.out)["samples"] == 6
    assert run("show", remote.out)["version"] == 2
    assert "a green bird" in json.dumps(run("show", f"{remote.out}/current", "row-0"))
    loader = diffusion_loader(remote.out, batch_size=2, seq_length=64, num_workers=1)
    assert sorted(key for batch in loader for key in batch["keys"]) == [f"row-{number}" for number in range(6)]

    run("unpin", first.path)
    tap.uploads.clear()
    assert project.build(models).version == 2
    assert not objects(first.path) and not [path for path in tap.uploads if path.endswith((".tar", ".arrow"))]

    damaged = bytearray(remote.get(f"versions/2/{changed}"))
    damaged[2000] ^= 1
    s3_client().put_object(Bucket=remote.bucket, Key=f"out/versions/2/{changed}", Body=bytes(damaged))
    assert changed in run("verify", remote.out, status=1)["problems"][0]


def test_a_build_with_nothing_to_do_asks_for_no_shard_and_still_notices_every_change(s3, tap, tmp_path):
    remote = OnS3(s3, tmp_path / "p", "clip", 6, keyed=True, samples_per_shard=2)
    project = remote.project
    project.build()
    tars = remote.tars(1)

    def work_done():
        tap.requests.clear()
        result = project.build()
        assert result.version == 1 and remote.tars(1) == tars
        return result.media_encoded, result.shards_written

    def put(name, content):
        s3_client().put_object(Bucket=remote.bucket, Key=f"out/{name}", Body=content)

    assert work_done() == (0, 0)
    assert tap.requests and not [path for path in tap.requests if "train-0" in path or path.endswith(".arrow")]

    receipt = "work/packed_shards/train-00001/receipt.json"
    put(receipt, remote.get(receipt).replace(b'"rows":2', b'"rows":3'))
    assert work_done() == (0, 1)
    s3_client().delete_object(Bucket=remote.bucket, Key=f"out/{receipt}")
    assert work_done() == (0, 1)
    put("versions/1/train-00002.tar", tars["train-00002.tar"][:-512])
    assert work_done()[1] == 1
    put(COPIES, remote.get(COPIES).replace(b'"rows":2', b'"rows":3'))
    assert work_done() == work_done() == (0, 0)
    assert not [path for path in tap.requests if "train-0" in path]

    assert b"row-3" in remote.get(COPIES)
    run("forget", str(remote.path), "row-3")
    assert not [name for name in objects(f"{remote.out}/work") if b"row-3" in remote.get(f"work/{name}")]


def test_a_build_that_is_killed_in_an_upload_shows_nothing_and_is_finished_by_the_next(s3, tap, tmp_path):
    remote = OnS3(s3, tmp_path / "p", "clip", 8)
    moments = {
        "in a tar": ("/work/packed_shards/train-00001/", ".tar"),
        "in publishing": ("/versions/", "index.parquet"),
    }
    for folder, ending in moments.values():
        with remote.start(tmp_path / "home") as process:
            cut = []

            def kill(path, process=process, folder=folder, ending=ending, cut=cut):
                if folder in path and path.endswith(ending):
                    process.kill()
                    cut.append(path)
                return path in cut

            tap.cut = kill
            assert process.wait() == -9
        assert cut[0].partition("/out/")[2] not in objects(remote.out)
        with pytest.raises(DatasetError):
            Dataset(remote.out)
        with pytest.raises(DatasetError):
            Dataset(f"{remote.out}/versions/1")

    tap.cut = lambda path: False
    result = remote.project.build()
    assert (result.version, result.media_encoded, result.shards_written) == (1, 0, 0)
    assert remote.tars(1) == remote.tars_from_disk()
    assert len([path for path in tap.uploads if path.endswith(".tar")]) == 2
    assert run("verify", remote.out)["ok"]


def test_two_builders_at_once_do_the_work_once(s3, tmp_path):
    remote = OnS3(s3, tmp_path / "p", "clip", 4)
    with remote.start(tmp_path / "one") as one, remote.start(tmp_path / "other") as other:
        results = [json.loads(process.communicate()[0]) for process in (one, other)]
    assert sorted((result["version"], result["media_encoded"]) for result in results) == [(1, 0), (1, 4)]
    listed = {shard["name"]: shard["sha256"] for shard in json.loads(remote.get("versions/1/manifest.json"))["shards"]}
    assert listed == {name: hashlib.sha256(tar).hexdigest() for name, tar in remote.tars(1).items()}


def test_no_credential_reaches_the_output_a_log_or_dagster(s3, tmp_path, monkeypatch, caplog, capfd):
    settings = SETTINGS | {"samples_per_shard": 4}
    remote = OnS3(s3, tmp_path / "p", "diffusion", 4, keyed=True, **settings)
    s3_client().delete_object(Bucket=remote.bucket, Key="in/media/0.bmp")
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path / "home"))
    caplog.set_level(logging.INFO)
    with open_instance() as instance:
        result = build(remote.path, resources=as_resources(watched_models(tmp_path / "orders")), instance=instance)
    assert result.rejected_by_reason == {"missing": 1}

    written = {name: remote.get(name) for name in objects(remote.out)}
    written |= {str(file): file.read_bytes() for file in (tmp_path / "home").rglob("*") if file.is_file()}
    said = [caplog.text, *capfd.readouterr(), result.to_json(), run("show", remote.out, "row-0")]
    written["said"] = repr([*said, Dataset(remote.out).rejects().to_pylist()]).encode()
    assert any(remote.bucket.encode() in data for name, data in written.items() if "/home/" in name)
    for secret in (KEY, SECRET, quote(SECRET, safe="")):
        assert [name for name, data in written.items() if secret.encode() in data] == []
