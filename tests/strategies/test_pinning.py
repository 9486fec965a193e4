"""Torch's own pinning, round a stand-in for an accelerator with several devices."""

import threading

import pytest
import torch
from torch.utils.data._utils import pin_memory

from lit_data import LitDataError, LoaderOptions
from tests.toy import ToyData


class Accelerator(threading.local):
    """As with CUDA, each thread starts on device 0."""

    device = 0


@pytest.fixture
def pinned_on(monkeypatch):
    """The device on which each tensor was pinned."""
    current, devices = Accelerator(), []

    def pin(tensor, *_):
        devices.append(current.device)
        return tensor.clone()

    stand_ins = {
        "is_available": lambda: True,
        "current_accelerator": lambda **_: torch.device("cuda"),
        "current_device_index": lambda: current.device,
        "set_device_index": lambda device: setattr(current, "device", device),
    }
    for name, function in stand_ins.items():
        monkeypatch.setattr(torch.accelerator, name, function)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    return devices


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_background_thread_pins_on_the_ranks_device(pinned_on, num_workers):
    torch.accelerator.set_device_index(3)
    options = LoaderOptions(pin_memory=True, background_prefetch=2)
    list(ToyData(num_workers=num_workers, loader=options).train_dataloader())
    assert set(pinned_on) == {3}


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize(("option", "pins"), [(None, True), (False, False)])
def test_a_loader_that_is_older_than_cuda_pins(pinned_on, monkeypatch, num_workers, option, pins):
    data = ToyData(num_workers=num_workers, loader=LoaderOptions(pin_memory=option))
    loader = data.train_dataloader()
    next(iter(loader))
    assert not pinned_on

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    next(iter(loader))
    assert bool(pinned_on) == pins


def test_fillers_are_pinned(pinned_on):
    data = ToyData(val_sizes=(1,), loader=LoaderOptions(pin_memory=True, pad_evaluation=True))
    data.set_ranks(rank=1, num_replicas=2)
    assert [batch["is_padding"] for batch in data.val_dataloader()] == [True]
    assert pinned_on


@pytest.mark.usefixtures("pinned_on")
def test_a_dead_pin_thread_is_named_without_waiting_for_the_timeout(monkeypatch):
    monkeypatch.setattr(pin_memory, "_pin_memory_loop", lambda *_: None)
    data = ToyData(num_workers=1, loader=LoaderOptions(pin_memory=True))
    with pytest.raises(LitDataError, match="thread that pins batches has died"):
        next(iter(data.train_dataloader()))
