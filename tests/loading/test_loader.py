"""The loader outside a Trainer."""

import gc
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.distributed.run
from lightning.fabric import Fabric

from lit_data import LitDataError, LitDataWarning, LoaderOptions
from lit_data.loading.state import DataState, LoaderState
from tests.contract.ranks import free_port, on_ranks
from tests.support import digest, digests
from tests.toy import ToyData

STEPS = 10


@pytest.fixture(scope="module")
def sequence():
    loader = ToyData().train_dataloader()
    return [digest(batch) for _ in range(5) for batch in loader]


def first(loader, count):
    return digests(islice(loader, count))


def test_steps_per_epoch_only_cuts_the_same_sequence_differently(sequence):
    loader = ToyData(loader=LoaderOptions(steps_per_epoch=13)).train_dataloader()
    assert len(loader) == 13
    assert digests(loader) + digests(loader) == sequence[:26]


@pytest.mark.parametrize(
    ("num_workers", "persistent", "background"),
    [(0, True, 2), (2, True, 0), (2, True, 2), (1, False, 0), (1, False, 2)],
)
def test_after_a_break_the_next_epoch_goes_on_and_nothing_leaks(
    sequence, num_workers, persistent, background
):
    def resources():
        gc.collect()
        return len(psutil.Process().children()), sum(
            t.name != "QueueFeederThread" for t in threading.enumerate()
        )

    before = resources()
    options = LoaderOptions(persistent_workers=persistent, background_prefetch=background)
    loader = ToyData(num_workers=num_workers, loader=options).train_dataloader()
    assert [name for _ in range(2) for name in first(loader, 6)] == sequence[:12]
    assert digests(loader) == sequence[12:22]
    del loader
    assert all(now <= then for now, then in zip(resources(), before, strict=True))


@pytest.mark.parametrize("background", [0, 2])
def test_two_iterators_of_one_loader_do_not_disturb_each_other(background):
    options = LoaderOptions(background_prefetch=background)
    loader = ToyData(num_workers=2, loader=options).val_dataloader()
    left, right = zip(*zip(loader, loader, strict=True), strict=True)
    assert digests(left) == digests(right) == digests(ToyData().val_dataloader())


def test_a_look_through_another_loader_moves_nothing(sequence):
    data = ToyData()
    assert first(data.train_dataloader(), 1) == first(data.train_dataloader(), 1) == sequence[:1]
    assert digests(data.train_dataloader()) == sequence[:STEPS]


def test_a_look_does_not_move_a_loops_checkpoint():
    data = ToyData()
    loader = data.train_dataloader()
    first(loader, 4)
    first(data.train_dataloader(), 1)
    assert data.state_dict() == loader.state_dict()


def test_loading_in_this_process_starts_no_threads_that_a_fork_would_miss():
    def note_threads(sample, rng):
        return sample | {"threads": torch.get_num_threads()}

    torch.set_num_threads(2)
    try:
        batch = next(iter(ToyData(transform=note_threads).train_dataloader()))
        assert (batch["threads"].tolist(), torch.get_num_threads()) == ([1, 1], 2)
    finally:
        torch.set_num_threads(1)


def test_a_new_loader_for_each_epoch_goes_on(sequence):
    data = ToyData()
    assert [name for _ in range(3) for name in digests(data.train_dataloader())] == sequence[:30]


def test_set_epoch_picks_an_epoch(sequence):
    loader = ToyData(num_workers=1).train_dataloader()
    list(loader)
    for epoch in (3, 3, 0, 1, 4):
        loader.sampler.set_epoch(epoch)
        assert digests(loader) == sequence[epoch * STEPS : (epoch + 1) * STEPS]


