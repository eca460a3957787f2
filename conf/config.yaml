# Every key, with its default and its meaning: harness/config.py.
# What a command adds up to: python train.py --cfg job
defaults:
  - schema
  - _self_
  - schedule: cosine
  - recipe: ctc_speech # It chooses a model, and may change any setting.
  - optimizer: null
  - experiment: null
  - drill: null
  - search: null
  - launcher: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  run:
    dir: runs/${hydra:runtime.choices.recipe}/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: runs/sweeps/${now:%Y-%m-%d_%H-%M-%S_%f}
  # Hydra would write .hydra/ before we can see that the folder belongs to another run.
  output_subdir: null
  callbacks:
    sweep: {_target_: harness.cli.sweep.Watcher}
  job:
    chdir: false
