"""Running a program as `python` would, but in a process that has imported the slow packages.

The ranks and workers that the program itself starts are new interpreters, as they are for a user.
"""

import os
import runpy
import sys
from functools import partial
from pathlib import Path

from tests.contract.ranks import on_ranks


def run_script(path, *arguments):
    """As `python PATH ARGUMENTS`."""
    on_ranks(_run, Path.cwd(), partial(runpy.run_path, str(path)), arguments, world_size=1)


def run_module(name, *arguments):
    """As `python -m NAME ARGUMENTS`."""
    program = partial(runpy.run_module, name, alter_sys=True)
    on_ranks(_run, Path.cwd(), program, arguments, world_size=1)


def _run(folder, program, arguments):
    os.chdir(folder)
    del os.environ["LOCAL_RANK"], os.environ["NODE_RANK"]  # No launcher has started it.
    sys.argv[1:] = arguments
    try:
        program(run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
