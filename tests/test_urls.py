import pytest

from mm_assets.storage import open_storage
from mm_assets.urls import has_credentials, is_url, public_url, without_secrets
from tests.projects import Project, rejects_of


def test_paths_are_not_urls():
    assert all(map(is_url, ["https://host/a", "s3://bucket", "hf://datasets/a/b", "simplecache::s3://bucket"]))
    assert not any(map(is_url, ["a.jpg", "/data/a.jpg", "C://photos/a.jpg", "photos/http://a", ""]))


@pytest.mark.parametrize("text", ["what?.jpg", "me@home/#1.jpg", "https://host/@me/a.jpg", "hf://datasets/a/b@main/c"])
def test_text_without_a_secret_is_unchanged(text):
    assert public_url(text) == without_secrets(text) == text


@pytest.mark.parametrize(
    "url",
    [
        "https://me:hunter2@host/a.jpg",
        "https://me:hun@ter2@host/a.jpg",
        "https://hunter2@host/a.jpg",
        "https://host/a.jpg?token=hunter2",
        "https://host/a.jpg#token=hunter2",
        "https://me:hunter2@host/a.jpg?next=https://me:hunter2@other/",
    ],
)
def test_credentials_and_queries_are_removed(url):
    assert public_url(url).partition("?")[0] == "https://host/a.jpg" and "ter2" not in public_url(url)
    assert without_secrets(f'Fetching "{url}" failed') == f'Fetching "{public_url(url)}" failed'


def test_urls_that_differ_in_their_query_stay_apart_and_in_their_password_do_not():
    assert public_url("https://host/get?id=1") != public_url("https://host/get?id=2")
    assert public_url("https://me:old@host/get?id=1") == public_url("https://me:new@host/get?id=1")


@pytest.mark.parametrize("scheme", ["abfss", "abfs", "az", "wasb", "WASBS"])
def test_an_azure_container_is_kept_and_its_secrets_are_not(scheme):
    url = f"{scheme}://my-photos@account.dfs.core.windows.net/a@2x.jpg"
    assert (public_url(url), without_secrets(f"No {url} here"), has_credentials(url)) == (url, f"No {url} here", False)
    assert public_url(f"{url}?sig=hunter2").partition("?")[0] == url and "hunter2" not in public_url(
        f"{url}?sig=hunter2"
    )
    for secret in ("me:hunter2", "me:hun/ter2", "hunter2" * 12 + "==", "sv=1&sig=hunter2", "hunter2@photos"):
        assert public_url(f"{scheme}://{secret}@account/a.jpg") == f"{scheme}://account/a.jpg"


def test_outputs_in_two_containers_have_their_own_roots():
    urls = [f"abfss://{container}@account.dfs.core.windows.net/out" for container in ("red", "blue")]
    assert [open_storage(url).root for url in urls] == urls


def test_rows_of_one_name_in_two_containers_have_their_own_keys(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=3, filters={"columns": {"score": [1, 1]}})
    urls = [f"abfss://{container}@account.dfs.core.windows.net/a.jpg" for container in ("red", "blue")]
    project.rows[0]["file"], project.rows[1]["file"] = urls
    project.save()
    assert rejects_of(project.build().path) == dict.fromkeys(urls, "filtered")
