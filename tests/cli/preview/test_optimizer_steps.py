"""Optimizer steps against a real Trainer's, after a resume from every kind of checkpoint."""

from collections import defaultdict
from functools import cache

import pytest

from lit_data import LitDataError
from lit_data.cli.preview.optimizer_steps import Stepping
from lit_data.modules.replay import SavedRun, TrainerCounts, read_run
from tests.contract.training import Probe, fit, run_with_stops
from tests.toy import ToyData

OPTIONS = {
    "limit_train_batches": 5,
    "limit_val_batches": 1,
    "val_check_interval": 2,
    "accumulate_grad_batches": 2,
}


class StepProbe(Probe):
    def __init__(self):
        super().__init__()
        self.ids_by_step = defaultdict(list)

    def training_step(self, batch):
        logged = self.trainer.fit_loop.epoch_loop._batches_that_stepped
        self.ids_by_step[self.global_step, logged].append(batch["sample_id"])
        return super().training_step(batch)


@pytest.fixture(scope="module")
def stops(tmp_path_factory):
    return run_with_stops(ToyData, OPTIONS | {"max_steps": 4}, tmp_path_factory.mktemp("run"))[1]


@cache
def ids_at(step):
    return ToyData().batch_at(step)["sample_id"]


@pytest.mark.parametrize("limit", [{"max_steps": 9}, {"max_epochs": 3}], ids=str)
def test_optimizer_steps_are_found_in_a_resumed_run(limit, stops):
    stepping, data = Stepping(5, 2, has_max_steps="max_steps" in limit), ToyData()
    for stop in stops:
        model, _ = fit(ToyData(), OPTIONS | limit, stop.path, model=StepProbe())
        saved = read_run(stop.path, data.storage)
        assert model.ids_by_step
        for (step, logged), trained in model.ids_by_step.items():
            steps = [n for n in stepping.steps_of(step, saved) if n >= stop.batches]
            assert list(map(ids_at, steps)) == trained, (stop, step)
            assert logged - step in (0, stepping.logger_may_be_ahead(saved.counts)), stop


def test_earlier_steps_are_not_guessed_past_an_epoch_that_was_cut_short():
    counts = TrainerCounts(12, 7, 7, at_batch_end=False, epoch_is_over=True)
    with pytest.raises(LitDataError, match="were not all alike"):
        Stepping(5, 2).steps_of(1, SavedRun({"step": 0}, counts))
