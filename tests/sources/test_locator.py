import os
import unicodedata
import zipfile

import fsspec
import pytest

from mm_assets.errors import RecipeError
from mm_assets.sources.locator import Locator
from tests.sources.reading import recipe_for, write_files, write_tar

# Only its being remote matters: a locator never opens the table.
REMOTE_TABLE = "http://127.0.0.1/t.csv"


def decomposed(text):
    return unicodedata.normalize("NFD", text)


@pytest.mark.parametrize(
    ("stored", "typed"),
    [
        ("my photos/a b.jpg", "my photos/a b.jpg"),
        ("d/a.jpg", ".\\d\\a.jpg"),
        ("d/a.jpg", " d/a.jpg "),
        ("a b.jpg", "a\xa0b.jpg\0"),
        ("odd\\name.jpg", "odd\\name.jpg"),
        (decomposed("é.jpg"), "é.jpg"),
        ("é/" + decomposed("ü.jpg"), decomposed("é") + "/ü.jpg"),
    ],
)
def test_a_path_is_found_however_it_was_typed(tmp_path, stored, typed):
    write_files(tmp_path / "data", {stored: "J", "t.csv": ""})
    for path in ("data/t.csv", "data/*.csv", "data"):
        assert Locator(recipe_for(tmp_path, path)).local_path(typed) == tmp_path / "data" / stored


def test_the_signature_sees_a_file_appear_and_be_replaced_with_the_same_size_and_mtime(tmp_path):
    locator, file = Locator(recipe_for(tmp_path, "t.csv")), tmp_path / "a.jpg"
    assert (locator.signature("a.jpg"), locator.local_path("a.jpg")) == ("missing", file)
    file.write_text("one")
    before, stat = locator.signature("a.jpg"), file.stat()
    while file.stat().st_ctime_ns == stat.st_ctime_ns:
        file.write_text("two")
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert len({"missing", before, locator.signature("a.jpg")}) == 3


@pytest.mark.parametrize("typed", ["folder", "pipe", "x" * 300, "a\0b", "a.jpg/b.jpg", "loop"], ids=range(6))
def test_what_cannot_be_a_file_is_a_fault_and_is_never_opened(tmp_path, typed):
    write_files(tmp_path, {"a.jpg": "J", "folder/b.jpg": "J"})
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    locator = Locator(recipe_for(tmp_path, "t.csv"))
    (fault,) = locator.fetch([typed])
    assert (locator.local_path(typed), locator.signature(typed)) == (None, "missing")
    assert fault.reason in ("missing", "unreadable")
    assert str(tmp_path) not in fault.detail


def test_only_conversations_fall_back_on_the_base_name(tmp_path):
    write_files(tmp_path, {"images/a.jpg": "J"})
    for task, found in (("conversation", True), ("clip", False)):
        locator = Locator(recipe_for(tmp_path, "t.jsonl", root="images", top={"task": task}))
        assert locator.local_path(f"{tmp_path}/elsewhere/a.jpg").exists() == found


@pytest.mark.parametrize("root", ["images.tar", "images.zip"])
def test_media_are_read_from_an_archive(tmp_path, root):
    def locator_with(content):
        members = {"images/d/é.jpg": content, "images/b.jpg": b"B", "images/large.jpg": bytes(101)}
        write_tar(tmp_path / "images.tar", members)
        with zipfile.ZipFile(tmp_path / "images.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(name, data)
        top = {"task": "conversation", "limits": {"download_bytes": 100}}
        return Locator(recipe_for(tmp_path, "t.json", root=root, top=top))

    locator = locator_with(b"A")
    *found, gone, large = locator.fetch(["images/b.jpg", decomposed("d\\é.jpg"), "/far/é.jpg", "c.jpg", "large.jpg"])
    assert (found, gone.reason, large.reason) == ([b"B", b"A", b"A"], "missing", "too_large")
    assert (locator.local_path("b.jpg"), locator.signature("c.jpg")) == (None, "missing")
    before = locator.signature("d/é.jpg")
    assert locator_with(b"A" * 20_000).signature("d/é.jpg") != before


@pytest.mark.parametrize("root", ["gone", "gone.tar", "packed.tar.gz"])
def test_a_root_that_cannot_be_used_fails_the_step(tmp_path, root):
    write_tar(tmp_path / "packed.tar.gz", {"a.jpg": b"J"}, "w:gz")
    with pytest.raises(RecipeError, match=r"source\.root"):
        Locator(recipe_for(tmp_path, "t.csv", root=root)).signature("a.jpg")


@pytest.mark.parametrize(
    "url",
    ["file://{}", " FILE://{}", "local://{}", "simplecache::file://{}", "zip://a::file://{}", "s3://b/a::file://{}"],
)
def test_a_url_cannot_name_the_disk(tmp_path, url):
    write_files(tmp_path, {"private.jpg": "private"})
    locator, typed = Locator(recipe_for(tmp_path, "t.csv")), url.format(tmp_path / "private.jpg")
    (fault,) = locator.fetch([typed])
    assert (locator.local_path(typed), locator.signature(typed)) == (None, "missing")
    assert (fault.reason, fault.lasting) == ("download", True)
    assert str(tmp_path) not in fault.detail


def test_a_remote_table_cannot_leave_a_local_root(tmp_path):
    write_files(tmp_path, {"images-private/a.jpg": "private", "images/b.jpg": "J"})
    locator = Locator(recipe_for(tmp_path, REMOTE_TABLE, root="images"))
    assert locator.local_path("b.jpg") == tmp_path / "images/b.jpg"
    for typed in (f"{tmp_path}/images-private/a.jpg", "../images-private/a.jpg", "..\\images-private\\a.jpg"):
        (fault,) = locator.fetch([typed])
        assert fault.reason == "missing"
        assert locator.local_path(typed) is None or not locator.local_path(typed).exists()


@pytest.mark.parametrize("root", ["images", "images.tar", "memory://{}/images"])
def test_a_base_name_never_stands_for_another_picture(tmp_path, root):
    members = {"1.jpg": b"1", "dogs/2.jpg": b"dog", "3.jpg": b"3", "dogs/3.jpg": b"dog"}
    write_files(tmp_path / "images", members)
    write_tar(tmp_path / "images.tar", members)
    fsspec.filesystem("memory").pipe({f"{tmp_path}/images/{name}": data for name, data in members.items()})
    locator = Locator(recipe_for(tmp_path, "t.json", root=root.format(tmp_path), top={"task": "conversation"}))
    assert list(locator.fetch(["/far/1.jpg", "C:\\far\\1.jpg", "3.jpg"])) == [b"1", b"1", b"3"]
    absent = ["cats/1.jpg", "cats\\1.jpg", "cats/2.jpg", "/far/dogs/3.jpg"]
    assert [locator.signature(typed) for typed in absent] == ["missing"] * 4
