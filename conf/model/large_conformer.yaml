# @package _global_
# For 100 to 1,000 hours on one GPU of 24 GB or more: about 25 million parameters.
# UNTESTED at that scale. It has taken a few steps on a CPU, and nothing here is tuned.
model:
  _target_: harness.recipes.ctc_speech.models.Conformer
  channels: 128
  width: 256
  layers: 16
  heads: 4
  kernel_size: 31
  stride: 4
  dropout: 0.1

recipe:
  max_seconds: 40
  text: {subwords: 500}
  features: {mel_bands: 80}
  augment: {stretch: 0.1, warp: 0.0, frequency_mask_share: 0.3, time_masks_per_s: 1.5, time_mask_frames: 40}
data:
  batch_size: 128
  batch_seconds: 300
optim:
  name: adamw
  lr: 1.5e-3
  weight_decay: 0.01
trainer:
  max_epochs: 50
  accumulate: 2
  average_decay: 0.999
  validate_every_epochs: 1
