import os
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mm_assets.errors import BuildError, RecipeError
from mm_assets.sources import downloads
from mm_assets.sources import hub as hub_module
from mm_assets.sources.locator import Locator
from mm_assets.sources.rows import source_signature
from tests.projects import Project
from tests.serving import redirect, serve, serve_hub, status
from tests.sources.reading import pairs, recipe_for, rows_of, write_files, write_tar

TABLE = "media,caption\nmy photos/a#1.jpg,ant\n"
ROWS = [("my photos/a#1.jpg", "ant")]


def write_parquet(path, caption="ant"):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"media": [ROWS[0][0]], "caption": [caption]}), path)


def test_a_table_on_the_web_has_its_media_beside_it(tmp_path):
    write_parquet(tmp_path / "d/t.parquet")
    write_files(tmp_path, {"d/my photos/a#1.jpg": "A"})
    with serve(tmp_path) as server:
        url = server.url("d/t.parquet") + "?token=a/b*[c]"
        server.script("d/t.parquet", status(503))
        assert pairs(rows_of(tmp_path, url)) == ROWS
        recipe = recipe_for(tmp_path, url)
        locator, on_disk = Locator(recipe), str(tmp_path / "d/t.parquet")
        found, absolute = locator.fetch([ROWS[0][0], on_disk])
        assert (found, absolute.reason, locator.local_path(on_disk)) == (b"A", "download", None)
        before = source_signature(recipe)
        assert source_signature(recipe) == before
        write_parquet(tmp_path / "d/t.parquet", "another")
        assert source_signature(recipe) != before


def test_a_table_that_is_not_on_the_web_is_an_error_without_its_token(tmp_path):
    with serve(tmp_path) as server, pytest.raises(RecipeError, match="404") as raised:
        rows_of(tmp_path, server.url("t.csv") + "?token=SECRET")
    assert "SECRET" not in str(raised.value)


def test_numbered_tars_are_read_from_the_web(tmp_path):
    for number in ("09", "10"):
        write_tar(tmp_path / f"{number}.tar", {"a.jpg": b"J", "a.txt": number.encode()})
    with serve(tmp_path) as server:
        assert pairs(rows_of(tmp_path, server.url() + "{09..10}.tar")) == [(b"J", "09"), (b"J", "10")]


@pytest.mark.parametrize("path", ["/data/train-0.parquet", "/data/*.parquet", "/data", "@main/data/train-?.parquet"])
def test_a_table_is_read_from_the_hub(tmp_path, monkeypatch, path):
    data = tmp_path / "datasets/team/moths/data"
    write_parquet(data / "train-0.parquet")
    write_files(data, {ROWS[0][0]: "A"})
    with serve_hub(tmp_path) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.address)
        recipe = recipe_for(tmp_path, f"hf://datasets/team/moths{path}")
        assert pairs(rows_of(tmp_path, recipe.source.path)) == ROWS
        assert list(Locator(recipe).fetch([ROWS[0][0]])) == [b"A"]
        assert [fault.reason for fault in Locator(recipe).fetch(["gone.jpg", "hf://datasets/x"])] == ["missing"] * 2
        before = source_signature(recipe)
        write_parquet(data / "train-0.parquet", "bee")
        assert source_signature(recipe) != before
        with pytest.raises(RecipeError, match="is not there"):
            rows_of(tmp_path, "hf://datasets/team/gone/t.parquet")


