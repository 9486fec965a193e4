"""Manifests and shard TSVs: what is read, what is left out, and what is reported."""

import gzip
import pickle
import shutil
from collections import Counter

import numpy as np
import pytest

from lit_data import LitDataError, LitDataWarning, LoaderOptions
from lit_data.writers import write_tar, write_tsv
from tests.families.tar_captions.support import load, make, members_of, write_shard
from tests.support import digests, encode, noise

IMAGE = encode(noise(32, 32))


def shard_of(folder, count, name="a", **cells):
    members = {f"{name}{number}.png": IMAGE for number in range(count)}
    return write_shard(folder, [{"file": member} | cells for member in members], members, name)


def manifest_of(folder, text):
    (folder / "manifest.tsv").write_text(text, encoding="utf-8")
    return folder / "manifest.tsv"


def visits(loader):
    return Counter(name for batch in loader for name in batch["sample_id"])


def group_sizes(data):
    return data.summary()["train"].groups


@pytest.mark.parametrize(
    "text",
    [
        "tsv\tbucket\tcaption\tweight\na.tsv\tx\tcaption\t1\nb.tsv\tx\tcaption\t1\n",
        "any name\na.tsv\nb.tsv",
        "a.tsv\t\t\t\n./b.tsv\n",
        "\ufeffMy shards\r\n\r\nPath;Bucket;Rule;Weight\r\na.tsv;; Caption ;1,0\r\nb.tsv;;;\r\n",
        'tsv,bucket\n"a.tsv","x"\ntsv,bucket\nb.tsv,x\n',
    ],
    ids=["whole", "one column", "no header", "spreadsheet", "joined"],
)
def test_manifests_as_people_have_them(tmp_path, text):
    shard_of(tmp_path, 1, "a"), shard_of(tmp_path, 1, "b")
    loader = make(manifest_of(tmp_path, text)).train_dataloader()
    assert visits(loader) == {"a.tar:a0.png": 1, "b.tar:b0.png": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tsv\tbucket\n", "lists no shard TSVs"),
        ("tsv\tbucket\nnone.tsv\tx\n", r"line 2: found no shard TSV 'none\.tsv'\. Tried .*/none"),
        ("tsv\tbucket\na.tsvv\tx\na.tsv\tx\n", "line 2: found no shard TSV"),
        ("t\tb\na.tsv\t\tcaptoin\n", r"no column 'captoin'.*\['tar', 'caption', 'file'\]"),
        ("t\tb\na.tsv\t\tcaption:file|1\n", "line 2: the caption rule .* a weight for each"),
        ("t\tb\na.tsv\t\t\t-1\n", "line 2: '-1' is no weight"),
        ("t\tb\na.tsv\t\t\tlots\n", "line 2: 'lots' is not a plain number"),
        ("tarr\tfile\na.tar\ta0.png\n", r"looks like a shard TSV.*\['tarr', 'file'\]"),
        ("t\tb\nmanifest.tsv\tx\n", r"no header with the columns .* first row is \['t', 'b'\]"),
        (
            "tar\tfile\tcaption\nb.tar\tx\ty\n",
            r"None of the 1 files .* 'b\.tar' was looked for at /",
        ),
        ("tar\tfile\tcaption\n", "has no records"),
    ],
)
def test_faults_show_at_setup(tmp_path, text, message):
    shard_of(tmp_path, 2)
    with pytest.raises(LitDataError, match=message):
        make(manifest_of(tmp_path, text)).setup("fit")


@pytest.mark.parametrize("header", ["", "tsv\n"])
def test_a_gzipped_shard_tsv_is_not_taken_for_a_title(tmp_path, header):
    (tmp_path / "a.tsv.gz").write_bytes(gzip.compress(shard_of(tmp_path, 1, "a").read_bytes()))
    shard_of(tmp_path, 1, "b")
    dataset = make(manifest_of(tmp_path, f"{header}a.tsv.gz\nb.tsv\n")).dataset("train")
    assert members_of(dataset) == ["a0.png", "b0.png"]


