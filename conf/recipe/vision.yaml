# @package _global_
defaults:
  - /shared/images
  - _self_
  - /model: small_resnet

recipe:
  _target_: harness.recipes.vision.VisionRecipe
  label_smoothing: 0.2
  images:
    erase: ${if_sample:0.0,0.4}

trainer:
  max_epochs: ${if_sample:4,24}
  best_metric: accuracy