@pytest.mark.parametrize("first_number", [0, 1])
@pytest.mark.parametrize("taken", [4, STEPS])
def test_after_a_load_set_epoch_is_relative(sequence, taken, first_number):
    loader = ToyData().train_dataloader()
    first(loader, STEPS), first(loader, taken)
    resumed, seen = ToyData().train_dataloader(), []
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    for epoch in range(first_number, first_number + 2):
        resumed.sampler.set_epoch(epoch)
        seen += digests(resumed)
    assert seen == sequence[STEPS + taken : 40 if taken == STEPS else 30]


def test_a_loader_in_use_can_be_taken_back(sequence):
    loader = ToyData(num_workers=2).train_dataloader()
    first(loader, 2)
    state = loader.state_dict()
    list(loader)
    loader.load_state_dict(state)
    assert loader.state_dict() == state
    assert digests(loader) == sequence[2:STEPS]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 3, "seed": 1}, "seed was 0 and is now 1; batch_size was 2 and is now 3"),
        ({"sizes": (23,)}, "records was 21 and is now 23"),
        ({"sizes": (10, 11)}, "plan was"),
    ],
)
def test_a_changed_run_without_a_snapshot_warns_and_starts_the_next_pass(change, message):
    loader = ToyData().train_dataloader()
    first(loader, 3)
    resumed, fresh = (ToyData(**change).train_dataloader() for _ in range(2))
    resumed.load_state_dict(loader.state_dict() | {"data": []})  # As in formats 1 and 2.
    fresh.sampler.set_epoch(1)
    with pytest.warns(LitDataWarning, match=message):
        assert first(resumed, 2) == first(fresh, 2)


def test_a_state_of_format_1_resumes_on_the_same_records():
    """Users keep checkpoints. If this fails, the order has changed and needs a migration."""
    state = {
        "version": 1,
        "pass": 1,
        "offset": 9,
        "groupings": [[0, 1], [3, 2]],
        "epoch": 1,
        "step": 9,
        "fingerprint": {
            "seed": 0,
            "batch_size": 2,
            "records": 30,
            "data": "45c8444681c922b7",
            "plan": "83b2b7bcfa91d697",
        },
    }
    data = ToyData(sizes=(15, 9, 6), synced=True)
    data.load_state_dict(state)
    assert [batch["record"].tolist() for batch in data.train_dataloader()] == [
        [16, 21],
        [15, 18],
        [7, 10],
        [2, 11],
        [12, 5],
    ]


@pytest.mark.parametrize(
    ("state", "message"), [({"version": 99}, "Upgrade"), ({}, "not the state")]
)
def test_a_foreign_state_is_refused(state, message):
    with pytest.raises(LitDataError, match=message):
        ToyData().load_state_dict(state)


def test_a_datamodules_choices_are_stored_beside_the_loaders_state_once_they_are_made():
    plain = ToyData().state_dict()
    stored = plain | {"true_counts": False, "first_batch_size": {8: 2}, "sources": {"a": plain}}
    state = DataState.from_dict(stored)
    assert state == DataState(LoaderState(), False, {8: 2}, {"a": plain})
    assert state.to_dict() == stored
    assert DataState(state.loader).to_dict() == plain


def test_a_small_bucket_is_filled_with_a_warning():
    with pytest.warns(LitDataWarning, match=r"repeated: bucket 1 \(3\)"):
        batches = list(ToyData(sizes=(8, 3), batch_size=4).train_dataloader())
    (small,) = (batch["record"].tolist() for batch in batches if batch["bucket"] == 1)
    assert len(small) == 4
    assert set(small) == {8, 9, 10}


def draw_globally(sample, rng):
    return sample | {"draws": [random.random(), np.random.rand(), torch.rand(1).item()]}  # noqa: NPY002


def test_a_transform_that_uses_global_generators_is_reproducible_too():
    state = torch.get_rng_state()
    alone, with_workers = (
        [
            batch["draws"]
            for batch in ToyData(transform=draw_globally, num_workers=n).train_dataloader()
        ]
        for n in (0, 2)
    )
    assert alone == with_workers
    assert len(np.unique(alone)) == np.size(alone)
    assert torch.equal(state, torch.get_rng_state())


