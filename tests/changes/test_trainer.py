"""Changed data under a Trainer, and in `batch_at`."""

from collections import Counter
from functools import partial
from itertools import islice

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_data import LitDataError, LitDataWarning, MixedDataModule
from lit_data.testing.captioned import write_folder
from tests.changes.support import RowData, Rows, rows_of, stint
from tests.changes.test_files import items, make
from tests.contract.ranks import fork_server, on_ranks
from tests.contract.suite import ids_in as trained_ids
from tests.contract.training import Probe, SaveEverywhere, fit, seen
from tests.sources.support import ids_of
from tests.toy import ToyData


@pytest.mark.parametrize("sizes", [(30,), (14,), (9, 15)])
def test_every_checkpoint_finishes_its_epoch_with_what_is_left(sizes, tmp_path):
    saver = SaveEverywhere(tmp_path)
    whole, _ = fit(ToyData((20,)), {"max_epochs": 1}, callbacks=[saver])
    fresh, _ = fit(ToyData(sizes, batch_size=1), {"max_epochs": 2})
    for stop in saver.stops:
        model, _ = fit(ToyData(sizes, batch_size=1), {"max_epochs": 2}, stop.path)
        left = set(trained_ids(fresh.trained)) - set(trained_ids(whole.trained[: stop.batches]))
        rest, last = model.trained[: -sum(sizes)], model.trained[-sum(sizes) :]
        assert sorted(trained_ids(rest)) == (sorted(left) if stop.batches < 10 else []), stop
        assert last == fresh.trained[sum(sizes) :], stop


def test_data_that_is_all_new_gives_a_whole_epoch(tmp_path):
    saver = SaveEverywhere(tmp_path)
    old, new = (write_folder(tmp_path / n, items(n, 6, named=True)) for n in "ab")
    fit(make(old), {"max_epochs": 1}, callbacks=[saver])
    model, _ = fit(make(new), {"max_epochs": 2}, saver.stops[2].path)
    assert Counter(trained_ids(model.trained)) == dict.fromkeys(ids_of(make(new)), 2)


def test_a_loader_without_its_datamodule_keeps_the_split_too(tmp_path):
    parts = [write_folder(tmp_path / n, items(n)) for n in "ab"]
    first = make(parts[0], val_fraction=0.25)
    loader = first.train_dataloader()
    list(islice(loader, 3))
    later = make(parts, val_fraction=0.25, num_workers=1).train_dataloader()
    next(iter(later))
    later.load_state_dict(loader.state_dict())
    trained = {name for batch in (*later, *later) for name in batch["sample_id"]}
    assert {f"a/{name}" for name in ids_of(first)} == {name for name in trained if name[0] == "a"}


@pytest.mark.slow
def test_spawned_workers_get_what_was_seen():
    _, state = stint(partial(ToyData, (20,)), None, 4)
    options = {"num_workers": 2, "loader": {"multiprocessing_context": fork_server()}}
    own, spawned = (stint(partial(ToyData, (30,), **each), state, 20)[0] for each in ({}, options))
    assert list(map(seen, own)) == list(map(seen, spawned))


def test_batch_at_gives_the_batches_of_the_resumed_run(tmp_path):
    saver, later = SaveEverywhere(tmp_path / "a"), SaveEverywhere(tmp_path / "b")
    fit(ToyData((20,)), {"max_steps": 4}, callbacks=[saver])
    path = next(stop.path for stop in saver.stops if stop.batches == 4)
    model, _ = fit(ToyData((30,)), {"max_steps": 20}, path, callbacks=[later])
    data = ToyData((30,))
    assert [seen(data.batch_at(step, checkpoint=path)) for step in range(4, 20)] == model.trained
    assert seen(data.batch_at(checkpoint=later.stops[0].path)) == model.trained[1]
    with pytest.raises(LitDataError, match="Step 2 comes before the checkpoint"):
        data.batch_at(2, checkpoint=path)


def test_all_ids_are_compared(caplog):
    rows = rows_of(3000)
    _, state = stint(partial(RowData, rows, batch_size=100), None, 1)
    rows[1], rows[2] = rows[2], rows[1]  # The fingerprint covers neither.
    _, later = stint(partial(RowData, rows, batch_size=100), state, 1)
    assert later["fingerprint"] == state["fingerprint"]
    assert "The training data has changed" in caplog.text


def test_a_users_fingerprint_tells_of_other_records_under_the_same_ids(monkeypatch):
    make = partial(RowData, rows_of(20))
    monkeypatch.setattr(Rows, "fingerprint", lambda self: "first", raising=False)
    _, state = stint(make, None, 3)
    monkeypatch.setattr(Rows, "fingerprint", lambda self: "second")
    with pytest.warns(LitDataWarning, match="data was first and is now second"):
        assert stint(make, state, 1)[0][0]["pass"] == 1


def fit_on_ranks(parts, size, weights, ranks, steps, checkpoint, folder):
    sources = {"photos": make(parts, val_fraction=0.25, batch_size=size), "toy": ToyData((200,))}
    data, model = MixedDataModule(sources, weights), Probe()
    saver = ModelCheckpoint(folder, filename="last", every_n_train_steps=steps, save_top_k=-1)
    options = {"max_steps": steps, "limit_val_batches": 0, "devices": ranks, "strategy": "ddp"}
    fit(data, options | {"enable_checkpointing": True}, checkpoint, [saver], model)
    return trained_ids(model.trained), ids_of(sources["photos"]), ids_of(sources["photos"], "val")


@pytest.mark.slow
def test_a_chain_of_changes_on_real_ranks(tmp_path):
    def full(names):  # One folder's ids lack its name.
        return [name if "/" in name or "toy" in name else f"a/{name}" for name in names]

    a, b, c = (write_folder(tmp_path / name, items(name, 32)) for name in "abc")
    stints = [([a], 2, [1, 1], 2, 6), ([b, a], 1, [1, 2], 3, 14), ([c, a], 3, [1, 0], 2, 30)]
    checkpoint, photos, toys, held_out = None, [], [], set()
    for number, (parts, size, weights, ranks, steps) in enumerate(stints):
        folder = tmp_path / str(number)
        arguments = parts, size, weights, ranks, steps, checkpoint, folder
        results = on_ranks(fit_on_ranks, *arguments, world_size=ranks)
        checkpoint, (_, present, validated) = folder / "last.ckpt", results[0]
        held_out.update(full(validated))
        by_rank = [
            [full(own)[n : n + size] for n in range(0, len(own), size)] for own, *_ in results
        ]
        in_order = [name for step in zip(*by_rank, strict=True) for own in step for name in own]
        toys += [name for name in in_order if "toy" in name]
        if number < 2:
            photos += [name for name in in_order if "toy" not in name]
    left = set(present) - set(photos)
    assert min(map(len, (toys, photos, left))) > 12
    whole_batches = len(left) // 3 * 3
    assert set(in_order[:whole_batches]) <= left
    assert max(Counter(photos + toys + in_order[:whole_batches]).values()) == 1
    assert held_out.isdisjoint(photos + in_order)
