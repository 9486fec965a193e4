"""A store depends only on the fields that its sweep gave."""

import shutil
from collections import Counter
from functools import partial

import pytest
import torch

from lit_data import LitDataError, LitDataWarning, MixedDataModule, RegionDistillDataModule
from lit_data.testing import write_region_data
from lit_data.testing.captioned import write_folder, write_table
from lit_data.writers import write_tsv
from tests.features.support import (
    Encoder,
    by_id,
    captioned,
    check_features,
    data_files,
    encoded_ids,
    of_captions,
    of_images,
    passes,
    plain_items,
    write,
)
from tests.features.test_families import FAMILIES, noisy
from tests.features.test_signatures import prefixed
from tests.features.test_stores import lengths
from tests.sources.support import LAYOUTS, ids_of

either_way = pytest.mark.parametrize("load_images", [True, False])
make = partial(captioned, batch_size=1, buckets=False)


def write_images(data, folder, **options):
    return write(data, folder, fields=["image"], model=Encoder(of_images), **options)


def write_captions(data, folder, **options):
    seen = Counter()

    def encode(batch):
        seen.update(batch["caption"])
        return of_captions(batch)

    write(data, folder, fields=["caption"], model=Encoder(encode), **options)
    return seen


def texts_in(batch):
    return [bytes(each.tolist()).decode() for each in batch["text"]]


@pytest.mark.parametrize("fields", [["image"], ["caption"], ["flipped", "caption"]])
def test_a_sweep_yields_only_its_fields_and_the_id(table, fields):
    batches = list(captioned(table, flip=True).sweep("train", 2, fields=fields))
    assert {frozenset(batch) for batch in batches} == {frozenset([*fields, "sample_id"])}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("image", "must list some fields"),
        (["sample_id"], "must list some fields"),
        (["image", "captions"], r"`fields` has \['captions'\]"),
        (["tokens"], r"`fields` has \['tokens'\]"),
    ],
)
def test_wrong_fields_are_named(table, fields, message):
    with pytest.raises(LitDataError, match=message):
        list(captioned(table).sweep("train", fields=fields))


@either_way
@pytest.mark.parametrize("kind", ["folder", "tars", "parquet", "table"])
def test_latents_outlast_an_edited_caption_which_is_served_live(kind, load_images, tmp_path):
    items = plain_items(4)
    write_images(make(path := LAYOUTS[kind](tmp_path / "data", items)), tmp_path / "f")
    LAYOUTS[kind](tmp_path / "data", [item._replace(caption=f"New {item.name}") for item in items])
    options = {"tokenizer": lengths, "max_text_length": 2}
    live = [batch | of_images(batch) for batch in make(path, **options).sweep()]
    expected = by_id(live, "latents", "caption", "tokens")
    build = partial(make, path, features=tmp_path / "f", load_images=load_images, **options)
    assert by_id(passes(build()), "latents", "caption", "tokens") == expected
    assert not write_images(make(path), tmp_path / "f").encoded
    if not load_images:
        shutil.rmtree(tmp_path / "data")
    assert by_id(passes(build()), "latents", "caption", "tokens") == expected


def two_captions(folder):
    write_table(folder, items := plain_items(3))
    rows = [{"path": item.name, "a": item.caption, "b": "Any.", "n": 1} for item in items]
    return write_tsv(folder / "list.tsv", rows)


@either_way
def test_captions_dropout_and_columns_are_drawn_and_read_at_each_visit(load_images, tmp_path):
    table = two_captions(tmp_path / "data")
    write_images(make(table, columns={"caption": "a"}), tmp_path / "f")
    table.write_text(table.read_text().replace("\t1", "\t2"))
    options = {"columns": {"caption": ["a", "b"]}, "caption_dropout": 0.3, "keep": ["n"]}
    batches = passes(make(table, features=tmp_path / "f", load_images=load_images, **options), 20)
    first = [batch for batch in batches if batch["sample_id"] == ["00.bmp"]]
    assert {batch["caption"][0] for batch in first} == {"Shade 000.", "Any.", ""}
    assert all(batch["caption_dropped"].item() == (batch["caption"] == [""]) for batch in batches)
    assert {batch["meta"]["n"].item() for batch in batches} == {2}


