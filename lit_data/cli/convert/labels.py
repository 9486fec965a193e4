"""JSON files that name the ids of instance masks."""

import json
import re

from lit_data.errors import LitDataError
from lit_data.readers.json_files import decode_json
from lit_data.readers.text import open_text

Labels = dict[int, str | None]
"""The name of each id. One that has None is background."""

_EXPECTED = 'an object of ids and their names, such as {"1": "dog", "255": null}'
_BACKGROUND = re.compile(r"_*(background|bg|unlabell?ed|void|none)_*", re.IGNORECASE)


def parse_labels(data: bytes, name: str) -> Labels:
    """Read a labels file, or raise `LitDataError`. `name` is for messages."""
    decode_json(data, dict[str, str | None], name, _EXPECTED)
    labels: Labels = {}
    # As pairs, since a dictionary would silently keep the last of two names for an id.
    for key, text in json.load(open_text(data, "surrogatepass"), object_pairs_hook=list):
        if not key.strip().isdecimal():
            raise LitDataError(f"{name} has the key {key!r}, but should be {_EXPECTED}.")
        number, label = int(key), text and " ".join(text.split())
        if label == "":
            raise LitDataError(f"{name} has an empty name for id {number}. Give one, or null.")
        if labels.setdefault(number, label) != label:
            raise LitDataError(f"{name} names id {number} twice. Keep one name.")
    if (zero := labels.get(0)) and not _BACKGROUND.fullmatch(zero):  # All may be off by one.
        raise LitDataError(
            f"{name} calls id 0 {zero!r}, but 0 is the background. Give each name the id "
            "that it has in the masks, and remove that entry."
        )
    return labels | {0: None}
