"""The workloads in other loading libraries, each set up as its documentation advises.

All shuffle, decode, crop, resize with an antialiased bilinear filter, mirror half, and give float32
in -1..1 with the captions. Where a library lets its users choose a decoder, it gets a fast one.
Their own formats and indexes are made beforehand, which is not timed. The work differs as follows:

- webdataset and DALI shuffle tars through a buffer of 1,000, and LitData and Mosaic shuffle their
  chunks and within them.
- DALI has threads where the others have processes, and decodes only the square. It rounds the
  square's corner another way, so some of its images are cut one pixel further on.
- torchcodec seeks approximately, and resizes video in the decoder.
- The pre-resized memmap holds finished uint8 squares. The pre-cut LMDB holds overlapping PNG tiles,
  as BasicSR prepares them.
- DALI and lit_data reuse their batches' memory. The others allocate each batch, as torch does.
- Only lit_data checks each image's size, orientation and end, and the checksums of features.

The `benchmarks` extra installs all but two things. torchcodec needs FFmpeg's shared libraries for
video. Mosaic asks for an older NumPy, so install it without its dependencies:

    pip install --no-deps mosaicml-streaming brotli catalogue cramjam python-snappy zstd
"""

import os
from collections.abc import Iterable
from importlib import import_module
from importlib.metadata import packages_distributions, version
from typing import Any, NamedTuple

from benchmarks.workloads.catalog import Task

# Else some would ask the network at each start, or start threads of their own.
os.environ |= {
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "HF_HUB_OFFLINE": "1",
    "VIPS_CONCURRENCY": "1",
}


class Peer(NamedTuple):
    """Another library's loader, which is imported only when it runs.

    Attributes:
        needs: A top-level module that tells whether the library is installed, and by what package.
        function: `module:function` in this package. It takes a `Task`, and returns the loader.
    """

    needs: str
    function: str

    def __call__(self, task: Task) -> Iterable[Any]:
        """Build the loader, and the library's own copy of the data if that is missing."""
        module, function = self.function.split(":")
        return getattr(import_module(f"{__name__}.{module}"), function)(task)


PEERS = {
    "DALI": Peer("wds2idx", "with_dali:images"),
    "DALI, pairs": Peer("wds2idx", "with_dali:pairs"),
    "LitData": Peer("litdata", "with_litdata:images"),
    "LitData, arrays": Peer("litdata", "with_litdata:features"),
    "webdataset": Peer("webdataset", "with_webdataset:images"),
    "webdataset, pairs": Peer("webdataset", "with_webdataset:pairs"),
    "datasets": Peer("datasets", "with_datasets:images"),
    "Mosaic": Peer("streaming", "with_mosaic:features"),
    "torchcodec": Peer("torchcodec", "with_torchcodec:images"),
    "torchcodec, clips": Peer("torchcodec", "with_torchcodec:clips"),
    "pyvips": Peer("pyvips", "with_pyvips:images"),
    "LMDB, pre-cut": Peer("lmdb", "with_lmdb:patches"),
    "simplejpeg": Peer("simplejpeg", "plain:images"),
    "OpenCV": Peer("cv2", "plain:images"),
    "memmap": Peer("numpy", "plain:features"),
    "memmap, pre-resized": Peer("numpy", "plain:resized_images"),
    "Pillow scan": Peer("PIL", "plain:scan"),
}


def installed(names: Iterable[str]) -> dict[str, str]:
    """Return the package and version of each of some peers that is installed."""
    packages = packages_distributions()
    found = {
        name: packages[PEERS[name].needs][0] for name in names if PEERS[name].needs in packages
    }
    return {name: f"{package} {version(package)}" for name, package in found.items()}
