# Up to two subjects an image, each put on a random background, with a few shards held out.
data:
  class_path: lit_data.SubjectPromptDataModule
  init_args:
    shards: data/subjects
    image_size: 512
    subject_size: 224
    max_subjects: 2
    backgrounds: data/coco/train2017
    placeholder: sks
    splits: [0.98, 0.01, 0.01]
    batch_size: 4
    num_workers: 4
trainer:
  max_epochs: 1