def test_a_tar_in_place_of_the_manifest_is_named_as_such(tmp_path):
    with pytest.raises(LitDataError, match=r"a\.tar is a tar, not a manifest"):
        make(shard_of(tmp_path, 1).with_suffix(".tar")).setup("fit")


def test_a_forgotten_or_needless_clip_is_pointed_out_at_setup(files):
    with pytest.warns(LitDataWarning, match="seems to be a video, but `clip` is not set"):
        make(files.videos).setup("fit")
    with pytest.warns(LitDataWarning, match="seems to be an image, but `clip` is set"):
        make(files.manifest, clip="4:8").setup("fit")


@pytest.mark.parametrize("unknown", ["0", "-1", ""])
def test_a_size_that_a_tool_did_not_know_drops_no_row(tmp_path, unknown):
    sizes = [(unknown, unknown), ("090", "60"), ("8", "8")]
    rows = [{"file": "a.png", "width": width, "height": height} for width, height in sizes]
    data = make(write_shard(tmp_path, rows, {"a.png": IMAGE}), batch_size=1)
    assert group_sizes(data) == {"1:1": 1, "3:2": 1}


def test_paths_start_at_the_manifest_then_the_tsv_then_the_working_directory(tmp_path, monkeypatch):
    root = tmp_path / "my [data] {é}"
    homes = [root, root / "tables", tmp_path / "cwd"]
    for level, home in enumerate(homes):
        home.mkdir()
        for number in range(level + 1):
            write_tar(home / f"{number}.tar", {"x.png": encode(noise(32, 32) * 0 + level)}.items())
    rows = [{"tar": f"{number}.tar", "file": "x.png", "caption": ""} for number in range(3)]
    write_tsv(root / "tables" / "a.tsv", rows)
    monkeypatch.chdir(homes[2])
    manifest = manifest_of(root, "tsv\ntables\\a.tsv\n")
    (batch,) = make(
        manifest, val_manifest=manifest, batch_size=3, loader={"uint8": True}
    ).val_dataloader()
    assert batch["image"][:, 0, 0, 0].tolist() == [0, 1, 2]


def test_with_storage_a_tar_lies_in_its_rows_bucket(tmp_path):
    for name in "ab":
        shard_of(tmp_path, 1, name)
        (tmp_path / f"bucket {name}").mkdir()
        (tmp_path / f"{name}.tar").rename(tmp_path / f"bucket {name}" / f"{name}.tar")
    rows = "".join(f"{name}.tsv\t{tmp_path}/bucket {name}\n" for name in "ab")
    manifest = manifest_of(tmp_path, f"tsv\tbucket\n{rows}")
    loader = make(manifest, storage="file").train_dataloader()
    assert visits(loader) == {"a.tar:a0.png": 1, "b.tar:b0.png": 1}
    with pytest.raises(LitDataError, match="for object storage `storage`"):
        make(manifest).setup()


def test_weights_are_real_and_hold_for_every_tar_of_a_tsv(tmp_path):
    for name in "abcde":
        shard_of(tmp_path, 4, name)
    both = (tmp_path / "a.tsv").read_text() + (tmp_path / "b.tsv").read_text()
    (tmp_path / "a.tsv").write_text(both)
    weights = {"a": 2, "c": 0.5, "d": 1.5, "e": 0}
    text = "tsv\tb\tc\tw\n" + "".join(f"{name}.tsv\t\t\t{w}\n" for name, w in weights.items())
    data = make(manifest_of(tmp_path, text))
    loader = data.train_dataloader()
    passes = [visits(loader) for _ in range(6)]
    for seen in passes:
        by_tar = {name: sorted(n for key, n in seen.items() if key[0] == name) for name in "abcde"}
        assert by_tar == {"a": [2] * 4, "b": [2] * 4, "c": [1, 1], "d": [1, 1, 2, 2], "e": []}
    assert len({key for seen in passes for key in seen if key[0] == "c"}) == 4
    assert data.summary()["train"].left_out == {"rows of weight 0": 4}


