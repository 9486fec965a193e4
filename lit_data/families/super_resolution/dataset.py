"""The datasets of both DataModules: on Infinity's lines as they are, and on any source's rows."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from typing_extensions import override

from lit_data.arrays import Array, SourceImage, evenly_spaced, size_of
from lit_data.credentials import bare_url, unsigned
from lit_data.datasets.base import Sample, ViewDataset
from lit_data.errors import BadSampleError, LitDataError, or_error
from lit_data.families.super_resolution.buckets import Bucket, as_groups, nearest
from lit_data.families.super_resolution.entries import JsonlEntry, choose_caption, entry_of
from lit_data.families.super_resolution.pair_names import low_quality_among
from lit_data.families.super_resolution.recipe import AspectDraws, AspectRecipe
from lit_data.families.super_resolution.records import JsonlRecords
from lit_data.families.super_resolution.settings import Settings
from lit_data.plans.base import Plan
from lit_data.plans.buckets import BucketPlan, Groups
from lit_data.plans.merging import Group
from lit_data.rules import Rules
from lit_data.sources.base import Row, Source
from lit_data.sources.dataset import SourceDataset
from lit_data.sources.folder import FolderSource
from lit_data.sources.loose import INFINITY_CAPTIONS, InfinitySource, LooseSource
from lit_data.sources.selection import Grouping, Selection
from lit_data.sources.unused import LOW_QUALITY
from lit_data.storage.packed import PackedIndex

_PAIRS_TRIED = 16


class _RecipeDataset(ViewDataset):
    recipe: AspectRecipe

    @property
    def has_views(self) -> bool:
        """Whether the samples have images, and not stored latents."""
        return super().has_views and not self.recipe.latents

    def without_augmentation(self) -> Self:
        """Return the records with the middle crop, no flip and their whole long captions."""
        plain = copy.copy(self)
        plain.recipe = self.recipe.without_augmentation()
        return plain


class JsonlDataset(_RecipeDataset):
    """Every line of Infinity's JSONL is a record. They are numbered bucket by bucket."""

    overlaps_reads = True

    def __init__(self, records: JsonlRecords, settings: Settings, unused: dict[str, int]) -> None:
        super().__init__(records.storage)
        self.records, self.left_out = records, unused
        self.settings = settings
        if settings.reads_images:
            self.notes["images"] = str(records.images)
        examples = records.examples()
        self.recipe = AspectRecipe(
            self.storage, settings, examples, lambda n: records.path_of(examples[n])
        )
        self.notes |= self.recipe.notes | records.notes()

    def __len__(self) -> int:
        return len(self.records)

    def sample_id(self, record: int) -> str:
        """Return `<file name>:<line number from 1>`."""
        return self.records.name(record)

    def groups(self) -> Groups:
        """Return the records by their bucket's ratio."""
        return {str(bucket.ratio): span for bucket, span in self.records.by_bucket().items()}

    def plan(self, batch_size: int, seed: int) -> Plan:
        """Return a plan in which each record comes up once a pass."""
        return BucketPlan(self.groups(), batch_size, seed, synced=self.settings.sync_buckets)

    def fingerprint(self) -> str:
        """Cover the images' names too, as the ids say only how many lines each file has."""
        return f"{super().fingerprint()}{self.records.checksum():016x}"

    def describe(self, record: int, rng: np.random.Generator) -> Sample:
        """Describe the sample of a line."""
        entry, bucket = self.records.entry(record), self.records.bucket(record)
        read, caption = partial(self._image, entry, bucket), partial(_infinity_caption, entry)
        return self.recipe.describe(entry, bucket, read, caption, rng)

    @override
    def feature_identity(self, record: int) -> Sequence[Any]:
        entry = or_error(self.records.entry, record)
        return () if isinstance(entry, BadSampleError) else _identity_of(entry, self.storage.rules)

    @override
    def identity_indexes(self) -> Sequence[PackedIndex]:
        return self.records.indexes()

    def _image(self, entry: JsonlEntry, bucket: Bucket) -> SourceImage:
        path = self.records.path_of(entry)
        image = self.recipe.open(self.storage.read_sample(path), bucket, entry.ratio)
        height, width = size_of(image)
        ratios = [height / width]
        if self.storage.reduced_jpeg:  # It rounds each side up.
            ratios += [(height - 1) / width, height / max(width - 1, 1)]
        if math.isnan(entry.ratio) and bucket not in self.records.buckets_for(ratios):
            remedy = "give its line an `h_div_w`, or touch the JSONL file to index it again"
            raise BadSampleError(path, "image changed since indexing", remedy)
        return image


