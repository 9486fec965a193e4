"""The options that decide what a sample is, so that stored features are never another's.

A *recipe* names them, with their values. A store keeps that of its sweep, and is refused if the
DataModule's differs. Only the names that both recipes have are compared. So an option that is added
later does not refuse older stores, and does not protect them either. To refuse a store when an
option is switched off, keep its name and give it None.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

from lit_data.datasets.base import CAPTION_FIELDS, Fields, Transform
from lit_data.datasets.layout import BatchLayout
from lit_data.datasets.mixture import SourceKey
from lit_data.datasets.user_transforms import ImageTransform
from lit_data.family import CaptionDrop

DEGRADED_FIELDS = frozenset({"low_quality", "degradation"})

_TOKENS = frozenset({"tokens", "token_mask", "text_features", "text_mask"})
# These options shape only some fields, and a store that was given none of those ignores them.
_FIELDS_OF_OPTION = {
    **dict.fromkeys(["tokenizer", "max_text_length"], _TOKENS),
    **dict.fromkeys(["degradation", "enlarge"], DEGRADED_FIELDS),
    **dict.fromkeys(["short_caption_probability", "vary_caption_length"], CAPTION_FIELDS),
    "columns.caption": CAPTION_FIELDS,
    "keep": frozenset({"meta"}),
}


@dataclass(frozen=True)
class Pipeline:
    """What a DataModule does to a split's samples, beside what its dataset does.

    Attributes:
        layout: How they are collated.
        transforms: The user's transforms without `train_transform`.
        augmenting: The same with it, if the split is for training.
        drop_caption: Drops captions, and adds their tokens.
        source: The DataModule's key in a mixture, which the transforms see.
    """

    layout: BatchLayout
    transforms: Sequence[Transform]
    augmenting: Sequence[Transform]
    drop_caption: CaptionDrop | None
    source: SourceKey | None

    def of_variants(self, count: int) -> Sequence[Transform]:
        """Return the transforms of a sweep with so many variants."""
        return self.augmenting if count else self.transforms

    @property
    def added_fields(self) -> dict[str, Any]:
        """What a mixture adds to each sample."""
        return {} if self.source is None else {"source": self.source}


Recipe = Callable[[], dict[str, Any]]
"""Returns a DataModule's recipe. That may take a download, such as of its tokenizer."""


def recipe_for(recipe: dict[str, Any], fields: Fields, per_caption: bool) -> dict[str, Any]:
    """Return the part of a recipe that some fields rest on. A caption is its own key."""
    if fields is None:
        return recipe

    def matters(option: str) -> bool:
        shaped = _FIELDS_OF_OPTION.get(option)
        is_of_given = shaped is None or not shaped.isdisjoint(fields)
        return is_of_given and (shaped is _TOKENS or not per_caption)

    return {option: value for option, value in recipe.items() if matters(option)}


def names_of(transforms: Sequence[Transform]) -> dict[str, Any]:
    """Return the transforms' names, by which alone a store without signatures can know them."""
    bare = (each.transform if isinstance(each, ImageTransform) else each for each in transforms)
    functions = (each.func if isinstance(each, partial) else each for each in bare)
    return {"transforms": [getattr(each, "__name__", type(each).__name__) for each in functions]}


def differences(stored: dict[str, Any], present: dict[str, Any]) -> str:
    """Name the options that have changed, among those that both sides have."""
    return "; ".join(
        f"`{name}` was {old!r} and is now {present[name]!r}"
        for name, old in stored.items()
        if present.get(name, old) != old
    )


def is_numeric(value: Any) -> bool:
    """Tell whether an option is a number, a flag, None or a list of those."""
    if isinstance(value, list | tuple):
        return all(map(is_numeric, value))
    return value is None or isinstance(value, Real)
