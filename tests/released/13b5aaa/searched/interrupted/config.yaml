action: train
seed: 0
backend: auto
optimizer:
  kind: auto
solver:
  kind: rk4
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
  ensemble: 2
trainer: {}
