"""Real files that are edited between a checkpoint and its resume.

A caption names each sample here, as its id may change.
"""

import random
import shutil
from collections import Counter
from functools import partial
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_data import (
    CaptionedDataModule,
    LitDataError,
    LitDataWarning,
    MixedDataModule,
    QuadrupedDataModule,
    TextToImageDataModule,
)
from lit_data.testing import write_quadruped_data, write_subject_data
from lit_data.testing.captioned import (
    Item,
    write_folder,
    write_imagefolder,
    write_parquet,
    write_webdataset,
)
from tests.changes.support import ids_in, stint
from tests.compatibility.runs import RESOLUTION
from tests.families.subject.support import STREAMING_WARNING, make_subject
from tests.features.support import Encoder, of_images, write
from tests.sources.support import ids_of, png, write_infinity, write_manifest
from tests.support import digests


def items(part, count=24, named=False):
    """Unless they are `named` after it, each part has the same names."""
    names = (f"{part if named else ''}{n:03}.png" for n in range(count))
    return [
        Item(name, png(n), f"{part} {n}", (16, 16), {"score": n % 4, "uid": f"{part}-{n}"})
        for n, name in enumerate(names)
    ]


def write_tar_of(folder, own):
    return write_webdataset(folder, own, per_shard=len(own)) / "00000.tar"


def write_parquet_of(folder, own):
    return write_parquet(folder, own, per_group=len(own)) / "train-00000.parquet"


def write_pipe(folder, own):
    return f"pipe:cat {write_webdataset(folder, own, len(own), sidecars=False)}/00000.tar"


WRITERS = {
    "folders": write_folder,
    "imagefolders": write_imagefolder,
    "tars": write_tar_of,
    "pipes": write_pipe,
    "parquet": write_parquet_of,
}


def make(data, **arguments):
    return CaptionedDataModule(data, **{"image_size": 16, "batch_size": 1} | arguments)


def captions(batches, only_pass=None):
    chosen = (batch for batch in batches if only_pass is None or batch["pass"] == only_pass)
    return [text for batch in chosen for text in batch["caption"]]


def resumed(data, state):
    data.load_state_dict(state)
    return data


def split_of(data):
    """The captions of a whole pass, and of the validation data."""
    records = data.dataset("train")
    trained = {records.row(n).caption(None) for n in range(len(records))}
    return trained, set(captions(data.val_dataloader()))


def begun(data, steps=10):
    seen = captions(islice(data.train_dataloader(), steps))
    return seen, data.state_dict()


def rest_of_pass(data, state):
    return captions(stint(lambda: data, state, 150)[0], only_pass=state["pass"])


@pytest.mark.parametrize("layout", WRITERS)
@settings(max_examples=3)
@given(seed=st.integers(0, 2**32))
def test_parts_come_and_go_and_nothing_is_repeated_lost_or_leaked(layout, seed, tmp_path_factory):
    rng, folder = random.Random(seed), tmp_path_factory.mktemp("parts")
    parts = {name: WRITERS[layout](folder / name, items(name)) for name in "abcd"}
    state, seen, held_out = None, Counter(), set()
    present = sorted(parts)
    for is_last in (False, False, False, True):
        before, present = set(present), rng.sample(sorted(parts), rng.randint(1, 3))
        if layout == "parquet" and state and set(present) - before:  # A swap would stop the run.
            present = sorted({*before, *present})
        filters = [("score", "<", rng.randint(3, 4))] * (layout != "folders")
        size, ranks = rng.randint(1, 2), rng.randint(1, 2)
        options = {"filters": filters, "batch_size": size, "shard_window": rng.choice([1, "all"])}
        module = partial(make, [parts[name] for name in present], val_fraction=0.25, **options)
        now, validated = split_of(resumed(module(), state) if state else module())
        assert now.isdisjoint(held_out := held_out | validated)
        batches, state = stint(module, state, 100 if is_last else 1, ranks)
        seen.update(captions(batches, only_pass=0))
        assert now.issuperset(captions(batches))
    assert max(seen.values()) == 1
    assert len(now - seen.keys()) < 4


