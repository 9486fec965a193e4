"""Writers of small, procedurally drawn data sets in each family's format."""

from lit_data.testing.quadruped import write_quadruped_data
from lit_data.testing.region import RegionFiles, write_region_data
from lit_data.testing.subject import SubjectFiles, write_subject_data
from lit_data.testing.super_resolution import SuperResolutionFiles, write_super_resolution_data
from lit_data.testing.tar_captions import TarCaptionFiles, write_tar_caption_data

__all__ = [
    "RegionFiles",
    "SubjectFiles",
    "SuperResolutionFiles",
    "TarCaptionFiles",
    "write_quadruped_data",
    "write_region_data",
    "write_subject_data",
    "write_super_resolution_data",
    "write_tar_caption_data",
]
