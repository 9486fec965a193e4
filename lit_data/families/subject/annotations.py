"""A sample's JSON and text, in detector style or COCO style."""

import math
from functools import partial
from typing import NamedTuple, cast

import msgspec

from lit_data.errors import BadSampleError, LitDataError
from lit_data.readers.text import decode_sample_json, keys_in, not_text, open_text, whole_characters

FORMAT_VERSION = 1
"""What the shards that we write store as `lit_data_format`. Others' shards have no such key."""

Corners = tuple[float, float, float, float]
_EXPECTED = "an object with `caption` and `mask`, or with `bboxes` and `cat_names`"


class Candidate(NamedTuple):
    """An annotated box in xyxy pixels. Only a detector's has a logit."""

    box: Corners
    label: str
    logit: float | None = None


class Annotation(NamedTuple):
    """A stripped caption, and the boxes in file order, without the background's entry."""

    caption: str
    candidates: list[Candidate]


class _Version(msgspec.Struct):
    lit_data_format: int = FORMAT_VERSION


class _Detection(msgspec.Struct):
    value: int | None = None
    label: str | None = None
    logit: float | None = None
    box: Corners | None = None


class _Content(msgspec.Struct):
    caption: str | None = None
    mask: list[_Detection] | None = None
    bboxes: list[Corners] | None = None
    cat_names: list[str | None] | None = None


def parse_annotation(json_data: bytes, text_data: bytes | None, where: str) -> Annotation:
    """Read a sample's `json` member, and its `txt` member if the caption comes from there.

    Raises:
        BadSampleError: If they are malformed.
        LitDataError: If a later release wrote them.
    """
    content = _decode(json_data, where)
    if content.mask is not None:
        candidates, prefers_text = _detections(content.mask, where), content.caption is None
    elif content.bboxes is not None and content.cat_names is not None:
        candidates, prefers_text = _instances(content.bboxes, content.cat_names, where), True
    else:
        detail = f"the json member should be {_EXPECTED}; its keys are {keys_in(json_data)}"
        raise BadSampleError(where, "bad annotation", detail)
    if not all(math.isfinite(sum(candidate.box)) for candidate in candidates):
        raise BadSampleError(where, "bad annotation", "a box is not four finite numbers")

    text = _decode_text(text_data, where) if prefers_text and text_data is not None else None
    caption = text if content.caption is None else text or content.caption
    if caption is None:
        raise BadSampleError(where, "no caption", "add a txt member, or `caption` to the JSON")
    return Annotation(_cleaned(caption), candidates)


def _decode(data: bytes, where: str) -> _Content:
    decode = partial(decode_sample_json, name=where, expected=_EXPECTED, reason="bad annotation")
    if (version := decode(data, _Version).lit_data_format) > FORMAT_VERSION:
        raise LitDataError(
            f"{where} has format {version}, and this release reads up to format "
            f"{FORMAT_VERSION}. Upgrade lit_data."
        )
    return cast(_Content, decode(data, _Content))


def _detections(entries: list[_Detection], where: str) -> list[Candidate]:
    if entries and (entries[0].box is None or entries[0].label == "background"):
        entries = entries[1:]
    candidates = []
    for entry in entries:
        if entry.box is None or entry.logit is None:
            detail = "each entry of `mask` after the background needs `box` and `logit`"
            raise BadSampleError(where, "bad annotation", detail)
        candidates.append(Candidate(entry.box, _cleaned(entry.label), entry.logit))
    return candidates


def _instances(boxes: list[Corners], names: list[str | None], where: str) -> list[Candidate]:
    if len(boxes) != len(names):
        detail = f"it has {len(boxes)} `bboxes`, but {len(names)} `cat_names`"
        raise BadSampleError(where, "bad annotation", detail)
    return [Candidate(box, _cleaned(name)) for box, name in zip(boxes, names, strict=True)]


def _decode_text(data: bytes, where: str) -> str:
    try:
        return open_text(data).read().strip()
    except UnicodeDecodeError as error:
        raise BadSampleError(where, "bad caption", f"in the txt, {not_text(error)}") from error


def _cleaned(text: str | None) -> str:
    return whole_characters(text or "").strip()
