from pathlib import Path

import pytest
import yaml

from tests.support import run_cli


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Work in an empty folder with an empty cache, and write a configuration there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LIT_DATA_CACHE", str(tmp_path / "cache"))

    def write(class_path, trainer=None, **arguments):
        arguments = {k: str(v) if isinstance(v, Path) else v for k, v in arguments.items()}
        data = {"class_path": class_path, "init_args": arguments}
        trainer = {"accelerator": "cpu"} | (trainer or {})
        Path("run.yaml").write_text(yaml.safe_dump({"data": data, "trainer": trainer}))
        return "--config=run.yaml"

    return write


@pytest.fixture
def tool(capsys):
    """Run a command, expect an exit status, and return what it printed."""

    def run(*arguments, status=0):
        capsys.readouterr()
        try:
            run_cli(*arguments)
        except SystemExit as stop:
            ended = stop.code
        else:
            ended = 0
        printed = capsys.readouterr()
        assert ended == status, printed
        return printed

    return run
