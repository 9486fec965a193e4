"""The tutorial, followed in an empty folder. Each `text` block is what the block before prints."""

from pathlib import Path

import pytest

from tests.manual.pages import ROOT, blocks, commands
from tests.support import run_cli


@pytest.mark.slow
def test_the_tutorial_prints_what_it_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace, compared = {"__name__": "__main__"}, 0
    for language, code in blocks(ROOT / "docs/tutorial.md"):
        printed = capsys.readouterr().out.replace(f"{tmp_path}/", ".../")
        if language == "text":
            assert code in printed
            compared += 1
        elif language == "python":
            exec(code, namespace)
        elif language == "yaml":
            Path("data.yaml").write_text(code)
        else:
            for arguments in commands(code):
                run_command(arguments)
    assert compared == 5
    assert {path.name for path in tmp_path.glob("*.png")} == {
        "batch.png",
        "step_20.png",
        "shards.png",
    }


def run_command(arguments):
    if arguments[0] == "check":
        with pytest.raises(SystemExit, match=r"^1$"):
            run_cli(*arguments)
    else:
        run_cli(*arguments)
