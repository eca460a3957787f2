# @package _global_
defaults:
  - _self_
  - /model: small_resnet

recipe:
  _target_: harness.recipes.vision.MultilabelRecipe
  images: {size: null, shift: 0.1, flip: true, jitter: 0.15, max_megapixels: 250}
  balance: none # For uneven classes: weights or sampling.
  mixup: 0.0
  # Labels of which each image has exactly one. They share a softmax.
  exclusive: ${if_sample:[circle,square,triangle,cross],[]}

data:
  batch_size: 64
optim:
  lr: 3e-3
  weight_decay: 0.2
trainer:
  max_epochs: ${if_sample:6,24}
  validate_every_epochs: ${if_sample:1,4}
  best_metric: map
