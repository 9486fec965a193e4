"""The DataModules for text-to-image and super-resolution training."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lit_data.checks import as_options
from lit_data.datasets.bad_samples import refuse_if_strict
from lit_data.datasets.base import Transform
from lit_data.datasets.layout import BatchLayout
from lit_data.families.super_resolution.batch import SuperResolutionBatch, TextToImageBatch
from lit_data.families.super_resolution.buckets import buckets_of
from lit_data.families.super_resolution.dataset import AspectDataset
from lit_data.families.super_resolution.records import JsonlRecords
from lit_data.families.super_resolution.settings import Crop, Settings
from lit_data.modules.base import BaseDataModule, BatchT
from lit_data.modules.splits import Split
from lit_data.options import LoaderOptions
from lit_data.storage.files import resolve, resolve_optional
from lit_data.transforms.degradation import Degradation
from lit_data.transforms.pixels import SYMMETRIC

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class _AspectDataModule(BaseDataModule[BatchT]):
    """The two DataModules differ only in the `_settings` that they can make."""

    layout = BatchLayout(
        pixels={"image": SYMMETRIC, "low_quality": SYMMETRIC}, shared=("bucket", "scale_schedule")
    )
    _settings: Settings

    def build_dataset(self, split: Split) -> AspectDataset | None:
        """Index and check one split."""
        settings = self._settings if split == "train" else self._settings.for_evaluation()
        if settings is None:
            return None
        records = JsonlRecords(self.storage, settings)
        if records.first_fault:  # Now, and not days into the run.
            refuse_if_strict(self.loader, [records.first_fault])
        return AspectDataset(records, settings)

    def plot(self, batch: BatchT, *, max_samples: int = 4) -> "Figure":
        """Draw a batch's first images or finest tokens, with captions and any degraded copies."""
        from lit_data.families.super_resolution.plot import plot_batch  # Spares matplotlib.

        return plot_batch(batch, self.layout, max_samples)


class TextToImageDataModule(_AspectDataModule[TextToImageBatch]):
    """Captioned images in batches of one aspect ratio, as Infinity trains on.

    Args:
        meta_folder: A folder of JSONL files, or one such file.
        image_root: The folder that relative image paths start from. By default it is looked for
            in the working directory, then beside and above the metadata.
        val_meta_folder: The metadata for validation, test and prediction.
        resolution: `0.06M`, `0.25M`, `0.60M` or `1M`, or a table from height / width to
            `(height, width)` or to `{"pixel": (height, width), "scales": [(t, h, w), ...]}`.
        crop: Keep the `center` or a `random` part of what overhangs the bucket's size, or with
            `none` stretch the whole image to it.
        flip: Mirror half of the training images.
        short_caption_probability: How often training uses the short caption.
        vary_caption_length: Train on a random number of a generated caption's sentences.
        sync_buckets: Give all ranks the same bucket at each step.
        text_features: A folder of `<image stem>.short.npz` and `.long.npz` files with `t5_feat`.
        max_text_length: What text features are cut or padded to.
        latents: A folder of `<image stem>.npz` files with tokens, to give in place of `image`.
        batch_size: Samples in a batch, on each rank.
        num_workers: Loading processes for each rank. It never changes the batches.
        seed: Decides order and augmentation. Give all ranks the same.
        transform: A function of a sample and its random generator that returns the sample. It
            runs in every split, on uint8 images, before they are normalised.
        loader: The rarer options.
    """

    def __init__(
        self,
        meta_folder: str | Path,
        *,
        image_root: str | Path | None = None,
        val_meta_folder: str | Path | None = None,
        resolution: str | dict[Any, Any] = "0.25M",
        crop: Crop = "center",
        flip: bool = False,
        short_caption_probability: float = 0.2,
        vary_caption_length: bool = True,
        sync_buckets: bool = False,
        text_features: str | Path | None = None,
        max_text_length: int = 512,
        latents: str | Path | None = None,
        batch_size: int = 4,
        num_workers: int = 0,
        seed: int = 0,
        transform: Transform | None = None,
        loader: LoaderOptions = LoaderOptions(),
    ) -> None:
        super().__init__(
            batch_size=batch_size,
            num_workers=num_workers,
            seed=seed,
            transform=transform,
            loader=loader,
        )
        self._settings = Settings(
            meta_folder=resolve(meta_folder),
            image_root=resolve_optional(image_root),
            val_meta_folder=resolve_optional(val_meta_folder),
            buckets=buckets_of(resolution),
            crop=crop,
            flip=flip,
            short_caption_probability=short_caption_probability,
            vary_caption_length=vary_caption_length,
            sync_buckets=bool(sync_buckets),
            text_features=resolve_optional(text_features),
            max_text_length=max_text_length,
            latents=resolve_optional(latents),
        )

    def as_original(self, batch: TextToImageBatch) -> tuple[Tensor | list[Tensor], list[str]]:
        """Return `(images, captions)` as the original loader does, or `(latents, captions)`."""
        images = batch["latents"] if "latents" in batch else self.to_float(batch)["image"]
        return images, batch["caption"]


