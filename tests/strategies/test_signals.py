"""Signals to a whole job, as a scheduler sends them."""

import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lit_data import LoaderOptions
from lit_data.parallel import process_map
from tests.contract.ranks import on_ranks
from tests.contract.training import fit, seen
from tests.strategies.support import first_batches
from tests.toy import ToyData

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="as SLURM")]


def in_own_job(function, *arguments):
    """Call a function in a new process group, which is all that `signal_job` reaches."""
    return on_ranks(_lead_a_group, function, arguments, world_size=1)[0]


def _lead_a_group(function, arguments):
    os.setsid()
    return function(*arguments)


def signal_job(number):
    """Signal the group from outside, as workers tell their parent's SIGTERM from any other."""
    command = f"kill -{int(number)} -{os.getpgrp()}"
    subprocess.run(command, shell=True, check=True, start_new_session=True)


def become_a_slurm_job(folder):
    os.chdir(folder)
    script = Path("scontrol")
    script.write_text('#!/bin/sh\necho "$@" >> requests\n')
    script.chmod(0o755)
    variables = {"NTASKS": 1, "JOB_ID": 7, "PROCID": 0, "LOCALID": 0, "NODEID": 0}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in variables.items()})
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"


class Preempt(Callback):
    """Signals the job in its fourth step. The job then goes on, and so needs its workers."""

    def __init__(self, number):
        self.number = number

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 3:
            signal_job(self.number)


def requeue(folder, number):
    become_a_slurm_job(folder)
    signal.signal(number, signal.SIG_DFL)  # Lightning leaves it alone if `nohup` ignores it.
    for callbacks in ([Preempt(number)], []):
        options = {"max_steps": 12, "plugins": SLURMEnvironment(requeue_signal=number)}
        model, _ = fit(ToyData(num_workers=2), options, callbacks=callbacks)
    return model.trained


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGHUP])
def test_a_requeued_job_has_one_checkpoint_and_goes_on_from_it(number, tmp_path):
    assert in_own_job(requeue, tmp_path, number) == first_batches(12)[3:]
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["hpc_ckpt_1.ckpt"]
    assert (tmp_path / "requests").read_text() == "requeue 7\n"


class SignalEverywhere(Callback):
    """Raises the requeue signal at each line of Lightning's loops that finds their counts moved."""

    def __init__(self):
        self.stops, self.last = [], None

    def on_train_start(self, trainer, model):
        self.trainer = trainer
        sys.settrace(self.trace)

    def on_train_end(self, *_):
        sys.settrace(None)

    def trace(self, frame, event, argument):
        if "/loops/" not in frame.f_code.co_filename:
            return None
        loop = self.trainer.fit_loop
        batches = loop.epoch_loop.batch_progress
        counts = repr((batches, loop.epoch_progress, self.trainer.global_step, self.trainer.state))
        if counts != self.last:
            self.last = counts
            self.stops.append(batches.total.processed)
            signal.raise_signal(signal.SIGUSR1)
        return self.trace


def requeue_everywhere(folder):
    become_a_slurm_job(folder)
    everywhere, options = SignalEverywhere(), {"max_epochs": 2, "num_sanity_val_steps": 0}
    fit(ToyData((5,), (2,)), options, callbacks=[everywhere])
    resumed = []
    for number, done in enumerate(everywhere.stops, 1):
        longer = options | {"max_epochs": 5}
        model, _ = fit(ToyData((5,), (2,)), longer, f"hpc_ckpt_{number}.ckpt")
        resumed.append((done, model.trained))
    return resumed


def test_the_next_batch_is_right_wherever_the_signal_lands(tmp_path):
    expected, resumed = first_batches(12, sizes=(5,)), in_own_job(requeue_everywhere, tmp_path)
    assert {done for done, _ in resumed} == set(range(5))
    for done, trained in resumed:
        assert trained[:4] == expected[done : done + 4]


def signal_while_workers_start(folder, method, numbers):
    def note_who_handled(number, frame):
        (folder / str(os.getpid())).touch()

    def signal_all():
        for number in numbers:
            signal_job(number)

    for number in numbers:
        signal.signal(number, note_who_handled)
    start = multiprocessing.process.BaseProcess.start

    def start_and_signal(process):
        start(process)
        signal_all()

    multiprocessing.process.BaseProcess.start = start_and_signal
    if method == "fork":  # Before torch's code has run in the worker, let alone ours.
        os.register_at_fork(after_in_child=lambda: list(map(signal.raise_signal, numbers)))

    options, batches = LoaderOptions(multiprocessing_context=method), []
    loader = ToyData(num_workers=1, loader=options).train_dataloader()
    for batch in loader:
        batches.append(seen(batch))
        signal_all()
    (worker,) = multiprocessing.active_children()
    results = list(process_map(abs, range(-3, 0), 1, method))

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Torch would report the end that is asked for.
    worker.terminate()
    worker.join(60)
    return batches, results, worker.exitcode, os.getpid()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_leave_signals_to_their_parent_from_the_start_yet_obey_it(method, tmp_path):
    numbers = [signal.SIGUSR1, signal.SIGHUP, signal.SIGTERM]
    *outcome, parent = in_own_job(signal_while_workers_start, tmp_path, method, numbers)
    assert outcome == [first_batches(10), [3, 2, 1], 0]
    assert [path.name for path in tmp_path.iterdir()] == [str(parent)]


def test_a_fork_server_and_its_workers_outlive_the_requeue_signal(tmp_path):
    # In a new interpreter, as ranks are themselves children of a fork server outside their group.
    code = (
        f"from {__name__} import *; folder = Path({str(tmp_path)!r})\n"
        "multiprocessing.set_forkserver_preload(['lit_data.parallel'])\n"
        "outcome = signal_while_workers_start(folder, 'forkserver', [signal.SIGUSR1])\n"
        "assert outcome[:3] == (first_batches(10), [3, 2, 1], -signal.SIGTERM), outcome"
    )
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", code], cwd=root, check=True, start_new_session=True)
    assert len(list(tmp_path.iterdir())) == 1
