import re
import shutil
import subprocess
import sys
from collections import Counter
from typing import get_args

import numpy as np
import pytest

from mm_assets.errors import Reason
from mm_assets.report import changes
from mm_assets.report.distributions import distributions
from mm_assets.report.gallery import Gallery, stored_gallery
from mm_assets.report.page import write_report
from mm_assets.report.rejects import ADVICE
from mm_assets.report.tables import Table as Parquet
from mm_assets.shards.dataset import Dataset
from mm_assets.shards.version import Reject
from mm_assets.storage import open_storage
from mm_assets.storage.local import LocalStorage
from tests.columns import ALL, pixels, with_columns
from tests.projects import TASKS, Project, picture
from tests.published import Row, publish
from tests.report.tables import Table, column_of, use_encoder
from tests.s3 import s3  # noqa: F401

FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
HOSTILE = '<script>alert(1)</script> "><img src=x onerror=alert(2)> {{ 7 * 7 }}'


def report_of(result):
    return Dataset(result.path).storage.read("report.html").decode()


def words(result, section):
    """A section's text, without its markup."""
    markup = report_of(result).partition(f'<section id="{section}">')[2].partition("</section>")[0]
    return " ".join(re.sub("<[^>]*>", " ", markup).split())


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*FLAGS.split(), "--disable-sync"])
        yield browser
        browser.close()


@pytest.mark.parametrize("task", TASKS)
def test_a_browser_shows_the_report_with_no_error_and_no_request_and_markup_as_text(tmp_path, browser, task):
    project = Project(tmp_path / "p", task, rows=6, keyed=True)
    project.build()
    project.rows[1] |= {"id": f"gone {HOSTILE}", "file": "<b>gone.png"}
    project.rows[2]["text"] = "x" * 5000
    project.set_text(0, HOSTILE)
    url = f"file://{project.build().path}/report.html"

    with browser.new_page(viewport={"width": 400, "height": 800}) as page:
        events = []
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda event: events.append(event))
        page.on("request", lambda request: request.url.startswith((url, "data:")) or events.append(request))
        page.goto(url)
        assert HOSTILE in page.inner_text("#samples")
        assert f"gone {HOSTILE}" in page.inner_text("#set-aside")
        assert page.locator("#totals b").all_inner_texts()[:4] == ["6", "5", "1", "5"]
        assert page.locator("script, [onerror]").count() == 0
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) == (10 if task in ("diffusion", "control") else 5) and all(widths)
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        if task == "diffusion":
            moving = page.locator("article", has_text="5 frames").get_by_alt_text("decoded")
            first = moving.screenshot()
            assert any(moving.screenshot() != first for _ in range(50))
        assert events == []


def test_every_reason_has_advice():
    assert set(ADVICE) == set(get_args(Reason))


def test_changes_are_counted_against_the_version_before(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=12, keyed=True)
    assert "no earlier version" in words(project.build(), "changes")
    project.add_rows(4)
    project.remove_row(11)
    for number in (0, 1):
        project.set_text(number, f"a new caption {number}")
    for number in (1, 2, 3):
        project.replace_file(number)
    project.rename_file(4)
    project.set(filters={"min_side": 16})
    said = words(project.build(), "changes")
    assert "since version 1" in said and "filters.min_side null 16" in said
    assert "Added 4 Removed 1 Changed 5 Only moved to another shard 0" in said
    assert "Changed: media (3)" in said and "Changed: media name (1) row-4 media/4.bmp media/renamed" in said
    assert "Removed (1) row-11" in said and "row-0 a photo of cat 0 a new caption 0" in said

    project.set_text(5, "once more")
    (project.out / "versions/2/index.parquet").write_bytes(b"damaged")
    assert "could not be read" in words(project.build(), "changes")


def rewritten(out, path, sections=(), previous=None, warnings=()):
    """The version at `path`, with its report written."""
    dataset = Dataset(path)
    folder = f"versions/{dataset.manifest.version}"
    write_report(open_storage(out), folder, dataset.manifest, sections, previous, warnings)
    return dataset


@pytest.fixture
def tar_reads(monkeypatch):
    """The size of each read from a tar of version 1, which only the comparison has a reason to read."""
    sizes, read = [], LocalStorage.read

    def counted(self, path, *span):
        data = read(self, path, *span)
        sizes.extend([len(data)] if re.fullmatch(r"versions/1/.*\.tar", path) else [])
        return data

    monkeypatch.setattr(LocalStorage, "read", counted)
    return sizes


