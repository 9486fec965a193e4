import pytest
import torch

from lit_data.testing import write_region_data
from tests.support import CONFIGS, run_cli


def one_epoch(config, *arguments):
    run_cli(
        "fit",
        "--config",
        config,
        "--data.num_workers=0",
        "--trainer.accelerator=cpu",
        "--trainer.enable_progress_bar=false",
        "--trainer.max_epochs=1",
        *arguments,
    )


def steps_trained(folder):
    (checkpoint,) = folder.rglob("*.ckpt")
    return torch.load(checkpoint, weights_only=True)["global_step"]


@pytest.mark.slow
@pytest.mark.parametrize("config", sorted(CONFIGS.glob("region_*.yaml")), ids=lambda p: p.stem)
def test_each_config_runs_as_it_is(config, tmp_path, monkeypatch):
    files = write_region_data(tmp_path / "drawn", images=4, val_images=1)
    coco = tmp_path / "data/coco"
    (coco / "annotations").mkdir(parents=True)
    for name, target in {
        "train2017": files.image_root,
        "val2017": files.val_image_root,
        "annotations/instances_train2017.json": files.annotations,
        "annotations/captions_train2017.json": files.captions,
        "annotations/panoptic_val2017.json": files.val_annotations,
        "annotations/panoptic_val2017": files.val_segment_root,
    }.items():
        (coco / name).symlink_to(target)
    monkeypatch.chdir(tmp_path)
    one_epoch(config)
    assert steps_trained(tmp_path / "lightning_logs") == 1


@pytest.mark.slow
def test_real_photos_train_and_validate_at_the_published_sizes(reference, tmp_path):
    coco, panoptic = reference / "samples/coco", reference / "samples/panoptic"
    one_epoch(
        CONFIGS / "region_grid.yaml",
        f"--data.annotations={coco}/annotations/instances_train2017.json",
        f"--data.image_root={coco}/train2017",
        f"--data.val_annotations={panoptic}/panoptic_examples.json",
        f"--data.val_image_root={panoptic}/input_images",
        f"--data.val_segment_root={panoptic}/panoptic_examples",
        f"--trainer.default_root_dir={tmp_path}",
        "--trainer.limit_train_batches=2",
    )
    assert steps_trained(tmp_path) == 2
    assert "val_loss" in next(tmp_path.rglob("metrics.csv")).read_text()
