# Drawn images in the nine aspect buckets. It needs no files.
data:
  class_path: lit_data.SyntheticCaptionDataModule
  init_args:
    num_samples: 1152
    num_val_samples: 72
    image_size: 256
    batch_size: 8
    num_workers: 2
trainer:
  max_epochs: 2
