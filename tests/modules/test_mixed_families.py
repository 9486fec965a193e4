"""Mixtures of real families."""

import os
from collections import Counter
from itertools import islice

import pytest
import torch
from matplotlib.figure import Figure

from lit_data import (
    LoaderOptions,
    MixedDataModule,
    QuadrupedDataModule,
    RegionDistillDataModule,
    TarCaptionDataModule,
)
from lit_data.testing import write_region_data
from lit_data.testing.quadruped import write_quadruped_data
from lit_data.testing.subject import write_subject_data
from lit_data.testing.tar_captions import write_tar_caption_data
from tests.contract import loader_contract
from tests.contract.ranks import on_ranks
from tests.contract.training import fit
from tests.contract.two_ranks import DDP
from tests.families.subject.support import make_subject
from tests.support import CONFIGS, digests, run_cli
from tests.toy import ToyData


def write_video_and_images(folder):
    return write_tar_caption_data(
        folder, tars=3, rows_per_tar=6, videos=8, video_frames=8, image_size=24
    )


def make_video_and_images(files, batch_size, **arguments):
    common = {"image_size": 16, "batch_size": batch_size}
    video = TarCaptionDataModule(
        files.videos, val_manifest=files.val_videos, clip="2:8", buckets=False, **common
    )
    images = TarCaptionDataModule(
        files.manifest, val_manifest=files.val_manifest, sync_buckets=True, **common
    )
    return MixedDataModule({"video": video, "images": images}, **arguments)


TestVideoAndImages = loader_contract(write_video_and_images, make_video_and_images, whole=True)


@pytest.mark.filterwarnings("ignore:.*records are repeated")
def test_families_with_other_fields_plot_and_convert_as_they_do_alone(tmp_path):
    files, coco = write_video_and_images(tmp_path / "tars"), write_region_data(tmp_path, images=4)
    sources = {
        "video": TarCaptionDataModule(files.videos, image_size=16, clip="2:8", batch_size=1),
        "animals": QuadrupedDataModule(
            write_quadruped_data(tmp_path / "animals", size=16), image_size=16
        ),
        "regions": RegionDistillDataModule(
            coco.annotations, coco.image_root, image_size=32, crop_size=16, batch_size=2
        ),
    }
    data = MixedDataModule(sources, loader=LoaderOptions(uint8=True))
    batches = {batch["source"]: batch for batch in data.train_dataloader()}
    for name, source in sources.items():
        assert batches[name].keys() == {"source", *next(iter(source.train_dataloader()))}
        assert isinstance(data.plot(batches[name], max_samples=1), Figure)
        assert data.as_original(batches[name])[0].dtype == torch.float32
    images, captions, meta = data.as_original(batches["video"])
    assert (images.shape[:3], len(captions), "source" in meta) == ((1, 2, 3), 1, False)


def streamed_and_toy(files, cache_dir):
    options = LoaderOptions(steps_per_epoch=5)
    streamed = make_subject(files.shards, streaming=True, loader=options)
    return MixedDataModule([streamed, ToyData()], loader=LoaderOptions(cache_dir=cache_dir))


def plan_of_node(files, caches):
    data = streamed_and_toy(files, caches[int(os.environ["LOCAL_RANK"])])
    fit(data, DDP | {"max_steps": 1, "limit_val_batches": 0})
    return data.state_dict()["fingerprint"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Streaming takes")
def test_a_streamed_source_keeps_to_one_plan_whatever_the_caches_hold(tmp_path):
    files = write_subject_data(tmp_path / "data", shards=3, accepted=7)
    empty, indexed = tmp_path / "empty", tmp_path / "indexed"
    make_subject(files.shards, loader=LoaderOptions(cache_dir=indexed)).setup("fit")

    first = streamed_and_toy(files, empty)
    batches = iter(first.train_dataloader())
    list(islice(batches, 3))
    resumed = streamed_and_toy(files, indexed)
    resumed.setup("fit")
    resumed.load_state_dict(first.state_dict())
    assert digests(resumed.train_dataloader()) == digests(batches)

    one, other = on_ranks(plan_of_node, files, [tmp_path / "another empty", indexed])
    assert one == other


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_the_config_runs_and_its_checkpoint_builds_the_mixture_again(tmp_path, monkeypatch):
    write_tar_caption_data(
        tmp_path / "data/tars",
        tars=2,
        rows_per_tar=12,
        val_rows=1,
        videos=2,
        val_videos=1,
        video_frames=4,
        image_size=192,
    )
    monkeypatch.chdir(tmp_path)
    run_cli("fit", f"--config={CONFIGS}/mixture.yaml", "--trainer.accelerator=cpu")
    (checkpoint,) = tmp_path.rglob("*.ckpt")
    assert torch.load(checkpoint, weights_only=True)["global_step"] == 8

    data = MixedDataModule.load_from_checkpoint(checkpoint, num_workers=0)
    forms = Counter((b["source"], b["image"].shape[:-3]) for b in data.train_dataloader())
    assert forms == {("video", (1, 16)): 2, ("images", (4,)): 6}
