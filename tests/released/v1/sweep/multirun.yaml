hydra:
  run:
    dir: runs/${hydra:runtime.choices.recipe}/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: sweep
    subdir: ${hydra.job.num}
  launcher:
    _target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher
  sweeper:
    _target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
    max_batch_size: null
    params: null
  help:
    app_name: ${hydra.job.name}
    header: '${hydra.help.app_name} is powered by Hydra.

      '
    footer: 'Powered by Hydra (https://hydra.cc)

      Use --hydra-help to view Hydra specific help

      '
    template: '${hydra.help.header}

      == Configuration groups ==

      Compose your configuration from those groups (group=option)


      $APP_CONFIG_GROUPS


      == Config ==

      Override anything in the config (foo.bar=value)


      $CONFIG


      ${hydra.help.footer}

      '
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  job_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  env: {}
  mode: MULTIRUN
  searchpath: []
  callbacks:
    sweep:
      _target_: harness.cli.sweep.Watcher
  output_subdir: null
  overrides:
    hydra:
    - hydra.sweep.dir='sweep'
    - hydra.mode=MULTIRUN
    task:
    - recipe=vision
    - model.widths=[4,8]
    - model.depths=[0,1]
    - recipe.images.size=12
    - data.batch_size=16
    - trainer.device=cpu
    - optimizer=sgd
    - optim.lr=0.03,0.1
    - trainer.max_steps=30
    - resume=auto
  job:
    name: train
    chdir: false
    override_dirname: data.batch_size=16,model.depths=[0,1],model.widths=[4,8],optim.lr=0.03,0.1,optimizer=sgd,recipe.images.size=12,recipe=vision,resume=auto,trainer.device=cpu,trainer.max_steps=30
    id: ???
    num: ???
    config_name: config
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys: []
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: /runs
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: harness.conf
      schema: pkg
      provider: main
    - path: ''
      schema: structured
      provider: schema
    output_dir: ???
    choices:
      launcher: null
      search: null
      drill: null
      experiment: null
      optimizer: sgd
      recipe: vision
      model: small_resnet
      schedule: linear
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: none
      hydra/hydra_logging: none
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: basic
      hydra/launcher: basic
      hydra/output: default
  verbose: false
seed: 0
data:
  train: null
  valid: null
  valid_share: 0.1
  batch_size: 16
  batch_seconds: 320.0
  workers: 0
  worker_timeout_s: 120.0
  exclude: null
  columns:
    path: null
    text: null
    label: null
    group: null
  group_pattern: null
  label_separator: null
  root: null
  encoding: null
  cache_dir: null
  cache_gb: 10.0
schedule:
  name: linear
  warmup_share: 0.1
  warmup_steps: null
  final_factor: 0.0
clip:
  mode: norm
  limit: 1.0
  quantile: 0.9
trainer:
  max_epochs: ${if_sample:4,24}
  max_steps: 30
  max_time: null
  stop_signals:
  - SIGUSR1
  rank_timeout_s: 600.0
  compile: false
  accumulate: 1
  device: cpu
  precision: auto
  min_loss_scale: 1.0
  average_decay: null
  validate_every_epochs: ${if_sample:1,4}
  validate_every_steps: null
  best_metric: accuracy
  best_mode: auto
  patience: null
  checkpoint_every_steps: null
  checkpoint_every_minutes: 10.0
  keep_checkpoints: 3
  log_every_steps: 10
heal:
  enabled: true
  policy: diagnose
  snapshot_every_steps: 50
  keep_snapshots: 3
  lr_factor: 0.3333333333333333
  min_lr_scale: 1.0e-05
  max_lr_cuts: 8
  max_rollbacks: 10
  max_redos: 25
  max_fragile_steps: 10
  max_bad_share: 0.1
  max_crashes: 3
  max_bundle_mb: 2048
processes: null
recipe:
  images:
    size: 12
    shift: 0.1
    flip: true
    jitter: 0.15
    max_megapixels: 250
  balance: none
  mixup: 0.0
  _target_: harness.recipes.vision.VisionRecipe
  label_smoothing: 0.2
model:
  _target_: harness.recipes.vision.models.SmallResNet
  widths:
  - 4
  - 8
  depths:
  - 0
  - 1
optim:
  name: sgd
  lr: 0.1
  weight_decay: 0.0005
  betas:
  - 0.9
  - 0.98
  momentum: 0.9
  backbone_lr_factor: 1.0
  freeze: []
drill:
  faults: []
  at: 0.5
  share: 0.01
  rank: null
resume: auto
init_from: null
callback: null
