# @package _global_
# What the two vision recipes have in common.
recipe:
  images: # recipes/vision/config.py explains each.
    size: null
    max_zoom: null
    fit: squash
    range: null
    max_megapixels: 250
    shift: 0.1
    flip: ${if_sample:true,null}
    alternate_flip: true
    jitter: 0.15
    min_area: 1.0
    policy: null
    erase: 0.0
  balance: none # For uneven classes: weights or sampling.
  mixup: 0.0
  cutmix: 0.0

data:
  batch_size: 64
optim:
  lr: 3e-3
  weight_decay: 0.2
trainer:
  validate_every_epochs: ${if_sample:1,4}