@pytest.fixture(scope="module")
def s3_address():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def aws_environment(tmp_path, monkeypatch):
    """Only what a test sets is used: no profile, role or endpoint of the machine."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")

    def point_at(address, keys=True):
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        if keys:
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", "made-up")
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up")

    return point_at


def test_tables_folders_and_media_are_read_from_s3(tmp_path, s3_address, aws_environment):
    import s3fs

    aws_environment(s3_address)
    store = s3fs.S3FileSystem(skip_instance_cache=True)
    store.mkdir("sources")
    write_tar(tmp_path / "m.tar", {"a.jpg": b"T"})
    picture = "sources/d/my photos/a#1.jpg"
    store.pipe({"sources/d/t.csv": TABLE.encode(), picture: b"A", picture[:-3] + "txt": b"side"})
    store.pipe({"sources/large.jpg": bytes(11), "sources/m.tar": (tmp_path / "m.tar").read_bytes()})
    assert pairs(rows_of(tmp_path, "s3://sources/d/*.csv")) == ROWS
    assert pairs(rows_of(tmp_path, "s3://sources/d/my photos/")) == [("a#1.jpg", "side")]
    assert list(Locator(recipe_for(tmp_path, "t.csv", root="s3://sources/m.tar")).fetch(["a.jpg"])) == [b"T"]

    recipe = recipe_for(tmp_path, "s3://sources/d/t.csv", top={"limits": {"download_bytes": 10}})
    locator = Locator(recipe)
    cells = [ROWS[0][0], f"s3://{picture}", "gone.jpg", str(tmp_path / "m.tar"), "../large.jpg", "s3://no bucket/a"]
    results = list(locator.fetch(cells))
    assert results[:2] == [b"A", b"A"]
    assert [fault.reason for fault in results[2:]] == ["missing", "missing", "download", "missing"]
    before = locator.signature(ROWS[0][0])
    assert locator.signature("gone.jpg") == locator.signature(cells[-1]) == "missing" != before
    store.pipe(picture, b"B")
    assert Locator(recipe).signature(ROWS[0][0]) != before


def test_missing_credentials_fail_the_step_and_reject_no_row(tmp_path, s3_address, aws_environment):
    aws_environment(s3_address, keys=False)
    locator = Locator(recipe_for(tmp_path, "t.csv"))
    with pytest.raises(BuildError, match="credentials"):
        list(locator.fetch(["s3://sources/a.jpg"]))
    with pytest.raises(BuildError, match="credentials"):
        locator.signature("s3://sources/a.jpg")


def test_wrong_keys_fail_the_step_but_one_private_object_costs_its_row(tmp_path, aws_environment):
    def refusal(code):
        return lambda handler: handler.send(403, f"<Error><Code>{code}</Code><Message>No</Message></Error>".encode())

    with serve(tmp_path) as server:
        aws_environment(server.address)
        locator = Locator(recipe_for(tmp_path, "t.csv"))
        server.always("*", refusal("AccessDenied"))
        (fault,) = locator.fetch(["s3://sources/a.jpg"])
        assert (fault.reason, fault.lasting) == ("download", False)
        server.always("*", refusal("InvalidAccessKeyId"))
        with pytest.raises(BuildError, match="credentials"):
            list(locator.fetch(["s3://sources/a.jpg"]))


def test_a_missing_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(RecipeError, match="pip install gcsfs"):
        Locator(recipe_for(tmp_path, "t.csv")).signature("gs://sources/a.jpg")


MOTHS = "datasets/team/moths"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "BACKOFF_SECONDS", 0.001)
    monkeypatch.setattr(hub_module, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    with serve_hub(tmp_path) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.address)
        yield server


def test_a_folder_on_the_hub_is_listed_once_for_a_build(hub):
    project = Project(hub.folder / MOTHS, "clip", rows=12, cells=f"hf://{MOTHS}")
    assert project.build().packed == 12
    calls = {name: count for name, count in hub.requests.items() if name.startswith("api/")}
    assert calls == {f"api/{MOTHS}": 1, f"api/{MOTHS}/tree/main/media": 1}
    assert hub.requests.total() == 2 + 12
    project.replace_file(5)
    assert project.build().media_encoded == 1


def test_a_spent_quota_of_the_hub_is_waited_out(hub):
    def spent(handler):
        handler.send(429, headers={"RateLimit": '"resolvers";r=0;t=1'})

    project = Project(hub.folder / MOTHS, "clip", rows=3, source={"path": f"hf://{MOTHS}/rows.parquet"})
    hub.script(f"api/{MOTHS}", *[status(429)] * 7, status(503))
    hub.script(f"api/{MOTHS}/tree/main/media", status(429))
    hub.script(f"{MOTHS}/resolve/main/media/1.bmp", *[status(429)] * 7, spent)
    assert project.build().packed == 3


def test_a_hub_that_never_lists_fails_the_step_with_advice(hub, monkeypatch):
    monkeypatch.setattr(hub_module, "QUOTA_SECONDS", 0.01)
    hub.always("*", status(429))
    with pytest.raises(BuildError, match=r"429.*HF_TOKEN"):
        Locator(recipe_for(hub.folder, "t.csv")).signature(f"hf://{MOTHS}/a.jpg")


def test_the_token_goes_to_the_hub_alone_and_a_refused_one_fails_the_step(hub):
    def token(handler):
        handler.send(200, handler.headers.get("Authorization", "none").encode())

    locator = Locator(recipe_for(hub.folder, "t.csv", root=f"hf://{MOTHS}"))
    with serve(hub.folder) as other:
        other.always("*", token)
        hub.always("token", token)
        hub.always(f"{MOTHS}/resolve/main/here.jpg", redirect("/token"))
        hub.always(f"{MOTHS}/resolve/main/there.jpg", redirect(other.url("token")))
        assert list(locator.fetch(["here.jpg", "there.jpg"])) == [b"Bearer hf_made_up", b"none"]
    hub.always("*", status(403))
    with pytest.raises(BuildError, match="HF_TOKEN"):
        list(locator.fetch(["a.jpg"]))


@pytest.mark.parametrize("repository", [MOTHS, "team/moths", "spaces/team/moths"])
@pytest.mark.parametrize("revision", ["", "@v1.0", "@refs/convert/parquet", "@refs/pr/3", "@my%2Fbranch"])
def test_a_file_on_the_hub_is_asked_for_where_its_own_library_asks(hub, repository, revision):
    from huggingface_hub import HfFileSystem, hf_hub_url

    url = f"hf://{repository}{revision}/my photos/é#1%.jpg"
    hub.always("*", lambda handler: handler.send(200, b'{"id": "team/moths"}'))
    place = HfFileSystem(endpoint=hub.address, skip_instance_cache=True).resolve_path(url)
    list(Locator(recipe_for(hub.folder, "t.csv")).fetch([url]))
    assert hub.address + hub.targets[-1] == hf_hub_url(
        place.repo_id, place.path_in_repo, repo_type=place.repo_type, revision=place.revision, endpoint=hub.address
    )
