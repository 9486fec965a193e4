"""Fast, exactly resumable PyTorch Lightning DataModules for vision training data.

The names in `__init__.pyi` and in `lit_data.testing` are the public API. Each is imported on first
use, so that a spawned worker never pays for importing Lightning.
"""

import sys

import lazy_loader

from lit_data.class_paths import register_former_modules

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

register_former_modules(sys.modules[__name__])