@pytest.mark.parametrize("layout", WRITERS)
@pytest.mark.parametrize("moves", [False, True])
def test_a_second_part_leaves_both_splits_of_the_first_as_they_were(
    layout, moves, tmp_path, caplog
):
    first = WRITERS[layout](tmp_path / "old/b", items("b"))
    data = make(first, val_fraction=0.25)
    (trained, held_out), (seen, state) = split_of(data), begun(data)
    if moves:
        shutil.rmtree(tmp_path / "old")
    home = tmp_path / ("new" if moves else "old")
    both = [WRITERS[layout](home / name, items(name)) for name in "ab"]
    data = resumed(make(both, val_fraction=0.25), state)
    now, validated = split_of(data)
    assert (trained, held_out) == tuple({c for c in own if c[0] == "b"} for own in (now, validated))
    assert sorted(rest_of_pass(data, state)) == sorted(now - set(seen))
    (line,) = [line for line in caplog.messages if "has changed" in line]
    assert f"{len(now - trained)} records added and 0 removed. Pass 0 has seen 10 of" in line


@pytest.mark.parametrize("write_part", [write_folder, write_tar_of, write_manifest, write_infinity])
def test_records_are_known_by_their_names_in_a_rewritten_file(write_part, tmp_path):
    own = items("a", 30)
    seen, state = begun(make(write_part(tmp_path / "data", own[:24])))
    shutil.rmtree(tmp_path / "data")
    edited = own[:3:-1] if write_part is not write_manifest else own[4:]
    left = rest_of_pass(make(write_part(tmp_path / "data", edited)), state)
    assert sorted(left) == sorted({item.caption for item in edited} - set(seen))


def test_unfiltered_lines_are_known_by_their_images(tmp_path):
    own, module = (
        items("a", 30),
        partial(TextToImageDataModule, resolution=RESOLUTION, batch_size=1),
    )
    seen, state = begun(module(write_infinity(tmp_path / "data", own[:24])))
    shutil.rmtree(tmp_path / "data")
    left = rest_of_pass(module(write_infinity(tmp_path / "data", own[:3:-1])), state)
    assert sorted(left) == sorted({item.caption for item in own[4:]} - set(seen))


def test_tars_that_are_packed_anew_keep_their_records_and_splits(tmp_path):
    own = items("a", 48)
    data = make(write_webdataset(tmp_path / "old", own, 12), val_fraction=0.25)
    splits, (seen, state) = split_of(data), begun(data)
    data = resumed(make(write_webdataset(tmp_path / "new", own[::-1], 7), val_fraction=0.25), state)
    assert split_of(data) == splits
    assert sorted(rest_of_pass(data, state)) == sorted(splits[0] - set(seen))


def test_held_out_rows_are_found_under_other_keys(tmp_path):
    own = items("a", 48)
    data = make(write_webdataset(tmp_path / "data", own, 12), val_fraction=0.25)
    (_, held_out), (_, state) = split_of(data), begun(data)
    shifted = [item._replace(name=other.name) for item, other in zip(own[1:], own, strict=False)]
    data = make(write_webdataset(tmp_path / "data", shifted, 12), val_fraction=0.25)
    assert not split_of(data)[0].isdisjoint(held_out)
    assert split_of(resumed(data, state))[0].isdisjoint(held_out)


@pytest.mark.parametrize("layout", ["folders", "imagefolders", "tars"])
def test_edited_captions_leave_the_order_as_it_was(layout, tmp_path, caplog):
    data = make(WRITERS[layout](tmp_path, items("a")), val_fraction=0.25)
    batches = iter(data.train_dataloader())
    next(batches)
    state, rest = data.state_dict(), [batch["sample_id"] for batch in batches]
    data = resumed(make(WRITERS[layout](tmp_path, items("b")), val_fraction=0.25), state)
    assert [batch["sample_id"] for batch in data.train_dataloader()] == rest
    assert "has changed" not in caplog.text


def test_other_data_under_the_same_ids_is_new_and_an_edited_copy_is_not(tmp_path):
    seen, state = begun(make(write_webdataset(tmp_path / "a", items("a"))))
    other = rest_of_pass(make(write_webdataset(tmp_path / "b", items("b"))), state)
    assert sorted(other) == sorted(item.caption for item in items("b"))
    edited = [
        item._replace(caption="edited") if n % 2 else item for n, item in enumerate(items("a"))
    ]
    left = rest_of_pass(make(write_webdataset(tmp_path / "copy", edited)), state)
    assert len(left) == 24 - len(seen)


