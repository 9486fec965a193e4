"""Dividing what `predict_step` returned among the samples of its batch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_data.errors import LitDataError


class Column(NamedTuple):
    """One feature of a batch: a tensor on the CPU for each sample, and whether it was a list."""

    tensors: Sequence[Tensor]
    ragged: bool


def columns_of(outputs: Any, count: int, batch_fields: Sequence[str]) -> dict[str, Column]:
    """Check the outputs for a batch of so many samples. A `sample_id` among them is passed over."""
    names = [n for n in outputs if n != "sample_id"] if isinstance(outputs, Mapping) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise LitDataError(
            '`predict_step` must return features by name, such as {"latents": latents}; got '
            f"{list(outputs) if isinstance(outputs, Mapping) else type(outputs).__name__}."
        )
    if taken := [name for name in names if name in batch_fields]:
        raise LitDataError(
            f"`predict_step` returned {taken[0]!r}, which is a field of the batch already. "
            "Give the feature another name."
        )
    return {name: _column(name, outputs[name], count) for name in names}


def _column(name: str, value: Any, count: int) -> Column:
    if _is_real_array(value) and value.shape[:1] == (count,):
        return Column(_on_cpu(value).unbind(), ragged=False)
    is_listed = isinstance(value, list | tuple) and len(value) == count
    if is_listed and all(map(_is_real_array, value)):
        return Column(list(map(_on_cpu, value)), ragged=True)
    raise LitDataError(
        f"`predict_step` returned {_form_of(value)} as {name!r}, for a batch of {count}. Return a "
        "real tensor whose first dimension is the batch, or a list with one for each sample."
    )


def _is_real_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    return isinstance(value, Tensor) and not value.is_complex()


def _on_cpu(value: Tensor | np.ndarray[Any, Any]) -> Tensor:
    return value.detach().cpu() if isinstance(value, Tensor) else torch.from_numpy(value.copy())


def _form_of(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"a list of {len(value)} {'/'.join(sorted({type(v).__name__ for v in value}))}"
    if isinstance(value, Tensor | np.ndarray):
        return f"{value.dtype} of shape {list(value.shape)}"
    return f"a {type(value).__name__}"
