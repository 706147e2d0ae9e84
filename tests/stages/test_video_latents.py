"""The stage around a torch encoder: a shortage of memory that passes, and working a batch ahead."""

from mm_assets.cli.texts import build_text
from mm_assets.encoders.devices import Resident
from mm_assets.encoders.models import CustomVideoModel
from mm_assets.engine import clips
from mm_assets.engine.parts import Part
from mm_assets.engine.receipts import read_receipt
from mm_assets.engine.running import output_of
from mm_assets.recipe.model import VideoEncoderSettings
from mm_assets.report.previews import Previewer
from tests.compute.watched import SETTINGS, Letters
from tests.projects import Project, picture, tars_of
from tests.stages.networks import Cramped, Pooling


def models_with(network, batch_size):
    settings = VideoEncoderSettings(device="cpu", batch_size=batch_size)
    return {"text": Letters(), "video": CustomVideoModel(network, "network", settings)}


def stored(project, shard="train-00000"):
    """The receipt, and the meta of each entry in the order of the file."""
    storage = output_of(project.recipe)
    receipt = read_receipt(storage, "video_latents", shard)
    with Part(storage, receipt.files["part"].path) as part:
        return receipt, [part.slots(name)[0].meta for name in part.fingerprints()]


class Crowded(Pooling):
    """Out of memory for its first so many calls."""

    def __init__(self, refusals):
        super().__init__()
        self.refusals = refusals

    def encode(self, pixels):
        self.refusals -= 1
        if self.refusals >= 0:
            raise MemoryError
        return super().encode(pixels)


def test_a_passing_shortage_tiles_one_shard_and_is_recorded_and_reported(tmp_path):
    project = Project(tmp_path / "p", rows=4, **SETTINGS | {"samples_per_shard": 2})
    for number in range(4):
        project.replace_file(number, picture(number, (512, 32)))
    models = models_with(Crowded(2), 2)
    result = project.build(models)
    (first, tiled), (second, whole) = stored(project), stored(project, "train-00001")
    assert [meta["tiled"] for meta in tiled] == [True, True] and first.facts["tiled"] == 2
    assert not any("tiled" in found for found in (*whole, second.facts))
    assert (first.facts["device"], first.facts["dtype"]) == ("cpu", "float32")
    assert result["tiled"] == 2 and "in tiles, for lack of memory: 2 samples" in build_text(result)

    project.remove_row(1)
    again = project.build(models)
    assert again.tiled == 0 and "in tiles, for lack of memory: 2 samples in train-00000" in again.warnings[-1]


def test_a_batch_is_under_way_before_the_last_is_written_and_the_part_is_the_same(tmp_path, monkeypatch):
    project, network, begun = Project(tmp_path / "p", rows=7, **SETTINGS | {"samples_per_shard": 7}), Cramped(2), []
    project.replace_file(2, b"no picture")
    add = Previewer.add
    monkeypatch.setattr(Previewer, "add", lambda *given: begun.append(len(network.batches)) or add(*given))
    project.build(models_with(network, 2))
    assert network.batches == [2, 2, 1, 1] and begun == [1, 1, 3, 3, 4, 4]
    ahead, metas = stored(project)

    monkeypatch.setattr(clips, "works_ahead", lambda encoder: False)
    project.set(output="one by one")
    project.build(models_with(network, 2))
    assert stored(project)[1] == metas and stored(project)[0].files["part"].sha256 == ahead.files["part"].sha256


def test_a_wrapper_around_an_encoder_is_not_passed_by(tmp_path):
    asked = []

    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def load(self, identity):
            return Wrapper(self.inner.load(identity))

        def encode(self, clips):
            asked.extend(clips)
            return self.inner.encode(clips)

    models = models_with(Pooling(), 2)
    result = Project(tmp_path / "p", rows=4, **SETTINGS).build(models | {"video": Wrapper(models["video"])})
    assert result.media_encoded == len(asked) == 4


def test_work_that_a_gpu_did_while_the_host_wrote_counts_as_encoding(tmp_path, monkeypatch):
    monkeypatch.setattr(Resident, "take_gpu_seconds", lambda resident: 50.0)
    project = Project(tmp_path / "p", rows=2, **SETTINGS | {"samples_per_shard": 2})
    project.build(models_with(Pooling(), 2))
    assert stored(project)[0].timings["encode"] == 50


def test_latents_that_come_out_the_same_without_tiles_are_no_longer_listed_as_tiled(tmp_path):
    project = Project(tmp_path / "p", rows=1, **SETTINGS)
    project.replace_file(0, picture(0, (512, 32)))
    models = models_with(Crowded(1), 1)
    tiled = tars_of(project.build(models).path)
    assert (project.out / "current/tiled.json").exists()
    project.set(video_encoder={"tiling": False})
    assert tars_of(project.build(models).path) == tiled
    assert not (project.out / "current/tiled.json").exists()
