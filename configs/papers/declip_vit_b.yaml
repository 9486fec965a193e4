# DeCLIP with EVA02-CLIP ViT-B/16, at 16 images a step over all ranks.
# `metadata/` is the folder of that name in the project's repository.
data:
  class_path: lit_data.RegionDistillDataModule
  init_args:
    annotations: data/coco/annotations/instances_train2017.json
    image_root: data/coco/train2017
    mode: grid
    image_size: 560
    crop_size: 224
    patch_size: 16
    teacher: dinov2-B
    val_annotations: data/coco/annotations/panoptic_val2017.json
    val_image_root: data/coco/val2017
    fill_empty_masks: false
    class_embeddings: metadata/coco_panoptic_clip_hand_craft_EVACLIP_ViTB16.npy
    batch_size: 4
    num_workers: 4
trainer:
  max_epochs: 6
