# @package _global_
# Does everything work on my data? python train.py experiment=smoke data.train=...
trainer:
  max_steps: 20