class SuperResolutionDataModule(_AspectDataModule[SuperResolutionBatch]):
    """Captioned images with degraded copies, in batches of one aspect ratio.

    In validation, test and prediction a record gets the same degradation in every run.

    Args:
        meta_folder: A folder of JSONL files, or one such file.
        image_root: The folder that relative image paths start from. By default it is looked for
            in the working directory, then beside and above the metadata.
        val_meta_folder: The metadata for validation, test and prediction.
        resolution: `0.06M`, `0.25M`, `0.60M` or `1M`, or a table from height / width to
            `(height, width)` or to `{"pixel": (height, width), "scales": [(t, h, w), ...]}`.
        crop: Keep the `center` or a `random` part of what overhangs the bucket's size, or with
            `none` stretch the whole image to it.
        flip: Mirror half of the training images.
        short_caption_probability: How often training uses the short caption.
        vary_caption_length: Train on a random number of a generated caption's sentences.
        sync_buckets: Give all ranks the same bucket at each step.
        text_features: A folder of `<image stem>.short.npz` and `.long.npz` files with `t5_feat`.
        max_text_length: What text features are cut or padded to.
        degradation: The ranges of blur, shrinking, noise and JPEG quality.
        batch_size: Samples in a batch, on each rank.
        num_workers: Loading processes for each rank. It never changes the batches.
        seed: Decides order and augmentation. Give all ranks the same.
        transform: A function of a sample and its random generator that returns the sample. It
            runs in every split, on uint8 images, before they are normalised.
        loader: The rarer options.
    """

    def __init__(
        self,
        meta_folder: str | Path,
        *,
        image_root: str | Path | None = None,
        val_meta_folder: str | Path | None = None,
        resolution: str | dict[Any, Any] = "0.25M",
        crop: Crop = "center",
        flip: bool = True,
        short_caption_probability: float = 0.2,
        vary_caption_length: bool = True,
        sync_buckets: bool = False,
        text_features: str | Path | None = None,
        max_text_length: int = 512,
        degradation: Degradation = Degradation(),
        batch_size: int = 4,
        num_workers: int = 0,
        seed: int = 0,
        transform: Transform | None = None,
        loader: LoaderOptions = LoaderOptions(),
    ) -> None:
        super().__init__(
            batch_size=batch_size,
            num_workers=num_workers,
            seed=seed,
            transform=transform,
            loader=loader,
        )
        self._settings = Settings(
            meta_folder=resolve(meta_folder),
            image_root=resolve_optional(image_root),
            val_meta_folder=resolve_optional(val_meta_folder),
            buckets=buckets_of(resolution),
            crop=crop,
            flip=flip,
            short_caption_probability=short_caption_probability,
            vary_caption_length=vary_caption_length,
            sync_buckets=bool(sync_buckets),
            text_features=resolve_optional(text_features),
            max_text_length=max_text_length,
            degradation=as_options(Degradation, degradation),
        )

    def as_original(self, batch: SuperResolutionBatch) -> tuple[Tensor, list[str], Tensor]:
        """Return `(images, captions, low_quality)`, as the original loader does."""
        batch = self.to_float(batch)
        return batch["image"], batch["caption"], batch["low_quality"]
