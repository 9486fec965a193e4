# Infinity's first resolution, on the toy set of its repository. Later stages take 0.25M and 1M.
# The batch size and the length of the run are yours to set.
data:
  class_path: lit_data.TextToImageDataModule
  init_args:
    meta_folder: data/infinity_toy_data/splits
    resolution: 0.06M
    short_caption_probability: 0.5
    vary_caption_length: true
    sync_buckets: false
    num_workers: 4
trainer:
  max_epochs: 1
