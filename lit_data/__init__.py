"""Fast, exactly resumable PyTorch Lightning DataModules for vision training data.

The names in `__init__.pyi` and in `lit_data.testing` are the public API. Each is imported on first
use, so that a spawned worker never pays for importing Lightning.
"""

import sys
from types import ModuleType

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Saved configs and checkpoints may name `MixedDataModule` and `TinyAutoencoder` by these modules.
for _former in ("lit_data.core", "lit_data.core.mixed", "lit_data.cli.model"):
    sys.modules[_former] = ModuleType(_former)
    vars(sys.modules[_former]).update(__getattr__=__getattr__, __path__=[])
