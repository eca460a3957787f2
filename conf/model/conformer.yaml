_target_: harness.recipes.ctc_speech.models.Conformer
channels: 32
width: 96
layers: 4
heads: 4
kernel_size: 15
# One output for this many feature frames. auto: 4, or less for fast speech.
stride: ${if_sample:4,auto}
dropout: 0.1
