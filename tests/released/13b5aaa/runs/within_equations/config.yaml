action: train
seed: 0
backend: auto
optimizer:
  kind: auto
solver:
  kind: auto
gradient:
  kind: direct
field:
  kind: equations
  path: /tmp/relode-release/lag.ode
data:
  kind: series
  time: t
  test_fraction: 0.0
  path:
  - /tmp/relode-release/series.csv
model:
  kind: resnet
trainer:
  max_steps: 6
