# MagicPony's horses as its own repository reads them: every frame of each sequence, one by one.
data:
  class_path: lit_data.QuadrupedDataModule
  init_args:
    root: data/magicpony/horse_combined
    mode: sequence
    num_frames: 1
    skip_start: 0
    skip_end: 0
    min_sequence_length: 1
    flip: true
    feature_channels: 16
    val_split: test
    batch_size: 10
    num_workers: 4
trainer:
  max_epochs: 120
