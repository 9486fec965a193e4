"""Describing what a DataModule makes of a record, so that stored features are never another's."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

import msgspec

from lit_data.datasets.base import Transform
from lit_data.datasets.user_transforms import ImageTransform, is_torchvision
from lit_data.modules.hyperparameters import plain_value
from lit_data.plans.seeding import hash_key, keyed_generator

if TYPE_CHECKING:
    from lit_data.modules.base import BaseDataModule


def recipe_of(data: "BaseDataModule[Any]", transforms: Sequence[Transform]) -> dict[str, Any]:
    """Return what decides a DataModule's samples, as JSON values."""
    ours = [kind for kind in type(data).__mro__ if kind.__module__.startswith("lit_data.")]
    return as_json(
        {
            "class": ours[0].__name__,
            **_arguments_of(data, ours),
            **data._lit_derived_options(),
            **{f"loader.{name}": value for name, value in data.storage.decoding._asdict().items()},
            **dict(_described("transforms", transforms)),
            "numpy.random": _checksum_of_draws(),
        }
    )


def as_json(options: dict[str, Any]) -> dict[str, Any]:
    """Return some options as they would come back from a file."""
    return dict(msgspec.json.decode(msgspec.json.encode(plain_value(options))))


def _arguments_of(data: "BaseDataModule[Any]", ours: Sequence[type]) -> dict[str, Any]:
    """Return the family's arguments, and those that a user's class adds."""
    names, declared = data._lit_sample_arguments, data.sample_arguments
    arguments = {name: getattr(data, name) for name in (*names, *(declared or ()))}
    if declared is not None:
        return arguments
    known = {name for kind in ours for name in inspect.signature(kind.__init__).parameters}  # type: ignore[misc]
    return arguments | {n: v for n, v in data.hparams.items() if n not in known and _is_numeric(v)}


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_numeric, value))
    return value is None or isinstance(value, Real)


def _described(path: str, transforms: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Yield some transforms' names, and then each one's settings under names of their own."""
    bare = [each.transform if isinstance(each, ImageTransform) else each for each in transforms]
    yield path, list(map(_name_of, bare))
    for number, transform in enumerate(bare):
        for name, value in _settings_of(transform).items():
            steps = list(value) if isinstance(value, list | tuple) else [value]
            if steps and all(map(callable, steps)):
                yield from _described(f"{path}.{number}.{name}", steps)
            elif _is_numeric(value) or (
                is_torchvision(transform) and isinstance(value, str | Enum)
            ):
                yield f"{path}.{number}.{name}", value


def _name_of(transform: Any) -> str:
    function = transform.func if isinstance(transform, partial) else transform
    return str(getattr(function, "__name__", type(function).__name__))


def _settings_of(transform: Any) -> Mapping[str, Any]:
    """Other objects' attributes may be state, such as a count of calls."""
    if isinstance(transform, partial):
        return {
            str(place): value for place, value in enumerate(transform.args)
        } | transform.keywords
    if dataclasses.is_dataclass(transform):
        return {each.name: getattr(transform, each.name) for each in dataclasses.fields(transform)}
    if not (is_torchvision(transform) or hasattr(transform, "_modules")):
        return {}
    public = {n: v for n, v in vars(transform).items() if n[0] != "_" and n != "training"}
    return public | getattr(transform, "_modules", {})


def _checksum_of_draws() -> str:
    """NumPy may change its streams in any release, and a variant would then have another crop."""
    rng = keyed_generator("recipe")
    draws = rng.random(2), rng.integers(99, size=2), rng.permutation(9), rng.standard_normal(2)
    return f"{hash_key(*(f'{value:.6f}' for values in draws for value in values)):016x}"
