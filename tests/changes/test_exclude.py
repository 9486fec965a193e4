"""`exclude` on real files. The loader's contract checks it for every DataModule."""

import json
from functools import partial

import pytest

from lit_data import (
    LitDataError,
    LitDataWarning,
    LoaderOptions,
    MixedDataModule,
    TextToImageDataModule,
)
from lit_data.testing.captioned import write_folder, write_webdataset
from tests.changes.support import stint
from tests.changes.test_files import items, make, rewrite, write_parquet_of
from tests.compatibility.runs import RESOLUTION
from tests.features.support import Encoder, encoded_ids, of_images, write
from tests.sources.support import LAYOUTS, ids_of, write_infinity
from tests.support import digest, run_cli
from tests.toy import ToyData


def slots(batches):
    return [
        (name, digest([value[n] for value in batch.values() if hasattr(value, "shape")]))
        for batch in batches
        for n, name in enumerate(batch["sample_id"])
    ]


def assert_only_they_are_replaced(before, after, excluded):
    assert excluded & {name for name, _ in before}
    for old, new in zip(before, after, strict=True):
        assert new[0] not in excluded
        assert new == old or old[0] in excluded


def test_bad_samples_keep_their_replacements_and_excluded_ones_are_never_read():
    bad, excluded = {1, 4, 9}, {f"toy-{n}" for n in (0, 5, 7)}
    module = partial(ToyData, (12,), batch_size=6, loader={"max_bad_fraction": 1})
    before = slots(stint(partial(module, bad=bad), None, 40)[0])
    data = module(bad=bad | {0, 5, 7}, exclude=excluded)
    assert_only_they_are_replaced(before, slots(stint(lambda: data, None, 40)[0]), excluded)
    strict = ToyData(bad={0}, exclude=["toy-0"], loader={"on_error": "raise"})
    assert len(list(strict.train_dataloader())) == 10
    assert not strict.skipped


def test_ranks_that_share_a_batch_replace_as_one_would():
    module = partial(
        ToyData,
        (12,),
        bad={1, 9},
        exclude=["toy-0", "toy-5", "toy-7"],
        loader={"max_bad_fraction": 1},
    )
    _, state = stint(partial(module, batch_size=6), None, 1)
    whole, _ = stint(partial(module, batch_size=6), state, 20)
    halves, _ = stint(partial(module, batch_size=3), state, 20, ranks=2)
    assert slots(halves) == slots(whole)


def test_excluding_much_is_no_fault_and_excluding_all_is_explained():
    data = ToyData((300,), exclude=[f"toy-{n}" for n in range(150)], bad=range(150))
    assert len(list(data.train_dataloader())) == 150
    data = ToyData((6,), (6,), exclude=[f"toy-{n}" for n in range(6)])
    with pytest.raises(LitDataError, match="all 6 records tried are in `exclude`"):
        next(iter(data.train_dataloader()))
    with pytest.raises(LitDataError, match="names every sample of the val data"):
        data.val_dataloader()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layouts_ids_are_found(layout, tmp_path):
    own = [
        item._replace(name=f"{'sub/' * (n % 2)}{item.name}") for n, item in enumerate(items("a"))
    ]
    path = LAYOUTS[layout](tmp_path, own)
    every = ids_of(make(path))
    data = make(path, val_fraction=0.5, exclude=every[::3])
    evaluated = [name for batch in data.val_dataloader() for name in batch["sample_id"]]
    assert evaluated == [name for name in ids_of(data, "val") if name not in every[::3]]
    assert sum(int(split.notes["excluded"][0]) for split in list(data.summary().values())[:2]) == 8


def test_lines_are_found_by_their_numbers(tmp_path):
    folder = write_infinity(tmp_path, items("a"))
    (first := min(folder.rglob("*.jsonl"))).with_name("z.jsonl").write_text(first.read_text())
    first.with_name("zz.jsonl").touch()
    module = partial(TextToImageDataModule, folder, resolution=RESOLUTION)
    every = ids_of(module())
    excluded = {every[0], every[-1], "z.jsonl:1"}
    data = module(exclude=[*excluded, "z.jsonl:0", "z.jsonl:" + "9" * 18, "z.jsonl:01"])
    with pytest.warns(LitDataWarning, match="3 of the ids to `exclude` match no sample"):
        swept = [name for batch in data.sweep() for name in batch["sample_id"]]
    assert sorted(swept) == sorted(set(every) - excluded)


