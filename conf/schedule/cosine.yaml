name: cosine
warmup_share: 0.1
