"""Fast, exactly resumable PyTorch Lightning DataModules for vision training data.

The names here and in `lit_data.testing` are the public API. Each is imported on first use, so
that a spawned worker never pays for importing Lightning.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_data.cli.model import TinyAutoencoder as TinyAutoencoder
    from lit_data.core.datamodule import BaseDataModule as BaseDataModule
    from lit_data.core.dataset import RecordDataset as RecordDataset
    from lit_data.core.layout import BatchLayout as BatchLayout
    from lit_data.core.mixins.images import ImageReaderMixin as ImageReaderMixin
    from lit_data.core.options import LoaderOptions as LoaderOptions
    from lit_data.errors import BadSampleError as BadSampleError
    from lit_data.errors import LitDataError as LitDataError
    from lit_data.errors import LitDataWarning as LitDataWarning
    from lit_data.families.region.batch import RegionBatch as RegionBatch
    from lit_data.families.region.datamodule import (
        RegionDistillDataModule as RegionDistillDataModule,
    )
    from lit_data.transforms.pixels import Normalization as Normalization

_MODULE_OF = {
    "BadSampleError": "errors",
    "BaseDataModule": "core.datamodule",
    "BatchLayout": "core.layout",
    "ImageReaderMixin": "core.mixins.images",
    "LitDataError": "errors",
    "LitDataWarning": "errors",
    "LoaderOptions": "core.options",
    "Normalization": "transforms.pixels",
    "RecordDataset": "core.dataset",
    "RegionBatch": "families.region.batch",
    "RegionDistillDataModule": "families.region.datamodule",
    "TinyAutoencoder": "cli.model",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
