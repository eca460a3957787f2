# @package _global_
# Each of a sweep's jobs as a Slurm job, which is requeued at its time limit and goes on.
defaults:
  - override /hydra/launcher: submitit_slurm

resume: auto
hydra:
  launcher:
    timeout_min: 240
    max_num_timeout: 20
    gpus_per_node: 1
    cpus_per_task: 8
    mem_gb: 32
