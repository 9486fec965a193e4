"""Describing what a DataModule makes of a record, so that stored features are never another's.

A *recipe* names the options that decide a sample, with their values. A store keeps that of its
sweep, and is refused if the DataModule's differs. Only the names that both recipes have are
compared. So an option that is added later does not refuse older stores, and does not protect them
either. To refuse a store when an option is switched off, keep its name and give it None.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from functools import partial
from numbers import Real
from typing import Any

import msgspec

from lit_data.datasets.base import Transform
from lit_data.datasets.user_transforms import ImageTransform, is_torchvision
from lit_data.hyperparameters import plain_value
from lit_data.plans.seeding import hash_key, keyed_generator
from lit_data.storage.files import Storage


def recipe_of(
    options: Mapping[str, Any], storage: Storage, transforms: Sequence[Transform]
) -> dict[str, Any]:
    """Join a DataModule's options, its way of decoding and its transforms, as JSON values."""
    return as_json(
        {
            **options,
            **{f"loader.{name}": value for name, value in storage.decoding._asdict().items()},
            **dict(_described("transforms", transforms)),
            "numpy.random": _checksum_of_draws(),
        }
    )


def as_json(options: dict[str, Any]) -> dict[str, Any]:
    """Return some options as they would come back from a file."""
    return dict(msgspec.json.decode(msgspec.json.encode(plain_value(options))))


def is_numeric(value: Any) -> bool:
    """Tell whether an option is a number, a flag, None or a list of those."""
    if isinstance(value, list | tuple):
        return all(map(is_numeric, value))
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
            elif is_numeric(value) or (is_torchvision(transform) and isinstance(value, str | Enum)):
                yield f"{path}.{number}.{name}", value


def _name_of(transform: Any) -> str:
    function = transform.func if isinstance(transform, partial) else transform
    return str(getattr(function, "__name__", type(function).__name__))


def _settings_of(transform: Any) -> Mapping[str, Any]:
    """Return a transform's settings. Other objects have none: their attributes may be state."""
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
    """Hash some of NumPy's draws. A release that changed them would give variants other crops."""
    rng = keyed_generator("recipe")
    draws = rng.random(2), rng.integers(99, size=2), rng.permutation(9), rng.standard_normal(2)
    return f"{hash_key(*(f'{value:.6f}' for values in draws for value in values)):016x}"