def test_each_distinct_caption_is_encoded_once_and_no_image_is_read(tmp_path):
    table, options = two_captions(tmp_path / "data"), {"columns": {"caption": ["a", "b"]}}
    for image in table.parent.glob("*.bmp"):
        image.write_bytes(image.read_bytes()[:100])  # Its header alone.
    seen = write_captions(make(table, **options), tmp_path / "f", variants=3)
    assert seen == Counter(["Shade 000.", "Shade 003.", "Shade 006.", "Any."])
    table.write_text(table.read_text().replace("Shade 003.", "Any.").replace("006", "six"))
    assert write_captions(make(table, **options), tmp_path / "f") == Counter(["Shade six."])


@either_way
def test_embeddings_hold_for_any_images_and_leave_them_live(table, tmp_path, load_images):
    write_captions(captioned(table), tmp_path / "f")
    options = {"image_size": 24, "crop": "random", "flip": True, "train_transform": noisy}
    data = captioned(table, features=tmp_path / "f", load_images=load_images, **options)
    batches = passes(data, 4)
    assert all(texts_in(batch) == batch["caption"] for batch in batches)
    if load_images:
        assert len({each for batch in batches for each in by_id([batch], "image").items()}) > 36


@either_way
def test_a_dropped_caption_keeps_its_embedding(table, tmp_path, load_images):
    write_captions(captioned(table), tmp_path / "f")
    data = captioned(table, features=tmp_path / "f", caption_dropout=0.5, load_images=load_images)
    batches = passes(data)
    assert all(all(texts_in(batch)) for batch in batches)
    assert [True, False] in [[bool(text) for text in batch["caption"]] for batch in batches]


def test_a_new_caption_is_left_out_until_it_is_swept(tmp_path):
    folder = write_folder(tmp_path / "data", plain_items(3))
    write_captions(make(folder), tmp_path / "f")
    (folder / "01.txt").write_text("New.")
    assert ids_of(make(folder, features=tmp_path / "f")) == ["00.bmp", "02.bmp"]


def test_embeddings_of_tokens_rest_on_the_tokenizer(table, tmp_path):
    build = partial(captioned, table, tokenizer=lengths)
    model = Encoder(lambda batch: {"z": batch["tokens"] * 2})
    write(build(max_text_length=2), tmp_path / "f", fields=["tokens", "token_mask"], model=model)
    batch = build(max_text_length=2, image_size=8, features=tmp_path / "f").batch_at(0)
    assert torch.equal(batch["z"], batch["tokens"] * 2)
    with pytest.raises(LitDataError, match="`max_text_length` was 2 and is now 3"):
        build(max_text_length=3, features=tmp_path / "f").setup("fit")


def test_and_on_what_it_makes_of_each_caption(tmp_path):
    def knowing(word):
        return lambda texts, context_length: [[1 + (word in texts[0])] * context_length]

    folder = write_folder(tmp_path / "data", plain_items(80))
    model = Encoder(lambda batch: {"z": batch["tokens"] * 2})
    write(make(folder, tokenizer=knowing("sks")), tmp_path / "f", fields=["tokens"], model=model)
    with pytest.raises(LitDataError, match="are of other samples: `tokens`"):
        make(folder, tokenizer=knowing("Shade"), features=tmp_path / "f").setup("fit")
    data = make(folder, tokenizer=knowing("003"), features=tmp_path / "f")
    assert "01.bmp" not in by_id(passes(data))
    assert data.skipped.keys() == {"stale features"}


@pytest.mark.parametrize(
    "family", ["webdataset", "text-to-image", "super-resolution", "tar videos", "synthetic"]
)
def test_stores_of_images_and_of_captions_combine_in_any_family(family, tmp_path):
    build = partial(FAMILIES[family](tmp_path / "data").build, batch_size=1)
    write_images(build(), tmp_path / "vae", splits=("train", "val"), variants=2)
    write_captions(build(), tmp_path / "t5", splits=("train", "val"))
    stores = [tmp_path / "t5", tmp_path / "vae"]
    data = build(features=stores)
    assert len(data.dataset("train")) == len(build().dataset("train"))
    check_features(batches := [*passes(data, 3), *data.val_dataloader()])
    for is_gone in (False, True) if family != "synthetic" else ():
        if is_gone:
            shutil.rmtree(tmp_path / "data")
        light = build(features=stores, load_images=False)
        found = [*passes(light, 3), *light.val_dataloader()]
        names = "latents", "text", "caption"
        assert [by_id([b], *names) for b in found] == [by_id([b], *names) for b in batches]


