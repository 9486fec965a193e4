"""The base of the DataModules that can feed a research project's own training code."""

from abc import abstractmethod
from functools import partial
from typing import Any, cast

from lit_data.checks import require_choice
from lit_data.errors import LitDataError, warn
from lit_data.loading.original_dataset import DatasetFacts
from lit_data.loading.original_loader import OriginalForm, OriginalLoader
from lit_data.loading.precision import casts_to_16_bits
from lit_data.modules.base import BaseDataModule, BatchT
from lit_data.modules.splits import SPLITS, Split

_UNMARKED_FILLER = (
    "An evaluation batch is padding, which the original's form cannot mark, so it will be scored. "
    "Use the DataModule's own loader, skip batches with `is_padding`, and call `as_original`."
)
_ROUNDED = (
    "This precision rounds every float of the original's form to 16 bits, labels and frame ids "
    "among its boxes too. Use the DataModule's own loader, or a precision that casts no inputs."
)


class ResearchDataModule(BaseDataModule[BatchT]):
    """Adds `original_loader` to a family that has an `as_original`."""

    _lit_trainers: tuple[str, ...] = ()

    @abstractmethod
    def as_original(self, batch: BatchT, *, trainer: Any = None) -> Any:
        """Return a batch as the original loader gives it, or as the named trainer takes it."""

    def original_loader(self, split: Split = "train", trainer: str | None = None) -> OriginalLoader:
        """Return a loader of what `as_original` gives, to use in place of a project's own.

        It splits the data among the ranks and resumes as the other loaders do. It and its
        `dataset` also have the attributes that the projects' training loops read.

        Args:
            split: The split to load.
            trainer: As for `as_original`.
        """
        require_choice("split", split, SPLITS)
        self._lit_check_trainer(trainer)
        splits = self._lit_splits
        splits.records(split)  # Says that a split is absent before its facts are looked for.
        if splits.link.running and casts_to_16_bits(splits.link.running.precision_plugin):
            warn(_ROUNDED)
        form = OriginalForm(partial(self._lit_arrange, trainer), self._lit_facts(split))
        if split == "train":
            return cast(OriginalLoader, splits.training_loader(form))
        return cast(OriginalLoader, splits.evaluation_loader(split, form))

    def _lit_facts(self, split: Split) -> DatasetFacts:
        """Return what a project's loop may ask of a split's dataset."""
        return DatasetFacts()

    def _lit_check_trainer(self, trainer: str | None) -> None:
        if trainer is not None and trainer not in self._lit_trainers:
            choices = " or ".join(map(repr, (None, *self._lit_trainers)))
            raise LitDataError(
                f"For a {type(self).__name__}, `trainer` must be {choices}; got {trainer!r}. "
                "None gives what the family's original loader does."
            )

    def _lit_arrange(self, trainer: str | None, batch: Any) -> Any:
        if batch.get("is_padding"):
            warn(_UNMARKED_FILLER)
        # A user's subclass may have an `as_original` that takes no `trainer`.
        return self.as_original(batch, **({} if trainer is None else {"trainer": trainer}))
