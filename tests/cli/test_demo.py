import re
from pathlib import Path

import pytest
from PIL import Image

from lit_data import Degradation, SuperResolutionDataModule
from lit_data.cli import demo
from lit_data.testing.examples import EXAMPLES, Example
from tests.families.super_resolution.support import write
from tests.support import run_cli


@pytest.fixture(autouse=True)
def _in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_every_family_learns_and_leaves_a_plot_and_a_config(capsys, monkeypatch):
    monkeypatch.setenv("LIT_DATA_CACHE", "cache")
    run_cli("demo", "--out", "a b")
    printed = capsys.readouterr().out
    losses = re.findall(r"validation loss (\S+) -> (\S+)", printed)
    assert [float(after) < float(before) for before, after in losses] == [True] * 5
    assert "All 30 batches and the final weights are equal" in printed
    assert [path.name for path in Path().iterdir()] == ["a b"]

    for family in EXAMPLES:
        with Image.open(f"a b/{family}.png") as image:
            assert image.entropy() > 3
        run_cli("fit", f"--config=a b/{family}.yaml", "--trainer.fast_dev_run=true")


def build_with_other_pixels_on_resume(example, **more):
    if "num_workers" in more:
        more["degradation"] = Degradation(noise_sigma=None)
    return example.kind(**example.arguments, **more)


def small_example(root):
    files = write(root, images=12, val_images=1)
    paths = {name: str(getattr(files, name)) for name in ("meta_folder", "val_meta_folder")}
    return Example(SuperResolutionDataModule, paths | {"resolution": {1.0: [32, 32]}})


def test_an_inexact_resume_fails_the_demo_and_a_second_demo_may_follow(monkeypatch, capsys):
    monkeypatch.setattr(demo, "EXAMPLES", {"super_resolution": small_example})
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, path: path.touch())
    monkeypatch.setattr(demo, "_STEPS", 3)
    monkeypatch.setattr(demo, "_STOP_AT", 1)
    with monkeypatch.context() as patch:
        patch.setattr(Example, "build", build_with_other_pixels_on_resume)
        with pytest.raises(SystemExit, match="The resumed run differs"):
            run_cli("demo")
    run_cli("demo")
    assert "Replacing the files of the earlier demo" in capsys.readouterr().out


def test_the_users_own_files_are_not_replaced():
    Path("subject.yaml").write_text("mine")
    with pytest.raises(SystemExit, match=r"subject\.yaml is not the demo's"):
        run_cli("demo", "--out=.")
    assert [path.read_text() for path in Path().iterdir()] == ["mine"]
