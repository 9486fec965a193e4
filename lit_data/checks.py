"""Checking options against the constraints that their annotations declare.

A DataModule's arguments are checked by its base class, and a dataclass calls `check_fields`.
Flags, `Literal`s, numbers with a `msgspec.Meta`, tuples of such numbers, and unions of those with
None or a `Literal` are checked. Any other annotation lets every value pass.
"""

import dataclasses
import inspect
import math
import numbers
from collections.abc import Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin

import numpy as np
from msgspec import Meta

from lit_data.errors import LitDataError

T = TypeVar("T")

PositiveInt = Annotated[int, Meta(ge=1)]
NonNegativeInt = Annotated[int, Meta(ge=0)]
NonNegativeFloat = Annotated[float, Meta(ge=0)]
Proportion = Annotated[float, Meta(ge=0, le=1)]


def checked(name: str, value: T, annotation: Any) -> T:
    """Return an option as a plain Python value, or say what is wrong with it."""
    is_union = get_origin(annotation) in (Union, UnionType)
    kinds = get_args(annotation) if is_union else (annotation,)
    choices = [each for kind in kinds if get_origin(kind) is Literal for each in get_args(kind)]
    others = [kind for kind in kinds if get_origin(kind) is not Literal and kind is not NoneType]
    choices += [None] * (NoneType in kinds)
    if isinstance(value, str | None) and value in choices:
        return value
    if not others:
        listed = ", ".join(map(repr, choices))
        raise LitDataError(f"`{name}` must be one of {listed}; got {value!r}.")
    if others == [bool]:
        return cast(T, _flag(name, value))
    if len(others) == 1 and get_origin(others[0]) is Annotated:
        kind, bounds = get_args(others[0])
        return cast(T, _number(name, value, kind, bounds, words=list(filter(None, choices))))
    if len(others) == 1 and _is_tuple_of_numbers(others[0]):
        return cast(T, _numbers(name, value, get_args(others[0])))
    return value


def check_arguments(kind: type, arguments: Mapping[str, Any]) -> None:
    """Check those of some arguments that a class's constructor has."""
    for name, parameter in inspect.signature(kind.__init__).parameters.items():  # type: ignore[misc]
        if name in arguments:
            checked(name, arguments[name], parameter.annotation)


def check_fields(options: Any) -> None:
    """Check a dataclass's fields and make them plain, even if it is frozen."""
    for field in dataclasses.fields(options):
        value = checked(field.name, getattr(options, field.name), field.type)
        object.__setattr__(options, field.name, value)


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


def _flag(name: str, value: Any) -> bool:
    # A text such as "false" would count as true.
    if not (value is None or (isinstance(value, numbers.Real | np.bool) and value in (0, 1))):
        raise LitDataError(f"`{name}` must be True or False; got {value!r}.")
    return bool(value)


def _number(name: str, value: Any, kind: type, bounds: Meta, words: list[str]) -> Any:
    """Check a number. The message also names the `words` that the option takes in its place."""
    wanted, noun = (numbers.Integral, "an integer") if kind is int else (numbers.Real, "a number")
    least, most = bounds.ge, bounds.le
    if not (isinstance(value, wanted) and least <= kind(value) <= (most or math.inf)):
        span = f"of at least {least}" if most is None else f"from {least} to {most}"
        allowed = ", or ".join([f"{noun} {span}", *map(repr, words)])
        raise LitDataError(f"`{name}` must be {allowed}; got {value!r}.")
    return kind(value)


def _is_tuple_of_numbers(kind: Any) -> bool:
    return get_origin(kind) is tuple and all(get_origin(k) is Annotated for k in get_args(kind))


def _numbers(name: str, values: Any, kinds: tuple[Any, ...]) -> tuple[Any, ...]:
    if not isinstance(values, Sequence | np.ndarray) or len(values) != len(kinds):
        raise LitDataError(f"`{name}` must be {len(kinds)} numbers; got {values!r}.")
    return tuple(checked(f"{name}[{n}]", values[n], kind) for n, kind in enumerate(kinds))
