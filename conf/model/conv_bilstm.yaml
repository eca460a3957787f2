# @package _global_
defaults:
  - override /schedule: linear

model:
  _target_: harness.recipes.ctc_speech.models.ConvBiLSTM
  channels: 16
  width: 128
  conv_layers: 3 # Without these blocks, WER on held-out AN4 speakers was a little higher.
  layers: 2 # BiLSTMs, which come after those.
  # One output for this many feature frames. auto: 4, or less for fast speech.
  stride: ${if_sample:4,auto}
  dropout: 0.1

optim:
  name: muon # With CR-CTC it matches AdamW with one view, at equal cost.
  lr: 1e-2
