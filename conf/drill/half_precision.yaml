# @package _global_
# A value in the forward pass is too large for fp16.
drill:
  faults: [half_precision]
trainer:
  precision: fp16
