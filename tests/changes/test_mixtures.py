"""A mixture's weights change, on a schedule or at a resume, and its sources come and go."""

from collections import Counter
from functools import partial

import pytest

from lit_data import LitDataError, LitDataWarning, MixedDataModule, QuadrupedDataModule
from lit_data.testing import write_quadruped_data
from tests.changes.support import RowData, ids_in, rows_of, stint
from tests.contract.training import check_resumes, fit, seen
from tests.support import digests
from tests.toy import ToyData

SCHEDULE = {7: {"low": 0, "high": 1}, 15: {"low": 3, "high": 1}}


def mixture(weights=None, names=("low", "high"), synced=False, **arguments):
    sources = {name: RowData(rows_of(40, name, 2), "all", synced) for name in names}
    return MixedDataModule(sources, weights, **arguments)


def own_batches(batches, name):
    return [batch["sample_id"] for batch in batches if batch["source"] == name]


def assert_each_goes_on(batches):
    """Each source's batches are the first ones that it gives in any mixture."""
    plain, _ = stint(mixture, None, 400)
    for name in ("low", "high"):
        own = own_batches(batches, name)
        assert len(own) > 1
        assert own == own_batches(plain, name)[: len(own)]


def test_a_schedule_changes_the_weights_at_its_steps():
    batches, _ = stint(partial(mixture, [1, 0], schedule=SCHEDULE), None, 95)
    sources = [batch["source"] for batch in batches]
    assert sources[:15] == ["low"] * 7 + ["high"] * 8
    assert Counter(sources[15:]) == {"low": 60, "high": 20}
    assert_each_goes_on(batches)


@pytest.mark.parametrize("synced", [False, True])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_scheduled_run_resumes_at_any_step(ranks, synced):
    make = partial(mixture, schedule=SCHEDULE, synced=synced)
    whole, _ = stint(make, None, 45, ranks)
    for step in (6, 7, 8, 15, 40):
        rest, _ = stint(make, stint(make, None, step, ranks)[1], 45 - step, ranks)
        assert digests(rest) == digests(whole[step * ranks :])


def toys(**arguments):
    sources = {"low": ToyData((8,)), "high": ToyData((5, 6), synced=True)}
    return MixedDataModule(sources, [2, 1], schedule=SCHEDULE, **arguments)


def test_a_trainer_resumes_a_schedule_and_batch_at_follows_it(tmp_path):
    check_resumes(partial(toys, num_workers=1), {"max_epochs": 3}, tmp_path)
    model, _ = fit(toys(), {"max_epochs": 3})
    assert len(model.trained) == 3 * len(toys().train_dataloader())
    assert [seen(toys().batch_at(step)) for step in range(len(model.trained))] == model.trained


def test_other_weights_at_a_resume_are_the_same_thing():
    scheduled, _ = stint(partial(mixture, schedule={9: [1, 3]}), None, 60)
    before, state = stint(mixture, None, 9)
    after, _ = stint(partial(mixture, [1, 3]), state, 51)
    assert digests(before + after) == digests(scheduled)


def test_a_source_that_leaves_and_comes_back_goes_on_where_it_stood(caplog):
    first, state = stint(partial(mixture, [1, 1]), None, 9)
    second, state = stint(partial(mixture, [1, 1], ("other", "high")), state, 9)
    assert "Source 'low' has left the mixture. Source 'other' has joined" in caplog.text
    third, _ = stint(partial(mixture, [1, 1]), state, 50)
    assert_each_goes_on(first + second + third)


@pytest.mark.parametrize("window", [None, 2])
def test_rows_that_move_to_a_bucket_in_an_earlier_pass_are_not_repeated_in_it(window):
    def make(rows):
        return MixedDataModule([RowData(rows, window, True), RowData(rows_of(30, "b"))], [3, 1])

    rows = [row._replace(bucket=int(n % 4 == 0)) for n, row in enumerate(rows_of(44))]
    moved = [r._replace(bucket=1 - r.bucket) if n % 5 == 0 else r for n, r in enumerate(rows)]
    for steps in range(23, 36, 2):
        before, state = stint(partial(make, rows), None, steps)
        after, _ = stint(partial(make, moved), state, 20)
        assert max(Counter(ids_in(before + after, only_pass=0)).values()) == 1


def test_the_sources_of_a_list_are_known_by_their_arguments():
    def make(*names):
        return MixedDataModule([RowData(rows_of(20, name)) for name in names])

    before, state = stint(partial(make, "a", "b", "c"), None, 12)
    after, _ = stint(partial(make, "c", "b"), state, 20)
    seen = [name for name in ids_in(before) if name[0] != "a"]
    assert sorted(seen + ids_in(after, 0)) == sorted(f"{p}{n}" for p in "bc" for n in range(20))
    with pytest.raises(
        LitDataError, match=r"Cannot tell which .* \[0, 1\] .* give `sources` names"
    ):
        stint(partial(make, "d", "c"), state, 1)


def test_a_balanced_source_goes_on_unless_it_has_changed_itself(tmp_path):
    def make(count, size=1):
        animals = QuadrupedDataModule(root, image_size=8, mask_size=8, batch_size=size)
        return MixedDataModule({"animals": animals, "rows": RowData(rows_of(count))}, [1, 1])

    root = write_quadruped_data(tmp_path)
    whole, _ = stint(partial(make, 20), None, 80)
    before, state = stint(partial(make, 20), None, 9)
    after, _ = stint(partial(make, 30), state, 30)
    own, longer = (
        [ids for ids in own_batches(batches, "animals") if "horse" in ids[0]]
        for batches in (before + after, whole)
    )
    assert len(own) > 2
    assert own == longer[: len(own)]
    with pytest.warns(LitDataWarning, match="Source 'animals' cannot finish its pass"):
        after, _ = stint(partial(make, 20, size=2), state, 9)
    rows = ids_in((batch for batch in before + after if batch["source"] == "rows"), 0)
    assert len(rows) == len(set(rows))


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ([1, 2], "`schedule` must give weights by their first step"),
        ({-1: [1, 2]}, "`schedule` must give weights by their first step"),
        ({5: {"low": 1}}, r"`schedule\[5\]` needs one number for each"),
        ({5: [0, 0]}, r"`schedule\[5\]` needs a number above 0"),
    ],
)
def test_a_wrong_schedule_is_explained(schedule, message):
    with pytest.raises(LitDataError, match=message):
        mixture(schedule=schedule)


def test_weights_cannot_be_assigned_beside_a_schedule():
    with pytest.raises(LitDataError, match="would overrule"):
        mixture(schedule=SCHEDULE).weights = [1, 1]