def test_the_region_familys_captions_are_live_too(tmp_path):
    files = write_region_data(tmp_path / "data", images=3, val_images=1)
    options = {"mode": "caption", "crop_size": 16, "batch_size": 1}
    build = partial(RegionDistillDataModule, files.captions, files.image_root, **options)
    write_images(build(), tmp_path / "vae")
    write_captions(build(), tmp_path / "t5")
    batches = passes(build(features=[tmp_path / "vae", tmp_path / "t5"]), 4)
    check_features(batches)
    tokens = {b["caption"][0]: b["tokens"] for b in passes(build(), 12)}
    assert all(torch.equal(b["tokens"], tokens[b["caption"][0]]) for b in batches)


def test_a_store_of_whole_samples_goes_with_them_too(table, tmp_path):
    table.write_text(table.read_text().replace("red", "left"))
    build = partial(captioned, table, flip=True)
    write(build(), tmp_path / "all", variants=2, model=Encoder(lambda b: {"z": b["flipped"]}))
    write_images(build(), tmp_path / "vae", variants=2)
    write_captions(build(), tmp_path / "t5")
    for batch in passes(build(features=[tmp_path / "vae", tmp_path / "all"]), 2):
        assert torch.equal(batch["latents"], of_images(batch)["latents"])
    build = partial(build, features=[tmp_path / name for name in ("vae", "t5", "all")])
    check_features(batches := passes(build(), 2))
    shutil.rmtree(table.parent)
    names = "latents", "text", "z", "caption"
    assert by_id(passes(build(load_images=False), 2), *names) == by_id(batches, *names)


def test_and_so_do_those_of_a_mixture(table, tmp_path):
    def build(**options):
        sources = {"a": captioned(table), "b": captioned(table, image_size=8)}
        return MixedDataModule(sources, transform=by_source, **options)

    write_images(build(), tmp_path / "vae")
    write_captions(build(), tmp_path / "t5")
    check_features(passes(build(features=[tmp_path / "vae", tmp_path / "t5"])))


def by_source(sample, rng):
    return prefixed(sample["source"], sample, rng)


def test_a_store_is_not_continued_with_other_fields(table, store):
    with pytest.raises(LitDataError, match=r"begun with `fields=None`, not \['image'\]"):
        write_images(captioned(table), store)


# Flips.


@pytest.mark.parametrize("family", ["webdataset", "random windows", "text-to-image", "synthetic"])
def test_two_variants_give_both_orientations(family, tmp_path):
    kind, arguments = FAMILIES[family](tmp_path)
    centred = {"crop": "center"} if "crop" in arguments else {}
    data = kind(**arguments | centred, batch_size=1)
    images = {(b["sample_id"][0], b["variant"].item()): b["image"] for b in data.sweep("train", 2)}
    for name in ids_of(data):
        assert torch.equal(images[name, 0].flip(-1), images[name, 1])


@either_way
def test_a_caption_that_comes_to_say_left_gets_only_unflipped_latents(load_images, tmp_path):
    folder = write_folder(tmp_path / "data", plain_items(2))
    write_images(make(folder, flip=True), tmp_path / "f", variants=2)
    (folder / "00.txt").write_text("Light on the left.")
    batches = passes(make(folder, flip=True, features=tmp_path / "f", load_images=load_images), 12)
    found = {
        (b["sample_id"][0], b["flipped"].item(), b["latents"][0, 0].item() > 0) for b in batches
    }
    assert found == {("00.bmp", False, True), ("01.bmp", False, True), ("01.bmp", True, False)}


# Transforms.


@either_way
def test_a_transform_of_captions_is_followed_and_one_of_images_passed_over(
    table, tmp_path, load_images
):
    build = partial(captioned, table, transform=partial(prefixed, "sks"), train_transform=noisy)
    write_images(build(), tmp_path / "vae", variants=1)
    assert all(text.startswith("sks A") for text in write_captions(build(), tmp_path / "t5"))
    batches = passes(build(features=[tmp_path / "vae", tmp_path / "t5"], load_images=load_images))
    assert all(texts_in(b) == b["caption"] and b["caption"][0][:5] == "sks A" for b in batches)


def shuffled(sample, rng):
    return sample | {"caption": " ".join(rng.permutation(sample["caption"].split()))}


@either_way
def test_a_random_one_stays_random_beside_latents_and_fails_embeddings(
    table, tmp_path, load_images
):
    build = partial(captioned, table, train_transform=shuffled)
    write_images(build(), tmp_path / "vae")
    batches = passes(build(features=tmp_path / "vae", load_images=load_images), 3)
    assert len({caption for batch in batches for caption in batch["caption"]}) > 36
    with pytest.raises(LitDataError, match="always makes the same of it"):
        write_captions(build(), tmp_path / "t5")


