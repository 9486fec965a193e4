# The single images of the few-shot sets, each once an epoch.
data:
  class_path: lit_data.QuadrupedDataModule
  init_args:
    root: data/fauna
    mode: few_shot
    flip: true
    feature_channels: 16
    val_images: 5
    batch_size: 6
    num_workers: 4
trainer:
  max_epochs: 100
