# 3D-Fauna: single frames of every category in turn.
data:
  class_path: lit_data.QuadrupedDataModule
  init_args:
    root: data/Fauna_dataset
    mode: balanced
    flip: true
    feature_channels: 16
    batch_size: 6
    num_workers: 4
trainer:
  max_steps: 900000
