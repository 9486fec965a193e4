"""The Trainer's less common ways of using a DataModule."""

import pickle

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.tuner import Tuner

from lit_data import LitDataError, LitDataWarning, LoaderOptions
from tests.contract.ranks import on_ranks
from tests.contract.training import CrashError, Probe, SaveEverywhere, fit, seen
from tests.support import quiet_trainer
from tests.toy import ToyData


@pytest.fixture(scope="module")
def sequence():
    loader = ToyData().train_dataloader()
    return [seen(batch) for _ in range(3) for batch in loader]


def test_lightnings_own_checkpoint_callbacks_resume_exactly(sequence, tmp_path):
    callbacks = [
        ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=5, save_top_k=-1),
        OnExceptionCheckpoint(tmp_path, "crash"),
    ]
    with pytest.raises(CrashError):
        fit(ToyData(), {"max_epochs": 2, "enable_checkpointing": True}, None, callbacks, Probe(13))
    for name, done in (("step=5", 5), ("step=10", 10), ("crash", 13)):
        model, _ = fit(ToyData(num_workers=2), {"max_epochs": 2}, tmp_path / f"{name}.ckpt")
        assert model.trained == sequence[done:20]


def test_a_run_can_be_resumed_again_and_again(sequence, tmp_path):
    trained, checkpoint = [], None
    for attempt in range(4):
        saver, model = SaveEverywhere(tmp_path / str(attempt)), Probe(crash_at=7)
        with pytest.raises(CrashError):
            fit(ToyData(), {"max_epochs": 3}, checkpoint, [saver], model)
        trained, checkpoint = trained + model.trained, saver.stops[-1].path
    assert trained == sequence[:28]


def test_looking_at_batches_does_not_move_the_run(sequence, tmp_path):
    class Look(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step in (0, 5, 10, 12):  # Each look starts a worker.
                next(iter(trainer.datamodule.train_dataloader()))
                next(iter(trainer.train_dataloader))

        on_train_epoch_start = on_train_epoch_end = on_train_batch_start

    data = ToyData(num_workers=1)
    list(data.train_dataloader())
    model, trainer = fit(data, {"max_steps": 12}, callbacks=[Look()])
    assert model.trained == sequence[:12]
    next(iter(data.train_dataloader()))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert fit(ToyData(), {"max_steps": 14}, tmp_path / "last.ckpt")[0].trained == sequence[12:14]


def test_the_same_trainer_goes_on_and_a_new_one_starts_over(sequence):
    data = ToyData(num_workers=1)
    model, trainer = fit(data, {"max_epochs": 1})
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, data)
    assert model.trained == sequence[:20]
    assert fit(data, {"max_epochs": 1})[0].trained == sequence[:10]


def test_evaluating_a_checkpoint_does_not_move_a_later_fit(sequence, tmp_path):
    fit(ToyData(), {"max_steps": 3})[1].save_checkpoint(tmp_path / "last.ckpt")
    data = ToyData()
    quiet_trainer().validate(Probe(), data, ckpt_path=tmp_path / "last.ckpt")
    assert fit(data, {"max_steps": 2})[0].trained == sequence[:2]


def test_a_checkpoint_of_another_class_warns_and_the_remedy_works(sequence, tmp_path):
    class Renamed(ToyData):
        pass

    saver = SaveEverywhere(tmp_path)
    fit(ToyData(), {"max_epochs": 1}, callbacks=[saver])
    path, data = saver.stops[-1].path, Renamed()
    with pytest.warns(LitDataWarning, match="starts from its beginning"):
        fit(Renamed(), {"max_epochs": 2}, path)
    data.load_state_dict(torch.load(path)["ToyData"])
    assert fit(data, {"max_epochs": 2}, path)[0].trained == sequence[10:20]


@pytest.mark.filterwarnings("ignore:Found `dataloader_iter`")
def test_a_model_that_fetches_for_itself_repeats_nothing(sequence):
    class Fetching(Probe):
        def training_step(self, dataloader_iter):
            return sum(Probe.training_step(self, next(dataloader_iter)[0]) for _ in range(2))

    options = {"max_epochs": 2, "limit_val_batches": 0}
    assert fit(ToyData(), options, model=Fetching())[0].trained == sequence[:20]


