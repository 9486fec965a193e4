"""A stored feature belongs to the bytes that were encoded."""

import os
import shutil
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from lit_data import (
    BaseDataModule,
    BatchLayout,
    LitDataError,
    LoaderOptions,
    Normalization,
    RecordDataset,
    SuperResolutionDataModule,
    TarCaptionDataModule,
)
from lit_data.features.variants import Variants
from lit_data.testing.captioned import write_folder, write_webdataset
from tests.contract.training import CrashError
from tests.features.support import (
    Encoder,
    by_id,
    captioned,
    check_features,
    encoded_ids,
    of_captions,
    of_images,
    passes,
    plain_item,
    plain_items,
    write,
)
from tests.features.test_families import FAMILIES
from tests.sources.support import LAYOUTS, ids_of
from tests.storage.remote.conftest import _short_pauses, http_server, s3_server  # noqa: F401

KINDS = ["folder", "tars", "sidecars", "parquet", "table", "manifest"]
CHANGED = "samples that have changed since their sweep"
each_kind = pytest.mark.parametrize("kind", KINDS)
either_way = pytest.mark.parametrize("load_images", [True, False])
make = partial(captioned, batch_size=1, buckets=False)


def rewrite(kind, folder, items):
    shutil.rmtree(folder, ignore_errors=True)
    return LAYOUTS[kind](folder, items)


def served(path, store, **options):
    """Check each served feature against the one computed live, and return the ids."""
    live = by_id(
        (b | Encoder().encode(b) for b in make(path).sweep()), "latents", "text", "caption"
    )
    found = by_id(passes(make(path, features=store, **options)), "latents", "text", "caption")
    assert found.items() <= live.items()
    return set(found)


@each_kind
@either_way
def test_a_replaced_image_is_left_out_and_then_encoded_again(kind, load_images, tmp_path, caplog):
    items, store = plain_items(6), tmp_path / "f"
    path = rewrite(kind, tmp_path / "data", items)
    everything = encoded_ids(write(make(path), store))
    items[2] = plain_item("02", 200, items[2].caption)
    rewrite(kind, tmp_path / "data", items)
    (edited,) = everything - served(path, store, load_images=load_images)
    assert (
        make(path, features=store, load_images=load_images).dataset("train").left_out[CHANGED] == 1
    )
    assert "1 have changed since they were encoded" in caplog.text
    assert encoded_ids(write(make(path), store)) == {edited}
    assert served(path, store, load_images=load_images) == everything


@each_kind
@either_way
def test_images_that_trade_places_under_one_caption_keep_no_latents(kind, load_images, tmp_path):
    items = [item._replace(caption="A photo.") for item in plain_items(6)]
    write(make(path := rewrite(kind, tmp_path / "data", items)), tmp_path / "f")
    renumbered = [later._replace(name=own.name) for own, later in pairwise(items[1:])]
    rewrite(kind, tmp_path / "data", [items[0], *renumbered])
    assert len(served(path, tmp_path / "f", load_images=load_images)) == 1
    write(make(path), tmp_path / "f")
    assert len(served(path, tmp_path / "f", load_images=load_images)) == 5


@pytest.mark.parametrize("kind", ["folder", "table"])
def test_nor_do_loose_files_of_one_size_and_time(kind, tmp_path):
    path = rewrite(kind, folder := tmp_path / "data", plain_items(3))
    for file in folder.iterdir():
        os.utime(file, (1, 1))
    write(make(path), tmp_path / "f")
    for old, new in (("00", "xx"), ("01", "00"), ("xx", "01")):
        (folder / f"{old}.bmp").rename(folder / f"{new}.bmp")
    assert served(path, tmp_path / "f", load_images=False) == {"02.bmp"}


@each_kind
def test_a_copy_is_read_once_and_nothing_of_it_is_encoded(kind, tmp_path, monkeypatch):
    path = rewrite(kind, tmp_path / "data", plain_items(6))
    write(make(path), store := tmp_path / "f")
    reads, stamps_now = [], Variants.stamps_now
    monkeypatch.setattr(
        Variants, "stamps_now", lambda *a, **k: reads.append(1) or stamps_now(*a, **k)
    )
    assert (len(served(path, store)), len(reads)) == (6, 0)

    shutil.copytree(tmp_path / "data", tmp_path / "copy", copy_function=shutil.copyfile)
    copy = tmp_path / "copy" / path.relative_to(tmp_path / "data")
    shutil.rmtree(tmp_path / "data")
    for _ in range(2):
        assert (len(served(copy, store)), len(reads)) == (6, 6)
    assert not write(make(copy), store).encoded
    cold = LoaderOptions(cache_dir=tmp_path / "cold")
    assert (len(served(copy, store, loader=cold, load_images=False)), len(reads)) == (6, 6)


