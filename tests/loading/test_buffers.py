import gc
import multiprocessing
import os
import resource
import sys
from itertools import islice
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch

from lit_data import LoaderOptions, SyntheticCaptionDataModule
from tests.support import digest, digests
from tests.toy import ToyData


def loader_of(num_workers, **options):
    options = LoaderOptions(steps_per_epoch=60, **options)
    return ToyData(sizes=(11, 7, 6), num_workers=num_workers, loader=options).train_dataloader()


@pytest.fixture(scope="module")
def expected():
    return digests(loader_of(0))


def mapped_segments():
    return Path("/proc/self/maps").read_text().count("memfd:lit_data")


@pytest.mark.parametrize("num_workers", [0, 2])
def test_memory_is_reused(num_workers):
    data = ToyData(num_workers=num_workers, loader=LoaderOptions(steps_per_epoch=100))
    addresses = {batch["image"].data_ptr() for batch in data.train_dataloader()}
    assert len(addresses) <= (12 if num_workers else 3)


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize(
    ("keep", "recall"),
    [
        (lambda view: view, lambda view: view),
        (lambda view: view.numpy()[:], torch.from_numpy),
        (lambda view: view * torch.ones(1, requires_grad=True), lambda y: y.grad_fn._saved_self),
    ],
    ids=["view", "array", "autograd"],
)
def test_anything_that_refers_to_a_batch_protects_it(num_workers, keep, recall):
    views = (batch["image"][0, 1:] for batch in loader_of(num_workers))
    kept = [(keep(view), view.clone()) for view in views]
    assert all(torch.equal(recall(reference), copy) for reference, copy in kept)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_writing_to_a_batch_does_not_reach_later_ones(num_workers, expected):
    seen = []
    for batch in loader_of(num_workers):
        seen.append(digest(batch))
        batch["image"].fill_(float("nan"))
    assert seen == expected


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="counts Linux's anonymous files")
def test_keeping_every_batch_takes_few_segments_and_all_go_with_the_batches(expected):
    gc.collect()
    before = mapped_segments()
    loader = loader_of(2)
    kept = list(loader)
    assert 0 < mapped_segments() - before <= 24
    del loader
    assert digests(kept) == expected
    del kept
    assert mapped_segments() == before


def test_a_forked_child_does_not_free_its_parents_batch(expected):
    batches = iter(loader_of(1))
    kept = next(batches)
    if (child := os.fork()) == 0:
        del kept
        os._exit(0)
    os.waitpid(child, 0)
    assert digests(islice(batches, 20)) == expected[1:21]
    assert digest(kept) == expected[0]


def test_a_python_without_memfd_uses_an_unlinked_file(monkeypatch, expected):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert digests(loader_of(2)) == expected


@pytest.mark.filterwarnings("ignore:No shared memory")
def test_without_room_for_shared_memory_batches_are_copied(expected):
    gc.collect()
    loader, before = loader_of(1), mapped_segments()
    # The kernel now refuses the worker's segments, as it does when /dev/shm is full.
    loader.worker_init_fn = lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))
    assert digests(loader) == expected
    assert mapped_segments() == before


def toy_batches(num_workers):
    data = SyntheticCaptionDataModule(
        64, image_size=16, batch_size=1, buckets=False, num_workers=num_workers
    )
    return iter(data.train_dataloader())


def compare_when_told(image, expected, told):
    told.wait()
    sys.exit(int(not torch.equal(image, expected)))


def test_a_batch_that_a_forked_child_has_is_never_overwritten():
    batches, context = toy_batches(1), multiprocessing.get_context("fork")
    image, told = next(batches)["image"], context.Event()
    child = context.Process(target=compare_when_told, args=(image, image.clone(), told))
    child.start()
    del image
    assert sum(1 for _ in batches) == 63
    told.set()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("share", [torch.Tensor.share_memory_, ForkingPickler.dumps])
def test_a_view_outlives_its_tensors_move_to_shared_memory(share, num_workers):
    batches = toy_batches(num_workers)
    image = next(batches)["image"]
    view, expected = image.numpy(), image.numpy().copy()
    share(image)
    del image
    assert all(np.array_equal(view, expected) for _ in batches)
