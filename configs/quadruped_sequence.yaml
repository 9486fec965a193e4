# Pairs of frames of one category with their flow and backgrounds, as for DOVE.
data:
  class_path: lit_data.QuadrupedDataModule
  init_args:
    root: data/fauna
    mode: sequence
    categories: [horse]
    num_frames: 2
    windows: dense
    skip_start: 4
    skip_end: 4
    min_sequence_length: 10
    flow: true
    background: true
    flip: true
    color_jitter: [0.5, 0.3, 0.1]
    batch_size: 4
    num_workers: 4
trainer:
  max_epochs: 10
