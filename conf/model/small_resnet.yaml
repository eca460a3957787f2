# @package _global_
defaults:
  - override /schedule: linear

model:
  _target_: harness.recipes.vision.models.SmallResNet
  widths: [32, 96, 192] # One stage each, and each stage halves the resolution.
  depths: [1, 2, 2] # Convolutions in each stage's residual block.
  activation: gelu # At equal cost on CIFAR-10, width and GELU gained more than depth.

optim:
  name: muon
  lr: 1.5e-2
