# @package _global_
recipe:
  _target_: mine.Curve
  noise: 0.1

optim:
  lr: 2e-2
