"""webdataset as its docs advise for training: resampled shards, and batches made in the workers."""

from collections.abc import Iterable

import webdataset

from benchmarks.measure import Batch
from benchmarks.peers import common
from benchmarks.workloads.catalog import Task


def images(task: Task) -> Iterable[Batch]:
    """Decode with simplejpeg, which is faster than its own decoders."""
    work, shards = task.work, sorted(map(str, task.data.glob("*.tar")))

    def transform(files: dict[str, bytes]) -> common.Sample:
        image = common.as_tensor(common.decode(files["jpg"]))
        return common.sample_of(image, files["txt"].decode(), work)

    batches = (
        webdataset.WebDataset(shards, resampled=True, shardshuffle=False)
        # Filled at once: while the buffer grows, each sample costs two reads.
        .shuffle(common.SHUFFLE_BUFFER, initial=common.SHUFFLE_BUFFER)
        .map(transform)
        .batched(work.batch_size, common.collate, partial=False)
    )
    return webdataset.WebLoader(batches, batch_size=None, num_workers=work.workers)
