import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from mm_assets.errors import UsageError
from mm_assets.training import diffusion_loader
from mm_assets.training.lightning import DataModule
from tests.published import Row, publish
from tests.training.counting import number_loader

pytestmark = pytest.mark.filterwarnings("ignore")


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained, self.validated, self.tested = [], [], []

    def training_step(self, batch):
        self.trained.append((self.global_step, [tuple(key) for key in batch["keys"]]))
        return (batch["noise"] - self.weight).square().mean()

    def validation_step(self, batch):
        self.validated += [sample for _, sample in batch["keys"]]

    def test_step(self, batch):
        self.tested += [sample for _, sample in batch["keys"]]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    return lightning.Trainer(enable_checkpointing="callbacks" in options, **quiet, **options)


def fit(data, checkpoint=None, **options):
    model = Recorder()
    trainer(**options).fit(model, datamodule=data, ckpt_path=checkpoint)
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "single", "num_workers": 1, "persistent_workers": True},
        {"mode": "packed"},
        {"mode": "single", "global_batch_size": 6},
    ],
    ids=["workers", "packed", "accumulated"],
)
def test_a_trainer_resumes_exactly_from_the_checkpoint_of_any_step(tmp_path, options):
    def data():
        return DataModule(
            number_loader, "14", micro_batch_size=3, val_path="0" if "num_workers" in options else "2", **options
        )

    every_step = ModelCheckpoint(tmp_path, filename="{step}", every_n_train_steps=1, save_top_k=-1)
    whole = fit(data(), max_steps=8, callbacks=[every_step])
    for step in range(1, 7):
        resumed = fit(data(), tmp_path / f"step={step}.ckpt", max_steps=8)
        assert resumed.trained == [entry for entry in whole.trained if entry[0] >= step]
        assert resumed.weight == whole.weight


def test_a_trainer_resumes_exactly_from_the_end_of_an_epoch(tmp_path):
    whole = fit(DataModule(number_loader, "14", 3), max_epochs=3, callbacks=[ModelCheckpoint(tmp_path, save_top_k=-1)])
    resumed = fit(DataModule(number_loader, "14", 3), tmp_path / "epoch=0-step=5.ckpt", max_epochs=3)
    assert resumed.trained == whole.trained[5:]
    loader = number_loader("14", 3)
    assert [keys for _, keys in whole.trained] == [batch["keys"] for _ in range(3) for batch in loader]


def test_every_optimizer_step_sees_the_global_batch():
    model = fit(DataModule(number_loader, "23", micro_batch_size=2, global_batch_size=8), max_epochs=3)
    assert [sum(len(keys) for at, keys in model.trained if at == step) for step in range(6)] == [8] * 6


def test_a_global_batch_that_cannot_be_made_is_refused():
    with pytest.raises(UsageError, match="must be a multiple"):
        fit(DataModule(number_loader, "23", micro_batch_size=2, global_batch_size=5), max_epochs=1)


def test_validation_and_testing_see_every_sample_once():
    data = DataModule(number_loader, "14", 2, val_path="7", test_path="3")
    model = fit(data, max_epochs=2, num_sanity_val_steps=1)
    assert model.validated == [0, 1, *range(7), *range(7)]
    trainer().test(model, datamodule=data, verbose=False)
    assert model.tested == [0, 1, 2]


class KeyRecorder(Recorder):
    def training_step(self, batch):
        self.trained += batch["keys"]
        return (batch["latents"].float() - self.weight).square().mean()

    def validation_step(self, batch):
        self.validated += batch["keys"]


def test_a_checkpoint_trains_and_validates_on_the_versions_that_it_names(tmp_path):
    publish(tmp_path / "a", 8, val=2)
    publish(tmp_path / "b", [Row(key="without a val split")])

    def run(checkpoint=None, **options):
        data, model = DataModule(diffusion_loader, [tmp_path / "a" / "current", tmp_path / "b"], 2), KeyRecorder()
        trainer(max_epochs=2, num_sanity_val_steps=0, **options).fit(model, datamodule=data, ckpt_path=checkpoint)
        return model

    whole = run(callbacks=[ModelCheckpoint(tmp_path, filename="{step}", every_n_train_steps=5, save_top_k=-1)])
    publish(tmp_path / "a", [Row(key=f"new-{number}") for number in range(9)], val=3)
    resumed = run(tmp_path / "step=5.ckpt")
    assert 0 < len(resumed.trained) < 7
    assert resumed.trained == whole.trained[-len(resumed.trained) :]
    assert resumed.validated == ["row-6", "row-7"]


def test_a_dataset_without_a_validation_split_trains(tmp_path):
    model = KeyRecorder()
    trainer(max_epochs=1).fit(model, datamodule=DataModule(diffusion_loader, publish(tmp_path, 3)))
    assert (len(model.trained), model.validated) == (3, [])
