_target_: harness.recipes.ctc_speech.models.Conformer
channels: 32
width: 96
layers: 4
heads: 4
kernel_size: 15
stride: 4 # One output for this many feature frames. Fast speech needs 2 or 3.
dropout: 0.1
