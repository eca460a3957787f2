# @package _global_
model:
  _target_: harness.recipes.ctc_speech.wav2vec2.Wav2Vec2
  name: facebook/wav2vec2-base-960h # A hub name or a folder. +model.KEY=... goes to its config.
  gradient_checkpointing: false

data:
  batch_size: 8
  batch_seconds: 100
optim:
  name: adamw
  lr: 3e-4
  backbone_lr_factor: 0.1
  weight_decay: 0.01
  freeze: [feature_extractor]
trainer:
  max_epochs: 5
  validate_every_epochs: 1
  validate_first: true
