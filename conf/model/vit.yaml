# @package _global_
# The `timm` preset with a small transformer that was pretrained on ImageNet-21k.
# In one epoch on CIFAR-10 it reaches 90% accuracy, where resnet18.a1_in1k reaches 81%.
defaults:
  - timm
  - _self_

model:
  name: vit_tiny_patch16_224.augreg_in21k_ft_in1k
trainer:
  max_epochs: 2
  validate_every_epochs: 2
