# MagicPony's horses as 3DAnimals reads them: every crop as an image.
data:
  class_path: lit_data.QuadrupedDataModule
  init_args:
    root: data/magicpony/horse_combined
    mode: image
    feature_channels: 16
    val_split: test
    batch_size: 10
    num_workers: 4
trainer:
  max_steps: 140000
