"""Resuming a Trainer that was given a loader and not its DataModule."""

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_data import CaptionedDataModule, LoaderOptions, SyntheticCaptionDataModule
from lit_data.testing import write_captioned_data
from tests.contract.training import Probe
from tests.support import digest, quiet_trainer


class Model(LightningModule):
    def __init__(self, estimates):
        super().__init__()
        self.weight, self.estimates, self.seen = torch.nn.Parameter(torch.ones(1)), estimates, []

    def training_step(self, batch):
        self.seen += batch["sample_id"]
        return self.weight.sum()

    def configure_optimizers(self):
        if self.estimates:
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("estimates", [False, True])
@pytest.mark.parametrize("limit", [None, 4])
@pytest.mark.parametrize(
    ("when", "step"),
    [({"every_n_train_steps": 1}, 2), ({"every_n_train_steps": 1}, 7), ({}, None)],
    ids=["first epoch", "second epoch", "between them"],
)
def test_it_goes_on_with_the_next_batch(estimates, limit, when, step, tmp_path):
    def fit(checkpoint=None):
        model = Model(estimates)
        data = SyntheticCaptionDataModule(6, image_size=16, buckets=False, batch_size=1)
        saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
        options = {"callbacks": [saver], "enable_checkpointing": True} if not checkpoint else {}
        trainer = quiet_trainer(max_epochs=3, limit_train_batches=limit, **options)
        trainer.fit(model, data.train_dataloader(), ckpt_path=checkpoint)
        return model.seen

    step = step or limit or 6
    whole = fit()
    assert fit(tmp_path / f"step={step}.ckpt") == whole[step:]


def test_a_hook_may_look_at_a_batch_while_the_trainer_sets_up():
    class Looking(Model):
        def train_dataloader(self):
            data = SyntheticCaptionDataModule(6, image_size=16, buckets=False, batch_size=1)
            self.first = next(iter(data.train_dataloader()))["sample_id"]
            return data.train_dataloader()

    quiet_trainer(max_steps=1).fit(model := Looking(estimates=False))
    assert model.seen == model.first


class Receiver(Probe):
    def __init__(self):
        super().__init__()
        self.received = []

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.received.append(digest(batch))
        return batch


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_captioned_data(tmp_path_factory.mktemp("captioned"), videos=0)


@pytest.mark.parametrize("stage", ["fit", "validate", "test", "predict"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
@pytest.mark.parametrize("mode", ["uint8", "device_transforms"])
def test_a_trainer_gives_the_model_finished_batches_from_a_loader_alone(
    stage, precision, mode, files
):
    def received(is_bare):
        loader = LoaderOptions(**{mode: True})
        data = CaptionedDataModule(
            files.parquet, val_fraction=0.3, image_size=16, keep=["aesthetic"], loader=loader
        )
        own = data.train_dataloader() if stage == "fit" else data.val_dataloader()
        trainer = quiet_trainer(
            max_epochs=1, precision=precision, limit_val_batches=float(stage != "fit")
        )
        getattr(trainer, stage)(model := Receiver(), own if is_bare else data)
        return model.received

    assert received(is_bare=True) == received(is_bare=False) != []
