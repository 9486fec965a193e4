"""webdataset as its docs advise for training: resampled shards, and batches made in the workers."""

import random
from collections.abc import Callable, Iterable

import webdataset
from torchvision.transforms.v2 import functional as tf

from benchmarks.measure import Batch
from benchmarks.peers import common
from benchmarks.workloads.catalog import Task


def images(task: Task) -> Iterable[Batch]:
    """Decode with simplejpeg, which is faster than its own decoders."""

    def transform(files: dict[str, bytes]) -> common.Sample:
        image = common.as_tensor(common.decode(files["jpg"]))
        return common.sample_of(image, files["txt"].decode(), task.work)

    return _loader(task, transform)


def pairs(task: Task) -> Iterable[Batch]:
    """Do the same for two images with one flip."""

    def transform(files: dict[str, bytes]) -> common.Sample:
        sample, flips = {"caption": files["txt"].decode()}, random.random() < 0.5
        for name, ending in {"image": "jpg", "second": "second.jpg"}.items():
            square = common.square_of(common.as_tensor(common.decode(files[ending])), task.work)
            sample[name] = tf.horizontal_flip(square) if flips else square
        return sample

    return _loader(task, transform)


def _loader(task: Task, transform: Callable[[dict[str, bytes]], common.Sample]) -> Iterable[Batch]:
    work, shards = task.work, sorted(map(str, task.data.glob("*.tar")))
    batches = (
        webdataset.WebDataset(shards, resampled=True, shardshuffle=False)
        # Filled at once: while the buffer grows, each sample costs two reads.
        .shuffle(common.SHUFFLE_BUFFER, initial=common.SHUFFLE_BUFFER)
        .map(transform)
        .batched(work.batch_size, common.collate, partial=False)
    )
    return webdataset.WebLoader(batches, batch_size=None, num_workers=work.workers)
