"""Making a DataModule's sweep, from a copy of it whose records are turned into their variants."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from lit_data.features.datasets import SweptDataset
from lit_data.features.sweep import SweepDataset, SweepLoader, SweepPart, SweepSampler
from lit_data.loading.workers import torch_arguments
from lit_data.modules.recipes import as_json
from lit_data.modules.splits import Split, Splits
from lit_data.modules.stored_features import store_name


def sweep_loader(
    splits: Splits,
    split: Split,
    variants: int,
    rules: Mapping[str, int] | None = None,
    min_sizes: Mapping[str, list[int]] | None = None,
) -> SweepLoader:
    """Return a new loader of a split's variants, whatever features are given.

    By a store's name, `rules` gives the version that it was begun with, and `min_sizes` says how
    its rare buckets are merged, in place of the batch size. By default the rules are those of the
    DataModule's own `features`, so that a new store can be used beside them.
    """
    swept, parts = _bare_copy(splits), list[SweepPart]()
    for source, member in swept.readers().items():
        name = store_name(member.swept_as(split), source)
        member.features.min_sizes = (min_sizes or {}).get(name)
        beside = splits.readers()[source].features.stored_rules(member.data.storage)
        member.features.rules = (rules or {}).get(name, beside)
        if source is None or split == "train" or member.data.dataset(split) is not None:
            member.built[split] = records = SweptDataset(member.records(split), variants)
            first = sum(len(part.records) for part in parts)
            parts.append(_part_of(member, split, name, records, first))

    # A Trainer that is given a loader does not call the hook that would finish its batches.
    options = vars(swept.data)["loader"] = replace(
        splits.data.loader, uint8=False, device_transforms=False, persistent_workers=False
    )
    dataset = SweepDataset(
        swept.records(split), swept.layout(split), swept.transform(split), options
    )
    remake = partial(sweep_loader, splits, split, variants, rules=rules, min_sizes=min_sizes)
    groups, sizes = dataset.records.groups(), swept.batch_sizes(split)
    return SweepLoader(
        dataset,
        sampler=SweepSampler(splits.link, groups, sizes, options.pad_evaluation, parts, remake),
        skip_counter=splits.skip_counters[split],
        **torch_arguments(options, splits.data.num_workers),
    )


def needs_own_sweep(splits: Splits, split: Split) -> bool:
    """Tell whether a split has data, for which no other split's features serve."""
    members = _bare_copy(splits).members()
    return any(each.swept_as(split) == split and each.data.dataset(split) for each in members)


def _bare_copy(splits: Splits) -> Splits:
    swept = splits.for_ranks(splits.link.fixed_ranks)
    swept.drop_features()
    return swept


def _part_of(
    member: Splits, split: Split, name: str, records: SweptDataset, first: int
) -> SweepPart:
    if listing := member.data._lit_listing(split):
        listing = listing._replace(selection=as_json(listing.selection))
    recipe = partial(member.recipe, records.variants > 0)
    return SweepPart(name, records, first, recipe, listing)
