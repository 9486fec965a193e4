from collections import Counter

import pytest

from lit_data import LitDataError, LoaderOptions, SubjectPromptDataModule
from lit_data.testing import write_subject_data
from lit_data.testing.captioned import draw_items, write_table, write_webdataset
from tests.features.support import AUGMENTED, captioned, draws_in
from tests.sources.support import ids_of
from tests.support import digests


def draws(loader):
    return Counter(draw for batch in loader for draw in draws_in(batch))


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_each_variant_comes_once_across_the_ranks_in_equal_steps(table, ranks):
    data, found, steps = captioned(table, batch_size=4), Counter(), set()
    loader = data.sweep("train", 3)
    for rank in range(ranks):
        data.set_ranks(rank=rank, num_replicas=ranks)
        found += draws(loader)
        steps.add(len(loader))
    assert found == Counter((name, n) for name in ids_of(data) for n in range(3))
    assert len(steps) == 1


def test_it_depends_on_no_seed_worker_weight_or_dropout(table, tmp_path):
    expected = digests(captioned(table, **AUGMENTED).sweep("train", 2))
    other = captioned(table, seed=5, num_workers=2, caption_dropout=1, **AUGMENTED)
    assert digests(other.sweep("train", 2)) == expected
    items = [item._replace(columns={"w": 1 + n % 3}) for n, item in enumerate(draw_items(18))]
    weighted = captioned(write_table(tmp_path / "w", items), columns={"weight": "w"})
    assert set(draws(weighted.sweep("train")).values()) == {1}


def test_it_leaves_the_datamodule_as_it_was(table):
    options = {"caption_dropout": 0.5, "loader": LoaderOptions(uint8=True), **AUGMENTED}
    data = captioned(table, **options)
    data.setup("fit")
    list(data.sweep("train"))
    assert digests(data.train_dataloader()) == digests(
        captioned(table, **options).train_dataloader()
    )


def test_it_goes_through_the_shards_once_and_at_the_evaluation_batch_size(tmp_path):
    shards = write_webdataset(tmp_path, draw_items(36), 12)
    batches = list(captioned(shards, loader=LoaderOptions(eval_batch_size=4)).sweep("train"))
    assert {len(batch["sample_id"]) for batch in batches} == {4}
    tars = [name.partition(":")[0] for batch in batches for name in batch["sample_id"]]
    assert tars == sorted(tars)


def test_streamed_shards_are_swept_whole(tmp_path):
    shards = write_subject_data(tmp_path).shards
    options = {
        "streaming": True,
        "samples_per_shard": 2,
        "loader": LoaderOptions(steps_per_epoch=1),
    }
    streamed = SubjectPromptDataModule(shards, image_size=64, **options)
    found = draws(streamed.sweep("train"))
    assert found == Counter((n, 0) for n in ids_of(SubjectPromptDataModule(shards, image_size=64)))


def test_a_bad_sample_is_dropped_and_counted(table):
    data = captioned(table)
    names = ids_of(data)
    path = table.parent / names[3]
    path.write_bytes(path.read_bytes()[:800])
    assert {name for name, _ in draws(data.sweep("train"))} == set(names) - {names[3]}
    assert data.skipped.total() == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("val", 2), "Evaluation never augments"),
        (("train", -1), "`variants` must be an integer"),
        (("predict", 0), "`split` must be one of"),
        (("val", 0), "given no val data"),
    ],
)
def test_wrong_arguments_are_named(table, arguments, message):
    with pytest.raises(LitDataError, match=message):
        captioned(table).sweep(*arguments)