def names_dogs(sample, rng):
    return noisy(sample, rng) | {"caption": sample["caption"].replace("dog", "sks dog")}


def guarded(sample, rng):
    return names_dogs(sample, rng) if "image" in sample else sample


def test_one_that_needs_the_image_for_any_caption_is_refused_without_it(tmp_path):
    folder = write_folder(tmp_path / "data", plain_items(80))
    (folder / "01.txt").write_text("A dog.")
    write_images(make(folder, transform=names_dogs), tmp_path / "vae")
    write_captions(make(folder, transform=names_dogs), tmp_path / "t5")
    build = partial(make, folder, transform=names_dogs, features=tmp_path / "vae")
    assert ["A sks dog."] in [batch["caption"] for batch in passes(build())]
    with pytest.raises(LitDataError, match="changes captions or `meta`, but fails without images"):
        build(load_images=False).setup("fit")
    with pytest.raises(LitDataError, match="always makes the same of it"):
        passes(build(features=[tmp_path / "vae", tmp_path / "t5"]))
    build(load_images=False, transform=guarded).setup("fit")


def shuffled_and_rolled(sample, rng):
    sample = shuffled(sample, rng)
    sample["words"] = len(sample["caption"].split())
    return noisy(sample, rng) | {"label": 7} if "image" in sample else sample


@either_way
def test_an_edit_costs_latents_only_if_a_transform_carries_it_into_them(tmp_path, load_images):
    folder = write_folder(tmp_path / "data", plain_items(4))
    build = partial(make, folder, train_transform=shuffled_and_rolled)
    write_images(build(), tmp_path / "f", variants=1)
    (folder / "01.txt").write_text("Two words.")
    (folder / "02.txt").write_text("So many more words take more draws to shuffle than two do.")
    assert "02.bmp" not in by_id(passes(build(features=tmp_path / "f", load_images=load_images)))
    assert encoded_ids(write_images(build(), tmp_path / "f", variants=1)) == {"02.bmp"}
    batches = passes(build(features=tmp_path / "f", load_images=load_images), 6)
    own = [batch for batch in batches if batch["sample_id"] == ["02.bmp"]]
    assert len({batch["caption"][0] for batch in own}) == 6
    assert {(batch["words"].item(), batch["label"].item()) for batch in own} == {(12, 7)}


def with_ids(sample, rng):
    return sample | {"ids": torch.tensor(list(sample["caption"].encode()[:4]))}


def by_score(sample, rng):
    return sample | {"image": sample["image"].roll(sample["meta"]["score"], -1)}


@pytest.mark.parametrize(
    ("transform", "field", "edit"),
    [(with_ids, "ids", ("Shade 003.", "Other 003.")), (by_score, "image", ("003.\t1", "003.\t5"))],
)
def test_a_field_rests_on_whatever_a_transform_makes_it_of(transform, field, edit, tmp_path):
    table = write_table(tmp_path / "data", plain_items(80))
    build = partial(make, table, transform=transform, keep=["score"])

    def sweep():
        model = Encoder(lambda batch: {"z": batch[field][..., :4]})
        return encoded_ids(write(build(), tmp_path / "f", fields=[field], model=model))

    sweep()
    table.write_text(table.read_text().replace(*edit))
    assert "01.bmp" not in ids_of(build(features=tmp_path / "f", load_images=False))
    assert sweep() == {"01.bmp"}


def with_mask(sample, rng):
    return sample | {"mask": torch.ones(64, 64), "weight": torch.tensor(2.0)}


def test_a_large_field_of_a_transform_is_stored_only_if_asked_for(table, tmp_path):
    build = partial(captioned, table, transform=with_mask)
    with pytest.warns(LitDataWarning, match=r"A transform adds \['mask'\]") as caught:
        write(build(), tmp_path / "f")
    assert sum(each.category is LitDataWarning for each in caught) == 1
    assert data_files(tmp_path / "f")[0].stat().st_size < 2 * 64 * 64 * 4
    batch = build(features=tmp_path / "f", load_images=False).batch_at(0)
    assert ("mask" in batch, batch["weight"].tolist()) == (False, [2, 2])

    model = write(build(), tmp_path / "g", fields=["image", "mask"], model=Encoder(of_images))
    assert len(encoded_ids(model)) == 18
    assert build(features=tmp_path / "g", load_images=False).batch_at(0)["mask"].shape == (
        2,
        64,
        64,
    )
