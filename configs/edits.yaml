# Edit pairs with a mask of what changes, from WebDataset shards.
data:
  class_path: lit_data.CaptionedDataModule
  init_args:
    data: data/edits/webdataset
    columns: {media: target.jpg}
    fields:
      control: source.jpg
      mask: {column: mask.png, kind: mask, optional: true}
    image_size: 512
    crop: random
    batch_size: 8
    num_workers: 4
