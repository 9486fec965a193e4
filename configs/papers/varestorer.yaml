# VARestorer on LSDIR, listed in Infinity's JSONL with empty captions, on 8 ranks.
data:
  class_path: lit_data.SuperResolutionDataModule
  init_args:
    meta_folder: data/LSDIR/splits
    resolution: 0.25M
    short_caption_probability: 0.5
    sync_buckets: false
    batch_size: 8
    num_workers: 8
trainer:
  max_epochs: 2