def test_only_the_ends_of_the_samples_in_rewritten_tars_are_read(tmp_path, tar_reads):
    rows = [Row(shape=(16, 1, 64, 64), captions=["a cat", "cat 1"]) for _ in range(12)]
    publish(tmp_path, rows)
    rows[5].captions = ["a cat", "cat 2"]
    said = words(rewritten(tmp_path, publish(tmp_path, rows), previous=1), "changes")
    assert "Changed: caption (1) row-5" in said and "index alone" not in said
    assert tar_reads == [32 * 1024] * 4


def test_latents_with_one_caption_are_read_only_for_an_example(tmp_path, tar_reads):
    rows = [Row(shape=(16, 1, 64, 64)) for _ in range(4)]
    publish(tmp_path, rows)
    rows[0].captions = ["a dog"]
    said = words(rewritten(tmp_path, publish(tmp_path, rows), previous=1), "changes")
    assert "Changed: caption (1)" in said and "index alone" not in said and len(tar_reads) == 1


def test_reading_is_bounded_and_the_report_says_how_many_rows_it_left(tmp_path, tar_reads, monkeypatch):
    monkeypatch.setattr(changes, "READS", ((6, 2048), (2, 1024**2)))
    for value in (0, 1):
        path = publish(tmp_path, [Row(tensors={"dino": np.full(1000, value)})] * 12, task="clip")
    said = words(rewritten(tmp_path, path, previous=1), "changes")
    assert "Changed: tensor dino (2)" in said and "10 rows in rewritten shards were compared by the index alone" in said
    assert len(tar_reads) == 8


def test_a_damaged_tar_of_the_version_before_costs_only_its_samples(tmp_path):
    publish(tmp_path, 3, task="clip")
    (tmp_path / "versions/1/train-00000.tar").write_bytes(b"cut")
    said = words(rewritten(tmp_path, publish(tmp_path, 4, task="clip"), previous=1), "changes")
    assert "Added 1" in said and "3 rows in rewritten shards were compared by the index alone" in said


def test_warnings_come_first_as_text(tmp_path, browser):
    dataset = rewritten(tmp_path, publish(tmp_path, 2), warnings=[HOSTILE, "A second."])
    with browser.new_page() as page:
        page.goto(f"file://{dataset.path}/report.html")
        assert page.inner_text("main").split("\n\n")[:2] == [HOSTILE, "A second."]
    assert 'class="notice' not in report_of(rewritten(tmp_path, dataset.path))


@pytest.mark.parametrize("sections", [[], [Gallery([])]])
def test_latents_without_previews_say_so(tmp_path, sections):
    said = words(rewritten(tmp_path, publish(tmp_path, 2), sections), "samples")
    assert "no previews of the latents" in said and "beside its stored latent" not in said
    assert ("caption of row-1" in said) == (not sections)


@pytest.mark.parametrize("task", TASKS)
def test_a_version_whose_only_row_is_excluded_has_a_report_and_so_has_the_next(tmp_path, task):
    publish(tmp_path, 1, task=task)
    path = publish(tmp_path, 0, task=task, rejects=[Reject("row-0", 0, "excluded", "It was forgotten.")])
    empty = rewritten(tmp_path, path, previous=1)
    assert "no samples" in words(empty, "samples") and "0 faulty, 0 filtered, 1 excluded" in report_of(empty)
    assert "Removed, and set aside now (1) row-0" in words(empty, "changes")
    assert "caption of row-0" not in report_of(empty)
    said = words(rewritten(tmp_path, publish(tmp_path, 1, task=task), previous=2), "changes")
    assert "Added, and set aside before (1) row-0" in said and "Former rejects (1)" in said