def test_a_recaptioned_copy_keeps_what_a_run_has_held_out(tmp_path):
    parts = [write_folder(tmp_path / "old" / name, items(name)) for name in "ab"]
    _, state = begun(make(parts[0], val_fraction=0.25))
    data = resumed(make(parts, val_fraction=0.25), state)
    held_out, (_, state) = set(ids_of(data, "val")), begun(data, 1)
    copies = [write_folder(tmp_path / "new" / name, items(name * 2)) for name in "ab"]
    assert held_out.isdisjoint(ids_of(resumed(make(copies, val_fraction=0.25), state)))


def test_a_new_row_of_a_held_out_image_is_held_out(tmp_path):
    def table(name, captions):
        rows = (
            f"{item.name},{item.caption} {n}\n" for item in items(name) for n in range(captions)
        )
        (path := write_folder(tmp_path / name, items(name)) / "t.csv").write_text(
            "image,text\n" + "".join(rows)
        )
        return path

    data = make(table("a", 1), val_fraction=0.25)
    held_out, (_, state) = ids_of(data, "val"), begun(data)
    data = resumed(make([table("a", 2), table("b", 1)], val_fraction=0.25), state)
    now = [name for name in ids_of(data, "val") if name[0] == "a"]
    assert now == [f"a/{name}{repeat}" for name in held_out for repeat in ("", "#2")]


@pytest.mark.filterwarnings("ignore:Training cannot go on")
@pytest.mark.parametrize("change", ["renamed", "reordered", "away while the seed changes"])
def test_a_mixtures_source_keeps_its_split(change, tmp_path):
    a, b, c = (write_folder(tmp_path / name, items(name)) for name in "abc")
    held = partial(make, val_fraction=0.25)
    _, held_out = split_of(held(a))
    first = [held(a), held(c)] if change == "reordered" else {"a": held(a), "c": held(c)}
    _, state = begun(MixedDataModule(first))
    if change.startswith("away"):
        _, state = begun(resumed(MixedDataModule({"c": held(c)}, seed=1), state), 1)
    later = {
        "renamed": lambda: MixedDataModule({"new": held([a, b])}),
        "reordered": lambda: MixedDataModule([held([c, b]), held([a, b])]),
    }.get(change, lambda: MixedDataModule({"a": held([a, b])}, seed=1))
    assert not held_out.isdisjoint(captions(stint(later, None, 90)[0]))
    assert held_out.isdisjoint(captions(stint(later, state, 150)[0]))


def test_a_checkpoint_without_a_list_stops_when_a_folder_goes(tmp_path):
    parts = [write_folder(tmp_path / name, items(name)) for name in "ab"]
    _, state = begun(make(parts, val_fraction=0.25))
    with pytest.raises(LitDataError, match="too old to say"):
        stint(partial(make, parts[0], val_fraction=0.25), state | {"data": []}, 1)


def rewrite(path, rows):
    table = pq.read_table(path)
    pq.write_table(table.take(pa.array(list(rows))), path, use_dictionary=False)


