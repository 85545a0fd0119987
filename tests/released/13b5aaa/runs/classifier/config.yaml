action: train
seed: 0
backend: auto
optimizer:
  kind: auto
solver:
  kind: euler
gradient:
  kind: direct
field:
  kind: layer
  width: 4
data:
  kind: table
  test_fraction: 0.2
  path:
  - /tmp/relode-release/table.csv
  target:
  - kind
model:
  kind: resnet
  decay: 0.001
trainer:
  max_steps: 40
