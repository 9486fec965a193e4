"""One store on its way from a sweep to its index."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lit_data.arrays import Array
from lit_data.errors import LitDataError, for_message, warn
from lit_data.features.file_writer import FileWriter, Schema
from lit_data.features.keys import keys_of
from lit_data.features.outputs import Column
from lit_data.features.recipes import as_json
from lit_data.features.settings import SETTINGS_NAME, Settings, differences
from lit_data.features.store import FILE_PREFIX
from lit_data.features.survey import Survey
from lit_data.features.sweep import Receipt, SweepPart
from lit_data.plans.buckets import group_numbers
from lit_data.storage.files import Storage, join
from lit_data.storage.folders import list_folder


class Progress(NamedTuple):
    """What earlier runs have stored: their schema, and a bit for each variant of each record."""

    schema: Schema
    done: Array


def other_rules(root: str, parts: Sequence[SweepPart]) -> dict[str, int]:
    """Return the stores' rules by their names, if any differ from those of the parts.

    A split that is swept later takes the rules of the training data beside it.
    """
    own, stored = {part.name: part.records.storage.rules.version for part in parts}, {}
    for part in parts:
        _, slash, source = part.name.partition("/")
        for name in dict.fromkeys([f"train{slash}{source}", part.name]):
            if settings := _settings_if_begun(part.records.storage, join(root, name)):
                stored[part.name] = settings.rules
    return {} if own | stored == own else stored


def other_min_sizes(root: str, parts: Sequence[SweepPart]) -> dict[str, list[int]]:
    """Return the stores' `min_sizes` by their names, if any differ from those of the parts."""
    own = {part.name: part.description.min_sizes for part in parts if part.description}
    stored = {}
    for part in parts:
        settings = _settings_if_begun(part.records.storage, join(root, part.name))
        if settings and settings.min_sizes and not differences(settings.recipe, part.recipe()):
            stored[part.name] = settings.min_sizes
    return {} if own | stored == own else stored


class PartWriter:
    """One rank calls `begin` and `finish`. In between, all call `go_on` and then `add`.

    Args:
        root: The user's folder.
        part: What is swept.
        run: Keeps this run's file names apart from those of others.
    """

    file: FileWriter

    def __init__(self, root: str, part: SweepPart, run: str) -> None:
        self.part, self.folder, self.prefix = part, join(root, part.name), f"{FILE_PREFIX}{run}-"
        self.records, self.storage = part.records, part.records.storage
        self.keys = keys_of(self.records.inner)["keys"]
        groups = self.records.inner.groups()
        self._group_names, self._groups = list(groups), group_numbers(groups, len(self.keys))
        self._origin: dict[str, Any] = {}

    def begin(self, weights: str | None) -> Progress:
        """Begin the store, or check that it was begun for these samples and see what it has."""
        wanted = Settings(self.records.variants, self.part.recipe(), weights=weights)
        wanted.rules = self.storage.rules.version
        if description := self.part.description:
            wanted.min_sizes = description.min_sizes
            self._origin = {"names": description.names, "selection": as_json(description.selection)}
            self._origin["inventory"] = (
                description.inventory()
            )  # Now, as files may change meanwhile.
        found = Settings.read(self.storage, self.folder)
        if not _has_files(self.storage, self.folder):  # A run that stored nothing has no say.
            wanted.write(self.storage, self.folder)
        elif found is None:
            raise LitDataError(
                f"{self.folder} holds other files, and no {SETTINGS_NAME}. Choose another folder."
            )
        else:
            self._require_alike(found, wanted)
        survey = Survey(self.storage, self.folder, self.records.draws)
        return Progress(survey.schema, np.packbits(survey.has(self.keys)))

    def go_on(self, progress: Progress, rank: int) -> Array:
        """Get ready to write, and tell which of the part's variants are stored."""
        prefix = f"{self.prefix}{rank:04}"
        self.file = FileWriter(self.storage, self.folder, prefix, progress.schema)
        return np.unpackbits(progress.done, count=len(self.records)).astype(bool)

    def holds(self, receipt: Receipt) -> bool:
        """Tell whether a sample of the sweep belongs to this part."""
        return 0 <= receipt.record - self.part.first < len(self.records)

    def add(self, receipts: Sequence[Receipt], columns: Mapping[str, Column]) -> None:
        """Add a batch."""
        draws = [divmod(each.record - self.part.first, self.records.draws) for each in receipts]
        places = [(int(self.keys[record]), variant) for record, variant in draws]
        self.file.add(self._group_names[self._groups[draws[0][0]]], places, receipts, columns)

    def finish(self, files: int) -> str:
        """Write the index, given how many files all ranks have written, and return a report."""
        survey = Survey(self.storage, self.folder, self.records.draws)
        if (seen := sum(file["name"].startswith(self.prefix) for file in survey.files)) < files:
            raise LitDataError(
                f"The ranks wrote {files} files to {self.folder}, and rank 0 sees {seen}. Gather "
                "them in a folder or URL that all nodes see, and run the sweep again there."
            )
        stored = survey.write_index(self.records.inner, self.keys, self._origin)
        news = "" if files else " Nothing was encoded: for other features, choose another folder."
        return for_message(f"{self.folder} has {stored:,} of {len(self.keys):,} samples.{news}")

    def _require_alike(self, found: Settings, wanted: Settings) -> None:
        found.require(wanted.recipe, self.folder)
        if found.variants != wanted.variants:
            raise LitDataError(
                f"{self.folder} was begun with `variants={found.variants}`, not {wanted.variants}. "
                "Keep that number, or write to another folder."
            )
        if None not in (found.weights, wanted.weights) and found.weights != wanted.weights:
            warn(
                f"{self.folder} was begun by a model with other weights, and what it holds is "
                "not encoded again. If this is another model, stop and write to another folder."
            )


def _settings_if_begun(storage: Storage, folder: str) -> Settings | None:
    return Settings.read(storage, folder) if _has_files(storage, folder) else None


def _has_files(storage: Storage, folder: str) -> bool:
    names = list_folder(storage, folder).files if storage.exists(folder, fresh=True) else []
    return any(name != SETTINGS_NAME and not name.endswith(".partial") for name in names)