def test_repeated_media_is_found_by_content_and_across_splits(tmp_path):
    files = {f"{number}.bmp": picture(min(number // 2, 5) if number < 20 else number) for number in range(24)}
    result = Table.of_files(tmp_path / "p", files, "clip", validation=0.4).build()
    splits = {}
    for key, split in column_of(result, "split").items():
        splits.setdefault(files[f"{key}.bmp"], []).append(split)
    leaked = [rows for rows in splits.values() if len(set(rows)) == 2]
    assert 1 < len(leaked) < 6
    said = words(result, "duplicates")
    assert "20 rows share 6 files" in said
    assert f"In both splits: {len(leaked)} files, with {sum(map(len, leaked))} rows" in said


def test_a_card_shows_the_stored_made_columns_as_text_and_no_tensor_as_a_picture(tmp_path):
    kept = {"motion": 1 / 3, "sign": HOSTILE, "faces": None, "year": 1999}
    dataset = Dataset(publish(tmp_path, [Row(kept=kept, tensors={"dino": np.ones(2)})], task="control"))
    columns = {name: {} for name in ("motion", "sign", "faces", "dino", "not_stored")}
    manifest = dataset.manifest.model_copy(update={"recipe": dataset.manifest.recipe | {"columns": columns}})
    storage = open_storage(tmp_path)
    gallery = stored_gallery(storage, "versions/1", Parquet(storage, "versions/1/index.parquet"), 1)
    write_report(storage, "versions/1", manifest, [gallery], None)
    assert [label for label, _ in gallery.typical[0].pictures] == ["picture", "hint"]
    said = words(dataset, "samples")
    assert "motion 0.333333 sign &lt;script&gt;" in said and said.endswith("faces empty")
    assert "year" not in said and "<script" not in report_of(dataset)


def test_a_columns_section_counts_the_rows_on_each_side_of_its_bound(tmp_path, browser):
    code = f"\ndef sign(items):\n    return [{HOSTILE!r} for item in items]\n"
    settings = {"rows": 30, "filters": {"columns": {"brightness": [128, None]}}}
    project = with_columns(tmp_path, ALL | {"sign": "mine:sign"}, code=code, **settings)
    means = {key: still.mean() for key, still in pixels(project).items()}
    dark = sum(mean < 128 for mean in means.values())
    with browser.new_page(viewport={"width": 400, "height": 800}) as page:
        page.goto(f"file://{project.build().path}/report.html")
        shown = page.inner_text("#column-brightness")
        assert f"at least 128, and dropped {dark}." in shown and f"most {max(means.values()):.4g}" in shown
        assert re.search(rf"lowest\s+[\d.]+ {min(means, key=means.get)}\s", shown)
        for name, rows in {"brightness": 30, "tint": 30 - dark}.items():
            assert sum(map(int, page.locator(f"#column-{name} .bars td:last-child").all_inner_texts())) == rows
        assert HOSTILE in page.inner_text("#column-sign") and page.locator("script, [onerror]").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
    project.set(columns={"sign": None})
    assert "columns.sign" in words(project.build(), "changes")


def test_each_bar_counts_the_values_that_its_label_spans(tmp_path):
    rows = [Row(shape=(1, 1 + n % 12, 2 + 2 * (n % 7), 2 + 2 * (n % 11)), tokens=1 + n) for n in range(40)]
    found = distributions(Parquet(Dataset(publish(tmp_path, rows, samples_per_shard=40)).storage, "index.parquet"))
    for name, values in {
        "tokens": [row.tokens for row in rows],
        "frames": [4 * row.shape[1] - 3 for row in rows],
        "sequence": [row.shape[1] * row.shape[2] * row.shape[3] // 4 for row in rows],
    }.items():
        assert found[name].total == 40 and len(found[name].bars) <= 9
        for label, count in found[name].bars:
            ends = [int(end) for end in label.split("–")]
            assert count == sum(ends[0] <= value <= ends[-1] for value in values), (name, label)
    shapes = Counter(f"{8 * row.shape[3]}×{8 * row.shape[2]}" for row in rows)
    assert all(shapes[label] == count for label, count in found["shape"].bars[:-1])
    assert found["shape"].total == 40


def test_equal_inputs_give_equal_bytes_with_no_token_or_path_also_on_object_storage(tmp_path, s3):  # noqa: F811
    project = Project(tmp_path / "p", rows=5, text_encoder={"max_tokens": 16})
    project.set(source={"path": str(project.folder / "rows.parquet")})
    project.set_text(0, "from https://me:secret@127.0.0.1/cat.png?token=secret")
    local = report_of(project.build())
    assert "https://127.0.0.1/cat.png" in local and "cut</b> to" in local
    assert "secret" not in local and str(tmp_path.parent) not in local
    assert project.settings["text_encoder"]["model"] not in local
    project.set(output=f"{s3}/out")
    assert report_of(project.build()) == local


def test_publishing_imports_no_torch_and_another_process_writes_the_same_bytes(tmp_path):
    project = use_encoder(Project(tmp_path / "p", rows=5), "Sound")
    result = project.build()
    before = report_of(result)
    script = f"""
import sys
from mm_assets.recipe import load_recipe
from mm_assets.publishing.dataset import publish
from mm_assets.engine.running import output_of
from mm_assets.stages.graph import pipeline
recipe = load_recipe({str(project.path)!r})
publish(pipeline(recipe), output_of(recipe))
assert "torch" not in sys.modules
"""
    for name in ("report.html", "README.md"):
        (project.out / "current" / name).unlink()
    subprocess.run([sys.executable, "-c", script], check=True, timeout=100)
    assert report_of(result) == before
