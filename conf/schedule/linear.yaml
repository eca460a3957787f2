name: linear
warmup_share: 0.1
