# Infinity's buckets at a quarter of a megapixel, with every rank on the same bucket at each step.
data:
  class_path: lit_data.TextToImageDataModule
  init_args:
    meta_folder: data/infinity_toy_data/splits
    resolution: 0.25M
    short_caption_probability: 0.2
    vary_caption_length: true
    sync_buckets: true
    batch_size: 4
    num_workers: 4
trainer:
  max_epochs: 1
