"""A small data set of each family, with options that between them use every kind of cache."""

import gzip
from collections.abc import Callable
from typing import NamedTuple

from lit_data import LoaderOptions
from lit_data.testing import write_region_data, write_subject_data, write_tar_caption_data
from tests.families.quadruped import support as quadruped
from tests.families.region.support import make_region
from tests.families.subject.support import make_subject
from tests.families.super_resolution import support as super_resolution
from tests.families.tar_captions import support as tar_captions
from tests.support import digests


class Family(NamedTuple):
    """`write(folder, seed)` returns the files for `make(files, **arguments)`."""

    write: Callable
    make: Callable

    def open(self, files, cache, num_workers=0, **options):
        loader = LoaderOptions(cache_dir=cache, **options)
        return self.make(files, batch_size=2, num_workers=num_workers, loader=loader)

    def epoch(self, files, cache):
        data = self.open(files, cache)
        batches = digests(data.train_dataloader())
        assert not data.skipped
        return batches


def write_region(folder, seed):
    return write_region_data(folder, images=6, val_images=2, seed=seed)


def write_subject(folder, seed):
    return write_subject_data(folder, shards=2, accepted=3, rejected=1, seed=seed)


def write_quadruped(folder, seed):
    return quadruped.write_small(folder, frames=3 + seed, few_shot_images=2, seed=seed)


def write_super_resolution(folder, seed):
    write = super_resolution.write_super_resolution_data
    return write(folder, images=12, val_images=2, resolution=super_resolution.SMALL, seed=seed)


def write_tar_captions(folder, seed):
    sizes = {"tars": 2, "rows_per_tar": 4, "val_rows": 2, "videos": 0, "val_videos": 0}
    return write_tar_caption_data(folder, **sizes, image_size=32, seed=seed)


def write_compressed(folder, seed):
    files = write_tar_captions(folder, seed)
    for tar in folder.rglob("*.tar"):
        tar.write_bytes(gzip.compress(tar.read_bytes()))
    return files


def make_tar_captions(files, **arguments):
    return tar_captions.make(files.manifest, buckets=False, **arguments)


FAMILIES = {
    "region": Family(
        write_region, lambda files, **more: make_region(files, neighbors=files.neighbors, **more)
    ),
    "subject": Family(
        write_subject,
        lambda files, **more: make_subject(files.shards, backgrounds=files.backgrounds, **more),
    ),
    "quadruped": Family(
        write_quadruped, lambda root, **more: quadruped.make(root, mode="sequence", **more)
    ),
    "super resolution": Family(write_super_resolution, super_resolution.make_super_resolution),
    "tar captions": Family(write_tar_captions, make_tar_captions),
    "cached shards": Family(write_compressed, make_tar_captions),
}
