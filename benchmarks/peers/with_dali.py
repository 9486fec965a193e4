"""NVIDIA DALI on the CPU: indexed shards, fused operators, and batches handed over uncopied."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from nvidia.dali import fn, math, pipeline_def, types
from nvidia.dali.data_node import DataNode
from wds2idx import IndexCreator

from benchmarks.measure import Batch
from benchmarks.peers.common import SHUFFLE_BUFFER, files_in, own_copy
from benchmarks.workloads.catalog import Task, Workload

Reader = Callable[[], Sequence[DataNode]]


def images(task: Task, endings: Sequence[str] = ("jpg",)) -> Iterator[Batch]:
    """Read JPEGs from tars, by their members' endings, or else from loose files."""
    work, shards = task.work, sorted(task.data.glob("*.tar"))
    read, caption_of = _of_tars(task, shards, endings) if shards else _of_files(task)
    threads = work.workers or 1
    pipeline = _pipeline(read, work, batch_size=work.batch_size, num_threads=threads)
    while True:
        *squares, labels = pipeline.run()
        tensors = (torch.from_dlpack(each.as_tensor()) for each in squares)
        yield dict(zip(("image", "second"), tensors, strict=False)) | {
            "caption": [caption_of(labels.at(n)) for n in range(len(labels))],
        }


def pairs(task: Task) -> Iterator[Batch]:
    """Read two JPEGs for each sample."""
    return images(task, ("jpg", "second.jpg"))


def _of_tars(
    task: Task, shards: list[Path], endings: Sequence[str]
) -> tuple[Reader, Callable[[np.ndarray], str]]:
    def write(folder: Path) -> None:
        for shard in shards:
            with IndexCreator(str(shard), str(folder / shard.stem), verbose=False) as creator:
                creator.create_index()

    indexes = own_copy(task, "dali", write)
    read = partial(
        fn.readers.webdataset,
        paths=list(map(str, shards)),
        index_paths=[str(indexes / shard.stem) for shard in shards],
        ext=[*endings, "txt"],
        random_shuffle=True,
        initial_fill=SHUFFLE_BUFFER,
    )
    return read, lambda text: text.tobytes().decode()


def _of_files(task: Task) -> tuple[Reader, Callable[[np.ndarray], str]]:
    paths, captions = zip(*files_in(task.data, "jpg"), strict=True)
    read = partial(fn.readers.file, files=list(map(str, paths)), shuffle_after_epoch=True)
    return read, lambda label: captions[label.item()]


@pipeline_def(device_id=None, exec_dynamic=True)
def _pipeline(read: Reader, work: Workload) -> tuple[DataNode, ...]:
    (*files, label), mirror = read(), fn.random.coin_flip()
    return *(_image(encoded, mirror, work) for encoded in files), label


def _image(encoded: DataNode, mirror: DataNode, work: Workload) -> DataNode:
    size = (work.side, work.side)
    if work.input.size == size:  # A resize that changes nothing would still take most of the time.
        small = fn.decoders.image(encoded, device="cpu")
    else:
        shape = fn.peek_image_shape(encoded, dtype=types.FLOAT)
        side = math.min(shape[0], shape[1])
        # This decodes the central square alone, where the others decode the whole photo.
        square = fn.decoders.image_crop(encoded, crop_h=side, crop_w=side, device="cpu")
        small = fn.resize(square, size=size, interp_type=types.INTERP_LINEAR, antialias=True)
    return fn.crop_mirror_normalize(small, mean=127.5, std=127.5, mirror=mirror)
