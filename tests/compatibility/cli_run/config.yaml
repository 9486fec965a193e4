# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 5
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: 0
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: lit_data.cli.model.TinyAutoencoder
  init_args:
    width: 1
    learning_rate: 0.003
data:
  class_path: lit_data.core.mixed.MixedDataModule
  init_args:
    sources:
      region:
        class_path: lit_data.RegionDistillDataModule
        init_args:
          annotations: coco/instances.json
          image_root: coco
          mode: grid
          image_size: 16
          crop_size: 8
          patch_size: 8
          teacher: dinov2-B
          max_boxes: 2
          max_split: 6
          crop_scale: 1.0
          min_box_size: 8.0
          max_box_size: 1024.0
          train_fraction: 1.0
          neighbors: null
          attention_cache: null
          tokenizer: null
          val_annotations: null
          val_image_root: null
          val_segment_root: null
          class_embeddings: null
          mean:
          - 0.48145466
          - 0.4578275
          - 0.40821073
          std:
          - 0.26862954
          - 0.26130258
          - 0.27577711
          batch_size: 2
          num_workers: 0
          seed: 0
          transform: null
          loader:
            steps_per_epoch: null
            eval_batch_size: null
            pin_memory: null
            persistent_workers: true
            prefetch_factor: 2
            multiprocessing_context: null
            background_prefetch: 0
            timeout: 600.0
            uint8: false
            reduced_jpeg: false
            on_error: skip
            max_bad_fraction: 0.1
            max_pixels: 134217728
            max_member_size: 2147483648
            max_line_length: 16777216
            cache_dir: null
            cache_size: 53687091200
            storage_options: null
      subject:
        class_path: lit_data.SubjectPromptDataModule
        init_args:
          shards: subjects/{0..4}.tar
          image_size: 64
          subject_size: 8
          max_subjects: 2
          backgrounds: null
          augment: true
          center_crop: false
          tokenizer: null
          placeholder: sks
          filter:
            white_level: 0.9
            max_white_fraction: 0.1
            min_box_area: 0.08
            max_box_area: 0.7
            min_aspect: 0.3
            max_aspect: 3.0
            min_logit: 0.5
            single_word_labels: true
            label_in_caption: true
            min_ids: 2
            max_ids: 5
            min_coverage: 0.6
            max_subject_area: 1.0
            max_overlap: 0.8
            min_cropped_area: 200.0
            min_cropped_aspect: 0.3
            max_cropped_aspect: 3.0
          splits:
          - 1.0
          - 0.0
          - 0.0
          streaming: false
          samples_per_shard: null
          shard_window: null
          batch_size: 2
          num_workers: 0
          seed: 0
          transform: null
          loader:
            steps_per_epoch: null
            eval_batch_size: null
            pin_memory: null
            persistent_workers: true
            prefetch_factor: 2
            multiprocessing_context: null
            background_prefetch: 0
            timeout: 600.0
            uint8: false
            reduced_jpeg: false
            on_error: skip
            max_bad_fraction: 0.1
            max_pixels: 134217728
            max_member_size: 2147483648
            max_line_length: 16777216
            cache_dir: null
            cache_size: 53687091200
            storage_options: null
      pairs:
        class_path: lit_data.families.super_resolution.datamodule.SuperResolutionDataModule
        init_args:
          meta_folder: lines
          image_root: null
          val_meta_folder: null
          resolution: 0.06M
          crop: center
          flip: true
          short_caption_probability: 0.2
          vary_caption_length: true
          sync_buckets: false
          text_features: null
          max_text_length: 512
          degradation:
            blur_sigma: null
            blur_angle:
            - -3.141592653589793
            - 3.141592653589793
            blur_kernel_size: 41
            isotropic_probability: 0.5
            scale:
            - 1.0
            - 12.0
            noise_sigma:
            - 0.0
            - 15.0
            jpeg_quality:
            - 30
            - 99
          batch_size: 2
          num_workers: 0
          seed: 0
          transform: null
          loader:
            steps_per_epoch: null
            eval_batch_size: null
            pin_memory: null
            persistent_workers: true
            prefetch_factor: 2
            multiprocessing_context: null
            background_prefetch: 0
            timeout: 600.0
            uint8: false
            reduced_jpeg: false
            on_error: skip
            max_bad_fraction: 0.1
            max_pixels: 134217728
            max_member_size: 2147483648
            max_line_length: 16777216
            cache_dir: null
            cache_size: 53687091200
            storage_options: null
    weights: null
    num_workers: 0
    seed: 3
    transform: null
    loader:
      steps_per_epoch: null
      eval_batch_size: null
      pin_memory: null
      persistent_workers: true
      prefetch_factor: 2
      multiprocessing_context: null
      background_prefetch: 0
      timeout: 600.0
      uint8: false
      reduced_jpeg: false
      on_error: skip
      max_bad_fraction: 0.1
      max_pixels: 134217728
      max_member_size: 2147483648
      max_line_length: 16777216
      cache_dir: null
      cache_size: 53687091200
      storage_options: null
optimizer: null
lr_scheduler: null
ckpt_path: null
weights_only: null