def test_a_transform_sees_uint8_tensors_and_its_result_is_normalised():
    def invert(sample, rng):
        assert (sample["image"].dtype, sample["image"].shape) == (torch.uint8, (3, 4, 4))
        return {"image": 255 - sample["image"].contiguous().numpy()}

    plain, inverted = (next(iter(ToyData(transform=t).train_dataloader())) for t in (None, invert))
    torch.testing.assert_close(inverted["image"], 1 - plain["image"])
    assert inverted["sample_id"] == plain["sample_id"]


def test_a_transform_that_returns_nothing_is_told_so():
    with pytest.raises(TypeError, match="must return the sample"):
        next(iter(ToyData(transform=lambda sample, rng: None).train_dataloader()))


def test_after_a_worker_is_killed_the_loader_goes_on_with_new_ones(sequence):
    loader, seen = ToyData(num_workers=1).train_dataloader(), []

    def train():
        for batch in loader:
            seen.append(digest(batch))
            if len(seen) == 2:
                worker = loader._iterator._workers[0]
                os.kill(worker.pid, signal.SIGKILL)
                worker.join()

    # Killed while it hands over a new segment, the worker shows as a broken connection.
    with pytest.raises((RuntimeError, OSError, EOFError)):
        train()
    assert seen + digests(loader) == sequence[: len(seen) + STEPS]


def test_a_worker_that_is_stuck_ends_in_an_error():
    def stall(sample, rng):
        time.sleep(0.2)
        return sample

    data = ToyData(num_workers=1, transform=stall, loader=LoaderOptions(timeout=0.1))
    with pytest.raises(LitDataError, match=r"within 0\.1 seconds.*`timeout`"):
        next(iter(data.train_dataloader()))


@pytest.mark.slow
def test_what_a_worker_needs_does_not_import_lightning():
    code = (
        "import sys, lit_data.loading.original, lit_data.families.region.dataset;"
        "sys.exit('lightning' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def fabric_run(path):
    data = ToyData(num_workers=1)
    loader = data.train_dataloader()  # Before the ranks know of each other.
    fabric = Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    loader = fabric.setup_dataloaders(loader)
    seen = digests(loader) + first(loader, 2)
    fabric.save(path, {"data": data})

    data = ToyData()
    fabric.load(path, {"data": data})
    loader = fabric.setup_dataloaders(data.train_dataloader())
    return seen + digests(loader) + digests(loader)


@pytest.mark.slow
def test_fabric_shards_and_resumes(sequence, tmp_path):
    assert on_ranks(fabric_run, tmp_path / "last.ckpt") == [sequence[:30:2], sequence[1:30:2]]


def torchrun(*arguments):
    """Fork its ranks, which saves each the import of torch and Lightning."""
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    torch.distributed.run.main([*address, "--start-method=fork", "--run-path", *arguments])


@pytest.mark.slow
def test_torchrun_shards_a_plain_loop(sequence, tmp_path):
    script = Path(__file__).with_name("plain_loop.py")
    on_ranks(torchrun, "--nproc-per-node=2", str(script), str(tmp_path), world_size=1)
    for rank in range(2):
        assert (tmp_path / str(rank)).read_text().split() == sequence[rank:20:2]


def test_a_forked_worker_never_frees_its_parents_garbage(tmp_path, monkeypatch):
    class Garbage:  # Such as a pinned batch, which only the process that has CUDA can free.
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    def allocate(*_):  # As Python and torch do in a new worker, before any code of ours runs.
        gc.set_threshold(1)
        return [[] for _ in range(1000)]

    monkeypatch.setattr(torch, "manual_seed", allocate)
    loader, thresholds = ToyData(num_workers=1).train_dataloader(), gc.get_threshold()
    gc.set_threshold(10**9)
    try:
        garbage = Garbage()
        garbage.itself = garbage
        del garbage
        next(iter(loader))
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == [str(os.getpid())]
