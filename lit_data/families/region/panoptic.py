"""The former place of `PanopticDataset`."""  # TEMPORARY

from lit_data.families.region.dataset import PanopticDataset as PanopticDataset
