# Pairs of a source image and its edit, with a caption and an instruction.
data:
  class_path: lit_data.TarCaptionDataModule
  init_args:
    manifest: data/tars/edits.tsv
    edit: true
    image_size: 256
    batch_size: 16
    num_workers: 4
trainer:
  max_epochs: 10
