"""Running a function in real gloo processes on loopback."""

import contextlib
import logging
import multiprocessing
import multiprocessing.forkserver
import os
import socket
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import torch.distributed

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.contract.preloaded"])
_PATIENCE = 240


def fork_server():
    """Start the server that ranks fork from, and return its name as a start method.

    It has no threads, and has imported the slow packages once. So workers that it forks get their
    dataset as spawned ones do, but start in a fraction of the time.
    """
    with contextlib.chdir(Path(__file__).parents[2]):  # It finds `tests` in its working directory.
        multiprocessing.forkserver.ensure_running()
    return "forkserver"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_ranks(function, *arguments, world_size=2):
    """Call a module-level function on every rank, and return the results in rank order."""
    launch = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "NODE_RANK": "0"}
    processes, pipes, results = [], {}, {}
    fork_server()
    try:
        for rank in range(world_size):
            receiver, sender = _CONTEXT.Pipe(duplex=False)
            environment = {**os.environ, **launch, "LOCAL_RANK": str(rank)}
            process = _CONTEXT.Process(target=_run, args=(sender, environment, function, arguments))
            process.start()
            sender.close()
            processes.append(process)
            pipes[receiver] = rank
        while pipes:
            ready = wait(list(pipes), _PATIENCE)
            assert ready, f"ranks {list(pipes.values())} hang"
            succeeded, result = ready[0].recv()
            rank = pipes.pop(ready[0])
            assert succeeded, f"rank {rank} failed:\n{result}"
            results[rank] = result
    finally:
        for process in processes:
            process.join(0 if pipes or len(results) < world_size else 10)
            process.kill()
    return [results[rank] for rank in range(world_size)]


def _run(sender, environment, function, arguments):
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    try:
        sender.send((True, function(*arguments)))
    except BaseException:
        sender.send((False, traceback.format_exc()))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
