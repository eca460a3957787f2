# @package optim
name: sgd
lr: 0.1
weight_decay: 5e-4
