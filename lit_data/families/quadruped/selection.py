"""Which frames each mode and split uses."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lit_data.errors import LitDataError
from lit_data.families.quadruped.catalog import Catalog, Category, Folder

Mode = Literal["balanced", "sequence", "few_shot", "image"]
Windows = Literal["dense", "strided", "random"]
ValSplit = Literal["val", "test"]

STRAY_CATEGORY = "other"


class FrameSpan(NamedTuple):
    """Consecutive frames of one folder.

    Attributes:
        category: The category's name.
        folder: The folder.
        frames: The frames' rows in the index.
        first_index: The `frame_index` of the first.
    """

    category: str
    folder: Folder
    frames: range
    first_index: int = 0


@dataclass
class Chosen:
    """The frames of one split, category by category.

    Attributes:
        spans: The frames. A category's back views come after its other frames.
        left_out: Frames that are not used, by reason.
        back_entries: How many entries of a balanced cycle each category's back views fill.
        unvalidated: The few-shot categories that are too small to spare validation images.
    """

    spans: list[FrameSpan] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    back_entries: dict[str, int] = field(default_factory=dict)
    unvalidated: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The DataModule's arguments of the same names that choose frames.

    With `has_val_root`, validation has the folders of that alone.
    """

    mode: Mode
    categories: tuple[str, ...] | None
    sequence: str | None
    skip_start: int
    skip_end: int
    min_sequence_length: int
    few_shot: bool
    back_views: bool
    val_images: int
    val_split: ValSplit
    has_val_root: bool

    def categories_in(self, catalog: Catalog) -> list[Category]:
        """Return the categories that have a folder in use, in the order of their labels."""
        return [
            category
            for category in self._candidates(catalog)
            if not all(self._objection(catalog, folder) for folder in category.folders)
        ]

    def choose(self, catalog: Catalog, split: str) -> Chosen:
        """Return the frames of a split."""
        chosen = Chosen()
        for category in self._candidates(catalog):
            self._add_category(chosen, catalog, category, split)
        if split == "train" and self.mode != "image":
            strays = sum(len(folder.frames) for folder in catalog.strays)
            chosen.left_out["crops outside the train, val and test folders"] = strays
        if split == "train" and self.sequence is not None:
            chosen.spans = [_named_sequence(chosen.spans, self.sequence)]
        return chosen

    def is_asked_for(self, split: str) -> bool:
        """Tell whether the arguments name a split's data, so that finding none is a fault."""
        return split == "val" and (self.has_val_root or self.val_split != "val")

    def _candidates(self, catalog: Catalog) -> list[Category]:
        categories = catalog.select(self.categories)
        if self.mode == "image" and self.categories is None and catalog.strays:
            return [*categories, Category(STRAY_CATEGORY, catalog.strays)]
        return categories

    def _objection(self, catalog: Catalog, folder: Folder) -> str | None:
        """Say why a folder is not used, if it is not."""
        if catalog.roots[folder.root].option == "test_root":
            return None
        if folder.is_back:
            used = self.back_views and self.few_shot and self.mode in ("balanced", "image")
            return None if used and folder.split == "train" else "back views"
        if folder.is_sequence:
            return "frames of sequences" if self.mode == "few_shot" else None
        return None if self.few_shot and self.mode != "sequence" else "few-shot images"

    def _is_in(self, catalog: Catalog, folder: Folder, split: str) -> bool:
        if split != "val":
            return folder.split == split
        if self.has_val_root:
            return catalog.roots[folder.root].option == "val_root"
        return folder.split == self.val_split

    def _add_category(
        self, chosen: Chosen, catalog: Catalog, category: Category, split: str
    ) -> None:
        used, counts_unused = [], split == "train" or self.is_asked_for(split)
        for folder in category.folders:
            if not (objection := self._objection(catalog, folder)):
                used.append(FrameSpan(category.name, folder, folder.frames))
            elif counts_unused and self._is_in(catalog, folder, split):
                chosen.left_out[objection] += len(folder.frames)

        training = [span for span in used if span.folder.split == "train"]
        fronts = [span for span in training if not span.folder.is_back]
        sequences = [span for span in fronts if span.folder.is_sequence]
        singles = [span for span in fronts if not span.folder.is_sequence]
        backs = [span for span in training if span.folder.is_back]
        count = sum(len(span.frames) for span in singles)

        has_val_folder = any(self._is_in(catalog, span.folder, "val") for span in used)
        holds_out = not (has_val_folder or self.has_val_root or self.mode == "image")
        held_out = self.val_images if holds_out else 0
        if count <= held_out:
            chosen.unvalidated += [f"{category.name} ({count})"] if count else []
            held_out = 0

        if split == "train":
            spans = [*sequences, *_stretch(singles, 0, count - held_out)]
            entries = sum(len(span.frames) for span in fronts) // 5 * 4
            if backs and self.mode == "balanced" and not entries:
                too_few = "back views of categories under 5 images"
                chosen.left_out[too_few] += sum(len(span.frames) for span in backs)
            elif backs:
                chosen.back_entries[category.name] = entries
                spans += backs
        else:
            spans = [span for span in used if self._is_in(catalog, span.folder, split)]
            spans += _stretch(singles, count - held_out, count) if split == "val" else []
        chosen.spans += self._trimmed(spans, chosen.left_out) if self.mode == "sequence" else spans

    def _trimmed(self, spans: list[FrameSpan], left_out: Counter[str]) -> Iterator[FrameSpan]:
        """Drop the ends of sequences, then the short sequences."""
        for span in spans:
            if not span.folder.is_sequence:
                yield span
                continue
            kept = span.frames[self.skip_start : max(0, len(span.frames) - self.skip_end)]
            if len(kept) < self.min_sequence_length:
                left_out["frames of sequences under `min_sequence_length`"] += len(span.frames)
            else:
                left_out["frames at the ends of sequences"] += len(span.frames) - len(kept)
                yield span._replace(frames=kept)


def _stretch(spans: list[FrameSpan], start: int, stop: int) -> Iterator[FrameSpan]:
    """Yield the frames from `start` to `stop` of some spans that are laid end to end."""
    for span in spans:
        if frames := span.frames[max(start, 0) : max(stop, 0)]:
            yield span._replace(frames=frames, first_index=max(start, 0))
        start, stop = start - len(span.frames), stop - len(span.frames)


def _named_sequence(spans: list[FrameSpan], name: str) -> FrameSpan:
    found = [span for span in spans if span.folder.path.endswith(f"/{name.strip('/')}")]
    if len(found) != 1:
        examples = ", ".join(span.folder.path for span in (found or spans)[:3]) or "none"
        raise LitDataError(
            f"`sequence` must be the end of one training sequence's path, but {name!r} matches "
            f"{len(found)}. Sequences that are long enough: {examples}."
        )
    return found[0]
