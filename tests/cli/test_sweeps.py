"""`lit-data predict` with a FeatureWriter, and the other tools on its store."""

from pathlib import Path

import pytest
import yaml

from lit_data import CaptionedDataModule
from lit_data.testing.captioned import draw_items, write_table
from tests.cli.programs import run_module
from tests.features.support import (
    Encoder,
    captioned,
    check_features,
    of_captions,
    of_images,
    passes,
)
from tests.manual.pages import ROOT
from tests.support import run_cli

WRITER = {"class_path": "lit_data.FeatureWriter", "init_args": {"path": "features"}}
ENCODER = "--model=tests.features.support.Encoder"
ARGUMENTS = {"val_fraction": 0.3, "flip": True, "image_size": 16, "batch_size": 2}


@pytest.fixture
def config(configure):
    table = write_table(Path("data"), draw_items(12))
    trainer = {"logger": False, "enable_progress_bar": False}
    Path("encode.yaml").write_text(
        yaml.safe_dump({"trainer": {"callbacks": [WRITER]}, "variants": 2})
    )
    return configure("CaptionedDataModule", trainer, data=table, features="features", **ARGUMENTS)


def stored():
    return captioned("data/list.tsv", features="features", **ARGUMENTS)


def test_one_config_writes_every_split_and_is_then_read_by_the_tools(config, tool):
    run_cli("predict", config, "--config=encode.yaml", ENCODER)
    assert sorted(path.name for path in Path("features").iterdir()) == ["train", "val"]
    assert {variant for _, variant in check_features(passes(stored()))} == {0, 1}
    check_features(stored().test_dataloader())
    for images in ("--data.load_images=true", "--data.load_images=false"):
        assert "latents, text; 2 variants" in tool("check", config, images, "--workers=0").out
        tool("preview", config, images, "--out=batch.png", "--max_samples=1")
        tool("index", config, images, "--workers=0")

    path = next(Path("features/val").glob("features-*"))
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert path.name in tool("check", config, "--workers=0", status=1).out


def test_the_splits_may_be_chosen(config):
    run_cli("predict", config, "--config=encode.yaml", "--sweep", "val", ENCODER)
    assert [path.name for path in Path("features").iterdir()] == ["val"]
    with pytest.raises(SystemExit, match="--variants goes with --sweep"):
        run_cli("predict", config, "--variants=2")


class Either(Encoder):
    def predict_step(self, batch, batch_idx):
        return of_images(batch) if batch.keys() == {"image", "sample_id"} else of_captions(batch)


def test_the_fields_may_be_chosen(config):
    for field in ("image", "caption"):
        flags = (
            f"--fields={field}",
            f"--trainer.callbacks.path={field}",
            f"--model={__name__}.Either",
        )
        run_cli("predict", config, "--config=encode.yaml", *flags)
    data = captioned("data/list.tsv", features=["image", "caption"], **ARGUMENTS)
    check_features([*passes(data), *data.val_dataloader()])
    with pytest.raises(SystemExit, match="--fields goes with --sweep"):
        run_cli("predict", config, "--fields", "image")


class Late(CaptionedDataModule):
    def setup(self, stage=None):
        self.is_set_up = True
        super().setup(stage)

    def build_dataset(self, split):
        return super().build_dataset(split) if self.is_set_up else None


def test_it_calls_a_users_setup_and_can_be_run_again(config):
    Path("run.yaml").write_text(
        Path("run.yaml").read_text().replace("CaptionedDataModule", f"{__name__}.Late")
    )
    run_cli("predict", config, "--config=encode.yaml", ENCODER)
    next(Path("features/train").glob("features-*")).unlink()
    run_cli("predict", config, "--config=encode.yaml", ENCODER)
    check_features(passes(stored()))


@pytest.mark.slow
def test_it_launches_its_own_ranks(config, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    arguments = "predict", config, "--config=encode.yaml", ENCODER, "--trainer.devices=2"
    run_module("lit_data", *arguments)
    assert len(list(Path("features").glob("*/features-*"))) == 4
    check_features(passes(stored()))
