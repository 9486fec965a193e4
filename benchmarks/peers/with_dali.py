"""NVIDIA DALI on the CPU: indexed shards, fused operators, and batches handed over uncopied."""

from collections.abc import Iterator
from functools import partial

import torch
from nvidia.dali import fn, math, pipeline_def, types
from nvidia.dali.data_node import DataNode
from wds2idx import IndexCreator

from benchmarks.measure import Batch, Build
from benchmarks.peers.work import SHUFFLE_BUFFER, SIDE, Work


def loaders(work: Work) -> dict[str, Build]:
    """Index the shards with DALI's own tool, which is not timed."""
    for shard in work.shards:
        with IndexCreator(str(shard), f"{shard}.idx", verbose=False) as creator:
            creator.create_index()
    return {"DALI, CPU": partial(_batches, work)}


@pipeline_def(device_id=None, exec_dynamic=True)
def _pipeline(work: Work) -> tuple[DataNode, DataNode]:
    encoded, caption = fn.readers.webdataset(
        paths=list(map(str, work.shards)),
        index_paths=[f"{shard}.idx" for shard in work.shards],
        ext=["jpg", "txt"],
        random_shuffle=True,
        initial_fill=SHUFFLE_BUFFER,
    )
    shape = fn.peek_image_shape(encoded, dtype=types.FLOAT)
    side = math.min(shape[0], shape[1])
    # This decodes the central square alone, where the others decode the whole photo.
    square = fn.decoders.image_crop(encoded, crop_h=side, crop_w=side, device="cpu")
    small = fn.resize(square, size=[SIDE, SIDE], interp_type=types.INTERP_LINEAR, antialias=True)
    image = fn.crop_mirror_normalize(small, mean=127.5, std=127.5, mirror=fn.random.coin_flip())
    return image, caption


def _batches(work: Work) -> Iterator[Batch]:
    pipeline = _pipeline(work, batch_size=work.batch_size, num_threads=work.workers)
    while True:
        images, captions = pipeline.run()
        yield {
            "image": torch.from_dlpack(images.as_tensor()),
            "caption": [captions.at(n).tobytes().decode() for n in range(len(captions))],
        }