class TestParquet:
    @pytest.fixture
    def path(self, tmp_path):
        return write_parquet_of(tmp_path, items("a", 48))

    def test_rewritten_rows_count_as_new(self, path):
        other = write_parquet_of(path.parent / "other", items("b"))
        seen, state = begun(make([path, other]), 30)
        rewrite(path, [*range(20), 21, 20, *range(22, 48)])
        every = {item.caption for item in items("a", 48) + items("b")}
        left = rest_of_pass(make([path, other]), state)
        assert sorted(left) == sorted(every - {text for text in seen if text[0] == "b"})

    def test_a_copy_or_another_caption_column_is_no_rewrite(self, path, caplog):
        data = make(path, val_fraction=0.25)
        batches = iter(data.train_dataloader())
        next(batches)
        state, rest = data.state_dict(), [batch["sample_id"] for batch in batches]
        (folder := path.parent / "copy").mkdir()
        data = make(shutil.copy(path, folder), val_fraction=0.25, columns={"caption": "uid"})
        assert [batch["sample_id"] for batch in resumed(data, state).train_dataloader()] == rest

    def test_rows_with_ids_are_known_again(self, path):
        module = partial(make, path, val_fraction=0.25, columns={"id": "uid"})
        (trained, _), (seen, state) = split_of(module()), begun(module())
        rewrite(path, range(47, 0, -1))
        assert sorted(rest_of_pass(module(), state)) == sorted(trained - {*seen, "a 0"})

    def test_a_deleted_row_moves_none_into_training(self, path):
        data = make(path, val_fraction=0.25)
        (trained, held_out), (_, state) = split_of(data), begun(data)
        deleted = min(int(text[2:]) for text in trained)
        rewrite(path, (row for row in range(48) if row != deleted))
        data = make(path, val_fraction=0.25)
        assert len(split_of(data)[0] & held_out) > len(held_out) / 2
        assert split_of(resumed(data, state)) == (trained - {f"a {deleted}"}, held_out)

    @pytest.mark.parametrize("name", ["train-00000.parquet", "renamed.parquet"])
    def test_it_stops_where_it_cannot_tell(self, tmp_path, name):
        alike = [item._replace(caption="A photo.") for item in items("a", 48)]
        path = write_parquet_of(tmp_path, alike)
        _, state = begun(make(tmp_path, val_fraction=0.25))
        rewrite(path, range(1, 48))
        path.rename(tmp_path / name)
        data = resumed(make(tmp_path, val_fraction=0.25), state)
        with pytest.raises(LitDataError, match=f"Cannot tell .* {name}:0: .*Put the earlier file"):
            data.train_dataloader()
        assert len(data.val_dataloader())

    def test_files_are_swapped_in_two_resumes(self, path):
        stays, new = (write_parquet_of(path.parent / name, items(name)) for name in "bc")
        module = partial(make, val_fraction=0.25)
        _, state = begun(module([path, stays]))
        with pytest.raises(LitDataError, match="remove them in one resume"):
            stint(partial(module, [stays, new]), state, 1)
        _, state = stint(partial(module, [stays]), state, 1)
        assert any(text[0] == "c" for text in rest_of_pass(module([stays, new]), state))

    def test_a_checkpoint_without_a_list_stops_only_if_the_data_has_changed(self, path):
        _, state = begun(make(path, val_fraction=0.25))
        state |= {"data": []}
        assert len(list(resumed(make(path, val_fraction=0.25), state).train_dataloader()))
        rewrite(path, range(5, 48))
        with pytest.raises(LitDataError, match="too old to say which samples it held out"):
            next(iter(resumed(make(path, val_fraction=0.25), state).train_dataloader()))


@pytest.mark.parametrize("fraction", [0, 0.1, 0.5])
def test_another_val_fraction_gives_nothing_back_to_training(fraction, tmp_path):
    folder = write_folder(tmp_path, items("a", 48))
    data = make(folder, val_fraction=0.25)
    (trained, _), (_, state) = split_of(data), begun(data)
    fresh = set(captions(make(folder, val_fraction=fraction).train_dataloader()))
    later, _ = stint(partial(make, folder, val_fraction=fraction), state, 100)
    assert set(captions(later, only_pass=1)) == trained & fresh


@pytest.mark.parametrize("change", [{"buckets": ["1:1"]}, {"upscale": False}])
def test_other_buckets_or_upscaling(change, tmp_path):
    sizes = [(32, 32), (48, 24), (8, 8)]
    own = [
        item._replace(content=png(n, sizes[n % 3]), size=sizes[n % 3])
        for n, item in enumerate(items("a", 36))
    ]
    module = partial(make, write_webdataset(tmp_path, own), shard_window=2)
    seen, state = begun(module(upscale=True))
    changed = partial(module, **{"upscale": True} | change)
    whole = set(captions(changed().train_dataloader()))
    assert sorted(rest_of_pass(changed(), state)) == sorted(whole - set(seen))


@pytest.mark.parametrize("load_images", [True, False])
def test_a_store_that_grows(load_images, tmp_path):
    def sweep():
        write(
            make(tmp_path / "data", val_fraction=0.25),
            store,
            ("train", "val"),
            model=Encoder(of_images),
        )
        return make(tmp_path / "data", val_fraction=0.25, features=store, load_images=load_images)

    own, store = items("a", 48), tmp_path / "store"
    write_webdataset(tmp_path / "data", own[:24])
    seen, state = begun(sweep())
    write_webdataset(tmp_path / "data", own)
    whole = set(captions(sweep().train_dataloader()))
    data = sweep()
    if not load_images:
        shutil.rmtree(tmp_path / "data")
    assert sorted(rest_of_pass(data, state)) == sorted(whole - set(seen))


def test_a_store_that_was_divided_anew_is_refused_until_the_run_sweeps_it(tmp_path):
    store, parts = tmp_path / "store", [write_folder(tmp_path / n, items(n)) for n in "ab"]
    data = make(parts[0], val_fraction=0.25)
    (_, held_out), (_, state) = split_of(data), begun(data)
    module = partial(make, parts, val_fraction=0.25)
    write(module(), store, ("train", "val"), model=Encoder(of_images))
    with pytest.raises(LitDataError, match="training samples that this run has held out"):
        resumed(module(features=store, load_images=False), state).train_dataloader()
    write(resumed(module(), state), store, ("train", "val"), model=Encoder(of_images))
    later, _ = stint(partial(module, features=store, load_images=False), state, 80)
    assert held_out.isdisjoint(captions(later))


