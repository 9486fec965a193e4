import os
from contextlib import suppress

import pytest
from accelerate import Accelerator

from lit_data import LitDataError, TinyAutoencoder
from tests.contract.ranks import on_ranks
from tests.contract.training import CrashError, seen
from tests.strategies.support import example, first_batches
from tests.toy import ToyData


class Crashing(TinyAutoencoder):
    def __init__(self, crash_at):
        super().__init__()
        self.crash_at, self.trained = crash_at, []

    def forward(self, batch):
        if len(self.trained) == self.crash_at:
            raise CrashError
        self.trained.append(seen(batch))
        return super().forward(batch)


def run_documented_loop(folder):
    os.chdir(folder)
    os.environ.update(ACCELERATE_USE_CPU="true", WORLD_SIZE="2", RANK=os.environ["LOCAL_RANK"])
    accelerator, trained = Accelerator(), []
    for loader in (ToyData().train_dataloader(), ToyData().val_dataloader()):
        with pytest.raises(LitDataError, match=r"Leave the loader out of `accelerator\.prepare`"):
            accelerator.prepare(loader)
    for crash_at in (3, 2, 2, None):  # The second stops at the end of an epoch.
        model = Crashing(crash_at)
        with suppress(CrashError):
            exec(example("Accelerator()"), {"data": ToyData(num_workers=1), "model": model})
        trained += model.trained
        accelerator.wait_for_everyone()
    return trained


@pytest.mark.slow
def test_the_documented_loop_resumes_exactly_and_prepare_is_refused(tmp_path):
    expected = first_batches(20)
    assert on_ranks(run_documented_loop, tmp_path) == [expected[0::2], expected[1::2]]
