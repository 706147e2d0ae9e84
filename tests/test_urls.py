import pytest

from mm_assets.urls import is_url, public_url, without_secrets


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
