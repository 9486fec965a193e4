"""Fast, exactly resumable PyTorch Lightning DataModules for vision training data.

The names in `__init__.pyi` and in `lit_data.testing` are the public API. Each is imported on first
use, so that a spawned worker never pays for importing Lightning.
"""

import sys

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Saved configs and checkpoints may name `MixedDataModule` and `TinyAutoencoder` by these modules.
for _former in ("core", "core.mixed", "cli.model"):
    sys.modules[f"{__name__}.{_former}"] = sys.modules[__name__]
