# @package _global_
# Optuna looks for the LR with the best trainer.best_metric. Healing must not change it.
defaults:
  - override /hydra/sweeper: optuna

heal:
  policy: keep_lr
hydra:
  mode: MULTIRUN
  sweeper:
    direction: ${direction:${trainer.best_metric},${trainer.best_mode}}
    n_trials: 12
    n_jobs: 1
    sampler: {seed: 0, n_startup_trials: 5} # Seeded, so that resume=auto meets the same jobs.
    params:
      optim.lr: tag(log, interval(1e-4, 1e-1))
