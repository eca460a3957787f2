# @package _global_
# The `timm` preset with a small transformer that was pretrained on ImageNet-21k.
defaults:
  - timm
  - _self_

model:
  name: vit_tiny_patch16_224.augreg_in21k_ft_in1k
trainer:
  max_epochs: 2
  validate_every_epochs: 2
