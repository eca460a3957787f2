# @package _global_
# What the two vision recipes have in common.
recipe:
  images: {size: null, shift: 0.1, flip: true, jitter: 0.15, max_megapixels: 250, range: null}
  balance: none # For uneven classes: weights or sampling.
  mixup: 0.0

data:
  batch_size: 64
optim:
  lr: 3e-3
  weight_decay: 0.2
trainer:
  validate_every_epochs: ${if_sample:1,4}
