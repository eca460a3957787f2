# @package _global_
# For the default model and optimizer:
# python train.py recipe=vision experiment=fashion_mnist data.train=/usr/share/datasets/fashion-mnist
recipe:
  images: {size: 28, shift: 0.04, jitter: 0.0, erase: 0.0}
  label_smoothing: 0.1
model:
  widths: [32, 64, 96]
  depths: [1, 1, 1]
data:
  batch_size: 128
optim:
  lr: 1e-2
  weight_decay: 0.1
trainer:
  max_epochs: 8
  validate_every_epochs: 4
