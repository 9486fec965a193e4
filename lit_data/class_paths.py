"""Finding the classes that saved configs and checkpoints name by their module and name."""

import sys
from types import ModuleType

FORMER_MODULES = (
    "lit_data.cli.model",
    "lit_data.core",
    "lit_data.core.mixed",
    "lit_data.families.tar_captions.captioned",
)
"""The modules that held a public class in some release, and are gone. Add one that you remove."""


def register_former_modules(package: ModuleType) -> None:
    """Let each former module be imported, and offer the package's public names."""
    for name in FORMER_MODULES:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(__getattr__=package.__getattr__, __path__=[])


def imported_class(path: str) -> object:
    """Return what a path names, or None. It imports none but our own classes, which is safe."""
    module, _, name = path.rpartition(".")
    is_ours = module.partition(".")[0] == "lit_data"
    return getattr(sys.modules.get("lit_data" if is_ours else module), name, None)
