# STARFlow at 256 x 256: squares only, never mirrored. It takes 1,024 images a step, here on 8 ranks.
data:
  class_path: lit_data.TarCaptionDataModule
  init_args:
    manifest: data/starflow/images.tsv
    image_size: 256
    buckets: false
    flip: false
    batch_size: 128
    num_workers: 4
trainer:
  max_epochs: 100
