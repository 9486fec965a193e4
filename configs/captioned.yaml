# Your own captioned images: WebDataset shards, Parquet, a table of files or a folder.
# For videos, add `frames: 16` and `fps: 8`.
data:
  class_path: lit_data.CaptionedDataModule
  init_args:
    data: data/captioned/webdataset
    filters:
      - [width, ">=", 64]
    val_fraction: 0.1
    image_size: 256
    crop: random
    caption_dropout: 0.1
    batch_size: 8
    num_workers: 4
trainer:
  max_epochs: 10
