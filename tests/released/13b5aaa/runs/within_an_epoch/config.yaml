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
  kind: layer
data:
  kind: circle
  points: 60
  batch_size: 16
model:
  kind: resnet
trainer:
  max_steps: 14
