from functools import partial

from lit_data import SyntheticCaptionDataModule
from lit_data.testing.tar_captions import write_tar_caption_data
from tests.contract import loader_contract
from tests.families.tar_captions.support import make

write_one_tar = partial(write_tar_caption_data, tars=1, rows_per_tar=19, videos=0, val_videos=0)
write_videos = partial(
    write_tar_caption_data, tars=0, videos=20, val_videos=5, video_frames=10, image_size=32
)


def make_images(files, **arguments):
    return make(files.manifest, val_manifest=files.val_manifest, **arguments)


def make_clips(files, **arguments):
    options = {"clip": "3:8:12", "sync_buckets": True, "image_size": 16}
    return make(files.camera, val_manifest=files.val_videos, **options, **arguments)


def write_nothing(folder):
    return None


def make_synthetic(files, **arguments):
    options = {"num_val_samples": 11, "image_size": 16, "clip": "2:8:12", "edit": True}
    return SyntheticCaptionDataModule(21, **options, **arguments)


TestImagesInOneTar = loader_contract(write_one_tar, make_images)
TestSyncedClips = loader_contract(write_videos, make_clips)
TestSynthetic = loader_contract(write_nothing, make_synthetic)
