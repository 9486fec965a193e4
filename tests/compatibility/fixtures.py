"""The recorded files."""

import json
from pathlib import Path

COMMAND = "python -m tests.compatibility"
INTERFACE = Path(__file__).with_name("interface.json")
CHECKPOINTS = {
    1: Path(__file__).with_name("checkpoints.json"),
    2: Path(__file__).with_name("checkpoints_2.json"),
    3: Path(__file__).with_name("checkpoints_3.json"),
}
"""The recorded runs of each format."""


def read(path):
    return json.loads(path.read_text()) if path.exists() else {}


def write_interface(entries):
    INTERFACE.write_text(json.dumps(entries, indent=0, sort_keys=True) + "\n")


def write_checkpoints(path, cases):
    """Give each part of a case one line."""

    def lines(case):
        return ",\n".join(f"  {json.dumps(key)}: {json.dumps(part)}" for key, part in case.items())

    body = ",\n".join(
        f" {json.dumps(name)}: {{\n{lines(case)}\n }}" for name, case in cases.items()
    )
    path.write_text(f"{{\n{body}\n}}\n")
