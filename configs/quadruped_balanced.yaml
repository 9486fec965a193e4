# Single frames of every category in turn, with 16 feature channels, as for 3D-Fauna.
data:
  class_path: lit_data.QuadrupedDataModule
  init_args:
    root: data/fauna
    mode: balanced
    image_size: 256
    mask_size: 256
    flip: true
    feature_channels: 16
    val_images: 5
    batch_size: 6
    num_workers: 4
trainer:
  max_epochs: 10
