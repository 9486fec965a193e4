"""Tables, JSON and box files as people have them."""

import csv
import gzip
import io
import json
import math

import pytest

from lit_data import LitDataError
from tests.inputs.families import (
    QUADRUPED,
    REGION,
    REGION_CAPTIONS,
    SUBJECT,
    SUPER_RESOLUTION,
    TAR_CAPTIONS,
    TEXT_TO_IMAGE,
    batches,
    contents,
    items,
)
from tests.tars import tar_bytes

THREE = items("a", "b", "c")
ANY_TEXT = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n") + "\n \n",
    "no final newline": str.rstrip,
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}
TABLES = ANY_TEXT | {
    "header in other words": lambda text: text.replace("tar\tfile\tcap", " Tar \tFILE\t Cap"),
    "title row": lambda text: "Exported rows, 2024\n" + text,
    "commas": lambda text: text.replace("\t", ","),
    "semicolons": lambda text: text.replace("\t", ";"),
    "100.0": lambda text: text.replace("100", "100.0"),
    "gzip": lambda text: gzip.compress(text.encode()),
}
BOXES = ANY_TEXT | {
    "commas": lambda text: text.replace(" ", ","),
    "tabs": lambda text: text.replace(" ", "\t"),
    "one value a line": lambda text: text.replace(" ", "\n"),
    "scientific": lambda text: " ".join(f"{float(value):.18e}" for value in text.split()),
}
JSON = ANY_TEXT | {"100.0": lambda text: text.replace("100", "100.0")}


@pytest.mark.parametrize(
    ("family", "file", "spellings"),
    [
        (TAR_CAPTIONS, "rows.tsv", TABLES),
        (QUADRUPED, "dog/train/a_box.txt", BOXES),
        (TEXT_TO_IMAGE, "meta/lines.jsonl", ANY_TEXT),
        (REGION, "coco.json", JSON),
    ],
    ids=["TSV", "box", "JSONL", "COCO"],
)
def test_other_spellings_give_the_clean_files_batches(family, file, spellings, fresh):
    clean, expected = family.files(THREE)[file], contents(family.write(fresh(), THREE))
    for name, respell in spellings.items():
        assert contents(family.write(fresh(), THREE, {file: respell(clean)})) == expected, name


@pytest.mark.parametrize("member", ["a.json", "a.txt"])
def test_other_spellings_of_a_subjects_members(member, fresh):
    members, expected = SUBJECT.members(THREE), contents(SUBJECT.write(fresh(), THREE))
    for name, respell in ANY_TEXT.items():
        text = respell(members[member].decode() + "\n")
        tar = tar_bytes(members | {member: text if isinstance(text, bytes) else text.encode()})
        assert contents(SUBJECT.write(fresh(), THREE, {"shard.tar": tar})) == expected, name


def captions_in(folder, table):
    data = TAR_CAPTIONS.write(folder, THREE, {"rows.tsv": table})
    return [
        caption for _, caption in sorted((b["sample_id"], *b["caption"]) for b in batches(data))
    ]


def test_stray_and_proper_quotes_lose_no_row(fresh):
    captions = ['"big dog', 'a 5" nail,\nand\ta "pin"', 'small dog"']
    rows = [("shard.tar", item.name, text) for item, text in zip(THREE, captions, strict=True)]
    written = io.StringIO()
    csv.writer(written, "excel-tab").writerows([("tar", "file", "caption"), *rows])
    assert captions_in(fresh(), written.getvalue()) == captions
    by_hand = written.getvalue().replace('"""big dog"', '"big dog')
    assert captions_in(fresh(), by_hand.replace('"small dog"""', 'small dog"')) == captions


def test_an_ambiguous_number_gets_a_message(tmp_path):
    table = TAR_CAPTIONS.files(THREE)["rows.tsv"].replace("100", "1,024", 1)
    data = TAR_CAPTIONS.write(tmp_path, THREE, {"rows.tsv": table}, on_error="raise")
    with pytest.raises(LitDataError, match=r"rows\.tsv, line 2: width '1,024' is not a plain"):
        data.setup("fit")


