# A set too large to scan first: each shard is scanned when training reaches it.
data:
  class_path: lit_data.SubjectPromptDataModule
  init_args:
    shards: "data/subjects/{00000..44487}.tar"
    image_size: 512
    streaming: true
    shard_window: 32
    batch_size: 4
    num_workers: 4
    loader:
      steps_per_epoch: 10000
trainer:
  max_epochs: 30
