action: train
seed: 0
backend: auto
optimizer:
  kind: auto
solver:
  kind: euler
  steps: 4
gradient:
  kind: adjoint
field:
  kind: layer
data:
  kind: circle
  points: 60
model:
  kind: resnet
trainer:
  max_steps: 4
