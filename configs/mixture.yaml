# Video clips and images in one run. One step in four is a video step.
data:
  class_path: lit_data.MixedDataModule
  init_args:
    sources:
      video:
        class_path: lit_data.TarCaptionDataModule
        init_args:
          manifest: data/tars/videos.tsv
          val_manifest: data/tars/val_videos.tsv
          image_size: 256
          clip: "16:8"
          batch_size: 1
      images:
        class_path: lit_data.TarCaptionDataModule
        init_args:
          manifest: data/tars/images.tsv
          val_manifest: data/tars/val.tsv
          image_size: 256
          batch_size: 4
    weights:
      video: 1
      images: 3
    num_workers: 4
trainer:
  max_epochs: 1
