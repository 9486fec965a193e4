# Clips of 16 frames at 8 a second. Rows with a camera file or a force also get a `condition`.
data:
  class_path: lit_data.TarCaptionDataModule
  init_args:
    manifest: data/tars/videos.tsv
    clip: "16:8" # Without the quotes, YAML reads this as a number in base 60.
    image_size: 256
    sync_buckets: true
    batch_size: 2
    num_workers: 4
trainer:
  max_epochs: 10
