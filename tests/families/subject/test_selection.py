import codecs
import json

import numpy as np
import pytest

from lit_data import BadSampleError, LitDataError, SubjectFilter
from lit_data.families.subject.annotations import Annotation, Candidate, parse_annotation
from lit_data.families.subject.selection import RejectedError, is_too_white, select, shortlist
from tests.families.subject.support import BOX, ids_with

COCO = {"bboxes": [BOX], "cat_names": ["dog"]}
DETECTION = {"value": 1, "label": "dog", "logit": 0.5, "box": BOX}
DETECTOR = {"caption": " two dogs ", "mask": [{"value": 0, "label": "background"}, DETECTION]}


def chosen(candidates, ids, **limits):
    limits = SubjectFilter(**limits)
    listed = shortlist(Annotation("two hot dogs", candidates), ids.shape, limits)
    return select(listed, ids, limits)


def striped(*values):
    ids = ids_with(BOX)
    ids[11 : 11 + len(values), 20:60] = np.array(values)[:, None]
    return ids


@pytest.mark.parametrize(
    ("candidate", "ids", "reason", "remedy"),
    [
        (((0, 0, 32, 20), "dog"), None, "box area", {"min_box_area": 0.079}),
        (((0, 0, 70, 80), "dog"), None, "box area", {"max_box_area": 0.71}),
        (((0, 0, 21, 70), "dog"), None, "box aspect", {"min_aspect": 0.29}),
        (((0, 0, 60, 20), "dog"), None, "box aspect", {"max_aspect": 3.1}),
        ((BOX, "dog", 0.3), None, "low logit", {"min_logit": 0.29}),
        ((BOX, "hot dog", 0.5), None, "unusable label", {"single_word_labels": False}),
        ((BOX, "cat", 0.5), None, "label not in caption", {"label_in_caption": False}),
        ((BOX, "dog"), ids_with((20, 9, 60, 50)), "ids in box", {"min_ids": 1}),
        ((BOX, "dog"), striped(2, 3, 4, 5), "ids in box", {"max_ids": 6}),
        ((BOX, "dog"), striped(*[2] * 16), "box poorly covered", {"min_coverage": 0.5}),
        ((BOX, "dog"), ids_with((0, 10, 60, 50)), "subject larger", {"max_subject_area": 2}),
    ],
)
def test_each_threshold_rejects_and_can_be_moved(candidate, ids, reason, remedy):
    ids = ids_with(candidate[0]) if ids is None else ids
    with pytest.raises(RejectedError, match=reason):
        chosen([Candidate(*candidate)], ids)
    assert [s.id for s in chosen([Candidate(*candidate)], ids, **remedy)] == [1]


def test_a_sample_is_rejected_for_the_box_that_got_furthest():
    candidates = [Candidate((0, 0, 2, 2), "dog", 0.9), Candidate(BOX, "cat", 0.9)]
    with pytest.raises(RejectedError, match="label not in caption"):
        chosen(candidates, ids_with(BOX))
    with pytest.raises(RejectedError, match="no boxes"):
        chosen([], ids_with(BOX))


def test_boxes_go_by_logit_or_by_area():
    small, large = (0, 0, 30, 30), (50, 30, 90, 70)
    ids = ids_with(small, large)
    detected = [Candidate(small, "dog", 0.9), Candidate(large, "dog", 0.4)]
    assert [s.id for s in chosen(detected, ids)] == [1, 2]
    assert [s.id for s in chosen([c._replace(logit=None) for c in detected], ids)] == [2, 1]


def test_a_box_that_overlaps_a_better_one_is_dropped():
    candidates = [Candidate((22, 10, 60, 50), "dog"), Candidate(BOX, "dog")]
    assert [s.number for s in chosen(candidates, ids_with(BOX))] == [1]
    assert len(chosen(candidates, ids_with((22, 10, 60, 50)), max_overlap=1)) == 2


def test_the_background_is_0_and_not_the_lowest_id():
    ids = ids_with(BOX)
    ids[10, 20:60] = 2
    assert [s.id for s in chosen([Candidate(BOX, "dog")], ids)] == [1]


def test_a_box_that_starts_below_0_is_clipped():
    (subject,) = chosen([Candidate((-3.5, -1, 40.9, 40), "dog")], ids_with((0, 0, 40, 40)))
    assert subject.box == (0, 0, 40, 40)


@pytest.mark.parametrize("logit", [None, 0.9])
def test_an_empty_label_is_rejected(logit):
    with pytest.raises(RejectedError, match="unusable label"):
        chosen([Candidate(BOX, "", logit)], ids_with(BOX))


@pytest.mark.parametrize(
    ("color", "pixels", "white"),
    [((230, 230, 230), 11, True), ((255,) * 3, 10, False), ((255, 229, 255), 100, False)],
)
def test_whiteness(color, pixels, white):
    image = np.zeros((1, 100, 3), np.uint8)
    image[0, :pixels] = color
    assert is_too_white(image, SubjectFilter()) == white


@pytest.mark.parametrize(
    "limits", [{"min_aspect": 4}, {"white_level": 230}, {"max_ids": "5"}, {"min_logit": "0.3"}]
)
def test_a_senseless_filter_is_refused(limits):
    with pytest.raises(LitDataError, match=next(iter(limits))):
        SubjectFilter(**limits)


def parsed(content, text=None):
    return parse_annotation(json.dumps(content).encode(), text, "a")


def test_where_the_caption_comes_from():
    assert parsed(DETECTOR, b"web page") == ("two dogs", [(tuple(BOX), "dog", 0.5)])
    assert parsed(COCO | {"caption": "json"}, b"txt\r\n").caption == "txt"
    assert parsed(COCO | {"caption": "json"}).caption == "json"
    assert parsed(COCO | {"caption": "half \ud83d"}).caption == "half ?"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_as_windows_saves_it(encoding):
    content, text = json.dumps(COCO).encode(encoding), "un café\r\n".encode(encoding)
    assert parse_annotation(content, text, "a") == ("un café", [(tuple(BOX), "dog", None)])


@pytest.mark.parametrize(
    ("content", "text", "message"),
    [
        ([], b"a", "bad annotation"),
        ({"boxes": [BOX]}, b"a", "`bboxes` and `cat_names`"),
        (COCO | {"cat_names": []}, b"a", "1 `bboxes`, but 0"),
        (COCO | {"bboxes": [[1, 2, 3]]}, b"a", "length 4"),
        (COCO | {"bboxes": [[1, 2, 3, float("nan")]]}, b"a", "finite"),
        (DETECTOR | {"mask": [DETECTION | {"logit": None}]}, None, "needs `box` and `logit`"),
        (COCO, None, "no caption"),
        (COCO, codecs.encode("café", "latin-1"), "not UTF-8"),
    ],
)
def test_a_malformed_annotation_is_a_bad_sample(content, text, message):
    with pytest.raises(BadSampleError, match=message):
        parsed(content, text)


def test_a_later_format_is_an_error_and_not_a_skip():
    with pytest.raises(LitDataError, match="has format 2") as raised:
        parsed({"lit_data_format": 2, "bboxes": "of another shape"})
    assert not isinstance(raised.value, BadSampleError)
