import io
import itertools
import json
import os

import dagster as dg
import numpy as np
import pytest
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

import mm_assets
from mm_assets.encoders.dct import DctEncoder
from mm_assets.engine.plan import require_plan
from mm_assets.engine.receipts import read_receipt
from mm_assets.engine.running import output_of
from mm_assets.orchestration.checks import evaluation
from mm_assets.report.previews import listed_previews
from mm_assets.report.round_trips import compare, warning
from mm_assets.stages.video_latents import VideoLatents
from tests.media.files import photo
from tests.projects import Project, picture, samples_of, tars_of
from tests.report.tables import Table, use_encoder, work_of

(CHECK,) = (check for check in VideoLatents.checks if check.name == "latents_round_trip")


def receipts(project):
    storage = output_of(project.recipe)
    return [read_receipt(storage, "video_latents", shard) for shard in require_plan(storage).by_name]


def verdicts(project):
    plan = require_plan(output_of(project.recipe))
    return [
        evaluation(project.pipeline, plan, one.stage, one.shard, CHECK, CHECK.judge(one)) for one in receipts(project)
    ]


def report_of(project):
    return (project.out / "current/report.html").read_text()


def through_dct(frames):
    encoder = DctEncoder()
    return encoder.decode(encoder.encode([np.ascontiguousarray(frames)])[0])


