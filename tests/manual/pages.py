"""The manual's pages, and the code in them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))

_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def blocks(page):
    """The language and the code of each fenced block."""
    return _BLOCK.findall(page.read_text())


def prose(page):
    return _BLOCK.sub("", page.read_text())


def commands(script, program="lit-data"):
    """The arguments of each line of a shell script that starts with a program."""
    lines = script.replace("\\\n", " ").splitlines()
    wanted = (line.strip() for line in lines if line.strip().startswith(f"{program} "))
    return [shlex.split(line.removeprefix(program), comments=True) for line in wanted]


def table(page, heading):
    """The cells of the first table below a heading, less its header."""
    section = prose(page).split(f"\n{heading}\n")[1]
    rows = re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE)[0].splitlines()[2:]
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", row)[1:-1]] for row in rows]
