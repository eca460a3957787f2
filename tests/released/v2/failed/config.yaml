# Checksum 4fd90e2f. If you edit this file, remove this line.
format: 1
seed: 0
data:
  train: null
  valid: null
  valid_share: 0.1
  weights: null
  batch_size: 16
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
  max_epochs: 15
  max_steps: 20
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
  validate_every_epochs: 5
  validate_every_steps: null
  best_metric: wer
  best_mode: auto
  patience: null
  checkpoint_every_steps: null
  checkpoint_every_minutes: 10.0
  keep_checkpoints: 3
  log_every_steps: 10
heal:
  enabled: false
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
  _target_: harness.recipes.ctc_speech.SpeechRecipe
  ctc_backend: auto
  max_seconds: 600
  consistency: 0.2
  text:
    form: NFC
    lowercase: true
    punctuation: true
    characters: null
    subwords: null
  features:
    sample_rate: 16000
    mel_bands: 40
    window_ms: 25
    hop_ms: 10
    normalise: speech
  augment:
    stretch: 0.2
    warp: 0.12
    frequency_masks: 2
    frequency_mask_share: 0.15
    time_masks_per_s: 2.5
    time_mask_frames: 10
    silence_s: 0.4
    by_length: true
    noise: null
    reverb: null
    share: 0.5
    snr_db:
    - 5
    - 20
model:
  _target_: harness.recipes.ctc_speech.models.ConvBiLSTM
  channels: 4
  width: 8
  conv_layers: 3
  layers: 1
  stride: 4
  dropout: 0.1
optim:
  name: muon
  lr: 0.01
  weight_decay: 0.1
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
  at: 0.5
  share: 0.01
  rank: null
init_from: null
callback: null
choices:
  recipe: ctc_speech
  model: conv_bilstm
  optimizer: null
  schedule: linear
  experiment: null
  drill: nan_sample
