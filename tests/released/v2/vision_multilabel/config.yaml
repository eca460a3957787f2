# Checksum 9c747ad2. If you edit this file, remove this line.
format: 1
seed: 0
data:
  train: null
  valid: null
  valid_share: 0.1
  weights: null
  batch_size: 64
  batch_seconds: 320.0
  workers: null
  worker_timeout_s: 120.0
  exclude: null
  columns:
    path: null
    text: null
    label: null
    labels: []
    group: null
  group_pattern: null
  label_separator: null
  unsure: null
  blank: null
  decimal: null
  root: null
  encoding: null
  allow_commands: false
  cache_dir: null
  cache_gb: 10.0
schedule:
  name: linear
  warmup_share: 0.1
  warmup_steps: null
  final_factor: 0.0
clip:
  mode: norm
  limit: 1.0
  quantile: 0.9
trainer:
  max_epochs: 6
  max_steps: 30
  max_time: null
  stop_signals:
  - SIGUSR1
  rank_timeout_s: 600.0
  step_timeout_s: null
  compile: false
  deterministic: false
  shard: false
  sync_batchnorm: false
  accumulate: 1
  device: cpu
  precision: auto
  min_loss_scale: 1.0
  average_decay: null
  validate_every_epochs: 1
  validate_every_steps: 10
  best_metric: map
  best_mode: auto
  patience: null
  checkpoint_every_steps: null
  checkpoint_every_minutes: 10.0
  keep_checkpoints: 3
  log_every_steps: 10
heal:
  enabled: true
  policy: diagnose
  snapshot_every_steps: 50
  keep_snapshots: 3
  lr_factor: 0.3333333333333333
  min_lr_scale: 1.0e-05
  max_lr_cuts: 8
  max_rollbacks: 10
  max_redos: null
  max_fragile_steps: null
  max_storage_wait_s: 60.0
  max_bad_share: 0.1
  max_crashes: 3
  max_bundle_mb: 2048
  max_recorded_mb: 2048
  skip_checks: []
processes: 1
recipe:
  images:
    size: 12
    max_zoom: null
    fit: squash
    range: null
    max_megapixels: 250
    shift: 0.1
    flip: true
    alternate_flip: true
    jitter: 0.15
    min_area: 1.0
    policy: null
    erase: 0.0
  balance: none
  mixup: 0.0
  cutmix: 0.0
  _target_: harness.recipes.vision.MultilabelRecipe
  exclusive:
  - circle
  - square
  - triangle
  - cross
model:
  _target_: harness.recipes.vision.models.SmallResNet
  widths:
  - 4
  - 8
  depths:
  - 0
  - 1
  activation: gelu
optim:
  name: muon
  lr: 0.002
  weight_decay: 0.2
  betas:
  - 0.9
  - 0.98
  momentum: 0.9
  backbone_lr_factor: 1.0
  layer_decay: 1.0
  freeze: []
drill:
  faults:
  - nan_sample
  - nan_gradient
  at: 0.2
  share: 0.02
  rank: null
init_from: null
callback: null
choices:
  recipe: vision_multilabel
  model: small_resnet
  optimizer: null
  schedule: linear
  experiment: null
  drill: null
