action: train
seed: 0
backend: auto
optimizer:
  kind: adam
  schedule: cosine
solver:
  kind: euler
  steps: 4
gradient:
  kind: direct
field:
  _target_: gated.Gated
data:
  kind: circle
  points: 60
model:
  kind: resnet
trainer:
  max_steps: 8