def evaluate_alone_after_ddp():
    data, model = ToyData(), Probe()
    fit(data, {"max_steps": 1, "devices": 2, "strategy": "ddp"})
    quiet_trainer(devices=1).test(model, data)
    return sum(len(batch.ids) for batch in model.evaluated)


@pytest.mark.slow
def test_a_single_device_evaluates_everything_after_a_distributed_fit():
    assert on_ranks(evaluate_alone_after_ddp) == [9, 9]


def test_reloaded_loaders_go_on(sequence):
    options = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1, "limit_train_batches": 4}
    assert fit(ToyData(), options)[0].trained == sequence[:12]


def test_overfitting_repeats_the_first_batches(sequence):
    assert fit(ToyData(), {"max_epochs": 3, "overfit_batches": 2})[0].trained == sequence[:2] * 3


def test_a_loader_passed_without_its_datamodule_resumes(sequence, tmp_path):
    saver, whole = SaveEverywhere(tmp_path), Probe()
    quiet_trainer(max_epochs=2, callbacks=[saver]).fit(whole, ToyData().train_dataloader())
    assert whole.trained == sequence[:20]
    for name, done in (("batch-4", 4), ("batch-10", 10), ("epoch-10", 10), ("batch-13", 13)):
        model, loader = Probe(), ToyData().train_dataloader()
        quiet_trainer(max_epochs=2).fit(model, loader, ckpt_path=tmp_path / f"{name}.ckpt")
        assert model.trained == sequence[done:20]


def test_the_batch_size_finder_changes_the_batches_and_consumes_none(tmp_path):
    data, model = ToyData(sizes=(64,)), Probe()
    trainer = quiet_trainer(max_epochs=1, default_root_dir=tmp_path)
    found = Tuner(trainer).scale_batch_size(model, datamodule=data, max_trials=3)
    model.trained.clear()
    trainer.fit(model, data)
    assert found > 2
    fresh = ToyData(sizes=(64,), batch_size=found)
    assert model.trained == [seen(batch) for batch in fresh.train_dataloader()]


@pytest.mark.filterwarnings("ignore:You have overridden `on_after_batch_transfer`")
@pytest.mark.parametrize("uint8", [False, True])
def test_the_models_transfer_hook_runs_on_images_of_the_trainers_precision(uint8):
    types = []

    class Hooked(Probe):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            types.append(batch["image"].dtype)
            return batch

    options = {"max_steps": 2, "precision": "bf16-true", "limit_val_batches": 0}
    fit(ToyData(loader=LoaderOptions(uint8=uint8)), options, model=Hooked())
    assert types == [torch.bfloat16] * 2


def test_a_split_that_is_asked_for_must_exist():
    with pytest.raises(LitDataError, match="no val data"):
        quiet_trainer().validate(Probe(), ToyData(val_sizes=None))
    with pytest.raises(LitDataError, match="val data of this ToyData has no records"):
        fit(ToyData(val_sizes=(0,)), {"max_epochs": 1})


def test_a_datamodule_and_its_loader_pickle_for_spawned_ranks(sequence):
    data = ToyData(num_workers=1)
    next(iter(data.train_dataloader()))
    copy, loader = pickle.loads(pickle.dumps((data, data.train_dataloader())))
    assert [seen(batch) for batch in loader] == sequence[:10]
    assert fit(copy, {"max_epochs": 1})[0].trained == sequence[:10]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("transform", lambda sample, rng: sample),
        ("loader", LoaderOptions(storage_options={"secret": "hunter2"})),
    ],
)
def test_objects_and_credentials_stay_out_of_checkpoints(name, value, tmp_path):
    path = tmp_path / "last.ckpt"
    fit(ToyData(**{name: value}), {"max_steps": 1})[1].save_checkpoint(path)
    assert "hunter2" not in repr(torch.load(path, weights_only=True))
    with pytest.raises(LitDataError, match=f"Pass it again.*{name}="):
        ToyData.load_from_checkpoint(path)
    assert getattr(ToyData.load_from_checkpoint(path, **{name: value}), name) is value
