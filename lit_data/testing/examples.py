"""A synthetic data set of each family, with the arguments of a DataModule that shows it well."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from lit_data.families.quadruped.datamodule import QuadrupedDataModule
from lit_data.families.region.datamodule import RegionDistillDataModule
from lit_data.families.subject.datamodule import SubjectPromptDataModule
from lit_data.families.super_resolution.datamodule import SuperResolutionDataModule
from lit_data.families.tar_captions.datamodule import TarCaptionDataModule
from lit_data.modules.base import BaseDataModule
from lit_data.testing.quadruped import write_quadruped_data
from lit_data.testing.region import write_region_data
from lit_data.testing.subject import write_subject_data
from lit_data.testing.super_resolution import write_super_resolution_data
from lit_data.testing.tar_captions import write_tar_caption_data


class Example(NamedTuple):
    """A DataModule's class and its arguments, as plain values."""

    kind: type[BaseDataModule[Any]]
    arguments: dict[str, Any]

    def build(self, **more: Any) -> BaseDataModule[Any]:
        """Return the DataModule, with any further arguments."""
        return self.kind(**self.arguments, **more)

    def config(self, max_steps: int) -> str:
        """Return the YAML with which `lit-data` trains on it."""
        data = {"class_path": f"lit_data.{self.kind.__name__}", "init_args": self.arguments}
        return yaml.safe_dump({"data": data, "trainer": {"max_steps": max_steps}}, sort_keys=False)


def _region(root: Path) -> Example:
    files = write_region_data(root)
    names = ("annotations", "image_root", "val_annotations", "val_image_root")
    paths = {name: str(getattr(files, name)) for name in names}
    options = {"mode": "proposal", "image_size": 160, "crop_size": 64, "max_boxes": 4}
    return Example(RegionDistillDataModule, paths | options)


def _subject(root: Path) -> Example:
    files = write_subject_data(root)
    paths = {"shards": str(files.shards), "backgrounds": str(files.backgrounds)}
    options = {"image_size": 128, "subject_size": 96, "splits": [0.75, 0.25, 0.0]}
    return Example(SubjectPromptDataModule, paths | options)


def _quadruped(root: Path) -> Example:
    write_quadruped_data(root, frames=14, size=96)
    window = {"mode": "sequence", "num_frames": 2, "skip_start": 0, "skip_end": 0}
    maps = {"image_size": 96, "mask_size": 96, "flow": True, "background": True}
    return Example(QuadrupedDataModule, {"root": str(root), **window, **maps})


def _super_resolution(root: Path) -> Example:
    files = write_super_resolution_data(root, resolution="0.06M")
    paths = {name: str(getattr(files, name)) for name in ("meta_folder", "val_meta_folder")}
    return Example(SuperResolutionDataModule, paths | {"resolution": "0.06M"})


def _tar_captions(root: Path) -> Example:
    files = write_tar_caption_data(root, image_size=96)
    paths = {"manifest": str(files.videos), "val_manifest": str(files.val_videos)}
    return Example(TarCaptionDataModule, paths | {"clip": "4:8", "image_size": 96})


EXAMPLES: dict[str, Callable[[Path], Example]] = {
    "region": _region,
    "subject": _subject,
    "quadruped": _quadruped,
    "super_resolution": _super_resolution,
    "tar_captions": _tar_captions,
}
"""For each family, a function that writes its data below a folder."""
