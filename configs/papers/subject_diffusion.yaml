# Subject-Diffusion: all shards for training, and every subject on a background of BG-20k.
# If your model reads `tokens`, set `tokenizer` to Stable Diffusion 2's, which pads with 0.
data:
  class_path: lit_data.SubjectPromptDataModule
  init_args:
    shards: data/aesthetics_tar_sam
    image_size: 512
    backgrounds: data/BG-20k/train
    splits: [1.0, 0.0, 0.0]
    batch_size: 8
    num_workers: 2
trainer:
  max_epochs: 10