@pytest.mark.filterwarnings(STREAMING_WARNING, "ignore:Training cannot go on")
@pytest.mark.parametrize("streaming", [False, True])
def test_subject_shards_keep_their_splits(streaming, tmp_path):
    def shards(data, split):
        return set(data.dataset(split).shards.names())

    folder = write_subject_data(tmp_path, shards=9, accepted=3).shards
    last = sorted(folder.iterdir())[:3]
    spare = [shutil.move(path, tmp_path) for path in last]
    options = {"splits": (0.5, 0.3, 0.2), "batch_size": 1, "loader": {"steps_per_epoch": 99}}
    module = partial(make_subject, folder, streaming=streaming, seed=1, **options)
    data = module()
    before = {split: shards(data, split) for split in ("train", "val", "test")}
    seen, state = stint(lambda: data, None, 4)
    for path in spare:
        shutil.move(path, folder)
    assert not shards(module(), "train").isdisjoint(before["val"] | before["test"])
    data = resumed(module(), state)
    assert all(own <= shards(data, split) for split, own in before.items())
    if not streaming:
        left = ids_in(stint(module, state, 30)[0], only_pass=0)
        assert sorted(left) == sorted(set(ids_of(data)) - set(ids_in(seen)))


class TestQuadrupeds:
    @pytest.fixture
    def root(self, tmp_path):
        return write_quadruped_data(tmp_path, few_shot_images=8)

    @staticmethod
    def make(root, **arguments):
        return QuadrupedDataModule(root, image_size=8, mask_size=8, batch_size=1, **arguments)

    @staticmethod
    def add_an_image(root):
        folder = next(path.parent for path in sorted(root.rglob("*_rgb.png")) if "few" in str(path))
        stem = max(path.name for path in folder.glob("*_rgb.png")).removesuffix("rgb.png")
        for path in list(folder.glob(f"{stem}*")):
            shutil.copy(path, path.with_name(path.name.replace(stem, "9" * 9 + "_")))

    def test_a_new_last_image_gives_no_other_to_training(self, root):
        module = partial(self.make, root, mode="few_shot", val_images=2)
        held_out, (seen, state) = set(ids_of(module(), "val")), stint(module, None, 3)
        self.add_an_image(root)
        assert not held_out.isdisjoint(ids_of(module()))
        data = resumed(module(), state)
        assert held_out < set(ids_of(data, "val"))
        left = ids_in(stint(module, state, 40)[0], only_pass=0)
        assert sorted(left) == sorted(set(ids_of(data)) - set(ids_in(seen)))

    def test_balanced_categories_start_the_next_pass(self, root):
        _, state = stint(partial(self.make, root, val_images=0), None, 3)
        self.add_an_image(root)
        with pytest.warns(LitDataWarning, match="start of pass 1"):
            stint(partial(self.make, root, val_images=0), state, 1)

    def test_a_sequence_that_gave_its_window_gives_no_other(self, root):
        options = {"skip_start": 0, "min_sequence_length": 1, "few_shot": False}
        module = partial(
            self.make, root, mode="sequence", windows="random", num_frames=2, **options
        )
        seen, state = stint(partial(module, skip_end=0), None, 1)
        whole = ids_in(stint(partial(module, skip_end=1), None, 20)[0], only_pass=0)
        left = ids_in(stint(partial(module, skip_end=1), state, 20)[0], only_pass=0)
        sequences = [
            sorted(n.rpartition("/")[0] for n in own) for own in (whole, left + ids_in(seen))
        ]
        assert sequences[0] == sequences[1]


def test_later_passes_are_those_of_a_fresh_run(tmp_path):
    parts = [write_tar_of(tmp_path / name, items(name)) for name in "abc"]
    module = partial(make, batch_size=2, shard_window=2, flip=True, num_workers=2)
    _, state = begun(module(parts[:2]))
    loaders = resumed(module(parts), state).train_dataloader(), module(parts).train_dataloader()
    assert [len(list(loader)) for loader in loaders] == [26, 36]
    assert digests(loaders[0]) == digests(loaders[1])
