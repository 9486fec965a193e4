"""Our objects for `pytorch_lightning`: the code of `lightning.pytorch` under a second name.

Each package's Trainer accepts only subclasses of that package's own classes.
"""

import copy
import inspect
from functools import cache
from typing import Any, TypeVar, cast

T = TypeVar("T")


def pytorch_lightning_twin(original: T, base: type) -> T:
    """Return an object that shares all attributes with another, and suits both packages.

    Args:
        original: An instance of `base`.
        base: A class that `lightning.pytorch` exports.
    """
    if hasattr(original, "_twin_of"):
        return original
    kind: type = type(original)
    twin: Any = object.__new__(_twin_class(kind, base))
    twin.__dict__, twin._twin_of = vars(original), original
    return cast(T, twin)


@cache
def _twin_class(kind: type, base: type) -> type:
    import pytorch_lightning  # Only its users pay for importing it.

    counterpart = getattr(pytorch_lightning, base.__name__)
    # A Trainer takes any hook but its own package's for overridden, and then skips the model's.
    untouched_hooks = {
        name: hook
        for name, hook in inspect.getmembers(counterpart, inspect.isfunction)
        if not name.startswith("_") and getattr(kind, name, None) is getattr(base, name, None)
    }
    members = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,  # The key of its state in a checkpoint.
        "__slots__": ("_twin_of",),  # The one attribute that is not shared.
        "__copy__": lambda twin: pytorch_lightning_twin(copy.copy(twin._twin_of), base),
        "__reduce__": lambda twin: (pytorch_lightning_twin, (twin._twin_of, base)),
    }
    return type(kind.__name__, (kind, counterpart), untouched_hooks | members)