@dataclass(frozen=True)
class AspectGrouping(Grouping):
    """Gives each row the nearest bucket. With `patches` it must be at least as large as that.

    The images in `low_quality_roots` are no targets, even if they lie in the targets' folder.
    """

    buckets: tuple[Bucket, ...]
    patches: bool
    low_quality_roots: tuple[str, ...] = ()

    def groups(self) -> Sequence[Group]:
        """List the buckets."""
        return as_groups(self.buckets)

    def assign(self, source: Source) -> Array:
        """Return each row's bucket."""
        return nearest(self.buckets, source.packed["ratios"])

    def misfits(self, source: Source, numbers: Array) -> Iterator[tuple[str, Array]]:
        """Mark the low-quality images, and those that hold no patch."""
        if self.low_quality_roots and isinstance(source, FolderSource):
            yield LOW_QUALITY, low_quality_among(source, self.low_quality_roots)
        if self.patches:
            sizes = [bucket.size for bucket in self.buckets]
            yield "images smaller than their patch", source.smaller_than(sizes, numbers)


class AspectDataset(_RecipeDataset, SourceDataset):
    """The rows of any source."""

    def __init__(self, selection: Selection, settings: Settings) -> None:
        super().__init__(selection, settings.sync_buckets)
        source, self.buckets = self.source, settings.buckets
        if settings.reads_images:
            source.check_files()
        if not len(self):  # The DataModule says why.
            return
        if isinstance(source, LooseSource):
            rows = list(map(self.row, evenly_spaced(len(self), _PAIRS_TRIED)))
            examples, path_of = list(map(self._entry, rows)), lambda n: source.path(rows[n])
            self.recipe = AspectRecipe(self.storage, settings, examples, path_of)
        elif settings.latents or settings.text_features or settings.low_quality_root:
            raise LitDataError(
                "`latents`, `text_features` and `low_quality_root` go by the images' paths, which "
                f"the rows of {source} ({source.kind}) do not have. Give a folder or a table."
            )
        else:
            self.recipe = AspectRecipe(self.storage, settings, [], str)
        self.notes |= self.recipe.notes

    def describe(self, record: int, rng: np.random.Generator) -> Sample:
        """Describe the sample of a row."""
        row, bucket = self.row(record), self.buckets[self.group_number(record)]
        entry, source = self._entry(row), self.source

        def read() -> SourceImage:
            return self.recipe.open(source.read(row), bucket, source.ratio(row), source.size(row))

        def caption(draws: AspectDraws) -> str:
            if entry.long or entry.short:
                return _infinity_caption(entry, draws)
            return source.caption(row, draws.caption)

        return self.recipe.describe(entry, bucket, read, caption, rng)

    @override
    def feature_identity(self, record: int) -> Sequence[Any]:
        entry = self._entry(self.row(record))
        return (
            _identity_of(entry, self.storage.rules)
            if entry.long or entry.short
            else super().feature_identity(record)
        )

    def _entry(self, row: Row) -> JsonlEntry:
        """Describe a row as a line. Only one with Infinity's own captions has any here."""
        source, texts = self.source, [None] * 3
        if isinstance(source, InfinitySource) and not source.options.caption:
            texts = list(map(row.cells.get, (*INFINITY_CAPTIONS, "long_caption_type")))
        if not isinstance(source, LooseSource):
            return entry_of(source.name_of(row), math.nan, *texts)
        return entry_of(source.relative_path(source.file_of(row.shard), row.file), math.nan, *texts)


def _identity_of(entry: JsonlEntry, rules: Rules) -> Sequence[Any]:
    """It is the same in both datasets, as adding `filters` leads from one to the other."""
    path = (bare_url if rules.has_public_ids else unsigned)(entry.image_path)
    return path, entry.long, entry.short, entry.is_prompt


def _infinity_caption(entry: JsonlEntry, draws: AspectDraws) -> str:
    return choose_caption(entry, draws.short, draws.length)
