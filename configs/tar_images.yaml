# Captioned images in aspect buckets of about 256 x 256 pixels.
# For tars in object storage, add `storage: s3` and fill the manifest's bucket column.
data:
  class_path: lit_data.TarCaptionDataModule
  init_args:
    manifest: data/tars/images.tsv
    val_manifest: data/tars/val.tsv
    image_size: 256
    multiple: 8
    batch_size: 32
    num_workers: 4
trainer:
  max_epochs: 10
