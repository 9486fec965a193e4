# Every crop below a folder, with its mask and box.
data:
  class_path: lit_data.QuadrupedDataModule
  init_args:
    root: data/fauna
    mode: image
    batch_size: 6
    num_workers: 4
trainer:
  max_epochs: 10
