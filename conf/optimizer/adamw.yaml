# @package optim
name: adamw
lr: 3e-3
