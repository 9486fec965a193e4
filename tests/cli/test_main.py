import csv
import sys
from pathlib import Path

import pytest
import torch
import yaml

from lit_data import TinyAutoencoder
from lit_data.testing import write_region_data
from tests.cli.programs import run_script
from tests.support import quiet_trainer, run_cli

OWN_CODE = """
from lit_data import TinyAutoencoder

class OwnModel(TinyAutoencoder):
    def predict_step(self, batch):
        with open(f"predicted-{self.global_rank}.txt", "a") as file:
            print(*batch["note"], sep="\\n", file=file)

    def on_predict_end(self):
        self.trainer.strategy.barrier()  # Else the command ends while rank 1 may still write.

def add_note(sample, rng):
    return sample | {"note": sample["sample_id"]}
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = write_region_data("drawn", images=8, val_images=3)
    paths = ("annotations", "image_root", "val_annotations", "val_image_root")
    arguments = {name: str(getattr(files, name)) for name in paths} | {
        "image_size": 64,
        "crop_size": 8,
        "max_boxes": 2,
    }
    content = {
        "data": {"class_path": "RegionDistillDataModule", "init_args": arguments},
        "trainer": {"accelerator": "cpu", "enable_progress_bar": False},
    }
    content["trainer"]["logger"] = {"class_path": "CSVLogger", "init_args": {"save_dir": "."}}
    Path("run.yaml").write_text(yaml.safe_dump(content))
    return "--config=run.yaml"


def checkpoint_of(version):
    (path,) = Path(f"lightning_logs/version_{version}").rglob("*.ckpt")
    return path


def logged(version, name):
    with Path(f"lightning_logs/version_{version}/metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def test_the_built_in_model_learns_and_resumes_from_the_saved_config(config):
    options = ("--data.loader.uint8=true", "--data.loader.prefetch_factor=4", "--model.width=8")
    options += ("--model.learning_rate=0.02",)
    run_cli("fit", config, *options, "--trainer.max_epochs=6")
    losses = logged(0, "val_loss")
    assert losses[-1] < 0.6 * losses[0]

    run_cli("fit", config, *options, "--trainer.max_epochs=2")
    saved = "lightning_logs/version_1/config.yaml"
    assert "class_path: lit_data.RegionDistillDataModule" in Path(saved).read_text()
    run_cli("fit", "--config", saved, "--trainer.max_epochs=6", "--ckpt_path", checkpoint_of(1))
    assert logged(2, "val_loss") == losses[2:]

    for version, (command, name) in enumerate([("validate", "val_loss"), ("test", "test_loss")], 3):
        run_cli(command, config, "--ckpt_path", checkpoint_of(0))
        assert logged(version, name) == losses[-1:]


@pytest.mark.slow
def test_the_installed_command_runs_a_users_code_on_two_ranks(config):
    Path("own_code.py").write_text(OWN_CODE)
    own = ["--model=own_code.OwnModel", "--data.transform=own_code.add_note"]
    command = [Path(sys.executable).with_name("lit-data"), "predict", config, *own]
    run_script(*command, "--trainer.devices=2", "--trainer.strategy=ddp")
    predicted = [
        name for rank in "01" for name in Path(f"predicted-{rank}.txt").read_text().split()
    ]
    assert sorted(predicted) == sorted(path.name for path in Path("drawn/val").iterdir())


def test_a_config_for_several_commands_may_come_before_the_command(config):
    content = yaml.safe_load(Path(config.partition("=")[2]).read_text())
    short = content | {"trainer": content["trainer"] | {"max_steps": 2}}
    Path("all.yaml").write_text(yaml.safe_dump({"fit": short, "validate": content}))
    run_cli("--config=all.yaml", "fit")
    assert torch.load(next(Path().rglob("*.ckpt")))["global_step"] == 2


def test_a_fault_in_the_data_is_one_line(config):
    with pytest.raises(SystemExit, match=r"^lit-data: None of .*/nowhere/.* Check `image_root`\.$"):
        run_cli("fit", config, "--data.image_root=nowhere")


@pytest.mark.parametrize("shape", [(2, 3, 40, 90), (2, 5, 3, 16, 16)], ids=["images", "clips"])
def test_the_built_in_model_takes_any_familys_image(shape):
    batches = [{"image": torch.rand(shape), "sample_id": ["a", "b"]}]
    (prediction,) = quiet_trainer().predict(TinyAutoencoder(), iter(batches))
    assert prediction["sample_id"] == ["a", "b"]
    assert prediction["error"].shape == (2,)
