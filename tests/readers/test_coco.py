import json

import pytest

from lit_data import LitDataError
from lit_data.readers.coco import CocoIndex
from lit_data.storage.files import Storage

IMAGE = {"id": 7, "file_name": "é.jpg", "height": 50, "width": 80}
BOX = {"image_id": 7, "category_id": 10, "bbox": [1, 2, 3, 4]}
CATEGORIES = [{"id": 10, "name": "ten"}, {"id": 9, "name": "nine"}]
CLEAN = {"images": [IMAGE], "annotations": [BOX], "categories": CATEGORIES}


@pytest.fixture
def read(tmp_path):
    def index_of(content, encoding="utf-8"):
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        (tmp_path / "file.txt").write_text(text, encoding)
        return CocoIndex(Storage(cache_dir=tmp_path / "cache"), str(tmp_path / "file.txt"))

    return index_of


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_clean_file_in_any_encoding(read, encoding):
    index = read(CLEAN, encoding)
    assert (index.file_name(0), index.image_id(0), index.size(0)) == ("é.jpg", 7, (50, 80))
    assert (index.boxes(0).tolist(), index.labels(0).tolist()) == ([[1, 2, 3, 4]], [1])
    assert (index.class_names, index.left_out) == (["nine", "ten"], {})


def test_ids_are_opaque_and_numbers_may_be_text(read):
    images = [IMAGE | {"id": "007", "height": "50", "width": 80.0}, IMAGE]
    boxes = [BOX | {"image_id": "007", "category_id": "9"}, BOX | {"image_id": 7.0}]
    index = read(CLEAN | {"images": images, "annotations": boxes})
    assert [index.image_id(0), index.image_id(1)] == ["007", "7"]
    assert [index.labels(0).tolist(), index.labels(1).tolist()] == [[0], [1]]
    assert index.size(0) == (50, 80)


def test_lvis_urls_and_backslashes_give_file_names(read):
    lvis = {"id": 1, "coco_url": "http://images.example/train2017/1.jpg"}
    index = read({"images": [lvis, {"id": 2, "file_name": "val\\2.jpg"}]})
    assert [index.file_name(0), index.file_name(1)] == ["train2017/1.jpg", "val/2.jpg"]
    assert (index.size(0), index.boxes(0).shape) == (None, (0, 4))


def test_what_cannot_be_used_is_counted(read):
    faults = [[float("nan"), 0, 1, 1], [1, 2, 3], None, [5, 5, -2, 2], [5, 5, 0, 2], [80, 0, 9, 9]]
    annotations = [*(BOX | {"bbox": box} for box in faults), BOX | {"image_id": 8}, BOX]
    index = read(CLEAN | {"images": [IMAGE, IMAGE, {"id": 1}], "annotations": annotations})
    assert index.boxes(0).tolist() == [[1, 2, 3, 4]]
    assert index.left_out == {
        "images with a repeated id": 1,
        "rows without an image": 1,
        "boxes that are not four numbers": 3,
        "boxes without area": 2,
        "boxes outside their image": 1,
        "annotations of unknown images": 1,
    }


def test_captions_come_from_annotations_and_from_images(read):
    captions = [{"image_id": 7, "caption": text} for text in ("b", " ")]
    index = read(
        {"images": [IMAGE | {"captions": ["a"]}], "annotations": captions, "categories": []}
    )
    assert (index.captions(0), index.left_out) == (["a", "b"], {"empty captions": 1})


def test_a_llava_list_counts_rows_without_an_image(read):
    index = read(
        [{"id": "x", "image": "a.jpg"}, {"conversations": []}, {"id": "x", "image": "b.jpg"}]
    )
    assert [index.file_name(row) for row in range(len(index))] == ["a.jpg", "b.jpg"]
    assert index.left_out == {"rows without an image": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is not valid JSON"),
        ('{"images": [\n{"id": 1},', "is not valid JSON.*line 2"),
        ('{"photos": []}', "is not a COCO.*`images`"),
        ('{"images": [{"id": 1, "height": "tall"}]}', r"is not a COCO.*images\[0\].height"),
        ('{"images": [], "info": ' + "[" * 100_000, "is nested deeper"),
    ],
    ids=["empty", "cut", "other keys", "wrong type", "deep"],
)
def test_a_wrong_file_is_named_with_the_cause(read, content, message):
    with pytest.raises(LitDataError, match=f"file.txt {message}"):
        read(content)
