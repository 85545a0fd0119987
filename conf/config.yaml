# A setting left at null follows the task. docs/configuration.md explains every key.
defaults:
  - _self_
  - hydra/ready@hydra.launcher: null  # a sweep fills these two in from its launcher and its sweeper
  - hydra/ready@hydra.sweeper: null
  - optimizer: auto
  - solver: auto
  - gradient: direct
  - field: layer
  - data: circle
  - model: resnet
  - logger: tensorboard
  - callbacks: none
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

action: train  # or gradcheck, predict, export, report
seed: 0
backend: auto  # or torch, fused
resume: null
study: null
metric: null
metric_mode: null  # min or max
columns: null

run: null
input: null
output: null
warmup: null
trust: false

data:
  header: null
  decimal: null
  date_format: null
  sheet: null
  encoding: null
  timezone: null

trainer:
  max_steps: null
  max_epochs: null
  min_steps: null
  min_epochs: null
  max_time: null
  accelerator: null
  devices: null
  num_nodes: null
  strategy: null
  sync_batchnorm: null
  use_distributed_sampler: null
  precision: null
  fast_dev_run: null
  overfit_batches: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  val_check_interval: null
  check_val_every_n_epoch: null
  num_sanity_val_steps: null
  reload_dataloaders_every_n_epochs: null
  accumulate_grad_batches: null
  gradient_clip_val: null
  gradient_clip_algorithm: null
  logger: null
  log_every_n_steps: null
  enable_autolog_hparams: null
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: null
  deterministic: null
  benchmark: null
  detect_anomaly: null
  profiler: null

hydra:
  run:
    dir: outputs/${oc.env:RELODE_RUN}
  sweep:
    dir: ${hydra.run.dir}
    subdir: ${hydra.job.num}
  output_subdir: null
  job:
    name: relode
    chdir: false
  help:
    template: |
      relode: experiments on neural ODEs, and fits of ODEs to measurements.

        relode                                          classify the circle with a ResNet
        relode solver=dopri5 gradient=adjoint           the same, by the adjoint equation
        relode data=cubic                               fit an ODE
        relode data=gaussians                           a continuous normalising flow
        relode data=pendulum                            a feedback policy
        relode model=square model.depth=20              a hand-set ReLU net
        relode data=table data.path=FILE data.target=COLUMN
        relode data=series data.path=FILE data.time=COLUMN 'data.outputs=[A,B]'
        relode data=control data.path=FILE.ode
        relode action=predict run=RUN_DIR input=FILE output=FILE
        relode action=gradcheck | action=export | action=report | resume=RUN_DIR
        relode -m solver=euler,rk4 seed=0,1,2           a sweep
        relode --config-dir own model=mine              your own LightningModule

      Choose with GROUP=OPTION:

      $APP_CONFIG_GROUPS
      Set with KEY=VALUE; null follows the task. Put --help before your choices to see their keys:

      $CONFIG
      Flags come before overrides. --hydra-help lists them.
