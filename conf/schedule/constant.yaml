name: constant
warmup_share: 0.1
