"""Writers of small, procedurally drawn data sets in each family's format."""

from lit_data.testing.region import RegionFiles, write_region_data

__all__ = ["RegionFiles", "write_region_data"]
