"""Photos that their metadata turns, with sizes, boxes and masks from before or after the turn."""

import json
import warnings

import numpy as np
import pytest
from PIL import Image, ImageOps

from lit_data import CaptionedDataModule, LitDataError, LitDataWarning, LoaderOptions
from lit_data.readers.media import measure_image_file
from lit_data.storage.files import Storage
from tests.inputs.families import (
    FAMILIES,
    PIXELS,
    QUADRUPED,
    REGION,
    REGION_CAPTIONS,
    SIZE,
    SUBJECT,
    SUPER_RESOLUTION,
    TAR_CAPTIONS,
    TEXT_TO_IMAGE,
    WITH_CAPTIONS_ONLY,
    WITH_SHAPES,
    Item,
    assert_bad,
    batches,
    by_pillow,
    contents,
    ids_in,
    png_chunk,
    write_files,
)
from tests.support import encode, noise, run_cli, turning

with_shapes = pytest.mark.parametrize("family", WITH_SHAPES, ids=repr)

SIDEWAYS, UPSIDE_DOWN = (encode(PIXELS, "JPEG", **turning(turn)) for turn in (6, 3))
STORED = by_pillow(SIDEWAYS)
BUCKETS = {"resolution": {0.4: (32, 80), 2.5: (80, 32)}}
BUCKETED = [
    TEXT_TO_IMAGE.with_options(**BUCKETS),
    SUPER_RESOLUTION.with_options(**BUCKETS),
    TAR_CAPTIONS.with_options(buckets=True),
]


def clean(family, folder, pixels):
    return contents(family.write(folder, [Item(encode(pixels), size=pixels.shape[:2])]))


@pytest.mark.parametrize(
    ("family", "annotated"),
    [*((f, SIZE[::-1]) for f in FAMILIES), *((f, SIZE) for f in WITH_CAPTIONS_ONLY)],
    ids=repr,
)
def test_a_photo_is_upright_where_nothing_speaks_against_it(family, annotated, fresh):
    found = contents(family.write(fresh(), [Item(SIDEWAYS, size=annotated)]))
    assert found == clean(family, fresh(), np.rot90(STORED, -1))


@with_shapes
@pytest.mark.parametrize("photo", [SIDEWAYS, UPSIDE_DOWN], ids=["sideways", "upside down"])
def test_under_boxes_or_masks_it_is_read_as_stored_with_a_warning(family, photo, fresh):
    with pytest.warns(LitDataWarning, match=r'odd.*jpg: turned by .*orientation="upright"'):
        found = contents(family.write(fresh(), [Item(photo)]))
    assert found == clean(family, fresh(), STORED)


@pytest.mark.parametrize("family", FAMILIES, ids=repr)
@pytest.mark.parametrize(("orientation", "turns"), [("upright", 2), ("stored", 0)])
def test_the_option_settles_it(family, orientation, turns, fresh):
    found = contents(family.write(fresh(), [Item(UPSIDE_DOWN)], orientation=orientation))
    assert found == clean(family, fresh(), np.rot90(STORED, turns))


def test_boxes_on_the_upright_photo_may_have_its_stored_size(fresh):
    """As Label Studio exports them. The box lies below the recorded height."""

    def read(item, **options):
        content = REGION.content([item])
        content["annotations"][0]["bbox"] = [5, 60, 30, 30]
        return contents(
            REGION.write(fresh(), [item], {"coco.json": json.dumps(content)}, **options)
        )

    upright = Item(encode(np.rot90(STORED, -1)), size=SIZE[::-1])
    assert read(Item(SIDEWAYS), orientation="upright") == read(upright)


@pytest.mark.parametrize("family", [SUBJECT, QUADRUPED], ids=repr)
def test_a_mask_is_turned_by_its_own_metadata(family, fresh):
    mask = encode(np.rot90(ids_in(SIZE[::-1])), **turning(6))
    item = Item(SIDEWAYS, size=SIZE[::-1], mask=mask)
    found = contents(family.write(fresh(), [item], orientation="upright"))
    assert found == clean(family, fresh(), np.rot90(STORED, -1))


