action: train
seed: 0
backend: auto
optimizer:
  kind: auto
solver:
  kind: dopri5
  rtol: 1.0e-06
  atol: 1.0e-08
gradient:
  kind: direct
field:
  kind: mlp
  hidden:
  - 3
data:
  kind: series
  time: t
  inputs:
  - u
  outputs:
  - y
  test_fraction: 0.2
  path:
  - /tmp/relode-release/series.csv
model:
  kind: resnet
  latent: 0
trainer:
  max_steps: 12
