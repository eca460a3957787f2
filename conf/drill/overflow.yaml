# @package _global_
# The loss scale becomes too large for fp16 gradients.
drill:
  faults: [overflow]
trainer:
  precision: fp16
