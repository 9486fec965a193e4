"""A strategy that reads ahead of the Trainer, as XLA's does."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from lightning.pytorch.strategies import SingleDeviceStrategy

from tests.contract import training
from tests.strategies.support import first_batches
from tests.support import quiet_trainer
from tests.toy import ToyData

DEPTH = 3


class DeviceLoader:
    """Like XLA's, it has only a length and an iterator, and reads in a thread from `iter` on."""

    def __init__(self, loader, starts_slowly):
        self._loader, self.starts_slowly = loader, starts_slowly

    def __len__(self):
        return len(self._loader)

    def __iter__(self):
        self.source, self.ready = iter(self._loader), []
        if not self.starts_slowly:
            self.read_ahead()
        return iter(self.take, None)

    def read_ahead(self):
        with ThreadPoolExecutor(1) as thread:
            self.ready += thread.submit(list, islice(self.source, DEPTH - len(self.ready))).result()

    def take(self):
        self.read_ahead()
        return self.ready.pop(0) if self.ready else None


class Prefetching(SingleDeviceStrategy):
    """A slow thread first reads when Lightning knows the epoch's length, but has not begun it."""

    def __init__(self, starts_slowly):
        super().__init__()
        self.starts_slowly = starts_slowly

    def process_dataloader(self, dataloader):
        return DeviceLoader(dataloader, self.starts_slowly)

    def on_train_start(self):
        self.lightning_module.trainer.train_dataloader.read_ahead()


@pytest.mark.parametrize(
    ("scenario", "starts_slowly"), [("default", False), ("default", True), ("all", False)]
)
def test_every_checkpoint_resumes_on_the_next_untrained_batch(
    scenario, starts_slowly, tmp_path, monkeypatch
):
    def prefetching_trainer(**options):
        return quiet_trainer(strategy=Prefetching(starts_slowly), **options)

    monkeypatch.setattr(training, "quiet_trainer", prefetching_trainer)
    options = training.scenarios(5)[scenario]
    trained = training.check_resumes(lambda: ToyData((11,), (2,)), options, tmp_path, every=True)
    assert trained == first_batches(len(trained), sizes=(11,))
