"""The job of docs/clusters.md, on "nodes" that are processes with caches and data of their own."""

import json
import os
import shutil
from pathlib import Path

import pytest

from lit_data import RegionDistillDataModule, TinyAutoencoder
from lit_data.testing import write_region_data
from tests.contract.ranks import on_ranks
from tests.manual.pages import ROOT, blocks, commands
from tests.support import digest, run_cli

CODE = dict(blocks(ROOT / "docs/clusters.md"))
SMALL = {"image_size": 32, "crop_size": 8, "batch_size": 2}


class Noting(TinyAutoencoder):
    def training_step(self, batch):
        Path(f"seen-{self.global_step}-{self.global_rank}").write_text(digest(batch))
        return super().training_step(batch)


def run_task(folder, launcher, devices, max_steps):
    os.chdir(folder)
    rank = int(os.environ.pop("LOCAL_RANK"))
    node, local_rank = divmod(rank, devices)
    if launcher == "slurm":
        del os.environ["NODE_RANK"]
        sizes = {"NNODES": 2, "NTASKS": 2 * devices, "NTASKS_PER_NODE": devices}
        places = {"JOB_ID": 1, "NODEID": node, "PROCID": rank, "LOCALID": local_rank}
        os.environ.update({f"SLURM_{name}": str(n) for name, n in (sizes | places).items()})
    else:
        os.environ["NODE_RANK"] = str(node)
    os.environ["LIT_DATA_CACHE"] = f"node{node}/cache"

    (command,) = commands(CODE["sh"], "srun lit-data")
    data = SMALL | {
        "annotations": f"node{node}/annotations/instances_train.json",
        "image_root": f"node{node}/train",
        "val_annotations": None,
        "val_image_root": None,
        "val_segment_root": None,
        "num_workers": 1,
    }
    trainer = {"accelerator": "cpu", "devices": devices, "max_steps": max_steps}
    overrides = {"data": {"init_args": data}, "trainer": trainer, "model": f"{__name__}.Noting"}
    run_cli(*command, "--config", json.dumps(overrides))


@pytest.mark.slow
def test_a_job_resumes_on_fewer_ranks_under_another_launcher(tmp_path):
    files = write_region_data(tmp_path / "node0")
    shutil.copytree(tmp_path / "node0", tmp_path / "node1")
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    (tmp_path / "job.yaml").write_text(CODE["yaml"].replace("500", "2"))

    on_ranks(run_task, tmp_path, "slurm", 2, 2, world_size=4)
    on_ranks(run_task, tmp_path, "by hand", 1, 4, world_size=2)

    data = RegionDistillDataModule(files.annotations, files.image_root, **SMALL)
    seen = [path.read_text() for path in sorted(tmp_path.glob("seen-*"))]
    assert seen == [digest(batch) for batch in data.train_dataloader()]
    assert all(any(tmp_path.glob(f"node{node}/cache/indexes/*.index")) for node in (0, 1))
