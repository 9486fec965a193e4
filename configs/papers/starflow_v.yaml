# STARFlow-V: clips of 81 frames at 16 a second, and images in one step of five.
# It takes 192 clips or 1,536 images a step, here on 192 ranks.
data:
  class_path: lit_data.MixedDataModule
  init_args:
    sources:
      video:
        class_path: lit_data.TarCaptionDataModule
        init_args:
          manifest: data/starflow/videos.tsv
          image_size: 640
          clip: "81:16"
          multiple: 16
          flip: false
          batch_size: 1
      images:
        class_path: lit_data.TarCaptionDataModule
        init_args:
          manifest: data/starflow/images.tsv
          image_size: 512
          multiple: 16
          flip: false
          batch_size: 8
    weights:
      video: 0.8
      images: 0.2
    num_workers: 4
trainer:
  max_epochs: 100