def test_one_of_several_rows_of_a_file(tmp_path):
    write_folder(tmp_path, items("a", 2))
    (tmp_path / "t.csv").write_text("image,text\n000.png,a\n000.png,b\n001.png,c\n")
    data = make(tmp_path / "t.csv", val_data=None, exclude=["000.png#2"])
    assert [batch["caption"] for batch in data.sweep()] == [["a"], ["c"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_as_preview_prints_it(encoding, tmp_path):
    (path := tmp_path / "ids.txt").write_bytes("  toy-1\r\n\r\ntoy-3 \r\n".encode(encoding))
    data = ToyData(exclude=path)
    assert data.summary()["train"].notes["excluded"] == "2 of these"
    assert data.hparams["exclude"] == str(path)


@pytest.mark.parametrize("line", ['{"sample_id": "toy-3",}', '"sample_id": "toy-3",'])
def test_a_spoilt_line_of_check_is_refused(line, tmp_path):
    (path := tmp_path / "faults.jsonl").write_text(f'{{"sample_id": "toy-1"}}\n{line}\n')
    with pytest.raises(LitDataError, match=r"faults\.jsonl, line 2: .*must be an id"):
        ToyData(exclude=path).train_dataloader()


def test_the_file_of_check(tmp_path):
    train, val = (write_webdataset(tmp_path / name, items(name, 12)) for name in ("a", "b"))
    broken = items("a", 12)
    write_webdataset(train, [broken[0]._replace(content=b"spoilt"), *broken[1:]])
    out, given = tmp_path / "faults.jsonl", ["--data=CaptionedDataModule", "--workers=0"]
    given += [f"--data.data={train}", f"--data.val_data={val}", "--data.image_size=16"]
    with pytest.raises(SystemExit):
        run_cli("check", *given, f"--out={out}")
    assert json.loads(out.read_text())["sample_id"] == "00000.tar:000"
    run_cli("check", *given, f"--data.exclude={out}")
    data = make(train, val_data=val, exclude=out, loader=LoaderOptions(on_error="raise"))
    assert len(list(data.train_dataloader())) == len(list(data.val_dataloader())) == 12
    with pytest.raises(SystemExit, match="would overwrite"):
        run_cli("check", *given, f"--data.exclude={out}", f"--out={out}")
    assert out.read_text()


@pytest.mark.parametrize("use", ["train_dataloader", "val_dataloader", "sweep", "setup"])
def test_an_id_that_matches_nothing_is_warned_of_once(use):
    data = ToyData(exclude=["toy-20", "toy-3", "tyo-4"])
    with pytest.warns(LitDataWarning, match=r"1 of the ids to `exclude` match no sample.*tyo-4"):
        getattr(data, use)()
    data.train_dataloader()


@pytest.mark.parametrize(
    ("exclude", "message"),
    [([3], "which are strings, or a file; got 3"), ("toy-3", "put it into a list")],
)
def test_wrong_values_are_explained(exclude, message):
    with pytest.raises(LitDataError, match=message):
        ToyData(exclude=exclude).train_dataloader()


def test_a_mixtures_holds_for_all_sources_and_a_sources_for_itself():
    data = MixedDataModule({"a": ToyData(exclude=["toy-1"]), "b": ToyData()}, exclude=["toy-2"])
    for loader in (data.train_dataloader(), data.val_dataloader()):
        found = {(batch["source"], name) for batch in loader for name in batch["sample_id"]}
        assert {each for each in found if each[1] in ("toy-1", "toy-2")} == {("b", "toy-1")}


def test_ids_that_shift_stop_a_resumed_run(tmp_path):
    a, b = (write_folder(tmp_path / name, items(name)) for name in "ab")
    _, state = stint(partial(make, a, exclude=["003.png"]), None, 2)
    with pytest.warns(LitDataWarning), pytest.raises(LitDataError, match="One is now a/003"):
        stint(partial(make, [a, b], exclude=["003.png"]), state, 1)
    assert stint(partial(make, [a, b], exclude=["a/003.png"]), state, 1)[0]

    module = partial(make, path := write_parquet_of(tmp_path, items("c")))
    _, state = stint(partial(module, exclude=[f"{path.name}:5"]), None, 2)
    rewrite(path, range(1, 24))
    with pytest.raises(LitDataError, match="whose file was rewritten"):
        stint(partial(module, exclude=[f"{path.name}:5"]), state, 1)
    assert stint(partial(module, exclude=[f"{path.name}:4"]), state, 1)[0]


def test_a_fault_holds_in_every_split_of_the_same_files(tmp_path):
    folder = write_folder(tmp_path / "data", items("a"))
    name = ids_of(make(folder, val_fraction=0.5), "val")[0]
    (path := tmp_path / "faults.jsonl").write_text(
        json.dumps({"split": "train", "sample_id": name})
    )
    batches = make(folder, val_fraction=0.5, exclude=path).val_dataloader()
    assert [name] not in [batch["sample_id"] for batch in batches]


def test_it_can_be_assigned():
    data = ToyData(exclude=[])
    data.exclude = [name := data.batch_at(3)["sample_id"][0]]
    assert name not in data.batch_at(3)["sample_id"]
    assert data.hparams["exclude"] == [name]


@pytest.mark.parametrize("load_images", [True, False])
def test_stored_features_keep_every_other_slot_even_after_another_sweep(load_images, tmp_path):
    folder, store = write_webdataset(tmp_path / "data", items("a")), tmp_path / "store"
    write(make(folder, flip=True), store, variants=2, model=Encoder(of_images))
    module = partial(make, folder, flip=True, features=store, load_images=load_images, batch_size=4)
    before, excluded = slots(stint(module, None, 12)[0]), {"00000.tar:003", "00001.tar:020"}
    write(make(folder, flip=True, exclude=excluded), store, variants=2, model=Encoder(of_images))
    after, _ = stint(partial(module, exclude=excluded), None, 12)
    assert_only_they_are_replaced(before, slots(after), excluded)


def test_a_sweep_passes_over_them_and_training_still_knows_their_ids(tmp_path):
    folder, excluded = write_webdataset(tmp_path / "data", items("a")), ["00000.tar:003"]
    model = write(make(folder, exclude=excluded), tmp_path / "store", model=Encoder(of_images))
    assert encoded_ids(model) == set(ids_of(make(folder))) - set(excluded)
    data = make(folder, exclude=excluded, features=tmp_path / "store", load_images=False)
    assert len(list(data.train_dataloader())) == 23


def test_a_sweep_of_captions_keeps_those_that_other_samples_need(tmp_path):
    own = [item._replace(caption=f"text {n // 2}") for n, item in enumerate(items("a", 6))]
    data = make(write_folder(tmp_path, own), exclude=["000.png", "002.png", "003.png"])
    assert [batch["caption"] for batch in data.sweep(fields=["caption"])] == [
        ["text 0"],
        ["text 2"],
    ]
