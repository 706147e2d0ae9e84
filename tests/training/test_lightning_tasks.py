import lightning
import pytest
import torch

from mm_assets.training import clip_loader, control_loader, conversation_loader
from mm_assets.training.lightning import DataModule
from tests.published import publish
from tests.training.builds import write_conversations
from tests.training.conversations import GPT2, record, tokenizer
from tests.training.processors import smolvlm


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen = {"train": [], "val": [], "test": []}

    def training_step(self, batch):
        self.seen["train"] += batch["keys"]
        return self.weight**2

    def validation_step(self, batch):
        self.seen["val"] += batch["keys"]

    def test_step(self, batch):
        self.seen["test"] += batch["keys"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def make_trainer(**options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return lightning.Trainer(accelerator="cpu", num_sanity_val_steps=0, **quiet, **options)


@pytest.mark.parametrize("task", ["clip", "control", "conversation", "processor"])
def test_the_data_module_trains_validates_tests_and_resumes(tmp_path, task):
    task, options = ("conversation", {"processor": smolvlm()}) if task == "processor" else (task, {"image_size": 16})
    path = publish(tmp_path / "out", 15, task=task, val=3)
    loader = {"clip": clip_loader, "control": control_loader, "conversation": conversation_loader}[task]
    if task == "conversation" and "processor" not in options:
        options |= {"tokenizer": tokenizer(GPT2), "packed": True, "num_workers": 1, "persistent_workers": True}

    def data():
        return DataModule(loader, path, micro_batch_size=2, global_batch_size=4, **options)

    whole, trainer = Recorder(), make_trainer(max_epochs=1)
    trainer.fit(whole, data())
    trainer.test(whole, data(), verbose=False)
    assert trainer.global_step == 3
    assert sorted(whole.seen["train"]) == sorted(f"row-{number}" for number in range(12))
    assert whole.seen["val"] == whole.seen["test"] == ["row-12", "row-13", "row-14"]

    parted, trainer = Recorder(), make_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(parted, data())
    trainer.save_checkpoint(tmp_path / "step.ckpt")
    make_trainer(max_steps=3, limit_val_batches=0).fit(parted, data(), ckpt_path=tmp_path / "step.ckpt")
    assert parted.seen["train"] == whole.seen["train"]


@pytest.mark.parametrize("validation", [0.0, 0.3])
def test_the_data_module_reads_a_source_directly(tmp_path, validation):
    source = write_conversations(tmp_path, [record(f"Question {number}", "Answer") for number in range(12)])
    model = Recorder()
    data = DataModule(conversation_loader, source, 2, tokenizer=tokenizer(GPT2), validation=validation)
    make_trainer(max_epochs=1).fit(model, data)
    assert len({*model.seen["train"], *model.seen["val"]}) == len(model.seen["train"] + model.seen["val"]) == 12
    assert bool(model.seen["val"]) == bool(validation)
