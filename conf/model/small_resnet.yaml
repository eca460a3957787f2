# @package _global_
model:
  _target_: harness.recipes.vision.models.SmallResNet
  widths: [32, 96, 128] # One stage each, and each stage halves the resolution.
  depths: [0, 1, 1] # Convolutions in each stage's residual block.

optim:
  name: muon
  lr: 1e-2
