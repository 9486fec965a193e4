"""Sweeps in real processes: on several ranks, killed, and with sharded weights."""

import os
import signal
from collections import Counter

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from lit_data import LitDataError
from tests.contract.ranks import on_ranks
from tests.contract.training import fit, seen
from tests.features.support import (
    AUGMENTED,
    Encoder,
    both,
    captioned,
    check_features,
    data_files,
    passes,
    write,
)
from tests.sources.support import ids_of

pytestmark = pytest.mark.slow


def ddp(ranks):
    return {"devices": ranks, "strategy": "ddp"}


def sweep(table, folder, ranks, killed_at=None):
    def encode(batch):
        if model.encoded.total() == killed_at:
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        return both(batch)

    model, data = Encoder(encode), captioned(table, **AUGMENTED)
    return write(data, folder, variants=2, model=model, trainer=ddp(ranks), flush_seconds=0).encoded


def test_a_killed_job_goes_on_with_any_number_of_ranks(table, tmp_path):
    folder = tmp_path / "f"
    with pytest.raises(EOFError):
        on_ranks(sweep, table, folder, 2, 8)
    assert len(data_files(folder)) == 6
    encoded = on_ranks(sweep, table, folder, 3, world_size=3)
    assert [len(own) for own in encoded] == [8, 8, 8]
    assert len(sum(encoded, Counter())) == 36 - 12
    data = captioned(table, features=folder, **AUGMENTED)
    assert len(check_features(passes(data, 12))) == 36

    data_files(folder)[0].unlink()  # Fewer are left than there are ranks.
    assert sorted(map(len, on_ranks(sweep, table, folder, 3, world_size=3))) == [0, 0, 2]
    assert len(check_features(passes(captioned(table, features=folder, **AUGMENTED), 12))) == 36


class ShardedEncoder(Encoder):
    def configure_model(self):
        self.layer = fully_shard(torch.nn.Linear(2, 2), mesh=self.device_mesh["data_parallel"])

    def predict_step(self, batch, batch_idx):
        self.layer(torch.zeros(2))  # A collective, which hangs if a rank has a step fewer.
        return super().predict_step(batch, batch_idx)


def sweep_in_parallel(table, folder, data_parallel):
    strategy = ModelParallelStrategy(data_parallel, 2 // data_parallel)
    trainer = {"devices": 2, "strategy": strategy, "inference_mode": False}
    data = captioned(table, batch_size=1, filters=[("path", "!=", ids_of(captioned(table))[0])])
    return write(data, folder, model=ShardedEncoder(), trainer=trainer).encoded.total()


@pytest.mark.parametrize(("data_parallel", "counts", "files"), [(2, [9, 8], 2), (1, [17, 17], 1)])
def test_sharded_weights_get_fillers_and_peers_write_once(
    table, tmp_path, data_parallel, counts, files
):
    assert on_ranks(sweep_in_parallel, table, tmp_path / "f", data_parallel) == counts
    assert len(data_files(tmp_path / "f")) == files
    assert (
        len(check_features(passes(captioned(table, features=tmp_path / "f", batch_size=1)))) == 17
    )


def sweep_to_own_disk(table, folder):
    try:
        sweep(table, folder / os.environ["LOCAL_RANK"], 2)
    except LitDataError as error:
        return str(error)


def test_nodes_that_share_no_folder_are_told_so(table, tmp_path):
    for message in on_ranks(sweep_to_own_disk, table, tmp_path):
        assert "The ranks wrote 18 files" in message
        assert "rank 0 sees 9" in message


def test_spawned_ranks_write_too(table, tmp_path):
    write(captioned(table), tmp_path / "f", trainer={"devices": 2, "strategy": "ddp_spawn"})
    assert len(check_features(passes(captioned(table, features=tmp_path / "f")))) == 18


class LatentProbe(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.trained = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.trained.append(seen(batch))
        return (self.weight - batch["latents"].float().mean()).square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train_from_latents(table, store, folder):
    def run(steps, checkpoint=None):
        data = captioned(table, features=store, load_images=False, num_workers=steps % 2)
        return fit(data, ddp(2) | {"max_steps": steps}, checkpoint, model=LatentProbe())

    first, trainer = run(3)
    trainer.save_checkpoint(folder / "last.ckpt")
    return first.trained + run(10, folder / "last.ckpt")[0].trained, run(10)[0].trained


def test_training_without_images_is_sharded_and_resumes(table, store, tmp_path):
    (resumed, whole), (other_resumed, other) = on_ranks(train_from_latents, table, store, tmp_path)
    assert (resumed, other_resumed) == (whole, other)
    names = [name for batch in whole[:4] + other[:4] for name in batch.ids]
    assert len(set(names)) == len(names) == 16
