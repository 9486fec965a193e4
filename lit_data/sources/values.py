"""What a cell stands for: a number, a truth value, a caption or something for `batch["meta"]`."""

import datetime
import math
import re
from collections.abc import Iterable
from typing import Any, Literal

import msgspec
import numpy as np

from lit_data.arrays import ListedInteger
from lit_data.readers.tables import has_value, parse_number

ValueKind = Literal["missing", "bool", "int", "long", "float", "unclear", "other"]
"""`long` is an integer that a float would round.

`unclear` is text such as `1,024`, whose mark may part thousands or decimals.
"""

_MAX_WEIGHT = 10**6
_TRUTHS = {"true": True, "false": False}
_INTEGER = re.compile(r"[+-]?[0-9]{1,300}")
_CODE = re.compile(r"0[0-9]+|.*_.*")  # Such as 000017, which Python would read as a number.
_THOUSANDS = re.compile(r"[+-]?\d{1,3}([.,'\s]\d{3})+([.,]\d+)?")
_KIND_OF_TYPE: dict[type, ValueKind] = {
    type(None): "missing",
    bool: "bool",
    int: "int",
    float: "float",
}


def number_of(value: Any) -> float | None:
    """Return a cell as a number, None if it has no value, or raise `ValueError`."""
    if isinstance(value, float) or (isinstance(value, int) and abs(value) < 1e300):
        return value if value == value else None
    if value is None:
        return None
    text = str(value)
    return int(text) if _INTEGER.fullmatch(text) else parse_number(text)  # Long ids stay exact.


def weight_of(value: Any) -> float:
    """Return a cell as a weight, 1 if it is empty, or raise `ValueError`."""
    if value is None or str(value).casefold() in ("", "none", "null"):
        return 1.0
    weight = number_of(value)
    if weight is None or not 0 <= weight <= _MAX_WEIGHT:
        raise ValueError(f"{value!r} is no weight from 0 to {_MAX_WEIGHT:,}")
    return float(weight)


def truth_of(value: Any) -> bool | None:
    """Return a cell as true or false, None if it has no value, or raise `ValueError`."""
    if isinstance(value, str) and value.lower() in _TRUTHS:
        return _TRUTHS[value.lower()]
    if (number := number_of(value)) not in (None, 0, 1):
        raise ValueError(f"{value!r} is neither true nor false")
    return None if number is None else bool(number)


def text_of(value: Any) -> str | None:
    """Return a cell as text, None if it is empty, or raise `ValueError`."""
    if isinstance(value, list | dict | datetime.date):
        raise ValueError(f"is no text, but a {type(value).__name__}")
    if isinstance(value, bytes):
        value = value.decode()
    return None if value is None or value != value else str(value).strip() or None


def time_of(value: Any) -> datetime.datetime | None:
    """Return a date, a time or its ISO text as a time, in UTC if it names no zone."""
    if not isinstance(value, datetime.datetime):
        if not (text := str(value) if isinstance(value, datetime.date) else text_of(value)):
            return None
        value = datetime.datetime.fromisoformat(text)
    time: datetime.datetime = value if value.tzinfo else value.replace(tzinfo=datetime.UTC)
    return time


def captions_of(value: Any) -> str | list[str] | None:
    """Return a cell's caption or list of captions, or None if it has none."""
    if isinstance(value, list):
        return list(filter(None, map(text_of, value))) or None
    return text_of(value)


def kinds_of(values: Iterable[Any], is_text: bool) -> set[ValueKind]:
    """Return the kinds among some cells."""
    if is_text:
        return set(map(_kind_of_text, set(values)))
    cells = list(values)
    kinds = {_KIND_OF_TYPE.get(kind, "other") for kind in set(map(type, cells))}
    if "int" in kinds:
        numbers = [value for value in cells if isinstance(value, int)]
        kinds |= {_kind_of_integer(min(numbers)), _kind_of_integer(max(numbers))}
    return kinds


def common_kind(kinds: set[ValueKind]) -> ValueKind:
    """Return the one kind that holds all of a column's values."""
    if kinds == {"bool"}:
        return "bool"
    if kinds and kinds <= {"int", "long"}:
        return "int"
    if "long" in kinds and kinds <= {"int", "long", "missing"}:
        return "long"
    if not kinds.isdisjoint(("other", "long")) or kinds == {"missing"}:
        return "other"
    return "unclear" if "unclear" in kinds else "float"


def as_kind(value: Any, kind: ValueKind) -> Any:
    """Return a cell such that its column collates alike in every batch."""
    if kind in ("unclear", "other"):
        if value is None or isinstance(value, str | list | bytes):
            return value
        if isinstance(value, datetime.date):
            return value.isoformat()
        return None if value != value else msgspec.json.encode(value).decode()
    if isinstance(value, str):
        value = _TRUTHS[value.lower()] if value.lower() in _TRUTHS else number_of(value)
    if kind == "long":
        return None if value is None else ListedInteger(value)
    numpy_type = {"bool": np.bool, "int": np.int64, "float": np.float64}[kind]
    return numpy_type(math.nan if value is None else value)


def _kind_of_text(cell: str) -> ValueKind:
    if not has_value(cell):
        return "missing"
    if cell.lower() in _TRUTHS:
        return "bool"
    try:
        number = None if _CODE.fullmatch(cell) else number_of(cell)
    except ValueError:
        return "unclear" if _THOUSANDS.fullmatch(cell) else "other"
    if isinstance(number, int):
        return _kind_of_integer(number)
    return "other" if number is None else "float"


def _kind_of_integer(number: int) -> ValueKind:
    if abs(number) <= 2**53:
        return "int"
    return "long" if -(2**63) <= number < 2**63 else "other"
