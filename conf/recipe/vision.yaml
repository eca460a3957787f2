# @package _global_
defaults:
  - /model: small_resnet

recipe:
  _target_: harness.recipes.vision.VisionRecipe
  images: {size: 32, shift: 0.0625, flip: true}
  label_smoothing: 0.2

data:
  batch_size: 32
optim:
  lr: 3e-3
  weight_decay: 0.3
trainer:
  max_epochs: ${if_sample:10,18}
  validate_every_epochs: 2
  best_metric: accuracy