def textures():
    """uint8 `[5, 32, 32, 3]`: noise, and stripes and checks in saturated colours, which `dct` must clip."""
    random, (t, y, x) = np.random.default_rng(0), np.mgrid[:5, :32, :32]
    yield random.integers(0, 256, (5, 32, 32, 3), np.uint8)
    yield from (np.uint8(255) * (random.random((5, 32, 32, 3)) < share) for share in (0.05, 0.5, 0.95))
    corners = np.array(list(itertools.product((0, 255), repeat=3)), np.uint8)
    masks = [x % 2, x % 8 == 0, x % 8 == 3, x % 8 < 4, y % 8 < 2, (x // 4 + y // 4) % 2, (x + y + t) % 5 == 0, t % 2]
    for mask, (ink, paper) in itertools.product(masks, itertools.permutations(corners, 2)):
        yield np.where(mask[..., None], ink, paper)


def test_dct_never_trips_on_noise_or_texture():
    trips = [compare(clip, through_dct(clip)) for frames in textures() for clip in (frames, frames[:1])]
    assert min(trip.psnr for trip in trips) < 8
    assert [trip for trip in trips if trip.fault] == []


@pytest.mark.parametrize("name", ["coffee.png", "astronaut.png", "chelsea.png", "rocket.jpg"])
def test_mistakes_are_named_on_photographs_through_a_lossy_encoder(name):
    source = np.asarray(photo(96, 64, name))[None]
    sound = compare(source, through_dct(source))
    assert sound.fault is None
    assert sound.psnr == pytest.approx(peak_signal_noise_ratio(source, through_dct(source)), abs=0.01)
    noise = np.random.default_rng(0).choice([-120, 120], source.shape)
    for fault, given in [
        ("channel_order", source[..., ::-1]),
        ("value_range", source // 2 + 128),
        ("value_range", (2 * source.astype(int) - 255).clip(0, 255).astype(np.uint8)),
        ("far", 255 - source),
    ]:
        assert compare(source, through_dct(given)).fault == fault
    assert compare(source, (source + noise).clip(0, 255).astype(np.uint8)).fault == "far"


def test_one_colourful_sample_among_grey_ones_shows_swapped_channels():
    colourful, grey = (np.asarray(photo(96, 64).convert(mode).convert("RGB"))[None] for mode in ("RGB", "L"))
    assert "another order" in warning([compare(clip, clip[..., ::-1].copy()) for clip in (grey, grey, colourful)])


@pytest.mark.parametrize(
    ("encoder", "passed", "said"),
    [
        (None, True, "decoded, with no sign"),
        ("Sound", True, "decoded, with no sign"),
        ("ZeroToOne", False, "0..1 is taken for -1..1"),
        ("Swapped", False, "channels come back in another order"),
        ("Blind", True, "The encoder has no decoder"),
    ],
)
def test_the_check_and_the_report_judge_the_encoder(tmp_path, encoder, passed, said):
    project = Project(tmp_path / "p", rows=8)
    (use_encoder(project, encoder) if encoder else project).build()
    assert [(verdict.passed, said in verdict.description) for verdict in verdicts(project)] == [(passed, True)] * 2
    assert ("do not decode to their sources" in report_of(project)) != passed
    if encoder == "Blind":
        assert said in report_of(project)
        assert report_of(project).count('alt="latent channels"') == 8


@pytest.mark.parametrize("encoder", ["Starved", "Broken"])
def test_a_failing_decoder_costs_a_warning_and_nothing_else(tmp_path, encoder):
    project = use_encoder(Project(tmp_path / "p", rows=4), "Sound")
    sound = tars_of(project.build().path)
    result = use_encoder(project, encoder).build()
    assert (result.rejected, result.media_encoded, tars_of(result.path)) == (0, 4, sound)
    (verdict,) = verdicts(project)
    assert (verdict.passed, verdict.severity.value) == (False, "WARN")
    assert "The decoder failed" in verdict.description
    assert "The decoder failed" in report_of(project)
    assert str(tmp_path) not in report_of(project)


def test_previews_survive_renaming_and_resharding(tmp_path):
    project = Project(tmp_path / "p", rows=6, samples_per_shard=6)
    project.build()
    (before,) = receipts(project)
    project.rename_file(0)
    project.set(samples_per_shard=3, validation=0.4)
    assert work_of(project.build()) == (0, 0)
    after = [preview for receipt in receipts(project) for preview in listed_previews(receipt)]
    assert len(receipts(project)) > 1
    assert sorted(after, key=lambda preview: preview["name"]) == listed_previews(before)
    assert report_of(project).count('alt="decoded"') == 6


def test_a_large_shard_decodes_few_finds_its_worst_and_keeps_a_small_receipt(tmp_path):
    files = {f"{number}.bmp": picture(number, (32, 32)) for number in range(120)}
    noisy = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)).save(noisy, "BMP")
    rows = [{"id": name, "media": name, "caption": "one"} for name in [*files, "noisy.bmp"]]
    project = Table(tmp_path / "p", rows, files | {"noisy.bmp": noisy.getvalue()}, samples_per_shard=200)
    result = project.build()
    (receipt,) = receipts(project)
    assert "The lowest PSNR among the 17 of 121 samples" in " ".join(report_of(project).split())
    assert "noisy.bmp" in report_of(project).partition('id="worst"')[2].partition("</article>")[0]
    assert len(json.dumps(receipt.facts)) < 4000

    values = np.stack([sample["tensors"][0].reshape(16, -1) for sample in samples_of(result.path).values()])
    np.testing.assert_allclose(receipt.facts["channels"]["mean"], values.mean(axis=(0, 2)), atol=1e-4)
    np.testing.assert_allclose(receipt.facts["channels"]["variance"], values.var(axis=(0, 2)), rtol=1e-3)


@pytest.mark.parametrize(("task", "pictured"), [("diffusion", "video_latents"), ("control", "pictures")])
def test_dagster_shows_captions_thumbnails_rejects_the_report_and_the_warning(tmp_path, task, pictured):
    project = Project(tmp_path / "p", task, rows=4, keyed=True)
    project.set_text(0, "![x](http://127.0.0.1/x.png)")
    project.replace_file(1, b"junk")
    if task == "diffusion":
        use_encoder(project, "Swapped")
    with dg.DagsterInstance.ephemeral() as instance:
        mm_assets.build(project.path, instance=instance)

        def shown(asset):
            event = instance.get_latest_materialization_event(dg.AssetKey(["tiny", asset]))
            return event.asset_materialization.metadata

        for asset in ("captions", "packed_shards"):
            captions = [record.data for record in shown(asset)["captions"].records]
            assert {"key": "row-0", "caption": project.rows[0]["text"]} in captions
        for asset in (pictured, "packed_shards"):
            assert [record.data["key"] for record in shown(asset)["rejects"].records] == ["row-1"]
            assert shown(asset)["thumbnails"].value.count("![](data:image/jpeg;base64,") in (3, 6)
        assert os.path.samefile(shown("dataset")["report"].value, project.out / "current/report.html")
        if task == "diffusion":
            key = dg.AssetCheckKey(dg.AssetKey(["tiny", "video_latents"]), "latents_round_trip")
            (latest,) = instance.event_log_storage.get_asset_check_execution_history(key, limit=1)
            assert (latest.evaluation.passed, latest.evaluation.severity) == (False, dg.AssetCheckSeverity.WARN)