def test_a_recaptioned_tar_of_the_same_size_is_noticed_without_images(tmp_path):
    items = plain_items(6)
    path = rewrite("tars", tmp_path / "data", items)
    write(make(path), tmp_path / "f")
    size = (path / "00000.tar").stat().st_size
    rewrite("tars", path, [items[0]._replace(caption=items[0].caption.swapcase()), *items[1:]])
    assert (path / "00000.tar").stat().st_size == size
    assert len(served(path, tmp_path / "f", load_images=False)) == 5


def test_a_sidecars_new_flag_filters_a_row_out_without_images(tmp_path):
    path, options = (
        write_webdataset(tmp_path / "data", plain_items(6)),
        {"filters": [("score", "==", 1)]},
    )
    write(make(path, **options), tmp_path / "f")
    rows = pq.read_table(path / "00000.parquet").to_pylist()
    rows[3]["score"] = 0
    pq.write_table(pa.Table.from_pylist(rows), path / "00000.parquet")
    found = served(path, tmp_path / "f", load_images=False, **options)
    assert found == {f"00000.tar:{n:02}" for n in (0, 1, 2, 4, 5)}


@either_way
def test_a_kept_column_that_the_model_saw_is_part_of_the_sample(load_images, tmp_path):
    items, store = plain_items(4), tmp_path / "f"
    write(make(path := rewrite("table", tmp_path / "data", items), keep=["score"]), store)
    path.write_text(path.read_text().replace("003.\t1", "003.\t2"))
    assert "01.bmp" not in served(path, store, keep=["score"], load_images=load_images)
    assert encoded_ids(write(make(path, keep=["score"]), store)) == {"01.bmp"}


def test_an_image_that_is_replaced_during_a_run_is_a_bad_sample(tmp_path):
    write(make(path := rewrite("table", tmp_path / "data", plain_items(4))), tmp_path / "f")
    data = make(path, features=tmp_path / "f")
    data.setup("fit")
    (path.parent / "01.bmp").write_bytes(plain_item("01", 200).content)
    assert ("01.bmp", 0) not in check_features(passes(data))
    assert data.skipped.keys() == {"stale features"}


def test_a_second_setup_checks_again(tmp_path):
    write(make(path := rewrite("folder", tmp_path / "data", plain_items(4))), tmp_path / "f")
    data = make(path, features=tmp_path / "f", load_images=False)
    data.setup("fit")
    (path / "01.bmp").write_bytes(plain_item("01", 200).content)
    data.setup("fit")
    assert "01.bmp" not in ids_of(data)


def test_a_killed_sweep_leaves_no_stale_variant_behind(tmp_path):
    path, store = rewrite("folder", tmp_path / "data", plain_items(3)), tmp_path / "f"
    write(make(path, flip=True), store, variants=2)
    (path / "01.bmp").write_bytes(plain_item("01", 200).content)
    with pytest.raises(CrashError):
        write(make(path, flip=True), store, variants=2, model=Encoder(crash_at=1))
    assert write(make(path, flip=True), store, variants=2).encoded.keys() == {("01.bmp", 1)}
    assert len(check_features(passes(make(path, flip=True, features=store), 12))) == 6


@pytest.mark.parametrize("kind", ["folder", "tars"])
def test_an_object_store_is_checked_at_setup_or_as_it_is_read(kind, tmp_path, s3_server):  # noqa: F811
    items, store = plain_items(6), tmp_path / "f"
    write(make(rewrite(kind, tmp_path / "data", items)), store)
    items[2] = plain_item("02", 200, items[2].caption)
    url = s3_server.serve(rewrite(kind, tmp_path / "data", items))
    remote = partial(make, url, loader=LoaderOptions(storage_options=s3_server.storage_options))
    assert len(remote(features=store, load_images=False).dataset("train")) == 5
    assert len(check_features(passes(data := remote(features=store)))) == 5
    assert data.skipped.keys() == {"stale features"}
    assert write(remote(), store).encoded.total() == 1


def test_a_run_without_images_goes_on_if_their_server_is_down(tmp_path, http_server, caplog):  # noqa: F811
    path = rewrite("table", tmp_path / "data", plain_items(3))
    remote = partial(make, path, root=http_server.serve(path.parent))
    write(remote(), tmp_path / "f")
    for n in range(3):
        http_server.refuse(f"{n:02}.bmp", 403, times=99)
    assert len(passes(remote(features=tmp_path / "f", load_images=False))) == 3
    assert "not checked against the data" in caplog.text