def test_a_gzipped_table_that_is_cut_loses_no_row_in_silence(tmp_path):
    table = gzip.compress(TAR_CAPTIONS.files(THREE)["rows.tsv"].encode())
    with pytest.raises(LitDataError, match=r"Cannot decompress .*rows\.tsv"):
        TAR_CAPTIONS.write(tmp_path, THREE, {"rows.tsv": table[:-12]}).setup("fit")


@pytest.mark.parametrize(
    ("family", "file", "key"),
    [
        (TAR_CAPTIONS, "rows.tsv", "caption"),
        (TAR_CAPTIONS, "rows.tsv", "file"),
        (TEXT_TO_IMAGE, "meta/lines.jsonl", "image_path"),
        (TEXT_TO_IMAGE, "meta/lines.jsonl", "text"),
        (REGION, "coco.json", "images"),
        (REGION, "coco.json", "file_name"),
        (REGION, "coco.json", "image_id"),
        (REGION, "coco.json", "bbox"),
        (REGION_CAPTIONS, "coco.json", "caption"),
    ],
    ids=repr,
)
def test_a_wrong_key_fails_at_setup_with_what_the_file_has(family, file, key, tmp_path):
    misspelt = family.files(THREE)[file].replace(key, key + "x")
    with pytest.raises(LitDataError, match=rf"(?=.*{file})(?=.*'{key}x')"):
        family.write(tmp_path, THREE, {file: misspelt}).setup("fit")


def test_a_wrong_key_in_every_subject_fails_at_setup_with_what_the_file_has(tmp_path):
    tar = tar_bytes(SUBJECT.members(THREE)).replace(b"bboxes", b"boxxes")
    with pytest.raises(LitDataError, match=r"shard\.tar:a.*'boxxes', 'cat_names'"):
        SUBJECT.write(tmp_path, THREE, {"shard.tar": tar}).setup("fit")


@pytest.mark.parametrize("family", [TEXT_TO_IMAGE, SUPER_RESOLUTION], ids=repr)
def test_a_broken_line_is_one_bad_sample_and_lines_are_counted(family, tmp_path):
    a, b, c = map(family.line, THREE)
    files = {"meta/lines.jsonl": "", "meta/0.400_000000099.jsonl": f"{a}{b[:20]}\n{c}"}
    data = family.write(tmp_path, THREE, files)
    found = [batch["sample_id"][0].partition(":")[2] for batch in batches(data)]
    assert (len(found), set(found), data.skipped) == (3, {"1", "3"}, {"broken line": 1})


def test_coco_as_people_export_it(fresh):
    inside = items("x/a", "x/b", "x/c")
    content = REGION.content(inside)
    for image, annotation in zip(content["images"], content["annotations"], strict=True):
        image["id"] = annotation["image_id"] = f"id-{image['id']}"
        image["file_name"] = image["file_name"].replace("/", "\\")
    unusable = [[0, 0, math.nan, 9], [20, 20, -9, 9], [1, 2, 3], None, "", [[1, 2, 30, 40]]]
    content["annotations"] += [{"image_id": "id-0", "bbox": box} for box in unusable]
    content["annotations"] += [{"image_id": "unknown", "bbox": [1, 2, 30, 30]}]

    data = REGION.write(fresh(), inside, {"coco.json": json.dumps(content)})
    assert contents(data) == contents(REGION.write(fresh(), THREE))
    assert sorted(batch["image_id"][0] for batch in batches(data)) == ["id-0", "id-1", "id-2"]
    assert data.summary()["train"].left_out == {
        "annotations of unknown images": 1,
        "boxes that are not four numbers": 5,
        "boxes without area": 1,
    }


def test_coco_without_annotations_serves_grids(tmp_path):
    only_images = json.dumps({"images": REGION.content(THREE)["images"]})
    data = REGION.with_options(mode="grid").write(tmp_path, THREE, {"coco.json": only_images})
    assert len(contents(data)) == len(data.coco.imgs) == 3


def test_coco_without_info_can_be_evaluated_against(tmp_path):
    detection = {"image_id": 0, "category_id": 1, "bbox": [1, 2, 3, 4], "score": 1}
    assert len(REGION.write(tmp_path, THREE).coco.loadRes([detection]).anns) == 1
