"""Describing what a DataModule makes of a record, so that stored features are never another's."""

from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

import msgspec

from lit_data.datasets.base import Transform
from lit_data.datasets.user_transforms import ImageTransform
from lit_data.modules.hyperparameters import plain_value
from lit_data.plans.seeding import hash_key, keyed_generator

if TYPE_CHECKING:
    from lit_data.modules.base import BaseDataModule

_RUN_ARGUMENTS = ("batch_size", "num_workers", "seed")


def recipe_of(data: "BaseDataModule[Any]", transforms: Sequence[Transform]) -> dict[str, Any]:
    """Return what decides a DataModule's samples, as JSON values."""
    family = next(kind for kind in type(data).__mro__ if kind.__module__.startswith("lit_data."))
    return as_json(
        {
            "class": family.__name__,
            **_arguments_of(data),
            **data._lit_derived_options(),
            **{f"loader.{name}": value for name, value in data.storage.decoding._asdict().items()},
            "transforms": list(map(_name_of, transforms)),
            "numpy.random": _checksum_of_draws(),
        }
    )


def as_json(options: dict[str, Any]) -> dict[str, Any]:
    """Return some options as they would come back from a file."""
    return dict(msgspec.json.decode(msgspec.json.encode(plain_value(options))))


def _arguments_of(data: "BaseDataModule[Any]") -> dict[str, Any]:
    if data.sample_arguments is not None:
        return {name: getattr(data, name) for name in data.sample_arguments}
    given = {name: value for name, value in data.hparams.items() if name not in _RUN_ARGUMENTS}
    return {name: value for name, value in given.items() if _is_numeric(value)}


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, list) else isinstance(value, Real)


def _name_of(transform: Any) -> str:
    if isinstance(transform, ImageTransform):
        return " ".join(repr(transform.transform).split())
    if isinstance(transform, partial):
        return _name_of(transform.func)
    return str(getattr(transform, "__name__", type(transform).__name__))


def _checksum_of_draws() -> str:
    """NumPy may change its streams in any release, and a variant would then have another crop."""
    rng = keyed_generator("recipe")
    draws = rng.random(2), rng.integers(99, size=2), rng.permutation(9), rng.standard_normal(2)
    return f"{hash_key(*(f'{value:.6f}' for values in draws for value in values)):016x}"
