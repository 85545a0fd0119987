action: train
seed: 0
backend: auto
optimizer:
  kind: auto
data:
  kind: table
  test_fraction: 0.2
  path:
  - /tmp/relode-release/table.csv
  target:
  - kind
  batch_size: 8
model:
  _target_: nets.Lit
  width: 3
trainer:
  max_steps: 12