def test_each_row_comes_once_though_tars_lack_buckets(tmp_path):
    for name, bucket in zip("abcd", ["3:2", "2:3", "3:2", "2:3"], strict=True):
        shard_of(tmp_path, 3, name, image_bucket=bucket)
    data = make(manifest_of(tmp_path, "tsv\na.tsv\nb.tsv\nc.tsv\nd.tsv\n"))
    assert list(visits(data.train_dataloader()).values()) == [1] * 12


def test_caption_rules(tmp_path):
    rows = [{"file": "pets\\cats\\x.png", "caption": "short", "Long Text": "long"}]
    write_shard(tmp_path, rows, {"pets/cats/x.png": IMAGE})

    def captions(rule, split="train"):
        manifest = manifest_of(tmp_path, f"tsv\tb\tc\tw\na.tsv\t\t{rule}\t1\n")
        records = make(manifest, val_manifest=manifest, batch_size=1).dataset(split)
        rng = np.random.default_rng(0)
        return Counter(records.describe(0, rng)["caption"] for _ in range(200))

    assert captions("Long Text:unused") == {"long": 200}
    assert captions("Long Text|none") == captions("Long Text:caption| None") == {"long": 200}
    assert captions("folder") == {"cats": 200}
    assert captions("caption:folder|0:3") == {"cats": 200}
    assert 35 <= captions("caption:long_text|0.25:0.75")["short"] <= 65
    assert captions("caption:long_text|0.25:0.75", "val") == {"long": 200}


def test_a_bucket_is_the_named_one_else_the_nearest_else_the_square(tmp_path):
    cells = [
        ("4:3", "", ""),
        ("16:09:00", "10", "100"),  # As a spreadsheet saves 16:9.
        ("", "1920.0", "1080"),
        ("", "500", "1200"),
        ("", "", "100"),
        ("NaN", "0", "0"),
        ("", "32", "16"),
        ("", "32", "15"),
    ]
    names = ("image_bucket", "width", "height")
    table = write_shard(tmp_path, [dict(zip(names, c, strict=True), file="x") for c in cells], {})
    assert group_sizes(make(table)) == {"1:1": 2, "16:9": 3, "9:21": 1, "4:3": 1}
    assert group_sizes(make(table, buckets=False)) == {"1:1": 7}
    left_out = make(table).summary()["train"].left_out
    assert left_out == {"rows under half of image_size squared": 1}


def test_faulty_rows_are_counted_and_named_even_from_the_cache(tmp_path):
    table = shard_of(tmp_path, 2, width="32", image_bucket="1:1")
    with table.open("a") as file:
        file.write("a.tar\tx\tb\t1,024\t1:1\na.tar\tx\tb\t32\twide\na.tar\tx\t\t32\t1:1\nhalf\n")
    for _ in range(2):
        with pytest.warns(LitDataWarning, match=r"a\.tsv, line 4: width '1,024' is not a plain"):
            dataset = make(table).dataset("train")
        assert members_of(dataset) == ["a0.png", "a1.png"]
        assert dataset.left_out == {
            "rows with a bad width": 1,
            "rows with a bad image_bucket": 1,
            "rows without a file": 1,
            "rows with too many or too few cells": 1,
        }
        assert "line 5: image_bucket 'wide' is not width:height" in str(list(dataset.faults()))
        assert "it does not fit the header" in str(list(dataset.faults()))
    with pytest.raises(LitDataError, match="line 6: file is empty"):
        make(table, loader=LoaderOptions(on_error="raise")).setup()


def test_indexing_one_table_shows_progress_within_it(tmp_path, monkeypatch):
    bars = []

    def record(items, path, unit):
        bars.append((path, unit))
        return items

    monkeypatch.setattr("lit_data.sources.scan.with_progress", record)
    table = shard_of(tmp_path, 3)
    make(table).dataset("train")
    assert (str(table), "blocks") in bars


