# @package _global_
defaults:
  - /shared/images
  - _self_
  - /model: small_resnet

recipe:
  _target_: harness.recipes.vision.MultilabelRecipe
  # Labels of which each image has exactly one. They share a softmax.
  exclusive: ${if_sample:[circle,square,triangle,cross],[]}

trainer:
  max_epochs: ${if_sample:6,24}
  best_metric: map
