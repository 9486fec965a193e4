# Add this to a family's config, to store what your model's `predict_step` returns:
# lit-data predict --config configs/captioned.yaml --config configs/write_features.yaml --model ...
trainer:
  logger: false
  callbacks:
    - class_path: lit_data.FeatureWriter
      init_args:
        path: features
variants: 2
