# @package _global_
defaults:
  - override /schedule: linear

model:
  _target_: harness.recipes.vision.timm_model.Timm
  name: resnet18.a1_in1k # A hub name or a folder. +model.KEY=... goes to timm.create_model.
  pretrained: true
  gradient_checkpointing: false

recipe:
  images: {max_zoom: 4, jitter: 0.0, erase: 0.0}
data:
  batch_size: 32
optim:
  name: adamw
  lr: 3e-3
  backbone_lr_factor: null # By the kind of model.
  layer_decay: 0.85
  weight_decay: 0.05
trainer:
  max_epochs: 5
  validate_every_epochs: 1
  validate_first: true
