# Ponymation's first stage: windows of 10 frames.
data:
  class_path: lit_data.QuadrupedDataModule
  init_args:
    root: data/ponymation/horse
    mode: sequence
    num_frames: 10
    skip_start: 0
    skip_end: 0
    min_sequence_length: 2
    feature_channels: 16
    val_split: test
    batch_size: 1
    num_workers: 4
trainer:
  max_steps: 280000
