"""Fast, exactly resumable PyTorch Lightning DataModules for vision training data.

The names here and in `lit_data.testing` are the public API. Each is imported on first use, so
that a spawned worker never pays for importing Lightning.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_data.cli.model import TinyAutoencoder as TinyAutoencoder
    from lit_data.core.datamodule import BaseDataModule as BaseDataModule
    from lit_data.core.mixed import MixedDataModule as MixedDataModule
    from lit_data.datasets.base import RecordDataset as RecordDataset
    from lit_data.datasets.layout import BatchLayout as BatchLayout
    from lit_data.datasets.mixins import ImageReaderMixin as ImageReaderMixin
    from lit_data.errors import BadSampleError as BadSampleError
    from lit_data.errors import LitDataError as LitDataError
    from lit_data.errors import LitDataWarning as LitDataWarning
    from lit_data.families.quadruped.batch import QuadrupedBatch as QuadrupedBatch
    from lit_data.families.quadruped.datamodule import QuadrupedDataModule as QuadrupedDataModule
    from lit_data.families.region.batch import RegionBatch as RegionBatch
    from lit_data.families.region.datamodule import (
        RegionDistillDataModule as RegionDistillDataModule,
    )
    from lit_data.families.subject.batch import SubjectBatch as SubjectBatch
    from lit_data.families.subject.datamodule import (
        SubjectPromptDataModule as SubjectPromptDataModule,
    )
    from lit_data.families.subject.selection import SubjectFilter as SubjectFilter
    from lit_data.families.super_resolution.batch import (
        SuperResolutionBatch as SuperResolutionBatch,
    )
    from lit_data.families.super_resolution.batch import TextToImageBatch as TextToImageBatch
    from lit_data.families.super_resolution.datamodule import (
        SuperResolutionDataModule as SuperResolutionDataModule,
    )
    from lit_data.families.super_resolution.datamodule import (
        TextToImageDataModule as TextToImageDataModule,
    )
    from lit_data.families.tar_captions.batch import TarCaptionBatch as TarCaptionBatch
    from lit_data.families.tar_captions.datamodule import (
        TarCaptionDataModule as TarCaptionDataModule,
    )
    from lit_data.families.tar_captions.synthetic import (
        SyntheticCaptionDataModule as SyntheticCaptionDataModule,
    )
    from lit_data.options import LoaderOptions as LoaderOptions
    from lit_data.transforms.degradation import Degradation as Degradation
    from lit_data.transforms.pixels import Normalization as Normalization

_MODULE_OF = {
    "BadSampleError": "errors",
    "BaseDataModule": "core.datamodule",
    "BatchLayout": "datasets.layout",
    "Degradation": "transforms.degradation",
    "ImageReaderMixin": "datasets.mixins",
    "LitDataError": "errors",
    "LitDataWarning": "errors",
    "LoaderOptions": "options",
    "MixedDataModule": "core.mixed",
    "Normalization": "transforms.pixels",
    "QuadrupedBatch": "families.quadruped.batch",
    "QuadrupedDataModule": "families.quadruped.datamodule",
    "RecordDataset": "datasets.base",
    "RegionBatch": "families.region.batch",
    "RegionDistillDataModule": "families.region.datamodule",
    "SubjectBatch": "families.subject.batch",
    "SubjectFilter": "families.subject.selection",
    "SubjectPromptDataModule": "families.subject.datamodule",
    "SuperResolutionBatch": "families.super_resolution.batch",
    "SuperResolutionDataModule": "families.super_resolution.datamodule",
    "SyntheticCaptionDataModule": "families.tar_captions.synthetic",
    "TarCaptionBatch": "families.tar_captions.batch",
    "TarCaptionDataModule": "families.tar_captions.datamodule",
    "TextToImageBatch": "families.super_resolution.batch",
    "TextToImageDataModule": "families.super_resolution.datamodule",
    "TinyAutoencoder": "cli.model",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
