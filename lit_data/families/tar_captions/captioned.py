"""The DataModule for captioned images and videos from any source."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from lit_data.checks import optional_count, require_choice, require_integer, require_number
from lit_data.datasets.base import RecordDataset, Transform
from lit_data.errors import LitDataError
from lit_data.families.tar_captions.batch import LAYOUT, CaptionedBatch
from lit_data.families.tar_captions.buckets import aspects_of
from lit_data.families.tar_captions.dataset import CaptionedDataset, SampleOptions
from lit_data.families.tar_captions.dropout import CaptionDropout
from lit_data.families.tar_captions.grouping import NearestGrouping
from lit_data.features.datasets import Revisit
from lit_data.features.listed import Listing
from lit_data.modules.base import BaseDataModule
from lit_data.modules.splits import Split
from lit_data.modules.stored_features import FeaturePaths
from lit_data.options import LoaderOptions
from lit_data.plans.merging import MAX_CROP
from lit_data.plans.seeding import hash_key
from lit_data.readers.video.clips import ClipReader, VideoBackend
from lit_data.readers.video.draws import ClipOptions
from lit_data.sources.options import SourceOptions
from lit_data.sources.selection import Selection
from lit_data.sources.splits import SourceSplits, as_window
from lit_data.transforms.tokens import FixedLengthTokenizer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BatchSize = int | dict[int, int]


class CaptionedDataModule(BaseDataModule[CaptionedBatch]):
    """Captioned images or video clips, read in place and batched by aspect ratio.

    Args:
        data: WebDataset tars, Parquet files, a table of loose files, a folder, a STARFlow manifest
            or Infinity's JSONL: a path, folder, glob, brace range or URL, or a list of them.
        val_data: The same for validation, test and prediction.
        val_fraction: Or hold out this share of `data`, by a hash of each `sample_id`.
        root: The folder that a table's paths start from; by default the table's own.
        columns: The columns for `media`, `caption`, `width`, `height`, `original_width`,
            `original_height`, `start`, `end` and `weight`, where their names are unusual. `caption`
            may be None, or map several columns to their weights.
        filters: Tests that a row must pass, such as `[("aesthetic", ">", 5.5)]`, as pandas and
            pyarrow take them. A missing value fails.
        keep: Columns for `batch["meta"]`.
        image_size: Every bucket has about `image_size`² pixels.
        multiple: Heights and widths are multiples of this.
        buckets: Use the standard width:height ratios (1:1, 2:3, 3:2, 16:9, 9:16, 4:5, 5:4, 21:9 and
            9:21), or those listed, such as `["1:1", "3:2"]`; quote them in YAML. If false, every
            sample is square.
        min_bucket_size: In training a bucket with fewer records joins the nearest ratio; by
            default the batch size that the run began with.
        max_crop: The greatest share of an image that such a merge may cut off. A bucket with no
            such neighbour stays, and repeats its records if they fill no batch.
        upscale: If false, what is smaller than its bucket is left out.
        crop: Take a `center` crop or, in training, a `random` one.
        flip: Flip half of the training samples horizontally, but none whose caption says left
            or right.
        caption_dropout: How often a training caption is `""`.
        tokenizer: Adds `tokens` and `token_mask`: an open_clip or Hugging Face tokenizer, or with
            the `hf` extra the latter's name or folder.
        max_text_length: What tokens are cut or padded to; by default the tokenizer's own length.
        frames: Read videos, as clips of this length. Of several lengths each video takes the
            longest that it fills. Shorter videos are left out.
        fps: The frames a second in a clip. By default, and from a slower video, every frame is
            taken.
        video_backend: The library that decodes; `auto` takes PyAV, the faster one.
        sync_buckets: Give all ranks the same bucket and length at each step.
        shard_window: How many tars or row groups are mixed at a time. `all` is a full shuffle,
            except for gzipped tars and Parquet, whose rows cannot be read singly.
        features: Adds the precomputed latents or embeddings in a `FeatureWriter`'s folder or URL,
            or in several.
        load_images: If false, `features` take the place of the images, which need not exist.
        batch_size: Samples in a batch, on each rank; or that for each length in `frames`.
        num_workers: Processes for each rank that load, and that index. It never changes the
            batches.
        seed: Decides order and augmentation. Give all ranks the same.
        transform: A function of a sample and its random generator that returns the sample. It
            runs in every split, on uint8 images, before they are normalised.
        train_transform: The same for training only, run after `transform`. It may be a
            torchvision v2 transform.
        loader: DataLoader, cache and error-handling options.

    Examples:
        >>> from lit_data import CaptionedDataModule
        >>> from lit_data.testing import write_captioned_data
        >>> files = write_captioned_data("data")
        >>> data = CaptionedDataModule(files.webdataset, image_size=64, buckets=["3:2"])
        >>> next(iter(data.train_dataloader()))["image"].shape
        torch.Size([4, 3, 56, 80])
    """

    layout = LAYOUT
    _lit_sample_arguments = (
        *("image_size", "multiple", "buckets", "min_bucket_size", "max_crop"),
        *("crop", "flip", "frames", "fps"),
    )
    _takes_torchvision = _tests_on_val = _lit_converts_profiles = True

    def __init__(
        self,
        data: str | Path | Sequence[str | Path],
        *,
        val_data: str | Path | Sequence[str | Path] | None = None,
        val_fraction: float = 0.0,
        root: str | Path | None = None,
        columns: dict[str, Any] | None = None,
        filters: Sequence[Any] | None = None,
        keep: Sequence[str] = (),
        image_size: int = 256,
        multiple: int = 8,
        buckets: bool | Sequence[str] = True,
        min_bucket_size: int | None = None,
        max_crop: float = MAX_CROP,
        upscale: bool = True,
        crop: Literal["center", "random"] = "center",
        flip: bool = False,
        caption_dropout: float = 0.0,
        tokenizer: Any = None,
        max_text_length: int | None = None,
        frames: int | Sequence[int] | None = None,
        fps: float | None = None,
        video_backend: VideoBackend = "auto",
        sync_buckets: bool = False,
        shard_window: int | Literal["all"] = "all",
        features: FeaturePaths = None,
        load_images: bool = True,
        batch_size: int | dict[int, int] = 4,
        num_workers: int = 0,
        seed: int = 0,
        transform: Transform | None = None,
        train_transform: Transform | None = None,
        loader: LoaderOptions = LoaderOptions(),
    ) -> None:
        lengths = _lengths_of(frames, fps)
        sizes = _batch_size_of(batch_size, lengths)
        super().__init__(
            features=features,
            batch_size=max(sizes.values()) if isinstance(sizes, dict) else sizes,
            num_workers=num_workers,
            seed=seed,
            transform=transform,
            train_transform=train_transform,
            loader=loader,
        )
        self._lit_splits.features.load_images = bool(load_images)
        vars(self)["batch_size"] = sizes
        kind = "videos" if lengths else "images"
        options = SourceOptions.of(
            root, columns, filters, keep, kind=kind, needs_original_sizes=True
        )
        self._sources = SourceSplits(data, val_data, val_fraction, options)
        rate = math.inf if fps is None else require_number("fps", fps, least=0.001)
        samples = SampleOptions.of(image_size, multiple, True, None, bool(flip), bool(sync_buckets))
        self._samples = samples._replace(
            framing=replace(samples.framing, stretch=False),
            clip=ClipOptions(lengths[-1], (rate,)) if lengths else None,
            random_crop=require_choice("crop", crop, ("center", "random")) == "random",
            caption_dropout=require_number("caption_dropout", caption_dropout, least=0, most=1),
        )
        self._grouping = NearestGrouping(
            aspects_of(buckets), self._samples.framing, bool(upscale), lengths, rate
        )
        self._tokenizer = tokenizer
        self._max_text_length = optional_count("max_text_length", max_text_length)
        self._video_backend = require_choice("video_backend", video_backend, get_args(VideoBackend))
        self._window = as_window(shard_window)
        self._min_bucket_size: _BatchSize | None = optional_count(
            "min_bucket_size", min_bucket_size
        )
        self._max_crop = require_number("max_crop", max_crop, least=0, most=1)
        self._first_batch_size: _BatchSize | None = None

    def build_dataset(self, split: Split) -> CaptionedDataset | None:
        """Find, index and check one split."""
        training, options = split == "train", self._sample_options()
        opened = self._sources.open(training, self.storage, self.num_workers, self.loader)
        if opened is None:
            return None
        source, share = opened
        if self._lit_splits.features.load_images:
            source.check_files()
        min_sizes = self._min_sizes() if training else None
        selection = Selection(
            source, share, self._grouping, self._window, min_sizes, self._max_crop
        )
        dataset = CaptionedDataset(selection, options, augment=training)
        dataset.batch_limits = self._batch_limits()
        return dataset

    def dataset(self, split: Split) -> RecordDataset | None:
        """Return a split's records, built on first use."""
        train = self._lit_splits.built.get("train")
        # Lightning's tuner, or a checkpoint, may have changed the size that rare buckets go by.
        if isinstance(train, CaptionedDataset) and train.selection.min_sizes != self._min_sizes():
            del self._lit_splits.built["train"]
        return super().dataset(split)

    @property
    def skipped(self) -> Counter[str]:
        """The bad samples that indexing left out and that this rank has met since, by reason."""
        return self._sources.skipped + super().skipped

    def plot(self, batch: CaptionedBatch, *, max_samples: int = 4) -> "Figure":
        """Draw the first images or clips of a batch with their captions."""
        from lit_data.families.tar_captions.plot import plot_batch  # Spares training matplotlib.

        return plot_batch(batch, max_samples)

    def state_dict(self) -> dict[str, Any]:
        """Return the place of the next training batch, as plain values."""
        state, first = super().state_dict(), self._first_batch_size
        # The tuner saves a state before it has found the size that the run will begin with.
        if state["fingerprint"] or self.trainer is None or self.trainer.global_step:
            first = first or self.batch_size
        return state | {"first_batch_size": first}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a saved place, with any number of ranks and workers."""
        super().load_state_dict(state_dict)
        if self._lit_splits.link.may_resume:
            self._first_batch_size = state_dict.get("first_batch_size")

    def _lit_assign(self, name: str, value: Any) -> Any:
        if name != "batch_size":
            return super()._lit_assign(name, value)
        sizes = _batch_size_of(value, self._grouping.lengths)
        if isinstance(sizes, dict) or isinstance(self.batch_size, dict):
            self._lit_splits.forget()  # The datasets hold each length's size.
        return sizes

    def _lit_derived_options(self) -> dict[str, Any]:
        options, features = self._sources.options, self._lit_splits.features
        derived = features.caption_option(options.caption)
        if not (features.roots and features.load_images):  # `meta` is stored, or is to be.
            derived["keep"] = options.keep
        if tokenizer := self._sample_options().tokenizer:
            ids = tokenizer("A tokenizer's own ids tell it from others.")[0].tolist()
            return derived | {"max_text_length": len(ids), "tokenizer": f"{hash_key(*ids):016x}"}
        return derived if features.load_images else derived | {"tokenizer": None}

    def _lit_listing(self, split: Split) -> Listing | None:
        sync = self._samples.sync_buckets
        if not (
            listing := self._sources.listing(split == "train", self.storage, self._window, sync)
        ):
            return None
        return listing._replace(
            selection=listing.selection | {"upscale": self._grouping.upscale},
            batch_limits=self._batch_limits(),
            min_sizes=self._min_sizes() if split == "train" else None,
        )

    def _lit_revisit(self, split: Split) -> Revisit | None:
        options = self._sample_options()
        probability = options.caption_dropout if split == "train" else 0.0
        return CaptionDropout(probability, options.tokenizer)

    def _batch_limits(self) -> dict[str, int]:
        if not isinstance(sizes := self.batch_size, dict):
            return {}
        return {group.name: sizes[group.frames] for group in self._grouping.sample_groups()}

    def _min_sizes(self) -> list[int]:
        if stored := self._lit_splits.features.min_sizes:
            return stored
        size = self._min_bucket_size or self._first_batch_size or self.batch_size
        sizes = size if isinstance(size, dict) else {0: size}
        # JSON's keys are text.
        by_length = {int(length): int(own) for length, own in sizes.items()}
        lengths = (group.frames or 0 for group in self._grouping.sample_groups())
        return [by_length.get(length, min(by_length.values())) for length in lengths]

    def _sample_options(self) -> SampleOptions:
        if self._tokenizer is not None and self._samples.tokenizer is None:
            tokenizer = FixedLengthTokenizer(self._tokenizer, self._max_text_length)
            self._samples = self._samples._replace(tokenizer=tokenizer)
        return self._samples._replace(
            clip_reader=ClipReader.within(self._video_backend, self.loader)
        )


def _lengths_of(frames: int | Sequence[int] | None, fps: float | None) -> tuple[int, ...]:
    given = list(frames) if isinstance(frames, Sequence) else [] if frames is None else [frames]
    if not given and (frames is not None or fps is not None):
        raise LitDataError("Videos need `frames`: a length, such as 16, or a list of lengths.")
    return tuple(sorted({require_integer("frames", length, least=1) for length in given}))


def _batch_size_of(batch_size: Any, lengths: tuple[int, ...]) -> _BatchSize:
    if not isinstance(batch_size, Mapping):
        return require_integer("batch_size", batch_size, least=1)
    sizes = {str(length): size for length, size in batch_size.items()}  # JSON's keys are text.
    if not lengths or sizes.keys() != set(map(str, lengths)):
        raise LitDataError(
            f"`batch_size` needs a size for each of `frames`, {list(lengths)}; got {batch_size!r}."
        )
    return {n: require_integer("batch_size", sizes[str(n)], least=1) for n in lengths}
