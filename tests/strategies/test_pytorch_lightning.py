import copy
import pickle

import pytest
import pytorch_lightning as pl

from lit_data import LoaderMonitor, LoaderOptions, MixedDataModule
from tests.contract.ranks import on_ranks
from tests.contract.training import fit, seen
from tests.strategies.support import Idle, first_batches
from tests.toy import ToyData

pytestmark = pytest.mark.filterwarnings("ignore:You have overridden")


class Model(Idle, pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.trained, self.evaluated, self.hooks = [], [], set()

    def training_step(self, batch):
        self.trained.append(seen(batch))
        return super().training_step(batch)

    def validation_step(self, batch):
        self.evaluated += batch["sample_id"]

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.hooks.add("before")
        return batch

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        self.hooks.add("transfer")
        return batch

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.hooks.add("after")
        return batch


class TakesTwo(Model):
    def training_step(self, dataloader_iter):
        next(dataloader_iter)
        return super().training_step(next(dataloader_iter)[0])


def run(data, steps, checkpoint=None, kind=Model, **options):
    model = kind()
    trainer = pl.Trainer(
        accelerator="cpu",
        max_steps=steps,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **options,
    )
    trainer.fit(model, data.for_pytorch_lightning(), ckpt_path=checkpoint)
    return model, trainer


def mixture(**options):
    return MixedDataModule([ToyData((9,)), ToyData((9,), seed=1)], **options)


def stop_and_resume(make, path, **options):
    before, trainer = run(make(), 3, **options)
    trainer.save_checkpoint(path)
    after, _ = run(make(), 12, path, **options)
    return before.trained + after.trained, after.evaluated


@pytest.mark.parametrize("make", [ToyData, mixture])
def test_it_trains_validates_and_resumes_as_under_lightning(make, tmp_path):
    path, as_bytes = tmp_path / "3.ckpt", LoaderOptions(uint8=True)
    trained, evaluated = stop_and_resume(lambda: make(loader=as_bytes), path)

    whole, _ = fit(make(), {"max_steps": 12, "num_sanity_val_steps": 0})
    assert trained == whole.trained
    assert evaluated == [i for batch in whole.evaluated for i in batch.ids]
    assert seen(make().batch_at(checkpoint=path)) == trained[3]
    assert seen(make().batch_at(5, checkpoint=path)) == trained[5]
    assert type(make()).load_from_checkpoint(path).batch_at()["sample_id"] == trained[0].ids


@pytest.mark.slow
def test_two_ranks_resume(tmp_path):
    reports = on_ranks(stop_and_resume_on_two, tmp_path / "3.ckpt")
    for rank, (trained, _) in enumerate(reports):
        assert trained == first_batches(24)[rank::2]
    assert not set(reports[0][1]) & set(reports[1][1])


def stop_and_resume_on_two(path):
    return stop_and_resume(ToyData, path, devices=2, strategy="ddp")


def test_the_models_transfer_hooks_all_run_even_if_the_packages_differ(monkeypatch):
    class Fresh(ToyData):
        pass

    monkeypatch.setattr(
        pl.core.hooks.DataHooks, "on_before_batch_transfer", lambda _, batch, i: batch
    )
    assert run(Fresh(), 1)[0].hooks == {"before", "transfer", "after"}


def test_batches_that_the_model_fetches_count_as_trained_on():
    data = ToyData(val_sizes=None)
    run(data, 2, kind=TakesTwo)
    assert data.state_dict()["offset"] == 4


@pytest.mark.parametrize("clone", [lambda data: pickle.loads(pickle.dumps(data)), copy.deepcopy])
def test_a_copy_such_as_spawned_ranks_get_follows_its_own_trainer(clone):
    original = ToyData()
    data = clone(original.for_pytorch_lightning())
    assert isinstance(data, pl.LightningDataModule)
    run(data, 3)
    assert (data.state_dict()["offset"], original.state_dict()["offset"]) == (3, 0)


def test_the_monitor_has_a_twin_too():
    monitor = LoaderMonitor().for_pytorch_lightning()
    _, trainer = run(ToyData(), 2, callbacks=[monitor], log_every_n_steps=1)
    assert trainer.callback_metrics["data/samples_per_second"] > 0
