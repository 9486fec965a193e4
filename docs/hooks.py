"""MkDocs hooks that bring in what is written elsewhere: two root pages, and the tools' help."""

import io
import os
import re
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any
from unittest import mock

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from lit_data.cli.main import main

_ROOT = Path(__file__).parents[1]
_ROOT_PAGES = {"index.md": "README.md", "CONTRIBUTING.md": "CONTRIBUTING.md"}
_HELP_COMMAND = re.compile(r"^`lit-data (.+ --help)`$", re.MULTILINE)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the root's pages, whose links lead into `docs/`."""
    for page, source in _ROOT_PAGES.items():
        text = (_ROOT / source).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Replace each line that is just a `--help` command with what that prints."""
    return _HELP_COMMAND.sub(lambda line: f"```text\n{_output_of(line[1])}```", markdown)


def _output_of(arguments: str) -> str:
    output = io.StringIO()
    with mock.patch.dict(os.environ, COLUMNS="84"), redirect_stdout(output), suppress(SystemExit):
        main(arguments.split())
    return output.getvalue().replace(" \b", "")  # jsonargparse backspaces over a space.
