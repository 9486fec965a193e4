"""Checking arguments, with messages that name them."""

import inspect
import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import numpy as np

from lit_data.errors import LitDataError

T = TypeVar("T")


def as_options(kind: type[T], value: T | Mapping[str, Any] | None) -> T:
    """Return a group of options, given as such, as None, or as a checkpoint's dictionary."""
    if value is None or isinstance(value, Mapping):
        known = inspect.signature(kind).parameters
        for name in value or {}:
            if name not in known:
                raise LitDataError(f"{kind.__name__} has no {name!r}. It has: {', '.join(known)}.")
        return kind(**(value or {}))
    if not isinstance(value, kind):
        raise LitDataError(f"Expected {kind.__name__}(...); got {value!r}.")
    return value


def require_integer(name: str, value: Any, least: int, most: float = math.inf) -> int:
    """Return an option as a plain integer, or say what is wrong with it."""
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise LitDataError(f"`{name}` must be an integer {bounds}; got {value!r}.")
    return int(value)


def optional_count(name: str, value: Any) -> int | None:
    """Return an option that is None or a positive integer, or say what is wrong with it."""
    return None if value is None else require_integer(name, value, least=1)


def require_number(name: str, value: Any, least: float, most: float | None = None) -> float:
    """Return an option as a plain float, or say what is wrong with it."""
    upper = float("inf") if most is None else most
    if not isinstance(value, numbers.Real) or not least <= float(value) <= upper:
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise LitDataError(f"`{name}` must be a number {bounds}; got {value!r}.")
    return float(value)


def require_range(
    name: str, ends: Any, least: float = -math.inf, most: float = math.inf, kind: type = float
) -> tuple[Any, ...]:
    """Return an option that is `(low, high)` as two finite numbers of a kind."""
    wanted = numbers.Integral if kind is int else numbers.Real
    if isinstance(ends, list | tuple) and [isinstance(end, wanted) for end in ends] == [True] * 2:
        low, high = map(kind, ends)
        if least <= low <= high <= most and math.isfinite(high - low):
            return low, high
    bounds = f"two {'integers' if kind is int else 'finite numbers'} from {least} to {most}"
    raise LitDataError(f"`{name}` must be (low, high), {bounds}; got {ends!r}.")


def require_flags(kind: type, arguments: Mapping[str, Any]) -> None:
    """Refuse a text or a list for any of a class's `bool` arguments, as it would count as true."""
    for name, parameter in inspect.signature(kind.__init__).parameters.items():  # type: ignore[misc]
        value = arguments.get(name)
        is_flag = value is None or (isinstance(value, numbers.Real | np.bool) and value in (0, 1))
        if parameter.annotation in (bool, bool | None) and not is_flag:
            raise LitDataError(f"`{name}` must be True or False; got {value!r}.")


def require_choice(name: str, value: T, choices: Collection[Any]) -> T:
    """Return an option if it is one of some choices, or list them."""
    if value not in tuple(choices):
        listed = ", ".join(map(repr, choices))
        raise LitDataError(f"`{name}` must be one of {listed}; got {value!r}.")
    return value
