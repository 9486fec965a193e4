"""webdataset as its docs advise for training: resampled shards, and batches made in the workers."""

import io
from collections.abc import Callable, Iterable
from functools import partial

import torch
import webdataset
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from benchmarks.measure import Batch, Build
from benchmarks.peers.work import SHUFFLE_BUFFER, Work, finish, with_simplejpeg


def loaders(work: Work) -> dict[str, Build]:
    """With Pillow, which its own decoders use, and with the decoder that we use."""
    return {
        "webdataset, Pillow": partial(_loader, work, _with_pillow),
        "webdataset, simplejpeg": partial(_loader, work, with_simplejpeg),
    }


def _loader(work: Work, decode: Callable[[bytes], Tensor]) -> Iterable[Batch]:
    batches = (
        webdataset.WebDataset(list(map(str, work.shards)), resampled=True, shardshuffle=False)
        # Filled at once: while the buffer grows, each sample costs two reads.
        .shuffle(SHUFFLE_BUFFER, initial=SHUFFLE_BUFFER)
        .to_tuple("jpg", "txt")
        .map_tuple(lambda data: finish(decode(data)), bytes.decode)
        # Unlike webdataset's own collation, torch's stacks straight into shared memory.
        .batched(work.batch_size, torch.utils.data.default_collate, partial=False)
        .map(lambda batch: {"image": batch[0], "caption": batch[1]})
    )
    return webdataset.WebLoader(batches, batch_size=None, num_workers=work.workers)


def _with_pillow(data: bytes) -> Tensor:
    image = Image.open(io.BytesIO(data))
    return pil_to_tensor(image if image.mode == "RGB" else image.convert("RGB"))
