"""Writing a converter's input and reading its output, in the working directory."""

import json
from pathlib import Path

import numpy as np

import lit_data


def write(files, folder="photos"):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def left_out():
    report = json.loads(Path("out/conversion.json").read_text())
    assert report["lit_data_format"] == 1
    return {entry["file"]: entry["reason"] for entry in report["left_out"]}


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def block(x0, y0, x1, y1, size=(80, 100)):
    """A uint8 mask of 1 in a box and 0 around it."""
    mask = np.zeros(size, np.uint8)
    mask[y0:y1, x0:x1] = 1
    return mask


def printed_calls(printed):
    """The DataModules that a converter's output says to open."""
    calls = (line for line in printed.splitlines() if "DataModule(" in line)
    return [
        eval(call, {name: getattr(lit_data, name) for name in lit_data.__all__}) for call in calls
    ]
