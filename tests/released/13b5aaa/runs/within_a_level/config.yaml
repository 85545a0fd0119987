action: train
seed: 0
backend: auto
optimizer:
  kind: lbfgs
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
model:
  kind: resnet
  levels: 2
trainer:
  max_steps: 12