def test_an_unbalanced_quote_swallows_no_rows(tmp_path):
    table = shard_of(tmp_path, 3)
    table.write_text(table.read_text().replace("text\ta0", '"big dog\ta0'))
    dataset = make(table).dataset("train")
    captions = [load(dataset, member)["caption"] for member in members_of(dataset)]
    assert captions == ['"big dog', "text", "text"]


def test_a_batch_never_mixes_rows_whose_fields_differ(files, tmp_path):
    names = ("videos", "camera", "wind", "point")
    shutil.copytree(files.root / "shards", tmp_path / "shards")
    text = "tsv\n" + "".join(f"shards/{name}_000.tsv\n" for name in names)
    data = make(manifest_of(tmp_path, text), clip="2:8", buckets=False)
    assert group_sizes(data) == {"1:1": 8, "1:1 camera": 8, "1:1 wind": 8, "1:1 point": 8}
    kinds = Counter(
        (
            batch["condition"].shape[2:] if "condition" in batch else None,
            *set(batch.get("force_caption", ())),
        )
        for batch in data.train_dataloader()
    )
    maps = [(None,), ((4, 4, 6),), ((32, 32, 3), "A wind."), ((32, 32, 3), "A poke.")]
    assert kinds == dict.fromkeys(maps, 4)


def test_columns_that_go_together(tmp_path):
    with pytest.raises(LitDataError, match="no column 'edit_instruction'"):
        make(shard_of(tmp_path, 2, "a", edited_file="x"), edit=True).setup()
    with pytest.raises(LitDataError, match=r"no row of .* has an `edited_file`"):
        make(shard_of(tmp_path, 2, "b"), edit=True).setup()
    table = shard_of(tmp_path, 2, "c", force_caption="x", force=1, angle=2, coordx=0)
    with pytest.raises(LitDataError, match="no column 'coordy'"):
        make(table, clip="2:8").setup()
    assert "need `clip`" in make(table).summary()["train"].notes["conditions"]


def test_rows_with_half_a_force_or_two_conditions_are_reported(tmp_path):
    wind = {"file": "x", "force_caption": "", "wind_speed": 1, "wind_angle": 0, "camera_file": ""}
    rows = [wind, wind | {"wind_angle": ""}, wind | {"camera_file": "x.json"}]
    with pytest.warns(LitDataWarning, match="line 3: each of .* line 4: give a camera"):
        assert len(make(write_shard(tmp_path, rows, {}), clip="2:8").dataset("train")) == 1


def test_setup_opens_no_tar_and_the_datasets_pickle_does_not_grow_with_the_rows(tmp_path):
    (tmp_path / "0.tar").write_text("It would be refused if it were opened.")
    no_probe = LoaderOptions(orientation="stored")

    def pickled_size(count):
        rows = [{"tar": f"{n % 90}.tar", "file": f"{n}.jpg", "caption": "x"} for n in range(count)]
        data = make(write_tsv(tmp_path / f"{count}.tsv", rows), loader=no_probe)
        data.setup("fit")
        assert data.summary()["train"].notes["tars"] == "90"
        return len(pickle.dumps(data.dataset("train")))

    assert pickled_size(9000) < pickled_size(900) + 100


def test_a_changed_tsv_is_indexed_again_and_moved_data_resumes(files, tmp_path):
    assert len(make(shard_of(tmp_path, 2)).dataset("train")) == 2
    assert len(make(shard_of(tmp_path, 3)).dataset("train")) == 3

    data, moved = (
        make(files.manifest),
        make(shutil.copytree(files.root, tmp_path / "b") / "images.tsv"),
    )
    next(iter(data.train_dataloader()))
    moved.load_state_dict(data.state_dict())
    assert digests(moved.train_dataloader()) == digests(make(files.manifest).train_dataloader())[1:]