@pytest.mark.parametrize(
    ("family", "annotated", "orientation"),
    [
        (SUBJECT, SIZE, "upright"),
        (QUADRUPED, SIZE, "upright"),
        *((family, SIZE[::-1], "stored") for family in (*WITH_SHAPES, REGION_CAPTIONS)),
    ],
    ids=repr,
)
def test_a_choice_that_contradicts_the_annotation_makes_a_bad_sample(
    family, annotated, orientation, tmp_path
):
    item, good = Item(SIDEWAYS, size=annotated), Item(stem="good")
    assert_bad(family, tmp_path, item, good, "wrong image size", orientation=orientation)


@pytest.mark.parametrize("family", BUCKETED, ids=repr)
def test_a_size_from_before_the_turn(family, fresh):
    folder = fresh()  # One for all, so that each choice meets the caches of the others.
    upright = clean(family, fresh(), np.rot90(STORED, -1))
    assert contents(family.write(folder, [Item(SIDEWAYS)])) == upright
    assert contents(family.open(folder, orientation="upright")) == upright
    assert contents(family.open(folder, orientation="stored")) == clean(family, fresh(), STORED)


def test_a_tables_sizes_are_set_aside_for_upright(tmp_path):
    table = "file_name,text,width,height\na.jpg,a dog,100,40\n"
    write_files(tmp_path, {"a.jpg": SIDEWAYS, "metadata.csv": table})

    def bucket(**options):
        loader = LoaderOptions(**options)
        return batches(CaptionedDataModule(tmp_path, batch_size=1, loader=loader))[0]["bucket"]

    assert bucket() == "9:21"
    assert (bucket(orientation="upright"), bucket(orientation="stored")) == ("9:21", "21:9")


@pytest.mark.parametrize("workers", [0, 2])
def test_there_is_one_warning_however_many_files_workers_and_epochs(workers, tmp_path):
    data = REGION.write(
        tmp_path, [Item(UPSIDE_DOWN, f"a{n}") for n in range(6)], num_workers=workers
    )
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        assert len(batches(data) + batches(data)) == 12
    assert [each.category for each in heard].count(LitDataWarning) == 1


def test_check_counts_them_and_names_the_option(tmp_path, capsys):
    REGION.write(tmp_path, [Item(UPSIDE_DOWN, "a"), Item(SIDEWAYS, "b"), Item(stem="c")])
    paths = f"--data.annotations={tmp_path}/coco.json", f"--data.image_root={tmp_path}/images"
    arguments = "check", "--data=RegionDistillDataModule", *paths, "--data.batch_size=1"
    run_cli(*arguments, "--data.image_size=64")
    report = capsys.readouterr().out
    assert "ambiguous, turned by its metadata: 2" in report
    assert ("images/b.jpg" in report, 'orientation="upright"' in report) == (True, True)
    run_cli(*arguments, "--data.image_size=64", "--data.loader.orientation=stored")
    assert "ambiguous" not in capsys.readouterr().out


XMP = b'<x tiff:Orientation="6"/>'
CHUNKS = {
    "EXIF": png_chunk(b"eXIf", turning(6)["exif"].tobytes()[6:]),
    "XMP": png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP),
}


@pytest.mark.parametrize("kind", CHUNKS)
@pytest.mark.parametrize("place", ["before", "after", "far from the end"])
def test_a_large_png_is_measured_upright_wherever_its_orientation_is(kind, place, tmp_path):
    png, chunk = encode(noise(200, 400)), CHUNKS[kind]
    if place == "far from the end":
        chunk += png_chunk(b"tEXt", b"comment\0" + b"x" * 2**18)
    at = 33 if place == "before" else -12
    (path := tmp_path / "a.png").write_bytes(png[:at] + chunk + png[at:])
    with Image.open(path) as image:
        image.load()
        assert ImageOps.exif_transpose(image).size == (200, 400)
    assert measure_image_file(Storage(), str(path), upright=True) == (400, 200)


@pytest.mark.parametrize("family", BUCKETED, ids=repr)
def test_a_turned_photo_that_the_probe_missed_is_bad_and_never_cropped(family, fresh, monkeypatch):
    monkeypatch.setattr("lit_data.sources.measuring._PROBED_LOCAL_IMAGES", 0)
    data = family.write(fresh(), [Item(SIDEWAYS)], on_error="raise")
    with pytest.raises(LitDataError, match=r'odd.jpg: size recorded before.*orientation="upright"'):
        batches(data)
