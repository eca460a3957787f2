# @package _global_
# Five learning rates. Healing must not change them, or it could turn two into one.
heal:
  policy: keep_lr
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      optim.lr: 3e-4,1e-3,3e-3,1e-2,3e-2