def test_or_that_of_their_shards(tmp_path, http_server, caplog):  # noqa: F811
    url = f"{http_server.serve(rewrite('tars', tmp_path / 'data', plain_items(3)))}/00000.tar"
    write(make(url), tmp_path / "f")
    http_server.refuse("00000.tar", 403, times=99)
    assert len(passes(make(url, features=tmp_path / "f", load_images=False))) == 3
    assert "not checked against the data" in caplog.text


def test_stores_of_different_times_are_never_joined(tmp_path):
    path = rewrite("folder", tmp_path / "data", plain_items(3))
    write(make(path), tmp_path / "a", model=Encoder(of_images))
    (path / "01.bmp").write_bytes(plain_item("01", 200).content)
    write(make(path), tmp_path / "b", model=Encoder(of_captions))
    shutil.rmtree(path)
    data = make(path, features=[tmp_path / "a", tmp_path / "b"], load_images=False)
    assert by_id(passes(data)).keys() == {"00.bmp", "02.bmp"}


# The other families.


def darken(path):
    image = Image.open(path)
    Image.fromarray(np.asarray(image.convert("RGB")) // 2).save(path, image.format)


def first_of(folder, pattern):
    return min(Path(folder).rglob(pattern))


@pytest.mark.parametrize(
    ("family", "pattern"),
    [
        ("region", "train*/*.jpg"),
        ("random windows", "train/*/*mask.png"),
        ("random windows", "train/*/background_frame.jpg"),
        ("text-to-image", "*.jpg"),
        ("subject", "backgrounds/*.*g"),
    ],
)
def test_any_file_of_any_family_counts(family, pattern, tmp_path):
    build = partial(FAMILIES[family](tmp_path / "data").build, batch_size=1)
    count = write(build(), tmp_path / "f").encoded.total()
    darken(first_of(tmp_path / "data", pattern))
    if family == "subject":  # Any sample may draw any background.
        with pytest.raises(LitDataError, match=f"{count} have changed"):
            build(features=tmp_path / "f").dataset("train")
        changed = count
    else:
        changed = build(features=tmp_path / "f").dataset("train").left_out[CHANGED]
        assert 0 < changed < count
    assert write(build(), tmp_path / "f").encoded.total() == changed
    check_features(passes(data := build(features=tmp_path / "f")))
    assert not data.skipped


@either_way
def test_so_does_a_low_quality_image(load_images, tmp_path):
    targets = write_folder(tmp_path / "hr", plain_items(4))
    small = [plain_item(f"{n:02}", n, size=(8, 8)) for n in range(4)]
    options = {"low_quality_root": write_folder(tmp_path / "lr", small), "batch_size": 1}
    build = partial(SuperResolutionDataModule, targets, resolution={1.0: (16, 16)}, **options)
    write(build(), tmp_path / "f")
    darken(tmp_path / "lr/02.bmp")
    assert "02.bmp" not in ids_of(build(features=tmp_path / "f", load_images=load_images))
    assert encoded_ids(write(build(), tmp_path / "f")) == {"02.bmp"}


@either_way
def test_and_a_member_of_a_tar_that_a_manifest_names(load_images, tmp_path):
    items = plain_items(4)
    manifest = rewrite("manifest", tmp_path / "data", items)
    build = partial(TarCaptionDataModule, manifest, image_size=16, buckets=False, batch_size=1)
    write(build(), tmp_path / "f")
    LAYOUTS["manifest"](tmp_path / "new", [plain_item("00", 99), *items[1:]])
    (tmp_path / "new/a.tar").replace(tmp_path / "data/a.tar")
    assert len(build(features=tmp_path / "f", load_images=load_images).dataset("train")) == 3
    assert encoded_ids(write(build(), tmp_path / "f")) == {"a.tar:00.bmp"}


class OwnFiles(RecordDataset):
    def __init__(self, storage, folder):
        super().__init__(storage)
        self.paths = sorted(folder.glob("*.bmp"))

    def __len__(self):
        return len(self.paths)

    def sample_id(self, record):
        return self.paths[record].name

    def load(self, record, rng):
        path = self.paths[record]
        return {
            "image": np.array(Image.open(path)),
            "caption": path.with_suffix(".txt").read_text(),
            "path": str(path),
        }


class OwnData(BaseDataModule):
    layout = BatchLayout(pixels={"image": Normalization()})

    def __init__(self, folder, **options):
        super().__init__(batch_size=1, **options)
        self.folder = folder

    def build_dataset(self, split):
        return OwnFiles(self.storage, self.folder) if split == "train" else None


def test_a_users_own_samples_are_known_by_what_load_returns(tmp_path):
    folder = write_folder(tmp_path / "data", plain_items(6))
    write(OwnData(folder), tmp_path / "all")
    write(OwnData(folder), tmp_path / "images", fields=["image"], model=Encoder(of_images))
    folder = folder.rename(tmp_path / "moved")
    darken(folder / "01.bmp")
    (folder / "02.txt").write_text("Edited.")
    assert len(check_features(passes(data := OwnData(folder, features=tmp_path / "all")))) == 4
    assert data.skipped.keys() == {"stale features"}
    assert encoded_ids(write(OwnData(folder), tmp_path / "all")) == {"01.bmp", "02.bmp"}
    again = write(OwnData(folder), tmp_path / "images", fields=["image"], model=Encoder(of_images))
    assert encoded_ids(again) == {"01.bmp"}


# Any history.

PLACES = st.integers(0, 7)
STEPS = st.one_of(
    st.tuples(st.just("image"), PLACES, st.integers(0, 5)),
    st.tuples(st.just("caption"), PLACES, st.sampled_from(["A cat.", "A dog.", "Go left"])),
    st.tuples(st.sampled_from(["swap", "rename", "delete", "add"]), PLACES, PLACES),
    st.tuples(st.sampled_from(["renumber", "sweep", "sweep"]), st.just(0), st.just(0)),
)


def after(items, kind, place, value):
    items, place = list(items), place % len(items)
    own, unused = items[place], min({f"{n:02}.bmp" for n in range(20)} - {i.name for i in items})
    if kind == "image":
        items[place] = own._replace(content=plain_item("", 40 * value).content)
    elif kind == "caption":
        items[place] = own._replace(caption=value)
    elif kind == "swap":
        other = items[value % len(items)]
        items[place], items[value % len(items)] = (
            other._replace(name=own.name),
            own._replace(name=other.name),
        )
    elif kind == "rename":
        items[place] = own._replace(name=unused)
    elif kind == "add":
        items.insert(place, plain_item(unused[:2], 9 * value, own.caption))
    elif kind == "delete" and len(items) > 2:
        del items[place]
    elif kind == "renumber":
        items = [item._replace(name=f"{n:02}.bmp") for n, item in enumerate(items)]
    return items


def sync(kind, folder, items, scratch):
    """Touch only the files that differ, as an editor would."""
    path = rewrite(kind, scratch, items)
    folder.mkdir(exist_ok=True)
    for name in {file.name for own in (folder, scratch) for file in own.iterdir()}:
        old, new = folder / name, scratch / name
        if not new.exists():
            old.unlink()
        elif not old.exists() or old.read_bytes() != new.read_bytes():
            old.write_bytes(new.read_bytes())
    return folder / path.relative_to(scratch)


@pytest.mark.parametrize("apart", [False, True], ids=["whole", "apart"])
@pytest.mark.parametrize("kind", ["folder", "tars", "parquet", "table"])
@settings(max_examples=5, suppress_health_check=list(HealthCheck))
@given(steps=st.lists(STEPS, min_size=4, max_size=8))
def test_after_any_edits_each_served_feature_is_the_live_one(kind, apart, steps, tmp_path_factory):
    root = tmp_path_factory.mktemp("history")
    items = [item._replace(caption="A cat.") for item in plain_items(5)]
    parts = {"image": of_images, "caption": of_captions} if apart else {"all": Encoder().encode}
    build = partial(make, sync(kind, root / "data", items, root / "new"), flip=True)

    def sweep():
        for name, encode in parts.items():
            fields = [name] if apart else None
            write(build(), root / name, variants=2, fields=fields, model=Encoder(encode))

    def check(is_swept):
        live = [*build().sweep("train", 2)]
        known = {(b["sample_id"][0], b["variant"].item()): b for b in live}
        for load_images in (True, False):
            try:
                batches = passes(
                    build(features=[root / n for n in parts], load_images=load_images), 2
                )
            except LitDataError as error:
                assert not is_swept and "None of the" in str(error)  # noqa: PT017, PT018
                continue
            for batch in batches:
                same = known[batch["sample_id"][0], batch["variant"].item()]
                assert (batch["caption"], batch["flipped"]) == (same["caption"], same["flipped"])
                check_features([batch | {"image": same["image"]}])
            assert len(by_id(batches)) == len(items) or not is_swept

    sweep()
    for step in [*steps, ("sweep", 0, 0)]:
        items = after(items, *step)
        sync(kind, root / "data", items, root / "new")
        if step[0] == "sweep":
            sweep()
        check(is_swept=step[0] == "sweep")
