"""Users keep checkpoints. If one of these fails, mend the code or migrate; keep the fixture."""

import lightning
import pytest
import torch

import lit_data
from tests.compatibility import fixtures, runs
from tests.families.subject.support import STREAMING_WARNING

pytestmark = pytest.mark.filterwarnings(STREAMING_WARNING)
RECORDED = fixtures.read(fixtures.CHECKPOINTS)


def holds(present, recorded):
    """Later releases may store more than was recorded, but nothing else."""
    if isinstance(recorded, dict) and isinstance(present, dict):
        return all(key in present and holds(present[key], recorded[key]) for key in recorded)
    if isinstance(recorded, str) and recorded.startswith("lit_data.families."):
        return present == f"lit_data.{recorded.rpartition('.')[2]}"  # A class, by its public name.
    return present == recorded


def test_every_datamodule_has_a_recorded_run():
    assert RECORDED.keys() == runs.RUNS.keys(), f"run `{fixtures.COMMAND}`"
    exported = {name for name in lit_data.__all__ if name.endswith("DataModule")}
    assert {run["class"] for run in RECORDED.values()} == exported - {"BaseDataModule"}


@pytest.mark.parametrize("name", RECORDED)
def test_a_recorded_checkpoint_builds_its_datamodule_and_resumes(name, tmp_path):
    run = RECORDED[name]
    checkpoint = {
        "pytorch-lightning_version": lightning.__version__,
        "datamodule_hyper_parameters": run["arguments"],
        run["class"]: run["state"],
    }
    torch.save(checkpoint, tmp_path / "old.ckpt")
    data = getattr(lit_data, run["class"]).load_from_checkpoint(tmp_path / "old.ckpt")
    assert runs.names(data.train_dataloader()) == run["after"]


@pytest.mark.parametrize("name", RECORDED)
def test_a_new_run_has_the_recorded_order_and_stores_the_recorded_state(name, tmp_path):
    present = runs.record(name, tmp_path / "new.ckpt")
    for part, recorded in RECORDED[name].items():
        assert holds(present[part], recorded), f"{part} is now {present[part]}"
