"""LoaderMonitor, by a clock that moves only when a test says so."""

import csv
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.strategies import ModelParallelStrategy

from lit_data import LitDataError, LoaderMonitor
from lit_data.loading import lightning as trainer_internals
from lit_data.modules import monitor
from tests.contract.ranks import on_ranks
from tests.contract.training import fit
from tests.strategies.support import Idle
from tests.support import quiet_trainer, run_cli
from tests.toy import ToyData

BAD = range(1, 21, 3)


class Clock(Callback):
    """A sample takes `loading` seconds, a step 6, its logging 2, and a validation batch 100."""

    def __init__(self, loading):
        self.now, self.loading, self.logged = 0.0, loading, []

    def read(self):
        return self.now

    def load(self, sample, rng):
        self.now += self.loading
        return sample

    def on_before_backward(self, *_):
        self.now += 6

    def on_validation_batch_end(self, *_):
        self.now += 100

    def on_train_start(self, *_):
        self.now += 2

    def on_train_batch_end(self, trainer, *_):
        self.now += 2
        self.logged.append({name: float(n) for name, n in trainer.callback_metrics.items()})


class Model(Idle, LightningModule):
    def configure_model(self):
        pass


def monitored(steps, loading=1, bad=(), checkpoint=None, **options):
    clock = Clock(loading)
    data = ToyData(bad=bad, transform=clock.load, val_sizes=None if bad else (2,))
    options = {"log_every_n_steps": 1} | options
    trainer = quiet_trainer(max_steps=steps, callbacks=[LoaderMonitor(), clock], **options)
    with (
        mock.patch.object(monitor, "perf_counter", clock.read),
        mock.patch.object(trainer_internals, "perf_counter", clock.read),
    ):
        trainer.fit(Model(), data, ckpt_path=checkpoint)
    return clock.logged, trainer


def metrics(wait_fraction, samples_per_second, skipped=0):
    values = {"wait_fraction": wait_fraction, "samples_per_second": samples_per_second}
    return pytest.approx({f"data/{k}": v for k, v in (values | {"skipped": skipped}).items()})


@pytest.mark.parametrize("reload", [0, 1])
def test_only_fetching_counts_as_waiting_and_validation_not_at_all(reload):
    logged, _ = monitored(25, val_check_interval=3, reload_dataloaders_every_n_epochs=reload)
    assert logged == [metrics(2 / 10, 2 / 10)] * 25


def test_it_logs_when_the_trainer_does():
    logged, _ = monitored(2, log_every_n_steps=2, accumulate_grad_batches=2)
    assert logged == [{}, {}, {}, metrics(2 / 10, 2 / 10)]


def skips_in(steps):
    data = ToyData(bad=BAD)
    loader = data.train_dataloader()
    for _ in range(steps):
        next(iter(loader))
    return data.skipped.total()


def skipped_after_a_resume(path, **options):
    _, trainer = monitored(4, bad=BAD, log_every_n_steps=3, **options)
    trainer.save_checkpoint(path)
    return monitored(7, bad=BAD, checkpoint=path, **options)[0][-1]["data/skipped"]


def test_skips_are_counted_across_a_resume(tmp_path):
    assert 0 < skips_in(4) < skips_in(7) == skipped_after_a_resume(tmp_path / "4.ckpt")


def test_a_new_run_counts_skips_from_zero():
    callback = LoaderMonitor()
    for _ in range(2):
        fit(ToyData(bad=BAD), {"max_steps": 4}, callbacks=[callback])
        assert callback.state_dict() == {"skipped": skips_in(4)}


def run_on_two(path):
    ddp = {"devices": 2, "strategy": "ddp"}
    skipped = skipped_after_a_resume(path, **ddp)
    uneven, _ = monitored(2, loading=1 + 3 * torch.distributed.get_rank(), **ddp)
    strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    peers, _ = monitored(7, bad=BAD, devices=2, strategy=strategy)
    return skipped, uneven[-1], peers[-1]


@pytest.mark.slow
def test_ranks_add_up_the_slowest_sets_the_wait_and_peers_count_once(tmp_path):
    expected = skips_in(14), metrics(8 / 16, 4 / 16), metrics(2 / 10, 2 / 10, skips_in(7))
    assert on_ranks(run_on_two, tmp_path / "4.ckpt") == [expected] * 2


def test_another_kind_of_loader_is_an_error():
    with pytest.raises(LitDataError, match="no lit_data loader"):
        quiet_trainer(max_steps=1, callbacks=[LoaderMonitor()]).fit(Model(), [0, 1])


def test_the_command_line_adds_it_and_the_logger_gets_its_metrics(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = {
        "callbacks+": "lit_data.LoaderMonitor",
        "logger": "CSVLogger",
        "logger.save_dir": ".",
        "accelerator": "cpu",
        "max_steps": 4,
        "log_every_n_steps": 2,
    }
    run_cli("fit", "--data=tests.toy.ToyData", *(f"--trainer.{k}={v}" for k, v in trainer.items()))
    rows = list(csv.DictReader(next(Path().rglob("metrics.csv")).read_text().splitlines()))
    logged = [row for row in rows if row["data/wait_fraction"]]
    assert [row["step"] for row in logged] == ["1", "3"]
    assert all(0 < float(row["data/wait_fraction"]) < 1 for row in logged)
