"""The options that every DataModule's loaders share."""

import dataclasses
import multiprocessing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lit_data.checks import NonNegativeFloat, NonNegativeInt, PositiveInt, Proportion, check_fields
from lit_data.errors import LitDataError
from lit_data.storage.files import (
    Decoding,
    Storage,
    default_cache_dir,
    is_remote,
    resolve,
    resolve_optional,
)


@dataclass(frozen=True, kw_only=True)
class LoaderOptions:
    """DataLoader, cache and error-handling options, which every DataModule takes as `loader`.

    Args:
        steps_per_epoch: Training steps in a Trainer epoch; by default, one pass through the data.
            Epochs follow on from each other, whatever their length.
        eval_batch_size: The batch size for validation, test and prediction; by default
            `batch_size`.
        pad_evaluation: Give every rank as many evaluation steps, with padding batches that have
            `is_padding`; by default, if the Trainer's strategy shards the weights. False never
            pads.
        pin_memory: Copy batches to page-locked memory; by default, if CUDA is in use.
        persistent_workers: Keep workers between epochs, and let them read ahead into the next.
        prefetch_factor: Batches that each worker prepares ahead.
        multiprocessing_context: How to start workers; by default, as Python does.
        background_prefetch: Batches that a thread fetches ahead of the training loop.
        timeout: Seconds to wait for a worker's batch before failing; 0 waits for ever.
        uint8: Send images as bytes, a quarter of the size, and normalise them on the device.
        device_transforms: Let workers only decode, and crop, resize, flip, degrade and normalise
            on the device. Subjects and video clips are made as without it.
        reduced_jpeg: Decode large JPEGs at a half, a quarter or an eighth of their size where they
            would only be shrunk. It is faster, and changes pixels slightly.
        transparency: The background that transparent images and videos are blended onto. `drop`
            shows the colours that the alpha channel hides.
        srgb: Convert images and videos of another colour space, such as Display P3, to sRGB. By
            default `CaptionedDataModule` does, and the others keep the stored values.
        orientation: Rotate all photos and videos as their metadata says (`upright`, which also
            measures them in place of recorded sizes), or none (`stored`). `auto` rotates those
            without boxes or masks, and warns where it cannot tell.
        on_error: Whether a bad sample is skipped and counted, or raises.
        max_bad_fraction: Raise when more than this share of the data as a whole is bad.
        max_pixels: Larger images, masks and frames are bad samples, refused before they are
            decoded. It replaces Pillow's limit.
        max_member_size: Loose files, tar members, HDF5 arrays and unpacked npz files of more bytes
            are bad samples, refused before they are read.
        max_line_length: A longer JSONL line, in bytes, is a bad sample, and a longer TSV line, in
            characters, an error. Neither is read into memory.
        cache_dir: The local folder for indexes and downloads; by default `LIT_DATA_CACHE`, else
            the user's cache folder.
        cache_size: Bytes of downloaded or unpacked shards to keep, downloads in progress included.
            Decoded pixels may take half as much again.
        pixel_cache: Keep decoded pixels in `cache_dir` for later passes and runs, which never
            changes the batches. By default it is on if the run has more than one pass, the folder
            is on a local disk, and all of the split fits into half of `cache_size` and a quarter
            of the free disk. True also keeps a fixed part of larger data.
        fetch: Download remote tars whole (`shards`), or ask for single members (`ranges`). `auto`
            takes what moves fewer bytes. It never changes the batches.
        index_dir: A folder or URL that all nodes see. They divide the indexing of tars and tables
            among themselves, and share the results there.
        storage_options: Passed to fsspec. Web servers get the options that its HTTP client has, and
            S3 the others; `{"s3": {...}}` names a protocol. Their texts are never saved.

    Examples:
        >>> from lit_data import LoaderOptions, SyntheticCaptionDataModule
        >>> options = LoaderOptions(uint8=True, steps_per_epoch=1000)
        >>> loader = SyntheticCaptionDataModule(100, loader=options).train_dataloader()
        >>> len(loader), next(iter(loader))["image"].dtype
        (1000, torch.uint8)

        The default limits:

        >>> options.max_pixels == 2**27, options.max_line_length == 2**24
        (True, True)
        >>> options.max_member_size // 2**30, options.cache_size // 2**30  # In GiB.
        (2, 50)
    """

    steps_per_epoch: PositiveInt | None = None
    eval_batch_size: PositiveInt | None = None
    pad_evaluation: bool | None = None
    pin_memory: bool | None = None
    persistent_workers: bool = True
    prefetch_factor: PositiveInt = 2
    multiprocessing_context: Literal["fork", "spawn", "forkserver"] | None = None
    background_prefetch: NonNegativeInt = 0
    timeout: NonNegativeFloat = 600.0
    uint8: bool = False
    device_transforms: bool = False
    reduced_jpeg: bool = False
    transparency: Literal["white", "black", "drop"] = "white"
    srgb: bool | None = None
    orientation: Literal["auto", "upright", "stored"] = "auto"
    on_error: Literal["skip", "raise"] = "skip"
    max_bad_fraction: Proportion = 0.1
    max_pixels: PositiveInt = Storage.max_pixels
    max_member_size: PositiveInt = Storage.max_member_size
    max_line_length: PositiveInt = Storage.max_line_length
    cache_dir: str | Path | None = None
    cache_size: PositiveInt = Storage.cache_size
    pixel_cache: bool | None = None
    fetch: Literal["auto", "shards", "ranges"] = "auto"
    index_dir: str | Path | None = None
    storage_options: dict[str, Any] | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_fields(self)
        if self.multiprocessing_context not in (None, *multiprocessing.get_all_start_methods()):
            raise LitDataError(
                f"This system cannot start workers by {self.multiprocessing_context!r}. "
                "Leave `multiprocessing_context` out."
            )
        if self.cache_dir is not None and is_remote(resolve(self.cache_dir)):
            raise LitDataError(f"`cache_dir` must be a local folder; got {self.cache_dir!r}.")


def merged_options(own: LoaderOptions, common: LoaderOptions) -> LoaderOptions:
    """Return a mixture's `common` options, but for those that a source has set itself."""
    defaults = vars(LoaderOptions())
    changed = {name: value for name, value in vars(own).items() if value != defaults[name]}
    return dataclasses.replace(common, **changed)


def storage_for(options: LoaderOptions) -> Storage:
    """Return the storage that some loader options describe."""
    return Storage(
        options=options.storage_options or {},
        cache_dir=Path(resolve(options.cache_dir or default_cache_dir())),
        cache_size=options.cache_size,
        pixel_cache=options.pixel_cache,
        fetch=options.fetch,
        index_dir=resolve_optional(options.index_dir),
        max_pixels=options.max_pixels,
        max_member_size=options.max_member_size,
        max_line_length=options.max_line_length,
        reduced_jpeg=options.reduced_jpeg,
        decoding=Decoding(options.transparency, bool(options.srgb), options.orientation),
    )
