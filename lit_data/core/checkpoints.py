"""Finding where a run stood in a checkpoint, without loading its weights or running its code."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lit_data.errors import LitDataError, printable
from lit_data.readers.storage import Storage, resolve

Checkpoint = str | Path | Mapping[str, Any]
"""A checkpoint's path or URL, its content, or what a DataModule's `state_dict` returned."""


class SavedRun(NamedTuple):
    """What a checkpoint says of its run. Only a Trainer's has the counts.

    Attributes:
        state: The DataModule's state.
        steps: The batches that each rank had trained on.
        optimizer_steps: The Trainer's `global_step`.
    """

    state: dict[str, Any]
    steps: int | None
    optimizer_steps: int | None


def read_run(checkpoint: Checkpoint, storage: Storage) -> SavedRun:
    """Find the data's state, whether a Trainer or the user chose its key."""
    if isinstance(checkpoint, Mapping):
        name, content = "The checkpoint", checkpoint
    else:
        name, content = printable(str(checkpoint)), _plain_values(resolve(checkpoint), storage)
    states = [value for value in (content, *content.values()) if _is_state(value)]
    if len(states) != 1:
        raise LitDataError(
            f"{name} holds {len(states)} positions in lit_data data, not one. Give a checkpoint "
            "of a run on this DataModule that was saved with more than its weights."
        )
    progress = content.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress")
    steps = progress["total"]["processed"] if progress else None
    return SavedRun(dict(states[0]), steps, content.get("global_step"))


def _is_state(value: Any) -> bool:
    return isinstance(value, Mapping) and {"pass", "offset", "fingerprint"} <= value.keys()


def _plain_values(path: str, storage: Storage) -> Mapping[str, Any]:
    try:
        with storage.open(path) as file, zipfile.ZipFile(file) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as pickled:
                return dict(_PlainUnpickler(pickled).load())
    except (zipfile.BadZipFile, pickle.UnpicklingError, EOFError, TypeError, ValueError) as error:
        raise LitDataError(
            f"Cannot read the checkpoint {printable(path)}: {error}. "
            "Give a whole file that a Trainer or `torch.save` wrote."
        ) from error


class _Inert(dict[Any, Any]):
    """Stands in for every class, function and object of a pickle."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__()

    def __call__(self, *arguments: Any) -> "_Inert":
        return _Inert()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    __setstate__ = append = extend = add = __call__


class _PlainUnpickler(pickle.Unpickler):
    """Unlike `torch.load(weights_only=True)`, it passes over objects that it does not know."""

    def find_class(self, module: str, name: str) -> Any:
        return _Inert

    def persistent_load(self, pid: Any) -> None:
        return None  # A tensor's storage.
