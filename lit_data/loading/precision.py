"""Sparing a layout's `full_precision` fields Lightning's cast of inputs to 16 bits.

The cast comes before every hook of a DataModule. So this file, like `trainer_link.py`, reaches
into Lightning: it replaces a method of the run's precision plugin.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from lightning.fabric.plugins import Precision

from lit_data.datasets.layout import Batch, BatchLayout


def casts_to_16_bits(plugin: Precision) -> bool:
    """Try a plugin on an input, as DeepSpeed's casts at mixed precision and others do not."""
    probe = plugin.convert_input({"image": torch.zeros(1, dtype=torch.float32)})
    return bool(probe["image"].element_size() < 4)


def keep_full_precision(plugin: Precision, layout: BatchLayout) -> None:
    """Make a plugin that casts inputs to 16 bits pass over some fields of a layout's batches."""
    convert = plugin.convert_input
    if isinstance(convert, _SparingCast):
        convert.layouts += [layout] * (layout not in convert.layouts)
    elif casts_to_16_bits(plugin):
        vars(plugin)["convert_input"] = _SparingCast(convert, [layout])


class _Hidden:
    """Holds a value where the cast, which searches collections and dataclasses, does not look."""

    def __init__(self, value: Any) -> None:
        self.value = value


@dataclass
class _SparingCast:
    convert: Callable[[Any], Any]
    layouts: list[BatchLayout]

    def __call__(self, inputs: Any) -> Any:
        return _map_batches(self.convert(_map_batches(inputs, self._hide)), _reveal)

    def _hide(self, batch: Batch) -> Batch:
        spared: set[str] = set()
        for layout in self.layouts:
            with suppress(KeyError):  # A batch that is not this mixture's.
                spared.update(layout.for_fields(batch).full_precision)
        return {name: _Hidden(value) if name in spared else value for name, value in batch.items()}


def _reveal(batch: Batch) -> Batch:
    return {name: item.value if isinstance(item, _Hidden) else item for name, item in batch.items()}


def _map_batches(inputs: Any, function: Callable[[Batch], Batch]) -> Any:
    """Apply a function to a batch, or to those among a call's arguments or several loaders'."""
    if type(inputs) is dict and "sample_id" in inputs:
        return function(inputs)
    if type(inputs) is dict:
        return {name: _map_batches(value, function) for name, value in inputs.items()}
    if type(inputs) in (list, tuple):
        return type(inputs)(_map_batches(value, function) for value in inputs)
    return inputs
