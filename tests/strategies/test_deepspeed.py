"""Lightning's own DeepSpeed strategy, round a stand-in for the package and its need of a GPU."""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.strategies import DeepSpeedStrategy, deepspeed

from lit_data import CaptionedDataModule, LitDataError, MixedDataModule
from lit_data.testing import write_captioned_data
from tests.contract.ranks import on_ranks
from tests.contract.training import Probe, seen
from tests.families.subject.support import make_subject
from tests.families.subject.test_streaming import streamed, uneven
from tests.strategies.support import first_batches
from tests.support import quiet_trainer
from tests.toy import ToyData


class Engine(torch.nn.Module):
    """Trains without sharding anything, and lays out its checkpoints as DeepSpeed does."""

    def __init__(self, config, model, optimizer=None, **_):
        super().__init__()
        self.module, self.optimizer, self.lr_scheduler = model, optimizer, None
        is_stage_3 = config["zero_optimization"]["stage"] == 3
        self.file = f"{'zero_pp_rank_0_' * is_stage_3}mp_rank_00_model_states.pt"

    def forward(self, *arguments, **keywords):
        return self.module(*arguments, **keywords)

    def backward(self, loss):
        loss.backward()

    def step(self):
        self.optimizer.step()

    def save_checkpoint(self, folder, client_state, tag, **_):
        if torch.distributed.get_rank() == 0:
            Path(folder, tag).mkdir(parents=True)
            torch.save(
                {"module": self.module.state_dict()} | client_state, Path(folder, tag, self.file)
            )

    def load_checkpoint(self, folder, **_):
        return folder, torch.load(Path(folder, "checkpoint", self.file))


def initialize(**arguments):
    return Engine(**arguments), arguments.get("optimizer"), None, None


class DeepSpeedOnCpu(DeepSpeedStrategy):
    def setup_environment(self):
        super(DeepSpeedStrategy, self).setup_environment()

    def setup_distributed(self):
        super(DeepSpeedStrategy, self).setup_distributed()


def install_stand_in():
    package = mock.MagicMock(initialize=initialize, DeepSpeedEngine=Engine)
    sys.modules["deepspeed"] = package
    deepspeed._DEEPSPEED_AVAILABLE = deepspeed._DEEPSPEED_GREATER_EQUAL_0_16 = True


def fit(data, stage, steps, checkpoint=None):
    strategy, model = DeepSpeedOnCpu(stage=stage), Probe()
    trainer = quiet_trainer(devices=2, strategy=strategy, max_steps=steps)
    trainer.fit(model, data, ckpt_path=checkpoint)
    return model, trainer


def resume_a_stream_that_was_indexed_since(shards, path):
    """The checkpoint overrules the cache, although DeepSpeed loads it after it has had a loader."""
    whole, _ = fit(streamed(shards, 6), 2, 6)
    fit(streamed(shards, 6), 2, 3)[1].save_checkpoint(path)
    make_subject(shards).setup("fit")
    return fit(streamed(shards, 6), 2, 6, path)[0].trained, whole.trained[3:]


def run_deepspeed(folder):
    install_stand_in()

    def announced(data):
        return fit(data, 2, 1)[1].strategy.config["train_micro_batch_size_per_gpu"]

    mixture = MixedDataModule([ToyData(batch_size=3), ToyData(batch_size=5)])
    report = {"sizes": [announced(ToyData()), announced(mixture)]}
    report["sizes"].append(announced(ToyData(batch_size=3).train_dataloader()))
    for stage in (2, 3):
        path, options = folder / str(stage), {"val_sizes": (3,), "batch_size": 1}
        before, trainer = fit(ToyData(**options), stage, 3)
        trainer.save_checkpoint(path)
        after, _ = fit(ToyData(**options), stage, 6, path)
        report[stage] = before.trained + after.trained, trainer.num_val_batches
    report["streamed"] = resume_a_stream_that_was_indexed_since(folder, folder / "streamed")
    return report


@pytest.mark.slow
def test_deepspeed_starts_resumes_and_pads_at_stage_3(tmp_path):
    for rank, report in enumerate(on_ranks(run_deepspeed, uneven(tmp_path))):
        assert report["sizes"] == [2, 5, 3]
        assert report["streamed"][0] == report["streamed"][1]
        expected = first_batches(12, batch_size=1)[rank::2]
        assert report[2] == (expected, [2 - rank])
        assert report[3] == (expected, [2])
        for stage in "23":
            place = {"rank": rank, "world_size": 2, "checkpoint": tmp_path / stage}
            assert seen(ToyData(batch_size=1).batch_at(**place)) == expected[3]


@pytest.mark.filterwarnings("ignore::lit_data.errors.LitDataWarning")
def test_of_several_batch_sizes_the_largest_is_announced(tmp_path):
    files = write_captioned_data(tmp_path)
    data = CaptionedDataModule(files.videos, image_size=32, frames=[4, 8], batch_size={4: 3, 8: 1})
    assert data.train_dataloader().batch_sampler.batch_size == 3


def test_the_batch_sampler_refuses_to_sample():
    with pytest.raises(LitDataError, match="only states the batch size"):
        list(ToyData().train_dataloader().batch_sampler)
