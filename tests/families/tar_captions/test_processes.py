"""Decoders own threads, which neither a fork nor a stuck file may turn into a hang."""

import ctypes
import threading
from itertools import islice

import pytest

from lit_data import LitDataError, LoaderOptions
from lit_data.readers.video.with_pyav import PyAvVideo
from tests.contract.training import fit, seen
from tests.families.tar_captions.support import BACKENDS, make


@pytest.mark.parametrize("backend", BACKENDS)
def test_forked_workers_train_after_the_main_process_has_decoded(files, backend):
    options = LoaderOptions(multiprocessing_context="fork", timeout=60)
    arguments = {"clip": "4:8", "video_backend": backend, "loader": options}
    data = make(files.videos, **arguments)
    batches = list(data.train_dataloader())
    data.plot(batches[0])

    model, _ = fit(make(files.videos, num_workers=2, **arguments), {"max_epochs": 1})
    assert model.trained == list(map(seen, batches))


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_decode_that_never_returns_ends_in_an_error_that_names_the_file(
    files, monkeypatch, num_workers
):
    def stuck_in_native_code(self, packet):
        while not released.is_set():
            ctypes.CDLL(None).usleep(50_000)
        return []

    released = threading.Event()
    first = next(iter(make(files.videos, clip="4:8").train_dataloader()))["sample_id"][0]
    monkeypatch.setattr(PyAvVideo, "_decode", stuck_in_native_code)
    # The loader's own time-out is twice the decode's, and must not be what ends the wait.
    options = LoaderOptions(multiprocessing_context="fork", timeout=4 if num_workers else 0.5)
    data = make(files.videos, clip="4:8", num_workers=num_workers, loader=options)
    try:
        with pytest.raises(LitDataError, match="did not finish in") as raised:
            list(islice(data.train_dataloader(), 1))
    finally:
        released.set()
        for thread in threading.enumerate():
            if thread.name == "lit_data-decode":
                thread.join()
    assert f"{files.root}/{first}" in str(raised.value)
    assert not data.skipped
