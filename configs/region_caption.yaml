# Whole images with one of their captions.
data:
  class_path: lit_data.RegionDistillDataModule
  init_args:
    annotations: data/coco/annotations/captions_train2017.json
    image_root: data/coco/train2017
    mode: caption
    image_size: 560
    crop_size: 224
    patch_size: 16
    val_annotations: data/coco/annotations/panoptic_val2017.json
    val_image_root: data/coco/val2017
    val_segment_root: data/coco/annotations/panoptic_val2017
    batch_size: 4
    num_workers: 4
trainer:
  max_epochs: 6
